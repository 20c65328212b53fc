"""Recognises the published layouts, weight by weight, from the names, types and shapes in the headers."""

import math
from collections.abc import Callable, Container
from pathlib import Path

from kt_service.checkpoint.asymmetric import REORDERED, AsymmetricWeight
from kt_service.checkpoint.config import ConfigFile, read_json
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
WRONG_CONFIG = "check that config.json belongs to these weights"


def match_weights(
    folder: Path, tensors: Tensors, expected: Shapes, may_skip: Callable[[str], bool], transposed: set[str]
) -> dict[str, StoredWeight]:
    """Every tensor is used, or skipped by a rule, or an error. Weights in `transposed` are so unless quantised."""
    for name, tensor in tensors.items():
        if name.endswith(".weight_g_idx"):
            raise StartError(f"{tensor} {REORDERED}")
        if name.endswith(".pre_quant_scale"):
            raise _unreadable(tensor, "ModelOpt's AWQ scaling")
    codes = {name: found for name in expected if (found := _codes_of(tensors, name))}
    if missing := [name for name in expected if name not in codes]:
        raise StartError(f"{folder} lacks {some(missing)}; {WRONG_CONFIG}")
    packing = _packing_in(folder) if any(name.endswith(".qweight") for name in tensors) else ""
    weights = {
        name: _gptq_or_awq(tensors, codes[name], shape, packing, expected)
        if codes[name].name.endswith(".qweight")
        else _recognise(tensors, name, codes[name], shape, name in transposed)
        for name, shape in expected.items()
    }
    if unknown := [name for name in unused(tensors, weights) if not may_skip(name)]:
        raise StartError(f"{folder} holds {some(unknown)}, which this architecture does not use; {WRONG_CONFIG}")
    return weights


def unused(tensors: Tensors, weights: dict[str, StoredWeight]) -> list[str]:
    used = {tensor.name for weight in weights.values() for tensor in weight.tensors}
    used |= {f"{name}_shape" for name, weight in weights.items() if weight.encoding != BF16}  # repeats the config
    return [name for name in tensors if name not in used]


def _codes_of(tensors: Tensors, name: str) -> StoredTensor | None:
    return _first(tensors, name, f"{name}_packed", f"{name}_blocks", f"{name.removesuffix('.weight')}.qweight")


def _recognise(tensors: Tensors, name: str, codes: StoredTensor, shape: Shape, transposed: bool) -> StoredWeight:
    if codes.dtype in FLOATS or (codes.dtype == "I64" and name.endswith(ID_TABLES)):
        _require_shape(codes, (*shape[:-2], shape[-1], shape[-2]) if transposed else shape)
        return StoredWeight(shape, BF16, codes, transposed=transposed)
    if len(shape) < 2 or codes.dtype not in ("F8_E4M3", "I8", "U8", "I32"):
        raise _unreadable(codes, codes.dtype)
    spellings = (f"{name}_scale", f"{name}_scale_inv", f"{name}_scales", f"{name.removesuffix('.weight')}.scale")
    if not (scales := _first(tensors, *spellings)):
        raise StartError(f"{codes} is {codes.dtype}, but there is no {spellings[0]}; download the model again")

    zeros = tensors.get(f"{name}_zero_point")
    if codes.dtype == "I32":
        return _int4(codes, scales, zeros, shape)
    if zeros:
        raise _unreadable(zeros, f"asymmetric {codes.dtype}")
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


def _int4(codes: StoredTensor, scales: StoredTensor, zeros: StoredTensor | None, shape: Shape) -> StoredWeight:
    *rows, depth = shape
    if codes.shape == (*rows, depth // 4):
        raise _unreadable(codes, "INT8 packed into words")
    _require_shape(codes, (*rows, depth // 8))
    encoding = _int4_encoding(codes, scales, scales.shape, shape)
    if not zeros:
        return StoredWeight(shape, encoding, codes, scales)
    if len(rows) > 1:
        raise _unreadable(codes, "asymmetric INT4 in stacked experts")
    _require_words(zeros, (math.ceil(rows[0] / 8), scales.shape[1]))
    encoding = encoding._replace(format="uint4")
    return AsymmetricWeight(shape, encoding, codes, scales=scales, zeros=zeros, packing="compressed-tensors")


def _packing_in(folder: Path) -> str:
    """The tensors do not show whether GPTQ's zero points were lowered by one."""
    file = ConfigFile(folder / "config.json")
    if not file.get("quantization_config") and (path := folder / "quantize_config.json").exists():  # as AutoGPTQ saves
        file = ConfigFile(path, {"quantization_config": {"quant_method": "gptq"} | read_json(path)})
    method = str(file.get("quantization_config.quant_method")).lower()
    if method not in ("gptq", "awq"):
        raise file.error(
            "quantization_config does not say whether the weights are GPTQ or AWQ; use the published config"
        )
    is_v2 = "gptq_v2" in (file.get(f"quantization_config.{key}") for key in ("checkpoint_format", "format"))
    return "gptq_v2" if is_v2 else method


def _gptq_or_awq(
    tensors: Tensors, codes: StoredTensor, shape: Shape, packing: str, expected: Container[str]
) -> StoredWeight:
    module = codes.name.removesuffix("qweight")
    scales, zeros, order = (tensors.get(module + end) for end in ("scales", "qzeros", "g_idx"))
    if len(shape) != 2:
        raise _unreadable(codes, f"{packing.upper()} in stacked experts")
    if not scales or not zeros:
        raise StartError(f"{codes} needs {module}scales and {module}qzeros; download the model again")
    rows, depth = shape
    if packing != "awq" and codes.shape == (depth // 4, rows):
        raise _unreadable(codes, "8-bit GPTQ")
    _require_words(codes, (depth, rows // 8) if packing == "awq" else (depth // 8, rows))
    encoding = _int4_encoding(codes, scales, scales.shape[::-1], shape)._replace(format="uint4")
    _require_words(zeros, (scales.shape[0], math.ceil(rows / 8)))
    if order:
        _require_words(order, (depth,))
    bias = None if f"{module}bias" in expected else tensors.get(f"{module}bias")
    return AsymmetricWeight(
        shape, encoding, codes, scales=scales, zeros=zeros, packing=packing, group_of_column=order, spare_bias=bias
    )


def _int4_encoding(codes: StoredTensor, scales: StoredTensor, grid: Shape, shape: Shape) -> Encoding:
    *rows, depth = shape
    group_of_grid = {(*rows, 1): INT4_GROUPS[-1]}  # a row's only scale is repeated
    group_of_grid |= {(*rows, depth // group): group for group in INT4_GROUPS if depth % group == 0}
    if scales.dtype not in FLOATS or grid not in group_of_grid:
        found = f"{scales.dtype} scales of shape {list(scales.shape)}"
        raise _unreadable(codes, f"INT4 with {found}, not whole groups of 32, 64 or 128")
    return Encoding("int4", group_of_grid[grid], DTYPES[scales.dtype].name)


def _require_words(tensor: StoredTensor, shape: Shape) -> None:
    if tensor.dtype != "I32":
        raise _unreadable(tensor, f"packed as {tensor.dtype}")
    _require_shape(tensor, shape)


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
