"""Keeps an adapter as it was loaded, for the next runner. By then its folder may be gone, or hold a later one."""

import logging
import os
import shutil
import stat
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from kt_service.checkpoint.adapter.folder import CONFIG, KT_EXPERTS, WEIGHTS
from kt_service.checkpoint.kept_model import linked_folder
from kt_service.common.errors import RequestError
from kt_service.common.memory_file import shared_path
from kt_service.text.tokenizer.template_files import checked_adapter_template

logger = logging.getLogger(__name__)

SPARE_BYTES = 1 << 30  # that copies leave free on their disk


class KeptAdapter:
    """Make it before the load, and call `secure` after. Its files have no names, so they go with this process."""

    def __init__(self, folder: str) -> None:
        self.folder, self.template = folder, checked_adapter_template(folder)
        self._files: dict[str, _File] = {}
        self._is_as_loaded = True
        for name in (CONFIG, WEIGHTS, KT_EXPERTS):
            with suppress(OSError, ValueError):  # the runner says what is wrong with a folder
                if stat.S_ISREG(os.stat(self._path(name)).st_mode):
                    self._files[name] = _File(os.open(self._path(name), os.O_RDONLY | os.O_NONBLOCK))

    def secure(self) -> None:
        """Copies the files. Without room for that, the originals stay open, and serve unless they are overwritten."""
        originals = self._files
        self._is_as_loaded = not any(file.is_replaced_at(self._path(name)) for name, file in originals.items())
        try:
            copies = {name: file.copy() for name, file in originals.items()}
        except OSError as error:
            logger.warning(
                f"cannot keep a copy of the adapter in {self.folder!r} ({error}), so a restart drops it if its files "
                "are overwritten; set TMPDIR to a folder with room"
            )
        else:
            if not any(file.has_changed for file in originals.values()):
                self._files = copies

    @contextmanager
    def as_folder(self) -> Iterator[str]:
        files = self._files
        if not self._is_as_loaded or any(file.has_changed for file in files.values()):
            raise RequestError("lora_path", f"the files in {self.folder!r} have changed since they were loaded")
        with linked_folder({name: shared_path(file.descriptor) for name, file in files.items()}) as folder:
            yield str(folder)

    def _path(self, name: str) -> str:
        return os.path.join(os.path.expanduser(self.folder), name)


class _File:
    def __init__(self, descriptor: int) -> None:
        self.descriptor, self._status = descriptor, os.fstat(descriptor)
        weakref.finalize(self, os.close, descriptor)

    @property
    def has_changed(self) -> bool:
        now = os.fstat(self.descriptor)
        return (now.st_size, now.st_mtime_ns) != (self._status.st_size, self._status.st_mtime_ns)

    def is_replaced_at(self, path: str) -> bool:
        with suppress(OSError):
            return not os.path.samestat(os.stat(path), self._status)
        return False

    def copy(self) -> "_File":
        if self._status.st_size + SPARE_BYTES > shutil.disk_usage(tempfile.gettempdir()).free:
            raise OSError(f"{tempfile.gettempdir()} is nearly full")
        with tempfile.TemporaryFile(buffering=0) as copy:
            done = 0
            while sent := os.sendfile(copy.fileno(), self.descriptor, done, self._status.st_size - done):
                done += sent
            return _File(os.dup(copy.fileno()))
