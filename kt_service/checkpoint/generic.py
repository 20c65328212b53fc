"""Finds the routed experts of a model that has no family here, from the usual config keys and tensor names.

Only the sidecar can serve such a model. Whatever the files leave open is refused, never guessed.
"""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from kt_service.checkpoint.config import ConfigFile, ModelConfig, RopeConfig
from kt_service.checkpoint.families import FAMILIES, check_quantization, read_config
from kt_service.checkpoint.families.family import Family
from kt_service.checkpoint.families.keys import ACTIVATIONS
from kt_service.checkpoint.gguf.parts import is_gguf
from kt_service.checkpoint.layouts import FLOATS, match_weights, unused
from kt_service.checkpoint.published import PublishedExperts
from kt_service.checkpoint.tensor_files import DTYPES, StoredTensor, Tensors, read_headers, some, weight_files
from kt_service.common.errors import StartError

EXPERT_COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
TOP_K_KEYS = ("num_experts_per_tok", "num_experts_per_token", "moe_top_k", "moe_topk", "moe_k", "top_k_experts")
ACTIVATION_KEYS = ("hidden_act", "hidden_activation", "mlp_hidden_act")
# Families mean different equations by the same such key: swiglu_limit clamps before the activation, or after it.
ACTIVATION_VARIANT = re.compile(r"swiglu|(expert|mlp|ffn|act)\w*_(limit|clamp|clip|softcap)")
NEEDS_FAMILY = "this model needs a family of its own"
NO_WAY = "no change to the config makes this model run here, so serve it with another engine"


@dataclass(frozen=True)
class Convention:
    """The names within a layer's `module`: of each expert's gate, up and down, or of two stacks that hold all."""

    module: str
    parts: tuple[str, ...]

    @property
    def fused(self) -> bool:
        return len(self.parts) == 2

    def tensor(self, part: int, expert: int | str = 0) -> str:
        return self.parts[part] if self.fused else f"{expert}.{self.parts[part]}.weight"

    @property
    def first_tensor(self) -> re.Pattern[str]:
        part = re.escape(self.tensor(0))
        return re.compile(
            rf"(?P<layers>(?:.*\.)?layers)\.(?P<layer>\d+)\.(?P<module>(?:.*\.)?{self.module})\.{part}(?:_packed)?"
        )


CONVENTIONS = (
    Convention("experts", ("gate_proj", "up_proj", "down_proj")),
    Convention("experts", ("w1", "w3", "w2")),
    Convention("experts", ("gate_up_proj", "down_proj")),
    Convention("block_sparse_moe", ("input_linear.weight", "output_linear.weight")),
)


@dataclass(frozen=True)
class Place:
    layers: str
    module: str
    convention: Convention

    def prefix(self, layer: int | str) -> str:
        return f"{self.layers}.{layer}.{self.module}."

    def holds_down(self, tensors: Tensors, layer: int) -> bool:
        name = self.prefix(layer) + self.convention.tensor(-1)
        return name in tensors or f"{name}_packed" in tensors


class GenericFamily(Family):
    """It knows the routed experts, and nothing else of its model."""

    def __init__(self, config: ModelConfig, place: Place) -> None:
        super().__init__(config)
        self.layers, self.experts = place.layers, place.module
        if place.convention.fused:
            self.expert_stacks = tuple(f"{place.module}.{part}" for part in place.convention.parts)
        else:
            self.mlp_parts = place.convention.parts

    @staticmethod
    def read_config(file: ConfigFile) -> ModelConfig:
        raise file.error("the config alone does not say where this model's experts are")


class GenericExperts(PublishedExperts):
    def __init__(self, family: GenericFamily, folder: Path, tensors: Tensors, place: Place, transposed: bool) -> None:
        layers = family.config.moe_layers
        expected = {name: shape for layer in layers for name, shape in family.expert_shapes(layer).items()}
        prefixes = tuple(map(place.prefix, layers))
        within = {name: tensor for name, tensor in tensors.items() if name.startswith(prefixes)}
        weights = match_weights(folder, within, expected, lambda _: True, set(expected if transposed else ()))
        if unknown := [name for name in unused(within, weights) if not _routes(name) and not family.skips(name)]:
            raise StartError(f"{folder} holds {some(unknown)}, whose part in the experts is not known; {NEEDS_FAMILY}")
        super().__init__(family, weights)
        self.tensors = [tensor for tensor in tensors.values() if tensor.dtype in DTYPES]


def lacks_family(folder: Path) -> bool:
    return not is_gguf(folder) and str(ConfigFile(folder / "config.json").get("model_type")) not in FAMILIES


def read_any_config(folder: Path) -> ModelConfig:
    return _read_generic_config(folder) if lacks_family(folder) else read_config(folder)


