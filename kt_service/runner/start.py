"""Starts a runner: loads the model, attaches to the sidecar, plans the memory and prepares the GPU's paths."""

from contextlib import ExitStack

import torch

from kt_service.checkpoint import Checkpoint
from kt_service.config import Settings
from kt_service.errors import StartError, warn
from kt_service.kernels import choose_kernels
from kt_service.kernels.dispatch import skip_resident
from kt_service.kernels.experts import GroupedExperts
from kt_service.layers.loader import Loader
from kt_service.layers.step import Model
from kt_service.lora import Adapters
from kt_service.models import load_model
from kt_service.offload.dispatch import Reroute
from kt_service.offload.executors import Executors, grouped_experts
from kt_service.offload.link import attach
from kt_service.offload.placement import first_rates
from kt_service.offload.profile import Profile
from kt_service.offload.queue import open_queue
from kt_service.records import RunnerInfo
from kt_service.runner.costs import costs_of, free_bytes, kept_free, memory_cap, static_bytes
from kt_service.runner.device import choose_device, resolve_gpu_kernels, triton_flags
from kt_service.runner.graphs import batch_sizes
from kt_service.runner.memory import Costs, MemoryPlan, fit_step, max_step_rows, plan_with_adapters
from kt_service.runner.runner import Runner


@torch.inference_mode()
def start_runner(
    settings: Settings, checkpoint: Checkpoint, address: str, reroute: Reroute | None, keeps_profile: bool
) -> tuple[Runner, RunnerInfo]:
    config, device = checkpoint.config, choose_device(settings.device)
    asked, settings = settings, resolve_gpu_kernels(settings, device)
    if settings.gpu_kernels != "triton" and (flags := triton_flags(asked)):
        warn(f"without a GPU, these have no effect: {', '.join(flags)}")
    rates = first_rates(settings, config)  # before the weights, since it may refuse a file
    queue = open_queue(device)
    has_gpu_paths = settings.gpu_kernels == "triton"
    with ExitStack() as resources:
        resources.enter_context(memory_cap(device, settings))
        kernels = choose_kernels(device, settings)
        resources.callback(kernels.close)
        kept, loader = kept_free(device, settings), Loader(checkpoint, kernels)
        model = _load(settings, loader)
        settings = fit_step(settings, config, costs_of(model, config, None, device), free_bytes(device, settings))
        # This waits for the sidecar, which was loading meanwhile. Only then is it known how much memory is left.
        link = attach(address, device, max_step_rows(settings, config))
        resources.callback(link.close)

        executors, layout = Executors(link, queue, reroute), link.arena.layout
        resources.callback(executors.close)
        if has_gpu_paths and may_copy_experts(settings):
            executors.open_copier()  # before the plan, since mapping the arena takes GPU memory too

        def grouped_with(slots: int) -> GroupedExperts | None:
            return grouped_experts(kernels, layout, config, slots, settings.max_lora_rank) if has_gpu_paths else None

        def costs_with(slots: int) -> Costs:
            return costs_of(model, config, grouped_with(slots), device)

        free, static = free_bytes(device, settings), static_bytes(device, settings, kept)
        settings = fit_step(settings, config, costs_with(0), free)
        slot_bytes = loader.targets.store.slot_bytes(settings.max_lora_rank)
        plan = plan_with_adapters(settings, config, costs_with, slot_bytes, free, device.type, static)
        if plan.context_length < (settings.context_length or 0):
            warn(f"--max-total-tokens {plan.cache.tokens} shortens --context-length {settings.context_length} to that")
        if rates is not None and not plan.experts.resident_slots:
            warn("no experts are resident, so --kt-expert-placement-strategy and --init-expert-location have no effect")
        try:
            adapters = Adapters(checkpoint, loader.targets, executors, plan.adapter_slots, settings)
            paths = [*shortfalls(asked, settings, plan), adapters.path]
            runner = Runner(model, kernels, queue, executors, adapters, plan, overlaps=has_gpu_paths)
            resources.callback(runner.release)
            if grouped := grouped_with(plan.adapter_slots):
                profile = Profile.of(checkpoint) if keeps_profile and settings.load_format != "dummy" else None
                executors.add_gpu(grouped, kernels.twin(skip_resident), plan.experts, profile, rates)
                paths += _prepare_gpu_paths(settings, runner)
            elif device.type == "cuda":
                paths.append("no CUDA graphs, resident experts or streamed prefill; --gpu-kernels triton adds them")
        except torch.OutOfMemoryError:
            raise StartError(
                "the GPU ran out of memory at the start; free it, or lower --chunked-prefill-size"
            ) from None
        runner.resources = resources.pop_all()
    sizes = config.vocab_size, plan.context_length, plan.cache.tokens
    return runner, RunnerInfo(*sizes, device.type, kernels.name, link.name, tuple(paths), config.hidden_size)


def shortfalls(asked: Settings, fitted: Settings, plan: MemoryPlan) -> list[str]:
    lines = []
    if fitted.chunked_prefill_size < asked.chunked_prefill_size:
        lines.append(f"memory allows {plan.cache.step_rows:,} tokens in a step")
    if plan.cache.running < asked.max_running_requests:
        lines.append(f"memory allows {plan.cache.running} requests at once")
    if not (plan.cache.keeps_prefixes or asked.disable_radix_cache):
        lines.append("memory allows no prefix cache")
    return lines


def may_copy_experts(settings: Settings) -> bool:
    resident = settings.kt_num_gpu_experts if settings.kt_gpu_experts_ratio is None else settings.kt_gpu_experts_ratio
    return resident != 0 or settings.kt_gpu_prefill_token_threshold != 0


def _load(settings: Settings, loader: Loader) -> Model:
    try:
        return load_model(loader)
    except torch.OutOfMemoryError:
        cure = "raise --gpu-memory" if settings.gpu_memory else "free it"
        if settings.gpu_kernels != "triton":
            cure += ", keep FP8 weights in FP8 with --gpu-kernels triton"
        raise StartError(f"the non-expert weights do not fit on the GPU; {cure}, or use --device cpu") from None


def _prepare_gpu_paths(settings: Settings, runner: Runner) -> list[str]:
    executors, plan = runner.executors, runner.plan
    if not settings.skip_server_warmup:
        runner.warm_up()
    executors.set_switch(settings.kt_gpu_prefill_token_threshold, plan.cache.step_rows, plan.experts.prefill_rows)
    graphs = ["no CUDA graphs"] if settings.disable_cuda_graph else _record_graphs(settings, runner)
    executors.forget_counts()
    return [*graphs, *executors.paths]


def _record_graphs(settings: Settings, runner: Runner) -> list[str]:
    largest = min(runner.plan.cache.running, runner.plan.cache.step_rows)
    graphs = runner.record_graphs(batch_sizes(settings, largest))
    sizes, overlapped = (", ".join(map(str, sizes)) for sizes in (graphs.sizes, graphs.overlapped))
    lines = [f"CUDA graphs for batches of {sizes}{', and none above' * (graphs.sizes[-1] < largest)}"]
    if runner.adapter_slots:
        where = f"batches of {overlapped}" if overlapped else "no batch"
        lines.append(f"LoRA overlaps the base products in {where} (measured)")
    return lines
