"""GatedDeltaNet on the engine's kernels. A prefill too goes token by token, with a tile of the state in L1."""

from torch import Tensor

from kt_service.runner.kernels.cpu.backend import CpuBackend, array_of, as_bf16
from kt_service.runner.kernels.delta_net import DeltaNetWeights
from kt_service.runner.kernels.torch_backend import PagedBatch


def row_bytes(kernels: CpuBackend, width: int) -> int:
    """The temporaries are of 256 tokens at most, so only x and the result count."""
    return 5 * width


def gated_delta_net(
    kernels: CpuBackend,
    x: Tensor,
    weights: DeltaNetWeights,
    batch: PagedBatch,
    recent: Tensor,
    states: Tensor,
    updates: Tensor | None = None,
) -> Tensor:
    tensors = weights.taps.numpy(), weights.rates.numpy(), weights.biases.numpy(), weights.norm.numpy()
    places = batch.spans.numpy(), batch.page_table.numpy(), recent.numpy(), states.numpy()
    drafts = array_of(updates), batch.drafts
    out = kernels.dense.gated_delta_net(x.numpy(), *tensors, weights.eps, weights.sigmoid_gate, *places, *drafts)
    return as_bf16(out)
