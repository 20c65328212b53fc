"""The adapters that the settings name. A bad one ends the start."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kt_service.checkpoint.adapter.adapter import Adapter
from kt_service.checkpoint.adapter.stored import open_adapter
from kt_service.checkpoint.weights import Checkpoint
from kt_service.common.errors import RequestError, StartError
from kt_service.common.settings import Settings
from kt_service.runner.scheduler.adapters import LoRARegistry, check_name


def check_first_adapters(settings: Settings, checkpoint: Checkpoint) -> list[Adapter]:
    """From headers, so that it can come before the model's long load."""
    adapters = []
    for name, folder in settings.adapters.items():
        with _blamed(name):
            check_name(name)
            adapters.append(open_adapter(Path(folder), checkpoint))
            if (rank := adapters[-1].rank) > settings.max_lora_rank:
                raise RequestError("lora_path", f"has rank {rank}; raise --max-lora-rank from {settings.max_lora_rank}")
    return adapters


def load_first_adapters(settings: Settings, registry: LoRARegistry) -> None:
    for name, folder in settings.adapters.items():
        answer = registry.load(name, folder)
        registry.finish_loads()
        with _blamed(name):
            answer.result()


@contextmanager
def _blamed(name: str) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        subject = "its name " if error.field == "lora_name" else ""
        raise StartError(f"adapter {name!r}: {subject}{error.problem}") from None
