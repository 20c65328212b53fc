"""Finds an adapter's files, and reads their tensors as FP32."""

import math
import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from ml_dtypes import bfloat16, finfo

from kt_service.checkpoint.adapter.options import Options
from kt_service.checkpoint.config import refuse_dead_link
from kt_service.checkpoint.layouts import FLOATS
from kt_service.checkpoint.tensor_files import StoredTensor, read_header
from kt_service.common.errors import StartError

TURN_SECONDS = 0.001
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PICKLES = ("adapter_model.bin", "adapter_model.pt")
KT_EXPERTS, KT_MANIFEST = "fused_expert_lora.safetensors", "kt_adapter_manifest.json"
KT_OTHER_WEIGHTS = {"kt_full_experts.index.json": "fully trained experts", "lora_experts.safetensors": "added experts"}
LARGEST_CONFIG_BYTES = 32 << 20
LARGEST_VALUE = float(finfo(bfloat16).max)  # factors are served in BF16
SAVE_AGAIN = "save or download the adapter again"


class GilSharer:
    """Shares the GIL with the serving thread. Call it all through a long stretch of Python, which then naps in turns.

    A step gives up the GIL in each of its calls to torch, and would wait 5 ms every time to get it back from a thread
    that never sleeps.
    """

    def __init__(self) -> None:
        self._turn_ends = time.monotonic() + TURN_SECONDS

    def __call__(self) -> None:
        if time.monotonic() > self._turn_ends:
            time.sleep(TURN_SECONDS)
            self._turn_ends = time.monotonic() + TURN_SECONDS


class AdapterFolder:
    def __init__(self, path: Path, share_gil: GilSharer) -> None:
        self.path = path = Path(os.path.expanduser(path))
        _require_folder(path)
        if not is_there(path / CONFIG):
            raise StartError(f"{path} has no {CONFIG}; give {_likely_folder(path)}")
        if (path / CONFIG).stat().st_size > LARGEST_CONFIG_BYTES:
            raise StartError(f"{path / CONFIG} is too large to be a config; {SAVE_AGAIN}")
        self.options = Options(path / CONFIG)
        self._stamps = {file: _stamp(file) for file in _weight_files(path)}
        self.tensors = [t for file in self._stamps for t in read_header(file, SAVE_AGAIN, share_gil)[0].values()]

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Raises if the files change meanwhile: a trainer may save its next checkpoint over this one."""
        try:
            yield
        finally:
            for file, stamp in self._stamps.items():
                if _stamp(file) != stamp:
                    raise StartError(f"{file} changed while it was being read; load it again once it is written")


def require_floats(tensor: StoredTensor) -> None:
    if tensor.dtype not in FLOATS:
        raise StartError(f"{tensor} is {tensor.dtype}, which is not supported; save it as {', '.join(FLOATS)}")


def read_floats(tensor: StoredTensor, rows: range | None = None) -> np.ndarray:
    rows, width = rows or range(tensor.shape[0]), math.prod(tensor.shape[1:])
    values = tensor.read_cast(np.empty(len(rows) * width, np.float32), rows.start * width)
    if not -LARGEST_VALUE <= values.min() <= values.max() <= LARGEST_VALUE:
        raise StartError(f"{tensor} has a NaN or infinite value; use a checkpoint from before the training diverged")
    return values.reshape(len(rows), *tensor.shape[1:])


def _require_folder(path: Path) -> None:
    try:
        mode = path.stat().st_mode
    except (FileNotFoundError, NotADirectoryError):
        raise StartError(
            f"there is no folder {path} on the server; give the adapter's folder, "
            "after `hf download NAME --local-dir FOLDER` if it is on the hub"
        ) from None
    except ValueError:
        raise StartError(f"{path} is not a valid path; give the adapter's folder") from None
    if not stat.S_ISDIR(mode):
        raise StartError(f"{path} is not a folder; give the folder that holds {CONFIG}")


def _likely_folder(path: Path) -> str:
    """A trainer's output has a folder for each checkpoint."""
    inner = max(path.glob(f"*/{CONFIG}"), key=lambda config: (len(str(config)), config), default=None)
    return "the folder that PEFT's save_pretrained wrote" + (f", such as {inner.parent}" if inner else "")


def _weight_files(path: Path) -> list[Path]:
    for name, content in KT_OTHER_WEIGHTS.items():
        if is_there(path / name):
            raise StartError(f"{path / name} holds {content}, which are not LoRA; train without them")
    files = [path / name for name in (WEIGHTS, KT_EXPERTS) if is_there(path / name)]
    if path / WEIGHTS not in files and (pickles := [name for name in PICKLES if is_there(path / name)]):
        raise StartError(
            f"{path / pickles[0]} is a pickle, which is never loaded because it can run code; "
            "if you trust it, load it with PEFT and save it with safe_serialization=True"
        )
    needed = (WEIGHTS, KT_EXPERTS) if is_there(path / KT_MANIFEST) else () if files else (WEIGHTS,)
    if missing := [name for name in needed if path / name not in files]:
        raise StartError(f"{path} lacks {missing[0]}; copy the adapter's whole folder")
    return files


def is_there(path: Path) -> bool:
    """Opening a pipe would wait for ever, and reading a device might never end."""
    refuse_dead_link(path)
    if path.exists() and not path.is_file():
        raise StartError(f"{path} is not a regular file; {SAVE_AGAIN}")
    return path.exists()


def _stamp(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
