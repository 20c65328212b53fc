"""The short plan at the start of `kt-serve`, made with no torch in this process."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from kt_service.checkpoint import read_config
from kt_service.checkpoint.formats import Encoding
from kt_service.config import Settings
from kt_service.plan.summary import host_lines, show
from kt_service.sidecar.speed import dram_rate
from kt_service.supervisor.child import Child
from kt_service.supervisor.outline import Outline
from kt_service.supervisor.preflight import find_servable_model


class Planned(NamedTuple):
    folder: Path
    dram_rate: float | None  # bytes a second; measured only for experts that are large and this server's own


def plan_start(settings: Settings) -> Planned:
    """Prints the plan and refuses what cannot fit, and only then downloads the weights."""
    rate = None

    def check(outline: Outline) -> None:
        nonlocal rate
        show(host_lines(outline))
        if outline.loads_slowly:
            arguments = {"settings": asdict(settings), "folder": str(outline.folder), "encoding": outline.encoding}
            with Child("runner", _plan_memory, arguments) as child:
                show(child.wait_ready())
        if outline.is_large:
            rate = dram_rate(outline.placement)
            show([("DRAM", f"{rate / 1e9:,.0f} GB/s; --plan gives the rates to expect, and what would raise them")])

    return Planned(find_servable_model(settings, check), rate)


def _plan_memory(on_ready: Callable[[Any], None], settings: dict[str, Any], folder: str, encoding: list[Any]) -> None:
    from kt_service.plan.budget import budget_of, subject_of  # only the child needs torch
    from kt_service.plan.report import memory_lines

    outline = Outline(Settings(**settings), Path(folder), read_config(Path(folder)), Encoding(*encoding))
    on_ready(list(memory_lines(budget_of(outline, subject_of(outline)), in_full=False)))
