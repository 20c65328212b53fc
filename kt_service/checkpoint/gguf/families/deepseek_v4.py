"""DeepSeek-V4, whose conversion changes only the names."""

from collections.abc import Mapping

from kt_service.checkpoint.families.deepseek_v4 import DeepseekV4
from kt_service.checkpoint.gguf.families.architecture import Architecture, Config, read_routing
from kt_service.checkpoint.gguf.families.metadata import Metadata

MIX_PARTS = ("fn", "base", "scale")
COMPRESSOR_PARTS = {"wkv": "kv", "wgate": "gate", "norm": "norm", "ape": "ape.weight"}
COUNTS = {
    "qk_rope_head_dim": "rope.dimension_count",
    "q_lora_rank": "attention.q_lora_rank",
    "sliding_window": "attention.sliding_window",
    "o_groups": "attention.output_group_count",
    "o_lora_rank": "attention.output_lora_rank",
    "index_n_heads": "attention.indexer.head_count",
    "index_head_dim": "attention.indexer.key_length",
    "index_topk": "attention.indexer.top_k",
    "hc_mult": "hyper_connection.count",
    "hc_sinkhorn_iters": "hyper_connection.sinkhorn_iterations",
}


class Deepseek4(Architecture):
    name = "deepseek4"
    model_types = ("deepseek_v4",)
    family: DeepseekV4
    attention: Mapping[str, str] = {
        "wq_a": "attn_q_a",
        "q_norm": "attn_q_a_norm",
        "wq_b": "attn_q_b",
        "wkv": "attn_kv",
        "kv_norm": "attn_kv_a_norm",
        "attn_sink": "attn_sinks.weight",
        "wo_a": "attn_output_a",
        "wo_b": "attn_output_b",
        "indexer.wq_b": "indexer.attn_q_b",
        "indexer.weights_proj": "indexer.proj",
        **{f"compressor.{ours}": f"attn_compressor_{theirs}" for ours, theirs in COMPRESSOR_PARTS.items()},
        **{f"indexer.compressor.{ours}": f"indexer_compressor_{theirs}" for ours, theirs in COMPRESSOR_PARTS.items()},
    }

    @classmethod
    def read_config(cls, keys: Metadata) -> Config:
        config = super().read_config(keys) | read_routing(keys, "sqrtsoftplus")
        keys.require("swiglu_clamp_shexp", limit := keys.number("swiglu_clamp_exp"))
        # In some files the key for the ratios is only a placeholder. A compressor has a bias for each of its positions.
        biases = (keys.tensors.get(f"blk.{n}.attn_compressor_ape.weight") for n in range(config["num_hidden_layers"]))
        return config | {
            **{ours: keys.count(theirs) for ours, theirs in COUNTS.items()},
            "partial_rotary_factor": None,
            "compress_ratios": [bias.shape[0] if bias and bias.shape else 0 for bias in biases],
            "compress_rope_theta": keys.number("attention.compress_rope_freq_base"),
            "hc_eps": keys.number("hyper_connection.epsilon"),
            "num_hash_layers": keys.count("hash_layer_count", least=0),
            "swiglu_limit": limit,
        }

    def top_names(self) -> dict[str, str]:
        return super().top_names() | self._last_mix_names()

    def head_names(self, prefix: str) -> dict[str, str]:
        """A head is converted only into a file of its own, where its last mix takes the place of the model's."""
        return super().head_names(prefix) | self._last_mix_names()

    def layer_names(self) -> dict[str, str]:
        mixes = {f"{mix}_{part}": f"{mix}_{part}.weight" for mix in DeepseekV4.layer_mixes for part in MIX_PARTS}
        return super().layer_names() | mixes | {DeepseekV4.hash_table: "ffn_gate_tid2eid.weight"}

    def _last_mix_names(self) -> dict[str, str]:
        return {f"{self.family.head_mix}_{part}": f"output_hc_{part}.weight" for part in MIX_PARTS}
