"""gpt-oss: stacked experts with biases, in which the rows of gate and up alternate."""

from collections.abc import Mapping

from kt_service.checkpoint.config import ConfigFile, ModelConfig
from kt_service.checkpoint.families.family import Block, Family
from kt_service.checkpoint.families.keys import common_fields, sliding_layers

YARN = {"rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "truncate": False}


class GptOss(Family):
    model_types = ("gpt_oss",)
    router = "mlp.router"
    expert_stacks = ("mlp.experts.gate_up_proj", "mlp.experts.down_proj")
    transposed_experts = True
    interleaved_experts = True
    trained_modules: Mapping[str, str] = {
        **{f"attn.{part}_proj": f"self_attn.{part}_proj" for part in "qkvo"},  # Tinker's
        "mlp.router.linear": router,  # Unsloth's, as are the experts'
    }
    trained_experts: Mapping[str, tuple[str, ...]] = {
        "mlp.experts.gate_up_projs.{}": ("gate", "up"),
        "mlp.experts.down_projs.{}": ("down",),
    }

    @staticmethod
    def read_config(file: ConfigFile) -> ModelConfig:
        file.require("swiglu_alpha", 1.702)
        file = file.with_defaults(head_dim=64, rms_norm_eps=1e-5, rope_parameters=YARN, swiglu_limit=7)
        common = common_fields(file, default_theta=1.5e5)
        common["activation"] = "gpt_oss"
        sliding = sliding_layers(file, default=[n % 2 == 0 for n in range(common["num_layers"])])
        biased = file.flag("attention_bias", default=True)
        return ModelConfig(
            **common,
            qkv_bias=biased,
            out_bias=biased,
            attention_sinks=True,
            windows=tuple(file.count("sliding_window", default=128) if slides else 0 for slides in sliding),
            router_bias=True,
            expert_bias=True,
        )

    def expert_blocks(self, layer: int, expert: int) -> tuple[Block, Block, Block]:
        gate_up, down = self.expert_shapes(layer)
        gate, up = (Block(gate_up, expert, slice(first, None, 2), f"{gate_up}_bias") for first in (0, 1))
        return gate, up, Block(down, expert, bias=f"{down}_bias")
