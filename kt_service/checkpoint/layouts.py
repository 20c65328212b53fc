"""Recognises the published layouts, weight by weight, from the names, types and shapes in the headers."""

import math
from collections.abc import Callable
from pathlib import Path

from kt_service.checkpoint.families.family import Shapes
from kt_service.checkpoint.formats import BF16, FP8_BLOCK, Encoding
from kt_service.checkpoint.stored_weight import StoredWeight
from kt_service.checkpoint.tensor_files import DTYPES, StoredTensor, Tensors, some
from kt_service.common.errors import StartError

Shape = tuple[int, ...]

FLOATS = ("BF16", "F16", "F32")
EXPONENTS = ("F8_E8M0", "U8")
ID_TABLES = (".tid2eid",)
INT4_GROUPS = (32, 64, 128)
UNREADABLE_BY_SUFFIX = {
    ".qweight": "AWQ or GPTQ packing",
    ".weight_zero_point": "asymmetric quantisation",
    ".weight_g_idx": "quantisation with reordered groups",
    ".pre_quant_scale": "AWQ scaling",
}
WRONG_CONFIG = "check that config.json belongs to these weights"


def match_weights(
    folder: Path, tensors: Tensors, expected: Shapes, may_skip: Callable[[str], bool], transposed: set[str]
) -> dict[str, StoredWeight]:
    """Every tensor is used, or skipped by a rule, or an error. Weights in `transposed` are so unless quantised."""
    for name, tensor in tensors.items():
        if scheme := UNREADABLE_BY_SUFFIX.get(name[name.rfind(".") :]):
            raise _unreadable(tensor, scheme)
    codes = {name: found for name in expected if (found := _first(tensors, name, f"{name}_packed", f"{name}_blocks"))}
    if missing := [name for name in expected if name not in codes]:
        raise StartError(f"{folder} lacks {some(missing)}; {WRONG_CONFIG}")
    weights = {name: _recognise(tensors, name, codes[name], expected[name], name in transposed) for name in expected}
    if unknown := [name for name in unused(tensors, weights) if not may_skip(name)]:
        raise StartError(f"{folder} holds {some(unknown)}, which this architecture does not use; {WRONG_CONFIG}")
    return weights


def unused(tensors: Tensors, weights: dict[str, StoredWeight]) -> list[str]:
    used = {tensor.name for weight in weights.values() for tensor in weight.tensors}
    used |= {f"{name}_shape" for name, weight in weights.items() if weight.encoding != BF16}  # repeats the config
    return [name for name in tensors if name not in used]


def _recognise(tensors: Tensors, name: str, codes: StoredTensor, shape: Shape, transposed: bool) -> StoredWeight:
    if codes.dtype in FLOATS or (codes.dtype == "I64" and name.endswith(ID_TABLES)):
        _require_shape(codes, (*shape[:-2], shape[-1], shape[-2]) if transposed else shape)
        return StoredWeight(shape, BF16, codes, transposed=transposed)
    if len(shape) < 2 or codes.dtype not in ("F8_E4M3", "I8", "U8", "I32"):
        raise _unreadable(codes, codes.dtype)
    spellings = (f"{name}_scale", f"{name}_scale_inv", f"{name}_scales", f"{name.removesuffix('.weight')}.scale")
    if not (scales := _first(tensors, *spellings)):
        raise StartError(f"{codes} is {codes.dtype}, but there is no {spellings[0]}; download the model again")

    if codes.dtype == "I32":
        return _int4(codes, scales, shape)
    if codes.dtype == "F8_E4M3" or (codes.dtype == "I8" and scales.dtype in FLOATS):
        return _eight_bit(codes, scales, shape)
    *rows, depth = shape
    _require_shape(codes, (*rows, depth // 32, 16) if codes.name.endswith("_blocks") else (*rows, depth // 2))
    if scales.dtype in EXPONENTS:
        _require_shape(scales, (*rows, math.ceil(depth / 32)))
        return StoredWeight(shape, Encoding("mxfp4"), codes, scales)
    return _nvfp4(tensors, name, codes, scales, shape)


def _eight_bit(codes: StoredTensor, scales: StoredTensor, shape: Shape) -> StoredWeight:
    _require_shape(codes, shape)
    *stack, rows, depth = shape
    format = "int8" if codes.dtype == "I8" else "fp8"
    grid = (*stack, math.ceil(rows / FP8_BLOCK), math.ceil(depth / FP8_BLOCK))
    if format == "fp8" and scales.shape == grid and scales.dtype in FLOATS + EXPONENTS:
        return StoredWeight(shape, Encoding("fp8_block"), codes, scales)
    by_row = scales.shape in ((*stack, rows), (*stack, rows, 1))
    by_matrix = math.prod(scales.shape) == 1 or scales.shape in (tuple(stack), (*stack, 1), (*stack, 1, 1))
    if scales.dtype in FLOATS and (by_row or by_matrix):
        return StoredWeight(shape, Encoding(format), codes, factors=scales)
    if scales.dtype in EXPONENTS and scales.shape == (*stack, rows, depth // 32):
        raise _unreadable(codes, "MXFP8")
    raise _unreadable(codes, f"{format.upper()} with {scales.dtype} scales of shape {list(scales.shape)}")


def _nvfp4(tensors: Tensors, name: str, codes: StoredTensor, scales: StoredTensor, shape: Shape) -> StoredWeight:
    if scales.dtype != "F8_E4M3":
        raise _unreadable(codes, f"4-bit with {scales.dtype} scales")
    _require_shape(scales, (*shape[:-1], math.ceil(shape[-1] / 16)))
    multiplier, divisor = f"{name}_scale_2", f"{name}_global_scale"
    factor = _first(tensors, multiplier, divisor)
    if not factor or factor.dtype not in FLOATS or math.prod(factor.shape) not in (1, math.prod(shape[:-2])):
        raise StartError(f"{codes} is NVFP4, which needs one number in {multiplier} or {divisor}; download it again")
    return StoredWeight(shape, Encoding("nvfp4"), codes, scales, factor, factors_divide=factor.name == divisor)


def _int4(codes: StoredTensor, scales: StoredTensor, shape: Shape) -> StoredWeight:
    *rows, depth = shape
    if codes.shape == (*rows, depth // 4):
        raise _unreadable(codes, "INT8 packed into words")
    _require_shape(codes, (*rows, depth // 8))
    group_of_shape = {(*rows, 1): INT4_GROUPS[-1]}  # a row's only scale is repeated
    group_of_shape |= {(*rows, depth // group): group for group in INT4_GROUPS if depth % group == 0}
    if scales.dtype not in FLOATS or scales.shape not in group_of_shape:
        found = f"{scales.dtype} scales of shape {list(scales.shape)}"
        raise _unreadable(codes, f"INT4 with {found}, not whole groups of 32, 64 or 128")
    return StoredWeight(shape, Encoding("int4", group_of_shape[scales.shape], DTYPES[scales.dtype].name), codes, scales)


def _first(tensors: Tensors, *names: str) -> StoredTensor | None:
    return next((tensors[name] for name in names if name in tensors), None)


def _require_shape(tensor: StoredTensor, shape: Shape) -> None:
    if tensor.shape != shape:
        raise StartError(f"{tensor} has shape {list(tensor.shape)} where {list(shape)} is expected; {WRONG_CONFIG}")


def _unreadable(tensor: StoredTensor, scheme: str) -> StartError:
    return StartError(
        f"{tensor} is {scheme}, which is not supported; use the model's BF16 or FP8 release, "
        "which --expert-format can quantise"
    )
