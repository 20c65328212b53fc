"""Tells whether two sets of files hold the same model, even if one of them is quantised."""

import base64
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from ml_dtypes import bfloat16
from xxhash import xxh3_64

from kt_service.checkpoint.config import ModelConfig
from kt_service.checkpoint.gguf.header import as_bytes
from kt_service.checkpoint.stored_weight import StoredWeight
from kt_service.checkpoint.tensor_files import DTYPES, StoredTensor

SAMPLE_SIDE = 16
FINGERPRINT_ITEMS = 1024
# How far a release may lie from the original: about twice the error of rounding to nearest, which leaves room for
# calibrated quantisers. Unrelated weights lie 1.4 apart.
TOLERANCE_OF_BITS = {16: 0.0005, 8: 0.06, 6: 0.06, 5: 0.125, 4: 0.25, 3: 0.45, 2: 0.7}
DOUBLE_ROUNDING = 0.002  # of FP16 on its way to BF16
SHAPE_FIELDS = ("model_type", "num_layers", "hidden_size", "num_experts", "expert_width")
# These types share their equations, and a GGUF or another release of the same weights may give the other name.
SAME_TYPES = {
    "gemma4_text": "gemma4",
    "qwen3_5_moe_text": "qwen3_5_moe",
    **dict.fromkeys(("qwen4_exp_text", "qwen4_moe", "qwen4_moe_text"), "qwen4_exp"),
    **dict.fromkeys(("kimi_k2", "kimi_k25", "glm4_moe_lite"), "deepseek_v3"),
}


@dataclass(frozen=True)
class Sample:
    values: bytes  # BF16
    tolerance: float

    @classmethod
    def of(cls, corners: list[tuple[StoredWeight, int]], transposed: bool = False) -> Self:
        """The top left corner of each weight's matrix at the given place."""
        parts = (weight.read_rows_bf16(place, slice(SAMPLE_SIDE))[:, :SAMPLE_SIDE] for weight, place in corners)
        tolerance = max(tolerance_of(weight) + DOUBLE_ROUNDING * (weight.codes.dtype == "F16") for weight, _ in corners)
        return cls(b"".join((part.T if transposed else part).tobytes() for part in parts), tolerance)

    def distance(self, other: Self) -> float:
        ours, theirs = (np.frombuffer(sample.values, bfloat16).astype(np.float64) for sample in (self, other))
        return float(np.linalg.norm(ours - theirs) / (max(np.linalg.norm(ours), np.linalg.norm(theirs)) or 1))


@dataclass(frozen=True)
class Identity:
    shape: dict[str, Any]
    samples: dict[str, Sample]

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        samples = {name: Sample(base64.b64decode(s["bf16"]), s["tolerance"]) for name, s in fields["samples"].items()}
        return cls(dict(fields["shape"]), samples)

    def to_json(self) -> dict[str, Any]:
        samples = {
            name: {"tolerance": sample.tolerance, "bf16": base64.b64encode(sample.values).decode()}
            for name, sample in self.samples.items()
        }
        return {"shape": self.shape, "samples": samples}

    def difference_from(self, other: Self) -> str | None:
        """What shows this to be another model, if anything does."""
        for name, value in self.shape.items():
            if differ(name, value, other.shape[name]):
                return f"its {name} is {value}, not {other.shape[name]}"
        for name, ours in self.samples.items():
            theirs = other.samples[name]
            if len(ours.values) != len(theirs.values):
                return "it has another number of MoE layers"
            distance, allowed = ours.distance(theirs), ours.tolerance + theirs.tolerance
            if not distance <= allowed:
                return f"its {name} differ by {distance:.2%}, and their formats explain at most {allowed:.2%}"
        return None


def tolerance_of(weight: StoredWeight) -> float:
    return TOLERANCE_OF_BITS[weight.encoding.storage.code_bits]


def differ(field: str, ours: Any, theirs: Any) -> bool:
    """Whether two values of a config's field describe different models."""
    if field == "model_type":
        ours, theirs = (SAME_TYPES.get(str(name), name) for name in (ours, theirs))
    return ours != theirs


def fingerprint(tensors: Iterable[StoredTensor]) -> str:
    """Differs for any two checkpoints that are not copies, short of reading them whole: it samples every matrix."""
    digest = xxh3_64()
    for tensor in sorted(tensors, key=lambda tensor: tensor.name):
        digest.update(f"{tensor.name} {tensor.dtype} {list(tensor.shape)}".encode())
        if tensor.dtype not in DTYPES:
            tensor = as_bytes(tensor)
        # Two samples of each of a stack's matrices, which may be a gate above an up.
        count, samples = math.prod(tensor.shape), 2 * tensor.shape[0] if len(tensor.shape) > 2 else 1
        for sample in range(samples):
            first = count * (2 * sample + 1) // (2 * samples)
            digest.update(tensor.read(first, min(FINGERPRINT_ITEMS, count - first)).tobytes())
    return digest.hexdigest()


def shape_of(config: ModelConfig) -> dict[str, Any]:
    return {name: getattr(config, name) for name in SHAPE_FIELDS}
