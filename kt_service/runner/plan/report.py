"""Puts a plan into words."""

from collections.abc import Iterator

import torch

from kt_service.runner.plan.advice import advice
from kt_service.runner.plan.budget import Budget, Sizes, budget_of, subject_of
from kt_service.runner.plan.probes import measure_speeds
from kt_service.runner.plan.rates import Forecast
from kt_service.runner.plan.summary import Line, free_ram_text
from kt_service.sidecar.outline import Outline
from kt_service.sidecar.preflight import gib

PROMPTS = (512, 4096, 32768)  # tokens. Decoding is foreseen after the first, and memory and advice are for the second
BUSY_SHARE = 0.1


def full_lines(outline: Outline) -> Iterator[Line]:
    """The plan's lines that follow the host's. Raises StartError where a start would."""
    budget = budget_of(outline, subject_of(outline))
    yield from memory_lines(budget)
    yield from _rate_lines(Forecast(budget, measure_speeds(budget)))


def memory_lines(budget: Budget, in_full: bool = True) -> Iterator[Line]:
    plan, ranks = budget.plan, budget.settings.tp_size
    tokens = min(PROMPTS[1], plan.context_length)
    ram = budget.ram(tokens)
    yield "RAM", f"{gib(sum(ram.values()))} of {free_ram_text(budget.subject.free_ram)}"
    if in_full:
        yield "", f"{_parts(ram)}; after a prompt of {tokens:,} tokens"
    if budget.on_gpu:
        gpu, name = budget.gpu(plan.context_length), torch.cuda.get_device_name(budget.subject.device)
        where = f", on each of {ranks} ranks" * (ranks > 1) + f"; {name}, {budget.subject.kernels.name}"
        yield "GPU", f"{gib(sum(gpu.values()))} of {gib(budget.free_gpu)} free{where}"
        if in_full:
            yield "", f"{_parts(gpu)}; in the longest prompt"
    else:
        yield "GPU", f"none is used, so the other weights run on the CPU too{f', in {ranks} ranks' * (ranks > 1)}"
    if budget.resident_experts:
        yield "Resident", f"{budget.resident_experts:,} experts ({budget.resident_share:.0%}) are on the GPU as well"
    growth = "" if budget.on_gpu else f", which takes up to {gib(ranks * budget.cache_bytes)} of RAM as it fills"
    yield "Context", f"{plan.context_length:,} tokens; a KV cache of {plan.cache.tokens:,}{growth}"
    yield from (("", line) for line in budget.shortfalls)


def _rate_lines(forecast: Forecast) -> Iterator[Line]:
    budget, speeds = forecast.budget, forecast.speeds
    prompts = sorted({min(tokens, budget.plan.context_length) for tokens in PROMPTS})
    engine_rate = budget.outline.config.top_k * speeds.expert_bytes / speeds.layer.at(1)
    measured = [
        f"the CPU reads these experts at {engine_rate / 1e9:,.0f} GB/s",
        f"the {'GPU' if budget.on_gpu else 'runner'} reads {speeds.read_rate / 1e9:,.0f} GB/s",
        f"multiplies at {speeds.product_rate / 1e12:,.3g} TFLOPS",
    ]
    yield "Measured", ", ".join(measured) + (f"; PCIe {speeds.pcie_rate / 1e9:.0f} GB/s" if speeds.pcie_rate else "")
    if speeds.others_share >= BUSY_SHARE:
        yield "Busy", f"other programs took {speeds.others_share:.0%} of the cores, so an idle machine will be faster"
    if point := forecast.switch.point:
        about = "" if budget.settings.kt_gpu_prefill_token_threshold else "about "
        yield "Switch", f"experts stream to the GPU for prompts from {about}{point:,} tokens on"
    else:
        yield "Switch", "none: no experts are streamed to a GPU"
    parts = ", ".join(f"{name} {1e3 * time:.1f} ms" for name, time in forecast.token_seconds(prompts[0]).items())
    yield "Decode", f"about {forecast.decode_rate(prompts[0]):,.1f} tok/s for one request: {parts}"
    if forecast.pull_share:
        yield "", f"the GPU reads {forecast.pull_share:.0%} of a token's experts from RAM, beside the CPU"
    if budget.settings.tp_size > 1:
        yield "", "these rates leave out the time that the ranks take to exchange their sums"
    if 0 < budget.resident_share < 1:
        yield "", "that is for uniform routing; on real text, resident experts are chosen more often"
    yield "Prefill", "about " + ", ".join(f"{forecast.prefill_rate(n):,.0f} tok/s at {n:,} tokens" for n in prompts)
    for number, line in enumerate(advice(forecast, prompts[0], prompts[:2][-1])):
        yield "Faster" * (number == 0), line


def _parts(sizes: Sizes) -> str:
    return ", ".join(f"{name} {size / 2**30:,.2f}" for name, size in sizes.items() if size)
