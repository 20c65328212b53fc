"""The indexer on the engine's kernels."""

import torch
from torch import Tensor

from kt_service.runner.kernels.compressor import Entries
from kt_service.runner.kernels.cpu.backend import CpuBackend, array_of, bits_of


def choose_entries(kernels: CpuBackend, q: Tensor, weights: Tensor | None, keys: Entries, top_k: int) -> Tensor:
    places = keys.batch.spans.numpy(), keys.batch.page_table.numpy(), bits_of(keys.pages)
    return torch.from_numpy(kernels.dense.choose_entries(bits_of(q), array_of(weights), *places, keys.ratio, top_k))
