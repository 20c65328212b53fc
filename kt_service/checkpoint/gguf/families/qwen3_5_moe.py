"""Qwen3.5-MoE. Its conversion adds 1 to the norms, and orders the value heads so that key heads take turns."""

from kt_service.checkpoint.families import qwen3_5_moe
from kt_service.checkpoint.families.family import under
from kt_service.checkpoint.gguf.families.architecture import Architecture, Config
from kt_service.checkpoint.gguf.families.metadata import Metadata
from kt_service.checkpoint.gguf.weights import Changes, Order

DELTA_NET = {
    "in_proj_qkv": "attn_qkv",
    "in_proj_z": "attn_gate",
    "in_proj_a": "ssm_alpha",
    "in_proj_b": "ssm_beta",
    "conv1d": "ssm_conv1d",
    "A_log": "ssm_a",
    "dt_bias": "ssm_dt.bias",
    "norm": "ssm_norm",
    "out_proj": "ssm_out",
}


class Qwen35Moe(Architecture):
    name = "qwen35moe"
    model_types: tuple[str, ...] = ("qwen3_5_moe", "qwen3_5_moe_text")
    layer_norms: tuple[str, ...] = ("attn_norm", "post_attention_norm")
    config: qwen3_5_moe.Qwen35Config

    @classmethod
    def read_config(cls, keys: Metadata) -> Config:
        config, value_heads = super().read_config(keys), keys.count("ssm.time_step_rank")
        recurrent = (f"blk.{layer}.ssm_a" in keys.tensors for layer in range(config["num_hidden_layers"]))
        return config | {
            "layer_types": [qwen3_5_moe.RECURRENT if it else qwen3_5_moe.ATTENTION for it in recurrent],
            "shared_expert_intermediate_size": keys.size("ffn_down_shexp.weight"),
            "linear_num_key_heads": keys.count("ssm.group_count"),
            "linear_key_head_dim": keys.count("ssm.state_size"),
            "linear_num_value_heads": value_heads,
            "linear_value_head_dim": keys.count("ssm.inner_size") // value_heads,
            "linear_conv_kernel_dim": keys.count("ssm.conv_kernel"),
        }

    def layer_names(self) -> dict[str, str]:
        return super().layer_names() | under(qwen3_5_moe.Qwen35Moe.delta_net, DELTA_NET)

    def changes(self, name: str) -> Changes:
        net = self.config.delta_net
        heads = Order(outer=net.value_heads // net.key_heads, inner=net.key_heads)
        values = heads._replace(run=net.value_dim)
        match name:
            case "attn_qkv" | "ssm_conv1d":
                return Changes(rows=values._replace(start=net.channels - net.value_width))
            case "attn_gate":
                return Changes(rows=values)
            case "ssm_alpha" | "ssm_beta" | "ssm_dt":
                return Changes(rows=heads)
            case "ssm_a":
                return Changes(rows=heads, values="negated exp")
            case "ssm_out":
                return Changes(columns=values)
        return Changes(values="plus one" if name.endswith("norm") and name != "ssm_norm" else None)
