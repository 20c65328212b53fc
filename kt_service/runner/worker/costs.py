"""What a loaded model's steps and caches will take, and how much memory there is for them."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import cast

import torch

from kt_service.checkpoint.config import ModelConfig
from kt_service.common.settings import Settings
from kt_service.runner.kernels.experts import GroupedExperts
from kt_service.runner.layers.batch import CausalLM, Experts, ForwardBatch
from kt_service.runner.scheduler.groups import CacheGroup
from kt_service.runner.worker.memory import GIB, Costs
from kt_service.sidecar.machine import free_memory

# An allowance for what torch cannot see: the driver's share of the process, compiled kernels and graphs.
CUDA_CONTEXT_BYTES = 768 << 20


def page_table_bytes(arena_bytes: int) -> int:
    """What mapping the arena takes on the GPU, which torch cannot see either: 8 bytes for each page of 4 KiB."""
    return arena_bytes // 512


def costs_of(model: CausalLM, config: ModelConfig, grouped: GroupedExperts | None, device: torch.device) -> Costs:
    """Generous, since they cover temporary copies too."""
    page_bytes: Counter[CacheGroup] = Counter()
    for layer in model.layers:
        page_bytes.update(layer.mixer.page_bytes)
    zero = torch.zeros(1, dtype=torch.int32, device=device)
    residual = model.embed(ForwardBatch(zero, zero, {}, cast(Experts, None))).nbytes
    carried = 2 * residual + 12 * config.hidden_size + 16 * config.num_experts  # by every row, through a whole layer
    mlp = 16 * max(config.dense_width, config.shared_width)
    costs = Costs(page_bytes, carried + max(mlp, *(layer.mixer.row_bytes for layer in model.layers)))
    if grouped is None:
        return costs
    return replace(
        costs,
        expert_bytes=grouped.layout.expert_bytes,
        prefill_bytes=lambda rows: rows * carried + grouped.scratch_bytes(rows),
    )


def kept_free(device: torch.device, settings: Settings) -> int:
    """What --mem-fraction-static leaves alone. As in SGLang, it is a share of what is free before the weights."""
    if device.type == "cpu" or settings.mem_fraction_static is None:
        return 0
    return int((1 - settings.mem_fraction_static) * _free_on_gpu(device))


def static_bytes(device: torch.device, settings: Settings, kept: int, pending: int = 0) -> int | None:
    """What --mem-fraction-static allows once the weights are loaded, of which `pending` bytes are not yet."""
    if settings.mem_fraction_static is None:
        return None
    if device.type == "cpu":
        return int(settings.mem_fraction_static * (free_memory() - pending))
    return _free_on_gpu(device) - kept - pending


def free_bytes(device: torch.device, settings: Settings, page_tables: int = 0) -> int:
    if device.type == "cpu":
        return free_memory()
    free = _free_on_gpu(device)
    if settings.gpu_memory is None:
        return free
    return min(free, _torch_bytes(settings.gpu_memory, page_tables) - torch.cuda.memory_reserved(device))


@contextmanager
def memory_cap(device: torch.device, settings: Settings, page_tables: int = 0) -> Iterator[None]:
    """The plan bounds the memory in use. This also makes torch give idle blocks back before it would pass the cap."""
    if device.type == "cpu" or settings.gpu_memory is None:
        yield
        return
    before, (_, total) = torch.cuda.get_per_process_memory_fraction(device), torch.cuda.mem_get_info(device)
    share = _torch_bytes(settings.gpu_memory, page_tables) / total
    torch.cuda.set_per_process_memory_fraction(min(before, share), device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(before, device)


def _free_on_gpu(device: torch.device) -> int:
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def _torch_bytes(gpu_memory: float, page_tables: int) -> int:
    return max(0, int(gpu_memory * GIB) - CUDA_CONTEXT_BYTES - page_tables)
