"""The soft cap on a model's logits, in one pass over them."""

import triton
import triton.language as tl
from torch import Tensor

from kt_service.runner.kernels.gpu.rows import ROW_BLOCK


def cap_logits(logits: Tensor, cap: float) -> Tensor:
    tokens, width = logits.shape
    _cap_logits[tokens, triton.cdiv(width, ROW_BLOCK)](logits, logits.stride(0), float(cap), width, ROW_BLOCK)
    return logits


@triton.jit
def _cap_logits(logits, stride, cap, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    logits += tl.program_id(0).to(tl.int64) * stride + columns
    x = tl.load(logits, columns < WIDTH, 0.0)
    tl.store(logits, (2 * tl.sigmoid(x * (2 / cap)) - 1) * cap, columns < WIDTH)  # tanh
