"""Qwen3.5-MoE's language model: most layers are recurrent, and attention and the shared expert have gates."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Self

from kt_service.checkpoint.config import ConfigFile, ModelConfig, Routing
from kt_service.checkpoint.cuts import MixerCuts, Rank, columns_of, rows_of, stacked_rows
from kt_service.checkpoint.families.family import Family, HeadNames, Shapes, under
from kt_service.checkpoint.families.keys import common_fields
from kt_service.checkpoint.formats import PANEL_ROWS

RECURRENT, ATTENTION = "linear_attention", "full_attention"
# Some versions of transformers 5 save the language model three levels deep, and the vision tower within it.
ROOTS = ("model.language_model", "model", "model.language_model.language_model.language_model")
UNREAD = ("model.visual.", "model.language_model.visual.")
STACKS = ("mlp.experts.gate_up_proj", "mlp.experts.down_proj")
# Qwen3.5's vocabulary has English and code, then Chinese from 95,734, other languages from about 148,300, and special
# tokens from 248,044. Each part has its most frequent tokens first. These are 53% of it, and 99.9% of code and English.
FREQUENT_TOKENS = range(114_688), range(148_224, 164_608), range(248_000, 248_320)
HEAD = HeadNames("mtp.layers.0", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", ("mtp.fc",))


@dataclass(frozen=True, kw_only=True)
class DeltaNetConfig:
    key_heads: int
    key_dim: int
    value_heads: int
    value_dim: int
    taps: int  # of the convolution
    sigmoid_gate: bool = False  # on the output, in place of SiLU

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        """The width of q, k and v together."""
        return 2 * self.key_heads * self.key_dim + self.value_width


@dataclass(frozen=True, kw_only=True)
class Qwen35Config(ModelConfig):
    delta_net: DeltaNetConfig
    recurrent_layers: tuple[int, ...]


class Qwen35Moe(Family):
    model_types: tuple[str, ...] = ("qwen3_5_moe", "qwen3_5_moe_text")
    model = "qwen3_5_moe:Qwen35Moe"
    config: Qwen35Config

    delta_net = "linear_attn"
    shared_expert = "mlp.shared_expert"
    shared_gate = "mlp.shared_expert_gate"
    never_quantised: tuple[str, ...] = ("in_proj_a", "in_proj_b")
    trained_roots: tuple[str, ...] = ROOTS

    def __init__(self, config: ModelConfig, stored: Collection[str] = ()) -> None:
        super().__init__(config, stored)
        self._find_root(stored, ROOTS, f"{self.router}.weight")
        self._find_stacks(stored)

    def _find_stacks(self, stored: Collection[str]) -> None:
        """The model's experts may be stored one way, and the head's the other."""
        one_by_one = any(name.startswith(self.layers) and ".experts.0." in name for name in stored)
        self.expert_stacks = () if one_by_one else STACKS

    @staticmethod
    def read_config(file: ConfigFile) -> ModelConfig:
        file.require("norm_topk_prob", True)
        _require_silu(file, "output_gate_type")
        return Qwen35Config(**hybrid_fields(file))

    def head_family(self, stored: Collection[str] = ()) -> Self:
        head = self._as_head(HEAD, "mtp.norm", recurrent_layers=())
        head._find_stacks(stored)
        return head

    def draft_tokens(self) -> tuple[range, ...]:
        return FREQUENT_TOKENS if self.config.vocab_size == FREQUENT_TOKENS[-1].stop else super().draft_tokens()

    def mixer_shapes(self, layer: int) -> Shapes:
        config, net, hidden = self.config, self.config.delta_net, self.config.hidden_size
        if layer not in config.recurrent_layers:
            queries_and_gates = (2 * config.num_heads * config.head_dim, hidden)
            return super().mixer_shapes(layer) | {f"{self.attention}.q_proj.weight": queries_and_gates}
        shapes: Shapes = {
            "in_proj_qkv.weight": (net.channels, hidden),
            "in_proj_z.weight": (net.value_width, hidden),
            "in_proj_a.weight": (net.value_heads, hidden),
            "in_proj_b.weight": (net.value_heads, hidden),
            "conv1d.weight": (net.channels, 1, net.taps),
            "A_log": (net.value_heads,),
            "dt_bias": (net.value_heads,),
            "norm.weight": (net.value_dim,),
            "out_proj.weight": (hidden, net.value_width),
        }
        return under(self.delta_net, shapes)

    def mixer_cuts(self, layer: int, rank: Rank) -> MixerCuts:
        config, net = self.config, self.config.delta_net
        if layer not in config.recurrent_layers:
            cuts, counts = super().mixer_cuts(layer, rank)
            return cuts | {f"{self.attention}.q_proj.weight": rows_of(rank.heads, 2 * config.head_dim)}, counts
        values = rank.share(net.value_heads, "GatedDeltaNet value heads")
        keys = rank.share(net.key_heads, "GatedDeltaNet key heads", may_repeat=True)
        channels = stacked_rows(*[(net.key_heads, keys, net.key_dim)] * 2, (net.value_heads, values, net.value_dim))
        cuts = dict.fromkeys(("in_proj_a.weight", "in_proj_b.weight", "A_log", "dt_bias"), rows_of(values, 1)) | {
            "in_proj_qkv.weight": channels,
            "conv1d.weight": channels,
            "in_proj_z.weight": rows_of(values, net.value_dim),
            "out_proj.weight": columns_of(values, net.value_dim),
        }
        return under(self.delta_net, cuts), {"delta_net": replace(net, key_heads=len(keys), value_heads=len(values))}

    def trained_slices(self) -> dict[str, tuple[str, range]]:
        """Tinker trains q, k and v apart."""
        net, name = self.config.delta_net, f"{self.delta_net}.in_proj_"
        keys = net.key_heads * net.key_dim
        rows = {"q": range(keys), "k": range(keys, 2 * keys), "v": range(2 * keys, net.channels)}
        return {f"{name}{part}": (f"{name}qkv", rows[part]) for part in rows}

    def skips(self, name: str) -> bool:
        return name.startswith(UNREAD) or super().skips(name)

    def _is_of_head(self, name: str) -> bool:
        return name.startswith("mtp.")


def hybrid_fields(file: ConfigFile, attention_types: tuple[str, ...] = (ATTENTION,)) -> dict[str, Any]:
    """The fields of `Qwen35Config`, for all of Qwen's families with GatedDeltaNet."""
    file.require("attention_bias", False)
    file.require("attn_output_gate", True)
    file.require("use_sliding_window", False)
    file.require("mlp_only_layers", [])
    file.require("decoder_sparse_step", 1)
    _require_silu(file, "hidden_act")
    common = common_fields(file.with_defaults(head_dim=256, num_key_value_heads=2, partial_rotary_factor=0.25))
    heads = "mtp_num_hidden_layers", "num_mtp_layers"
    if common["head_dim"] % PANEL_ROWS:  # a head's query and gate are taken apart with their FP8 scales
        raise file.error(f"head_dim {common['head_dim']} is not supported; use a multiple of {PANEL_ROWS}")
    return common | {
        "mtp_layers": file.count(*heads, default=common["mtp_layers"], least=0),
        "norm_offset": 1.0,
        "qk_norm": "head",
        "routing": Routing(file.flag("norm_topk_prob", default=True)),
        "shared_width": file.count("shared_expert_intermediate_size"),
        "delta_net": _read_delta_net(file),
        "recurrent_layers": _recurrent_layers(file, common["num_layers"], attention_types),
    }


