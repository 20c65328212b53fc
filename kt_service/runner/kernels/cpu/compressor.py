"""The compressor on the engine's kernels."""

from torch import Tensor

from kt_service.runner.kernels.compressor import Entries, Norm, Pooling, Unfinished
from kt_service.runner.kernels.cpu.backend import CpuBackend, array_of, as_bf16, bits_of


def rope_heads(kernels: CpuBackend, x: Tensor, norm: Norm | None, cos_sin: Tensor, by_halves: bool = False) -> Tensor:
    weight, eps = (norm.weight.numpy(), norm.eps) if norm else (None, 0.0)
    return as_bf16(kernels.dense.rope_heads(x.numpy(), weight, eps, cos_sin.numpy(), by_halves))


def compress(
    kernels: CpuBackend, x: Tensor, pooling: Pooling, cos_sin: Tensor, unfinished: Unfinished, entries: Entries
) -> None:
    rope = pooling.norm.weight.numpy(), pooling.norm.eps, cos_sin.numpy(), pooling.by_halves
    kept = unfinished.pages.numpy(), unfinished.cache_slots.numpy()
    places = entries.batch.spans.numpy(), entries.batch.page_table.numpy(), bits_of(entries.pages)
    kernels.dense.compress(x.numpy(), array_of(pooling.gate_bias), *rope, *kept, *places, entries.ratio)
