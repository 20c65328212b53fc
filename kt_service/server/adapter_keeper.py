"""Keeps adapters as they were loaded, for the next runner. By then their folders may be gone, or hold later ones."""

import asyncio
import logging
import os
import shutil
import stat
import tempfile
import weakref
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress

from kt_service.checkpoint.adapter.folder import CONFIG, KT_EXPERTS, WEIGHTS
from kt_service.checkpoint.folders import linked_folder
from kt_service.common.errors import RequestError, StartError
from kt_service.common.memory_file import shared_path
from kt_service.text.templates.sources import checked_adapter_template

logger = logging.getLogger(__name__)

Loader = Callable[[str, str], Awaitable[None]]  # has the runner load, under a name, from a folder

SPARE_BYTES = 1 << 30  # that copies leave free on their disk


class AdapterKeeper:
    """Carries adapters from one runner to the next. The first runner itself loads `first`: folders, by name."""

    def __init__(self, first: dict[str, str]) -> None:
        self.known_names = set(first)  # also of those that are gone, are still loading, or could not be loaded
        self._kept = {name: KeptAdapter(folder) for name, folder in first.items()}
        self._loads: set[asyncio.Task[None]] = set()

    async def secure_first(self) -> None:
        for adapter in self._kept.values():
            await asyncio.to_thread(adapter.secure)

    async def load(self, name: str, folder: str, loader: Loader) -> None:
        """Loads an adapter and keeps it. This runs to its end even if the caller stops waiting."""
        self.known_names.add(name)
        self._loads.add(load := asyncio.create_task(self._load_and_keep(name, folder, loader)))
        load.add_done_callback(self._loads.remove)
        load.add_done_callback(lambda _: load.cancelled() or load.exception())  # which nobody may be left to take
        await asyncio.shield(load)

    async def restore(self, loader: Loader) -> None:
        for name, adapter in list(self._kept.items()):
            try:
                with adapter.as_folder() as folder:
                    await loader(name, folder)
            except (RequestError, OSError) as error:
                del self._kept[name]
                logger.warning(f"adapter {name!r} is no longer loaded ({error}); load it again")

    def follow(self, before: Collection[str], now: Collection[str]) -> None:
        """Forgets the adapters that a runner has unloaded between two of its reports."""
        for name in set(before).difference(now):
            self._kept.pop(name, None)

    def folders(self, names: Iterable[str]) -> dict[str, str]:
        """The folders that these adapters came from. One whose load is just ending is left out until it is kept."""
        return {name: adapter.folder for name in names if (adapter := self._kept.get(name))}

    def template_of(self, name: str) -> str | None:
        adapter = self._kept.get(name)
        return adapter.template if adapter else None

    async def _load_and_keep(self, name: str, folder: str, loader: Loader) -> None:
        try:
            adapter = await asyncio.to_thread(KeptAdapter, folder)
        except StartError as error:
            raise RequestError("lora_path", str(error)) from None
        await loader(name, folder)
        self._kept[name] = adapter
        await asyncio.to_thread(adapter.secure)


class KeptAdapter:
    """Holds an adapter's files in nameless copies. Make it before the load, and call `secure` after."""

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
