"""Carries the loaded adapters from one runner to the next."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection, Iterable

from kt_service.common.errors import RequestError, StartError
from kt_service.server.supervision.kept_adapter import KeptAdapter

logger = logging.getLogger(__name__)

Loader = Callable[[str, str], Awaitable[None]]  # has the runner load, under a name, from a folder


class AdapterKeeper:
    """`first` has the folders, by name, of those that the first runner loads by itself."""

    def __init__(self, first: dict[str, str]) -> None:
        self.known_names = set(first)  # also of those that are gone, are still loading, or could not be loaded
        self._kept = {name: KeptAdapter(folder) for name, folder in first.items()}
        self._loads: set[asyncio.Task[None]] = set()

    async def secure_first(self) -> None:
        for adapter in self._kept.values():
            await asyncio.to_thread(adapter.secure)

    async def load(self, name: str, folder: str, loader: Loader) -> None:
        """Like unloading, this runs to its end even if the caller stops waiting."""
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
        """Takes the names in two reports of one runner."""
        for name in set(before).difference(now):
            self._kept.pop(name, None)

    def folders(self, names: Iterable[str]) -> dict[str, str]:
        """Those that they first came from. One whose load is just ending is left out until it is kept."""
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
