"""Checks adapters' names, and the adapters that the settings give. A bad one of those ends the start."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kt_service.checkpoint.adapter.adapter import Adapter
from kt_service.checkpoint.adapter.stored import open_adapter
from kt_service.checkpoint.weights import Checkpoint
from kt_service.common.errors import RequestError, StartError
from kt_service.common.settings import Settings

LONGEST_NAME = 256


def check_name(name: str) -> None:
    is_text = isinstance(name, str) and 0 < len(name) <= LONGEST_NAME and name.isprintable()
    if not is_text or name != name.strip() or ":" in name:  # requests say "base:NAME"
        rule = f"1 to {LONGEST_NAME} printable characters, with no colon and no space at either end"
        raise RequestError("lora_name", f"must be {rule}, not {name!r:.80}")


def check_first_adapters(settings: Settings, checkpoint: Checkpoint) -> list[Adapter]:
    """It reads only headers, so that it can come before the model's long load."""
    adapters = []
    for name, folder in settings.adapters.items():
        with blaming_adapter(name):
            check_name(name)
            adapters.append(open_adapter(Path(folder), checkpoint))
            if (rank := adapters[-1].rank) > settings.max_lora_rank:
                raise RequestError("lora_path", f"has rank {rank}; raise --max-lora-rank from {settings.max_lora_rank}")
    return adapters


@contextmanager
def blaming_adapter(name: str) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        subject = "its name " if error.field == "lora_name" else ""
        raise StartError(f"adapter {name!r}: {subject}{error.problem}") from None
