"""A step loop for a benchmark, with its sidecar."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from kt_service.common.settings import Settings
from kt_service.sidecar.process import start_sidecar

if TYPE_CHECKING:
    from kt_service.runner.core.engine_core import EngineCore
    from kt_service.runner.offload.dispatch import Reroute


@contextmanager
def trial_core(settings: Settings, folder: Path, reroute: "Reroute | None" = None) -> Iterator["EngineCore"]:
    """It neither reads nor writes the model's routing profile, and computes every prompt in full."""
    from kt_service.runner.core.engine_core import EngineCore  # imports torch, which some benchmarks do without

    settings = replace(settings, disable_radix_cache=True)
    with (
        start_sidecar(settings, folder) as sidecar,
        sidecar.blamed(),
        closing(EngineCore(settings, folder, sidecar.address, reroute, keeps_profile=False)) as core,
    ):
        yield core
