"""Block-sparse GQA on the engine's kernels."""

from torch import Tensor

from kt_service.runner.kernels.cpu.backend import CpuBackend, as_bf16, pages_of
from kt_service.runner.kernels.torch_backend import KVPages, PagedBatch


def attend_blocks(
    kernels: CpuBackend,
    q: Tensor,
    scale: float,
    chosen: Tensor,
    block: int,
    batch: PagedBatch,
    cache: KVPages,
    gate: Tensor,
) -> Tensor:
    places = batch.spans.numpy(), batch.page_table.numpy(), *pages_of(cache)
    out = kernels.dense.attend_blocks(q.numpy(), scale, chosen.numpy(), block, *places)
    return kernels.sigmoid_gate(as_bf16(out), gate)
