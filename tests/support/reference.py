"""The float64 reference that judges every executor of experts, and random weights in every format.

It decodes each format from its definition, and shares no code with the engine. GGUF's types are decoded by `gguf`.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import gguf
import numpy as np
from ml_dtypes import bfloat16, float4_e2m1fn, float8_e4m3fn

from kt_service.checkpoint.formats import BLOCK_FORMATS, from_gguf
from kt_service.checkpoint.random_matrices import random_blocks

E2M1 = np.arange(16, dtype=np.uint8).view(float4_e2m1fn).astype(np.float64)
FINITE_E4M3 = np.array([code for code in range(256) if code & 0x7F != 0x7F], np.uint8)


class Encoding(NamedTuple):
    format: str
    int4_group: int = 32
    int4_scale: str = "bfloat16"

    def __str__(self):
        return "-".join(map(str, self)) if self.format in ("int4", "uint4") else self.format


ENCODINGS = [Encoding(name) for name in ("bf16", "fp8", "fp8_block", "int8", "mxfp4", "nvfp4", "int4")]
OTHER_INT4 = [Encoding("int4", 64, "float16"), Encoding("int4", 128, "float32")]
UINT4 = [Encoding("uint4", 128, "float16"), Encoding("uint4", 32), Encoding("uint4", 64, "float32")]
BLOCK_ENCODINGS = [Encoding(name) for name in BLOCK_FORMATS]
# An input rounded to a byte errs by the largest of its 32, over 127 * sqrt(12). That is 0.0054 of normal inputs, and
# 0.009 of SwiGLU's outputs. Through gate (whose errors grow by 1.25), up and down, an expert then errs by 0.013.
BLOCK_BOUND = 0.018
PARTS = ("gate", "up", "down")


class Factors(NamedTuple):
    a: np.ndarray  # [experts or 1, rank, in]
    b: np.ndarray  # [experts or 1, out, rank]
    scales: np.ndarray


@dataclass
class Matrix:
    encoding: Encoding
    codes: np.ndarray
    scales: np.ndarray | None = None
    factors: np.ndarray | None = None
    bias: np.ndarray | None = None
    known: np.ndarray | None = None  # the values, where the parts were made from a file's form

    def values(self):
        if self.known is not None:
            return self.known
        format = self.encoding.format
        if format in ("mxfp4", "nvfp4", "int4"):
            nibbles = np.stack((self.codes & 15, self.codes >> 4), -1).reshape(len(self.codes), -1)
            values = nibbles - 8.0 if format == "int4" else E2M1[nibbles]
        else:
            values = self.codes.astype(np.float64)
        if self.scales is not None:
            scales = np.exp2(self.scales - 127.0) if format == "mxfp4" else self.scales.astype(np.float64)
            rows, depth = {"fp8_block": (16, 128), "nvfp4": (1, 16)}.get(format, (1, self.encoding.int4_group))
            values = values * scales.repeat(rows, 0).repeat(depth, 1)[: len(values), : values.shape[1]]
        return values if self.factors is None else values * self.factors[:, None]

    def apply(self, x):
        return x @ self.values().T + (0 if self.bias is None else self.bias)


def gguf_values(type, blocks):
    """The values of rows of GGUF blocks."""
    if type.lower() != "q2_0":
        return gguf.dequantize(blocks, gguf.GGMLQuantizationType[type.upper()]).astype(np.float64)
    each = blocks.reshape(-1, 18)
    codes = (each[:, 2:, None] >> np.arange(0, 8, 2) & 3).reshape(-1, 64)
    return (each[:, :2].copy().view(np.float16) * (codes - 1.0)).reshape(len(blocks), -1)


def gguf_matrix(type, blocks, bias=None):
    read = from_gguf(type, blocks)
    return Matrix(Encoding(*read.encoding), read.codes, read.scales, read.factors, bias, gguf_values(type, blocks))


def random_matrix(rng, encoding, rows, depth, biased=False):
    """Outputs come out about as large as inputs."""
    size = depth**-0.5

    def around(mean, shape, dtype=np.float32):
        return (mean * rng.uniform(0.5, 1.5, shape)).astype(dtype)

    if encoding.format in BLOCK_FORMATS:
        # Blocks run on through the rows, so that the depth need only be whole groups, as a rank's share is.
        whole = gguf_matrix(
            encoding.format, random_blocks(rng, encoding.format, math.ceil(rows * depth / 256), 256, size)
        )
        share, arrays = rows * depth / whole.known.size, (whole.codes, whole.scales, whole.known)
        codes, scales, known = (it.ravel()[: round(it.size * share)].reshape(rows, -1) for it in arrays)
        return Matrix(encoding, codes, scales, None, rng.standard_normal(rows, np.float32) if biased else None, known)
    normal, known = rng.standard_normal((rows, depth), np.float32), None
    fp8 = (normal * 64).clip(-448, 448).astype(float8_e4m3fn)
    nibbles = rng.integers(0, 256, (rows, depth // 2), np.uint8)
    match encoding.format:
        case "bf16":
            parts = ((normal * size).astype(bfloat16),)
        case "fp8":
            parts = fp8, None, around(size / 64, rows)
        case "fp8_block":
            grid = around(size / 64, (math.ceil(rows / 128), math.ceil(depth / 128)))
            parts = fp8, grid.repeat(8, 0)[: math.ceil(rows / 16)].copy()
        case "int8":
            parts = (normal * 40).clip(-128, 127).astype(np.int8), None, around(size / 40, rows)
        case "mxfp4":
            middle = 127 + round(math.log2(size / 4))
            parts = nibbles, rng.integers(middle - 1, middle + 2, (rows, depth // 32), np.uint8)
        case "nvfp4":
            parts = nibbles, around(64, (rows, depth // 16), float8_e4m3fn), around(size / 192, 1).repeat(rows)
        case "int4":
            parts = nibbles, around(size / 5, (rows, math.ceil(depth / encoding.int4_group)), encoding.int4_scale)
        case "uint4":
            scales = around(size / 7, (rows, math.ceil(depth / encoding.int4_group), 1), encoding.int4_scale)
            zeros = rng.integers(0, 17, scales.shape, np.uint8)
            parts = nibbles, np.concatenate((scales.view(np.uint8), zeros), -1).reshape(rows, -1)
            zero, scale = (it[..., 0].astype(float).repeat(encoding.int4_group, 1)[:, :depth] for it in (zeros, scales))
            known = (np.stack((nibbles & 15, nibbles >> 4), -1).reshape(rows, -1) - zero) * scale
    return Matrix(encoding, *parts, bias=rng.standard_normal(rows, np.float32) if biased else None, known=known)


def random_expert(rng, encoding, hidden, width, biased=False):
    """`encoding` may be a list, with those of gate, up and down."""
    encodings = encoding if isinstance(encoding, list) else [encoding] * 3
    shapes = (width, hidden), (width, hidden), (hidden, width)
    return [random_matrix(rng, it, *shape, biased) for it, shape in zip(encodings, shapes, strict=True)]


def random_factors(rng, experts, hidden, width, rank, parts=PARTS, shared_outer=False, size=0.5):
    """One layer of an adapter. Deltas come out `size` times as large as inputs, and the factors are exact in BF16.

    `rank` may be a dict, with one for each part.
    """

    def factor(shared, rows, depth):
        values = rng.standard_normal((1 if shared else experts, rows, depth), np.float32) * depth**-0.5
        return values.astype(bfloat16).astype(np.float32)

    def factors(part, rank):
        inputs, outputs = (width, hidden) if part == "down" else (hidden, width)
        a = factor(shared_outer and part != "down", rank, inputs)
        b = factor(shared_outer and part == "down", outputs, rank)
        return Factors(a, b, (size * rng.uniform(0.5, 1.5, experts)).astype(np.float32))

    return {part: factors(part, rank[part] if isinstance(rank, dict) else rank) for part in parts}


class RoutedAdapter:
    """Stands for an adapter that has these factors, layer by layer, and no dense part."""

    def __init__(self, *layers):
        self.layers, self.dense = layers, {}
        self.rank = self.expert_rank = max((it.a.shape[1] for parts in layers for it in parts.values()), default=0)

    def read_experts(self, moe_index):
        return self.layers[moe_index]


def random_batch(rng, rows_per_expert, hidden, top_k=3):
    """Expert e gets exactly rows_per_expert[e] rows. Other choices are -1, and the last token chooses nothing."""
    tokens = max(*rows_per_expert, math.ceil(sum(rows_per_expert) / top_k)) + 1
    choices = np.full((tokens - 1) * top_k, -1, np.int32)
    choices[: sum(rows_per_expert)] = np.repeat(np.arange(len(rows_per_expert)), rows_per_expert)
    ids = np.vstack((rng.permuted(choices.reshape(top_k, -1).T, axis=1), np.full((1, top_k), -1, np.int32)))
    x = rng.standard_normal((tokens, hidden), np.float32).astype(bfloat16)
    return x, np.ascontiguousarray(ids), rng.uniform(0.1, 1, ids.shape).astype(np.float32)


def activate(gate, up, activation="swiglu", limit=0):
    if limit:
        gate, up = np.minimum(gate, limit), up.clip(-limit, limit)

    def sigmoid(z):
        return 0.5 + 0.5 * np.tanh(z / 2)

    match activation:
        case "swiglu":
            return gate * sigmoid(gate) * up
        case "gpt_oss":
            return gate * sigmoid(1.702 * gate) * (up + 1)
        case "gelu":
            return gate * (1 + np.vectorize(math.erf, otypes=[float])(gate / math.sqrt(2))) / 2 * up
        case "gelu_tanh":
            return gate * (1 + np.tanh(math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3))) / 2 * up


def run_experts(experts, x, ids, weights, slots=None, adapters=(), **activation):
    """`adapters` holds, for slots 1, 2 and so on, this layer's factors by part, or None."""
    x = x.astype(np.float64)
    out = np.zeros_like(x)

    def apply(number, part, inputs, tokens):
        outputs = experts[number][PARTS.index(part)].apply(inputs)
        for slot, parts in enumerate(() if slots is None else adapters, 1):
            if parts and part in parts:
                a, b, scale = (array[number % len(array)].astype(np.float64) for array in parts[part])
                outputs[slots[tokens] == slot] += scale * (inputs[slots[tokens] == slot] @ a.T @ b.T)
        return outputs

    for number in range(len(experts)):
        tokens, choices = np.nonzero(ids == number)
        gate, up = (apply(number, part, x[tokens], tokens) for part in ("gate", "up"))
        result = apply(number, "down", activate(gate, up, **activation), tokens)
        np.add.at(out, tokens, result * weights[tokens, choices, None])
    return out


def assert_close(out, expected, bound=0.004):
    """Holds the whole to the bound and each row to three times that, so that one bad row cannot hide."""
    errors, sizes = np.linalg.norm(out - expected, axis=1), np.linalg.norm(expected, axis=1)
    assert np.linalg.norm(errors) <= bound * np.linalg.norm(sizes), np.linalg.norm(errors) / np.linalg.norm(sizes)
    assert (errors <= 3 * bound * sizes).all(), np.nonzero(~(errors <= 3 * bound * sizes))
