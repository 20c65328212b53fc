"""DBRX: LayerNorm, one clamped matrix for q, k and v, and a layer's experts end to end in three matrices."""

from collections.abc import Mapping

from kt_service.checkpoint.config import ConfigFile, ModelConfig, Routing
from kt_service.checkpoint.cuts import MixerCuts, Rank, stacked_rows
from kt_service.checkpoint.families.family import Block, Family, Parts, Shapes, under
from kt_service.checkpoint.families.keys import common_fields, read_activation

NORM_ORDER = "moe_normalize_expert_weights"


class Dbrx(Family):
    model_types = ("dbrx",)
    embedding = "transformer.wte"
    layers = "transformer.blocks"
    head_norm = "transformer.norm_f"
    layer_norms = ("norm_attn_norm.norm_1", "norm_attn_norm.norm_2")
    attention = "norm_attn_norm.attn"
    qkv_parts = ("Wqkv",)
    out_part = "out_proj"
    router = "ffn.router.layer"
    experts = "ffn.experts.mlp"
    mlp_parts = ("w1", "v1", "w2")
    fused_experts: Mapping[str, Parts] = {experts: {"w1": ("gate",), "v1": ("up",), "w2": ("down",)}}
    flat_experts = True

    @staticmethod
    def read_config(file: ConfigFile) -> ModelConfig:
        file.require(f"ffn_config.{NORM_ORDER}", 1)
        file = file.with_defaults(num_key_value_heads=1).with_spellings(
            hidden_size="d_model",
            num_attention_heads="n_heads",
            num_hidden_layers="n_layers",
            max_position_embeddings="max_seq_len",
            num_key_value_heads="attn_config.kv_n_heads",
            rope_theta="attn_config.rope_theta",  # transformers overlooks this, and saves a wrong one beside it
            num_experts="ffn_config.moe_num_experts",
            num_experts_per_tok="ffn_config.moe_top_k",
            intermediate_size="ffn_config.ffn_hidden_size",
        )
        common = common_fields(file)
        common |= {"norm_eps": 1e-5, "activation": read_activation(file, "ffn_config.ffn_act_fn.name")}
        return ModelConfig(
            **common,
            centred_norms=True,
            qkv_limit=file.limit("attn_config.clip_qkv"),
            routing=Routing(renormalize=not file.is_null("ffn_config", NORM_ORDER)),
        )

    def mixer_shapes(self, layer: int) -> Shapes:
        config = self.config
        hidden, rows = config.hidden_size, (config.num_heads + 2 * config.num_kv_heads) * config.head_dim
        return under(self.attention, {"Wqkv.weight": (rows, hidden), "out_proj.weight": (hidden, hidden)})

    def mixer_cuts(self, layer: int, rank: Rank) -> MixerCuts:
        config, (cuts, counts) = self.config, super().mixer_cuts(layer, rank)
        kv = config.num_kv_heads, self.kv_heads_of(layer, rank), config.head_dim
        qkv = stacked_rows((config.num_heads, rank.heads, config.head_dim), kv, kv)
        return cuts | {f"{self.attention}.Wqkv.weight": qkv}, counts

    def expert_shapes(self, layer: int) -> Shapes:
        shape = (self.config.num_experts * self.config.expert_width, self.config.hidden_size)
        return under(f"{self.layer(layer)}.{self.experts}", dict.fromkeys(self.mlp_parts, shape))

    def expert_blocks(self, layer: int, expert: int) -> tuple[Block, Block, Block]:
        gate, up, down = self.expert_shapes(layer)
        rows = slice(expert * self.config.expert_width, (expert + 1) * self.config.expert_width)
        return Block(gate, rows=rows), Block(up, rows=rows), Block(down, rows=rows, transposed=True)
