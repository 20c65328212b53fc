"""Qwen3.8-Flash-Next. It is converted as Qwen3.5 is, and newer files stack the matrices that read one input."""

from collections.abc import Mapping

import numpy as np

from kt_service.checkpoint.families import ngrams, qwen4
from kt_service.checkpoint.families.family import under
from kt_service.checkpoint.gguf.families.architecture import Config
from kt_service.checkpoint.gguf.families.metadata import CONVERT_AGAIN, Metadata
from kt_service.checkpoint.gguf.families.qwen3_5_moe import Qwen35Moe
from kt_service.checkpoint.gguf.weights import Changes

GATE = {
    "hc_norm": "norm",
    "input_mix_weight_down": "down",
    "input_mix_weight_up": "up",
    "block_inject_weight": "inject",
}
INDEXER = {"index_qk_proj": "indexer.qk_proj", "q_layernorm": "indexer.q_norm", "k_layernorm": "indexer.k_norm"}
PUBLISHED_BLOCK = 4
NGRAMS = {"key_proj": "ple_key", "value_proj": "ple_value", "conv1d": "ple_conv1d"}
NGRAMS |= {f"norm_{part}": f"ple_norm_{part}" for part in ("key", "query", "conv")}


class Qwen4(Qwen35Moe):
    name = "qwen4exp"
    model_types = qwen4.Qwen4.model_types
    implied: Mapping[str, str] = {"output_gate_type": "sigmoid"}
    layer_norms = ()
    merged: Mapping[str, tuple[str, ...]] = {
        **Qwen35Moe.merged,
        **{f"hc_{block}_down_inject": (f"hc_{block}_down", f"hc_{block}_inject") for block in ("attn", "ffn")},
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    }
    family: qwen4.Qwen4
    config: qwen4.Qwen4Config

    @classmethod
    def read_config(cls, keys: Metadata) -> Config:
        return super().read_config(keys) | {
            "hc_count": keys.count("hyper_connection.count"),
            "hc_lowrank": keys.count("hyper_connection.low_rank"),
            "indexer_n_heads": keys.count("attention.indexer.head_count"),
            "indexer_head_dim": keys.count("attention.indexer.key_length"),
            "indexer_budget": keys.count("attention.indexer.top_k"),
            "indexer_compress_ratio": _block_size(keys),
            **_read_ngrams(keys),
        }

    def top_names(self) -> dict[str, str]:
        return super().top_names() | _gate_names(self.family.head_gate, "output_hc")

    def head_names(self, prefix: str) -> dict[str, str]:
        return super().head_names(prefix) | _gate_names(self.family.head_gate, f"{prefix}.hc_head")

    def layer_names(self) -> dict[str, str]:
        into_mixer, into_moe = self.family.layer_gates
        gates = _gate_names(into_mixer, "hc_attn") | _gate_names(into_moe, "hc_ffn")
        return super().layer_names() | gates | under(self.family.indexer, INDEXER) | under(ngrams.MODULE, NGRAMS)

    def changes(self, name: str) -> Changes:
        return Changes(values="plus one") if name.startswith("ple_norm_") else super().changes(name)

    def pieces(self, name: str) -> Mapping[str, np.ndarray]:
        indexer = self.config.indexer
        queries, key = np.split(np.arange((indexer.heads + 1) * indexer.dim), [-indexer.dim])
        return {"indexer.q_proj": queries, "indexer.k_proj": key} if name == "indexer.qk_proj" else {}


def _gate_names(ours: str, theirs: str) -> dict[str, str]:
    return {f"{ours}.{module}": f"{theirs}_{end}" for module, end in GATE.items()}


def _read_ngrams(keys: Metadata) -> Config:
    def numbers(key: str) -> list[int]:
        values = keys.values.get(f"{keys.architecture}.ple.{key}")
        if not values or not isinstance(values, list):
            raise keys.error(f"{keys.architecture}.ple.{key} must be a list of numbers; {CONVERT_AGAIN}")
        return values

    if keys.get("ple.layers") in (None, []):
        return {}
    return {
        "ple_layer_ids": [keys.count("ple.layers", least=0) + 1],  # a file has one table, so one layer
        "ple_embed_dim": keys.size("ple_key.weight"),
        "ple_conv_kernel_size": keys.count("ple.conv_kernel"),
        "ple_eos_token_id": keys.count("ple.eos_token_id", least=0),
        "ngram_size": keys.count("ple.ngram_size"),
        "heads_per_ngram": keys.count("ple.heads_per_ngram"),
        **{key: numbers(key.removeprefix("ple_")) for key in ngrams.GIVEN_KEYS},
    }


def _block_size(keys: Metadata) -> int:
    """The key gives each layer's, or 0 for a recurrent one. Under transformers 5.27, the converter writes only 0."""
    ratios = keys.get("attention.compress_ratios")
    sizes = set(ratios if isinstance(ratios, list) else [ratios]) - {0, None}
    if len(sizes) > 1:
        raise keys.error("attention.compress_ratios must give the attention layers one size; convert the model again")
    return sizes.pop() if sizes else PUBLISHED_BLOCK