def _require_silu(file: ConfigFile, key: str) -> None:
    if file.get(key) != "swish":
        file.require(key, "silu")


def _read_delta_net(file: ConfigFile) -> DeltaNetConfig:
    net = DeltaNetConfig(
        key_heads=file.count("linear_num_key_heads"),
        key_dim=file.count("linear_key_head_dim"),
        value_heads=file.count("linear_num_value_heads"),
        value_dim=file.count("linear_value_head_dim"),
        taps=file.count("linear_conv_kernel_dim", least=2),
        sigmoid_gate=file.get("output_gate_type") == "sigmoid",
    )
    if not net.sigmoid_gate:
        _require_silu(file, "output_gate_type")
    if net.value_heads % net.key_heads:
        raise file.error(f"linear_num_key_heads must divide the {net.value_heads} value heads")
    return net


def _recurrent_layers(file: ConfigFile, layers: int, attention_types: tuple[str, ...]) -> tuple[int, ...]:
    if file.get("layer_types") is None:
        period = file.count("full_attention_interval", default=4)
        return tuple(layer for layer in range(layers) if (layer + 1) % period)
    kinds = file.of_each_layer("layer_types", (RECURRENT, *attention_types))
    return tuple(layer for layer in range(layers) if kinds[layer] == RECURRENT)
