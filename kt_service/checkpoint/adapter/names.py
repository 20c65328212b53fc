"""Which of the model's matrices a name in an adapter stands for. Names match whole, never by their endings."""

import re
from typing import NamedTuple

from kt_service.checkpoint.adapter.adapter import PARTS, dense_targets
from kt_service.checkpoint.families.family import Family, Parts

NUMBER = "(0|[1-9][0-9]{0,8})"
NUMBERED = re.compile(rf"(.+?)\.{NUMBER}(\..+|)")
PEFT_FACTOR = re.compile(r"(.+)\.lora_(?:([AB])(?:\.default)?\.weight|embedding_([AB])(?:\.default)?)")
KT_FACTOR = re.compile(rf"layers\.{NUMBER}\.experts\.(gate|up|down)_lora_([ab])")
PREFIX, BASE_LAYER = "base_model.model.", ".base_layer"
WRAPPERS = re.compile(r"(?<![^.])(?:_orig_mod|orig_module|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


class Factor(NamedTuple):
    module: str
    side: str  # A or B
    of_embedding: bool = False


class Dense(NamedTuple):
    name: str  # as stored
    rows: range
    depth: int


class Routed(NamedTuple):
    layer: int
    expert: int | None  # None: all of them, along a first axis
    parts: tuple[str, ...]


class Fused(NamedTuple):
    """PEFT wraps a module once for each parameter that it targets, and the key does not say for which."""

    layer: int
    module: str
    parameters: Parts
    depth: int  # 0 is the outermost wrapper, which has the last of the targeted parameters


def unwrapped(name: str) -> str:
    return WRAPPERS.sub("", name).removeprefix(PREFIX)


def parse_factor(name: str) -> Factor | None:
    if match := PEFT_FACTOR.fullmatch(name):
        return Factor(match[1], match[2] or match[3], of_embedding=bool(match[3]))
    if match := KT_FACTOR.fullmatch(name):
        return Factor(f"model.layers.{match[1]}.mlp.experts.{match[2]}_proj", match[3].upper())
    return None


class TargetFinder:
    def __init__(self, family: Family) -> None:
        self._family, self._shapes, self._slices = family, dense_targets(family), family.trained_slices()
        self._layer_lists = {family.layers, *(f"{root}.layers" for root in family.trained_roots)}
        self.tables = {family.embedding: family.embedding, family.head: family.head, "lm_head": family.head}
        for root in family.trained_roots:
            self.tables |= {f"{root}.embed_tokens": family.embedding, f"{root}.unembed_tokens": family.head}
        self._experts = dict(family.trained_experts)
        # Tinker and KTransformers give every family's experts the same names.
        for spellings in (family.mlp_parts, ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")):
            for part, spelling in zip(PARTS, spellings, strict=True):
                for module in (family.experts, "mlp.experts"):
                    self._experts |= {f"{module}.{{}}.{spelling}": (part,), f"{module}.{spelling}": (part,)}

    def target(self, module: str) -> Dense | Routed | Fused | None:
        if module in self.tables:
            return self._dense(self.tables[module])
        match = NUMBERED.fullmatch(module)
        if not match or match[1] not in self._layer_lists:
            return self._beside_layers(module)
        family, layer, inner = self._family, int(match[2]), match[3][1:]
        if layer in family.config.moe_layers:
            if routed := self._routed(layer, inner):
                return routed
            bare = inner.replace(BASE_LAYER, "")
            if bare in family.fused_experts and inner.startswith(bare):
                return Fused(layer, module.replace(BASE_LAYER, ""), family.fused_experts[bare], inner.count(BASE_LAYER))
        stored, rows = self._slices.get(inner) or (family.trained_modules.get(inner, inner), None)
        return self._dense(f"{family.layer(layer)}.{stored}", rows)

    def never_runs(self, module: str) -> bool:
        """Whether the server skips the module, as it does a vision tower, which `all-linear` takes in."""
        return module not in self.tables and self._family.skips(f"{module}.weight")

    def _beside_layers(self, module: str) -> Dense | None:
        """Such as the gate through which Qwen4's head reads the residual."""
        stored_root = self._family.layers.rpartition(".")[0]
        names = (module.replace(root, stored_root, 1) for root in self._family.trained_roots if module.startswith(root))
        return next(filter(None, map(self._dense, names)), None)

    def _dense(self, name: str, rows: range | None = None) -> Dense | None:
        if name not in self._shapes:
            return None
        height, depth = self._shapes[name]
        return Dense(name, rows or range(height), depth)

    def _routed(self, layer: int, inner: str) -> Routed | None:
        match = NUMBERED.fullmatch(inner)
        parts = self._experts.get(f"{match[1]}.{{}}{match[3]}" if match else inner)
        if not parts or "{" in inner or (match and int(match[2]) >= self._family.config.num_experts):
            return None
        return Routed(layer, int(match[2]) if match else None, parts)
