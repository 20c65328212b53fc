"""How far an executor of experts may be from float64, found by doing there the roundings that it is allowed."""

import math
from dataclasses import replace

import numpy as np
from ml_dtypes import bfloat16

from tests.support.reference import BLOCK_ENCODINGS, run_experts

BF16_BOUND = 0.004  # for the inputs of down and of an adapter's B, which every executor may round to BF16


def weights_to_bf16(matrix, x):
    return replace(matrix, known=matrix.values().astype(bfloat16).astype(np.float64)).apply(x)


def inputs_to_bytes(matrix, x, largest=127):
    """Each 32 share a scale. llama.cpp gives one to 32 or to 256."""
    groups = x.reshape(-1, 32)
    units = abs(groups).max(1, keepdims=True, initial=1e-30) / largest
    return matrix.apply(((groups / units).round() * units).reshape(x.shape))


class _Rounded:
    def __init__(self, matrix, rounding):
        self._matrix, self._rounding = matrix, rounding

    def apply(self, x):
        return self._rounding(self._matrix, x) if self._matrix.encoding in BLOCK_ENCODINGS else self._matrix.apply(x)


def error_of(rounding, expected, experts, *batch, **activation):
    """The relative error of `run_experts` if the products of block formats, and no others, round in that way.

    It is that of the whole, or half that of the worst row, whose terms may happen to cancel.
    """
    out = run_experts([[_Rounded(matrix, rounding) for matrix in expert] for expert in experts], *batch, **activation)
    errors, sizes = np.linalg.norm(out - expected, axis=1), np.linalg.norm(expected, axis=1)
    return max(np.linalg.norm(errors) / np.linalg.norm(sizes), (errors[sizes > 0] / sizes[sizes > 0]).max() / 2)


def bound_for(expected, *work, roundings=(weights_to_bf16,), **activation):
    """For `assert_close`, where each product does one of those roundings. `work` is what `run_experts` was given.

    Independent errors add as squares. An executor rounds inputs of down that differ a little from these, and so draws
    the same noise anew. Over hundreds of outputs, its norm then stays within a quarter.
    """
    if not any(matrix.encoding in BLOCK_ENCODINGS for matrix in work[0][0]):
        return BF16_BOUND
    return math.hypot(BF16_BOUND, 1.25 * max(error_of(one, expected, *work, **activation) for one in roundings))
