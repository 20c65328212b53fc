"""Lets a model on the hub be opened like any other, with only its headers downloaded."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from kt_service.checkpoint.hub import find_model, hub_failure
from kt_service.checkpoint.tensor_files import INDEX
from kt_service.common.errors import StartError


@contextmanager
def hollow_copy(name: str, folder: Path) -> Iterator[Path]:
    """A temporary folder with the small files of `folder`, and weight files that are holes behind their headers."""
    from huggingface_hub import get_safetensors_metadata
    from huggingface_hub.errors import NotASafetensorsRepoError

    try:
        files = get_safetensors_metadata(name).files_metadata
    except NotASafetensorsRepoError:
        files = None
    except Exception as error:  # as in a download
        raise hub_failure(name, error) from error
    if files is None:
        yield find_model(name, "auto", lambda _: None)  # whoever opens it says what it has in their place
        return
    with TemporaryDirectory(prefix=f"{name.replace('/', '--')}-") as temporary:
        copy, shards = Path(temporary), [f"model-{number}.safetensors" for number in range(len(files))]
        try:
            for path in folder.iterdir():
                if ".safetensors" not in path.name:
                    (copy / path.name).symlink_to(path)
            for shard, file in zip(shards, files.values(), strict=True):
                _write_hollow(copy / shard, file.tensors)
            (copy / INDEX).write_text(json.dumps({"weight_map": dict(enumerate(shards))}))
        except OSError as error:
            raise StartError(f"cannot write to {copy} ({error.strerror}); set TMPDIR to another folder") from None
        yield copy


def _write_hollow(path: Path, tensors: dict[str, Any]) -> None:
    keys = "dtype", "shape", "data_offsets"
    header = json.dumps({name: {key: getattr(t, key) for key in keys} for name, t in tensors.items()}).encode()
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + max((tensor.data_offsets[1] for tensor in tensors.values()), default=0))
