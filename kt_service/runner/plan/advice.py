"""What would make a start faster. A flag's gain comes from making the plan again with it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from kt_service import _engine
from kt_service.checkpoint.formats import Encoding
from kt_service.common.errors import StartError
from kt_service.common.settings import Settings, flag_of
from kt_service.runner.plan.budget import Budget, budget_of
from kt_service.runner.plan.rates import Forecast
from kt_service.sidecar.machine import read_machine
from kt_service.sidecar.outline import Outline
from kt_service.sidecar.placement import choose_isa, place
from kt_service.sidecar.preflight import SMALLER_FORMATS

MIN_GAIN = 1.05
SHORT_CONTEXT = 32768
LIMITING_FLAGS = (
    "gpu_memory",
    "mem_fraction_static",
    "max_total_tokens",
    "kt_num_gpu_experts",
    "kt_gpu_experts_ratio",
    "kt_gpu_prefill_token_threshold",
    "gpu_pull_share",
    "disable_cuda_graph",
)


def advice(forecast: Forecast, context: int, prompt_tokens: int) -> list[str]:
    """What would speed up decoding at that context, or a prompt of that length. Each flag's gain is planned anew."""
    lines = []
    for change, outline in _changes(forecast.budget):
        with suppress(StartError):
            other = Forecast(budget_of(outline, forecast.budget.subject), forecast.speeds)
            gains = {
                "decode": other.decode_rate(context) / forecast.decode_rate(context),
                "prefill": other.prefill_rate(prompt_tokens) / forecast.prefill_rate(prompt_tokens),
            }
            if said := [f"{name} about {gain:.1f} times" for name, gain in gains.items() if gain >= MIN_GAIN]:
                lines.append(f"{change}: {' and '.join(said)} as fast")
    return [*lines, *_without_figures(forecast.budget)]


def _changes(budget: Budget) -> Iterator[tuple[str, Outline]]:
    outline = budget.outline

    def with_flags(**flags: Any) -> Outline:
        return replace(outline, settings=replace(outline.settings, **flags))

    for format in SMALLER_FORMATS.get(outline.layout.storage.code_bits, ()) if outline.new_arena_bytes else ():
        yield f"--expert-format {format}, which costs some accuracy", replace(outline, encoding=Encoding(format))
    for name in LIMITING_FLAGS:
        if getattr(outline.settings, name) != (default := getattr(Settings, name)):
            yield f"without {flag_of(name)}", with_flags(**{name: default})
    if budget.plan.context_length > SHORT_CONTEXT:
        change = f"--max-total-tokens {SHORT_CONTEXT}, which shortens the context and leaves more for resident experts"
        yield change, with_flags(max_total_tokens=SHORT_CONTEXT)


def _without_figures(budget: Budget) -> Iterator[str]:
    outline, settings, machine = budget.outline, budget.settings, read_machine()
    threads, cores = outline.placement.threads, sum(map(len, machine.cores.values()))
    usual = place(Settings(model="", device=settings.device), machine, outline.layout.slice_count).threads
    if not budget.on_gpu:
        yield "a GPU, which would take the other weights, long prompts and the most used experts"
    elif settings.gpu_kernels != "triton":
        yield "without --gpu-kernels torch: CUDA graphs, streamed prefill and resident experts"
    if threads != usual:
        yield f"{usual} expert threads, as there are without --kt-cpuinfer and the NUMA flags"
    if machine.quota < cores:
        yield f"a higher CPU limit: the cgroup grants {machine.quota:g} of the {cores} cores"
    if choose_isa(settings.isa) != (best := choose_isa("auto")):
        yield f"--isa {best}"
    if note := _engine.kernel_choice_note():
        yield note
    if outline.quantizes:
        yield f"kt-convert --format {outline.encoding.format}, once, so that a start need not quantise"