def _read_generic_config(folder: Path) -> ModelConfig:
    """Leaves empty what only the tensors show, and what does not concern the experts."""
    file = ConfigFile(folder / "config.json")
    check_quantization(file)
    if file.get("zero_expert_num"):
        raise file.error(f"zero_expert_num adds experts that pass their input on, which the sidecar lacks; {NO_WAY}")
    experts, top_k, activation = _count(file, EXPERT_COUNT_KEYS), _count(file, TOP_K_KEYS), _activation(file)
    if top_k > experts:
        raise file.error(f"a token must choose at most the {experts} experts, not {top_k}")
    return ModelConfig(
        model_type=str(file.get("model_type")),
        hidden_size=_count(file, ("hidden_size",)),
        num_layers=_count(file, ("num_hidden_layers",)),
        moe_layers=(),
        num_experts=experts,
        top_k=top_k,
        expert_width=0,
        activation=activation,
        vocab_size=0,
        max_positions=0,
        eos_token_ids=(),
        tied_embedding=False,
        norm_eps=0,
        num_heads=0,
        num_kv_heads=0,
        head_dim=0,
        rope=RopeConfig(0, 0),
        attention_scale=0,
    )


def open_generic(folder: Path) -> PublishedExperts:
    config = _read_generic_config(folder)
    tensors = read_headers(weight_files(folder))
    place, firsts = _find_experts(folder, tensors, config.num_layers)
    first, fused = firsts[min(firsts)], place.convention.fused
    if len(first.shape) != 2 + fused:
        raise StartError(f"{first} has shape {list(first.shape)}, which is not that of experts; {NEEDS_FAMILY}")
    # Either stack may be square, but never both.
    down = tensors.get(place.prefix(min(firsts)) + place.convention.tensor(-1))
    transposed = fused and down is not None and down.shape[1:] == (first.shape[2] // 2, config.hidden_size)
    transposed &= first.dtype in FLOATS and first.shape[1] == config.hidden_size
    width = first.shape[2 if transposed else 1] // 2 if fused else first.shape[0]
    # A layer that lacks its first tensor is damaged, not dense.
    layers = tuple(n for n in range(config.num_layers) if n in firsts or place.holds_down(tensors, n))
    family = GenericFamily(replace(config, moe_layers=layers, expert_width=width), place)
    return GenericExperts(family, folder, tensors, place, transposed)


def _find_experts(folder: Path, tensors: Tensors, num_layers: int) -> tuple[Place, dict[int, StoredTensor]]:
    """Also gives each MoE layer's first tensor. MTP layers are left out."""
    found: dict[Place, dict[int, StoredTensor]] = {}
    for convention in CONVENTIONS:
        for match in filter(None, map(convention.first_tensor.fullmatch, tensors)):
            if int(match["layer"]) < num_layers and "mtp" not in match["layers"]:
                place = Place(match["layers"], match["module"], convention)
                found.setdefault(place, {})[int(match["layer"])] = tensors[match[0]]
    if not found:
        known = ", ".join(f"{convention.module}.{convention.tensor(0, 'N')}" for convention in CONVENTIONS)
        raise StartError(f"{folder} has no layer with gated experts under a known name ({known}); {NEEDS_FAMILY}")
    if len(found) > 1:
        places = some([place.prefix("N") + place.convention.tensor(0, "N") for place in found])
        raise StartError(f"{folder} holds more than one set of experts ({places}); {NEEDS_FAMILY}")
    return found.popitem()


def _routes(name: str) -> bool:
    """Some routers keep their tensors among the experts'."""
    return name.endswith((".e_score_correction_bias", ".router.layer.weight"))


def _count(file: ConfigFile, keys: tuple[str, ...]) -> int:
    """Some configs repeat the number for each layer."""
    values = next((value for key in keys if (value := file.get(key)) is not None), None)
    if values is None:  # a published config may well have other names
        raise file.error(f"{' or '.join(keys)} is missing; if this is the published config, {NEEDS_FAMILY}")
    if isinstance(values, list) and values and all(type(n) is int and 0 < n == values[0] for n in values):
        return int(values[0])
    return file.count(*keys)


def _activation(file: ConfigFile) -> str:
    if variant := next((key for key in file if ACTIVATION_VARIANT.search(key) and file.get(key)), None):
        raise file.error(f"{variant} changes the experts' activation, and does not say how; {NEEDS_FAMILY}")
    names = sorted({str(name) for key in ACTIVATION_KEYS if (name := file.get(key))})
    if not names:
        raise file.error("no key names the experts' activation; if you know it, add it as hidden_act")
    if unknown := [name for name in names if name not in ACTIVATIONS]:
        raise file.error(
            f"the activation {unknown[0]} is not supported, only gated experts with {', '.join(ACTIVATIONS)}; {NO_WAY}"
        )
    if len({ACTIVATIONS[name] for name in names}) > 1:
        raise file.error(
            f"{' and '.join(filter(file.get, ACTIVATION_KEYS))} disagree; keep only the one that the experts use"
        )
    return ACTIVATIONS[names[0]]
