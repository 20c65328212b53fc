"""A step loop for a benchmark, with its sidecar."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from kt_service.common.errors import StartError
from kt_service.common.settings import Settings
from kt_service.sidecar.process import start_sidecar

if TYPE_CHECKING:
    from kt_service.bench.replay import ChooseExperts
    from kt_service.runner.core.engine_core import EngineCore


@contextmanager
def trial_core(settings: Settings, folder: Path, routing: "ChooseExperts | None" = None) -> Iterator["EngineCore"]:
    """A core with its own sidecar. It leaves the model's routing profile alone, and computes every prompt in full."""
    from kt_service.bench.replay import reroute  # these import torch, which some benchmarks do without
    from kt_service.runner.core.engine_core import start_core

    if routing and settings.tp_size > 1:
        raise StartError("made-up routing works on one rank only; drop --tp-size")
    settings = replace(settings, disable_radix_cache=True)
    with (
        start_sidecar(settings, folder) as sidecar,
        sidecar.blamed(),
        closing(start_core(settings, folder, sidecar.address, keeps_profile=False)) as core,
    ):
        if routing:
            reroute(core.runner, routing)
        yield core
