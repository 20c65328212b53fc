"""The model behind the routes: starts it, and offers it while its processes are up."""

import asyncio
import gc
import sys
from collections.abc import Callable
from contextlib import suppress

from kt_service.checkpoint import find_model
from kt_service.checkpoint.config import read_json
from kt_service.checkpoint.kept_model import keep_model
from kt_service.common.errors import StartError
from kt_service.common.records import RunnerInfo
from kt_service.common.settings import DEFAULT_NAME, ServerSettings, Settings
from kt_service.server.model import ServedModel
from kt_service.server.planning import plan_start
from kt_service.server.supervision.metrics import Metrics
from kt_service.server.supervision.runner_link import SHUTTING_DOWN, RunnerLink, UnavailableError
from kt_service.server.supervision.supervisor import Supervisor
from kt_service.sidecar.process import start_sidecar
from kt_service.text.admission import Admission
from kt_service.text.chat.chat_format import ChatFormat, choose_chat_format
from kt_service.text.defaults import sampling_defaults
from kt_service.text.tokenizer.served import served_tokenizer
from kt_service.text.tokenizer.tokenizer import Tokenizer


class Backend:
    def __init__(self, settings: Settings, server_settings: ServerSettings) -> None:
        self.settings, self.server_settings = settings, server_settings
        self.metrics = Metrics()
        self.dram_rate: float | None = None  # bytes a second, if the start measured it
        self._model: ServedModel | None = None
        self._latest: ServedModel | None = None  # it stays through a restart
        self._absence = "the model is still loading; try again when /health answers 200"

    def model(self) -> ServedModel:
        if self._model is None:
            raise UnavailableError(self._absence)
        return self._model

    @property
    def pids(self) -> dict[str, int]:
        """Of the runner and the sidecar, while there is a model."""
        return self._supervisor.pids

    async def run(self, on_ready: Callable[[ServedModel], None]) -> None:
        """Serves until cancelled, or raises the reason why it cannot. Either way, open requests get an error."""
        reason = SHUTTING_DOWN
        try:
            await self._supervise(on_ready)
        except Exception as error:
            reason = str(error)
            raise
        finally:
            self._withdraw(reason)
            if self._latest:
                self._latest.admission.close()

    async def drain(self) -> None:
        """Refuses new requests, and returns when the open ones have their answers."""
        if self._model:
            await self._model.link.drain()

    async def _supervise(self, on_ready: Callable[[ServedModel], None]) -> None:
        settings, flags = self.settings, self.server_settings
        names = flags.served_model_name or [settings.model]
        if taken := settings.adapters.keys() & {*names, DEFAULT_NAME}:
            raise StartError(f"{taken.pop()!r} means the base model; rename that adapter with --lora-paths NAME=FOLDER")
        tokenizer, chat_format = await asyncio.to_thread(self._load_text)
        folder, self.dram_rate = await asyncio.to_thread(plan_start, settings)
        config, defaults = read_json(folder / "config.json"), sampling_defaults(folder)

        def offer(info: RunnerInfo, link: RunnerLink) -> None:
            before, ends = self._latest, kept.config.eos_token_ids
            if before and before.info != info:  # a new runner may have found more memory, or less
                before.admission.close()
            admission = before.admission if before and before.info == info else Admission(tokenizer, info)
            self._model = self._latest = ServedModel(
                names[0], ends, config, defaults, flags, info, admission, chat_format, link, settings.default_adapter
            )
            if before:
                with suppress(OSError):  # the reader of our output may be gone
                    print("Serving again", file=sys.stderr, flush=True)
            else:
                gc.freeze()  # or each full collection stops every stream to walk all that was imported
                on_ready(self._model)

        with keep_model(settings, folder) as kept, await asyncio.to_thread(start_sidecar, settings, folder) as sidecar:
            patience = flags.watchdog_timeout
            self._supervisor = Supervisor(settings, kept, sidecar, self.metrics, patience, offer, self._withdraw)
            await self._supervisor.run()

    def _withdraw(self, reason: str) -> None:
        self._model, self._absence = None, reason

    def _load_text(self) -> tuple[Tokenizer | None, ChatFormat]:
        """Needs no weights, so that a fault here ends the start before they are downloaded."""
        flags, folder = self.server_settings, find_model(self.settings.model, "dummy")
        tokenizer = served_tokenizer(self.settings, folder)
        return tokenizer, choose_chat_format(tokenizer, folder, flags.tool_call_parser, flags.reasoning_parser)
