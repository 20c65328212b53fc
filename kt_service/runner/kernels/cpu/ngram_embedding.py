"""The n-gram embedding's arithmetic on the engine's kernels."""

from torch import Tensor

from kt_service.runner.kernels.cpu.backend import CpuBackend, bits_of
from kt_service.runner.kernels.hyper_connections import TAIL
from kt_service.runner.kernels.ngram_embedding import NGramWeights
from kt_service.runner.kernels.torch_backend import PagedBatch


def row_bytes(kernels: CpuBackend, width: int) -> int:
    """The temporaries are of 256 tokens at most, so only the arguments count."""
    return 10 * width


def add_ngrams(
    kernels: CpuBackend,
    residual: Tensor,
    queries: Tensor,
    projected: Tensor,
    weights: NGramWeights,
    batch: PagedBatch,
    recent: Tensor,
) -> None:
    rows = residual.numpy()[:, :-TAIL], bits_of(queries), projected.numpy()
    tensors = weights.key_norm.numpy(), weights.conv_norm.numpy(), weights.taps.numpy()
    places = batch.spans.numpy(), batch.page_table.numpy(), recent.numpy()
    kernels.dense.add_ngrams(*rows, *tensors, weights.dilation, weights.eps, *places)
