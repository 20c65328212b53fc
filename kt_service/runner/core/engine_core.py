"""The step loop that joins the scheduler and the runner: token ids in, token ids out."""

import logging
import math
import time
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from kt_service.checkpoint.adapter.startup import check_first_adapters
from kt_service.checkpoint.kept_model import KeptModel, keep_model
from kt_service.common.errors import QueueFullError, RequestError, ServiceError
from kt_service.common.records import CoreStats, EngineOutput, Request, RunnerInfo
from kt_service.common.settings import Settings
from kt_service.runner.core.lora_registry import AdapterSource, LoRARegistry, load_first_adapters
from kt_service.runner.core.stepping import Stepper
from kt_service.runner.offload.dispatch import Reroute
from kt_service.runner.scheduler.lora_slots import LoRASlotPool
from kt_service.runner.scheduler.scheduler import Scheduler
from kt_service.runner.scheduler.sequence import Sequence
from kt_service.runner.weight_updates.updater import Updater
from kt_service.runner.worker.logits_processor import LogitsProcessor
from kt_service.runner.worker.meter import Meter
from kt_service.runner.worker.start import start_runner
from kt_service.text.grammar.matchers import Matchers

logger = logging.getLogger(__name__)

NAP_SECONDS = 0.002  # of a step that can only wait for an adapter, a grammar or new weights
ENGINE_STATS_SECONDS = 1.0  # while requests run, the sidecar is asked for its counts this often at most
FP32_BYTES = 4


class EngineCore:
    """Loads the model and attaches to the sidecar at `address`. One thread at a time may use it."""

    def __init__(
        self,
        settings: Settings,
        model: Path | KeptModel,
        address: str,
        reroute: Reroute | None = None,
        keeps_profile: bool = True,
        loads_adapters: bool = True,
    ) -> None:
        # After a restart the memory is planned as before, but the front end knows which adapters are loaded by now.
        first = settings if loads_adapters else replace(settings, lora_paths=None, kt_expert_lora_path=None)
        with ExitStack() as held:
            kept = model if isinstance(model, KeptModel) else held.enter_context(keep_model(settings, model))
            checkpoint = kept.open()
            check_first_adapters(first, checkpoint)
            runner, info = start_runner(settings, kept, checkpoint, address, reroute, keeps_profile)
            self.runner, self.info, self._held = runner, info, held.pop_all()
        self.experts = runner.experts
        self._eos_token_ids, self._most_queued = checkpoint.config.eos_token_ids, settings.max_queued_requests
        is_thrifty = info.device == "cpu" and settings.max_total_tokens is None
        seats = LoRASlotPool(runner.adapter_slots, runner.set_slot)
        self.scheduler = Scheduler(runner.cache_groups, runner.plan.cache, seats, is_thrifty)
        self.meter = Meter(runner.executors, checkpoint.config, info.device)
        self._stepper = Stepper(self.scheduler, runner, self._eos_token_ids, self.meter)
        self._registry = LoRARegistry(runner, self.scheduler.forget)
        self._engine_counts, self._engine_asked_at = {"expert_reads": 0, "nanoseconds": 0}, -math.inf
        self._known_leaks: list[str] = []
        self._matchers = Matchers(settings, kept.address, info.vocab_size)
        self.weights = Updater(kept, runner.weights, self.experts, self.scheduler, lambda: self._stepper.is_busy)
        try:
            self.weights.catch_up()
            load_first_adapters(first, self._registry)
        except BaseException:
            self.close()
            raise

    @property
    def idle(self) -> bool:
        return self.scheduler.idle and not (self._stepper.is_busy or self._registry.is_busy or self.weights.is_busy)

    @property
    def adapters(self) -> dict[str, str]:
        """The folders of those that take requests, by name."""
        return self._registry.paths

    def add(self, request: Request) -> None:
        """Queues a request. Its output ends where the context does, even if `max_tokens` allows more."""
        if self.weights.fault:
            raise ServiceError(self.weights.fault)
        if request.id in self.scheduler:
            raise RequestError("id", f"{request.id!r} is in use by an unfinished request; choose another")
        check_prompt(request, self.info, self.runner.takes_embeds)
        adapter = None if request.adapter is None else self._registry.find(request.adapter)
        if self.scheduler.queued >= self._most_queued:
            raise QueueFullError(f"the queue is full (--max-queued-requests {self._most_queued}); try again later")
        sequence = Sequence(request, self.info.context_length, adapter)
        sequence.logits_processor = LogitsProcessor.of(request, self._eos_token_ids, self._matchers.open)
        self.scheduler.add(sequence)

    def abort(self, id: str) -> None:
        self.scheduler.remove(id)
        self._check_for_leaks()

    def drop_requests(self) -> None:
        """After SidecarLostError. Adapters stay, and so does what sound steps have put in the prefix cache."""
        self._stepper.close()
        self.scheduler.drop_all()
        self.meter.interrupt()

    def reattach(self, address: str) -> None:
        """Goes on with a new sidecar on the same arena."""
        self.drop_requests()
        self.experts.reattach(address)

    def load_adapter(self, name: str, source: AdapterSource) -> Future[None]:
        """This future and `unload_adapter`'s end inside a later `step`, with a RequestError if they fail."""
        return self._registry.load(name, source)

    def unload_adapter(self, name: str) -> Future[None]:
        return self._registry.unload(name)

    def step(self) -> list[EngineOutput]:
        """Computes one batch, or one layer of a long prefill. With a GPU, the updates are those of the batch before."""
        updates = self._stepper.step()
        for update in updates or ():
            update.weight_version = self.weights.version
        self._registry.poll()
        self.weights.poll()
        if updates is None and not self.idle:
            self.meter.interrupt()
            time.sleep(NAP_SECONDS)
        self._check_for_leaks()
        return updates or []

    def flush_cache(self) -> bool:
        return self.scheduler.flush()

    def stats(self) -> CoreStats:
        if self.idle or time.monotonic() - self._engine_asked_at > ENGINE_STATS_SECONDS:
            with suppress(ServiceError):  # the next step says so
                self._engine_counts = self.experts.stats()
            self._engine_asked_at = time.monotonic()
        choices = self.runner.executors.choices
        return replace(
            self.scheduler.stats(),
            weight_version=self.weights.version,
            model_path=self.weights.model_path,
            is_paused=self.weights.is_paused,
            weights_fault=self.weights.fault,
            expert_choices=choices.total,
            resident_hits=choices.resident,
            engine_bytes=self._engine_counts["expert_reads"] * self.experts.arena.layout.expert_bytes,
            engine_seconds=self._engine_counts["nanoseconds"] / 1e9,
            **self.meter.counts(),
        )

    def leaks(self) -> list[str]:
        """The pages and counts that nobody owns. It can tell only while the loop is idle."""
        return self.scheduler.leaks() + self._registry.leaks() if self.idle else []

    def close(self) -> None:
        self._stepper.close()
        self._registry.close()
        self.weights.close()
        self._matchers.close()
        self.runner.close()
        self._held.close()

    def _check_for_leaks(self) -> None:
        if (leaks := self.leaks()) and leaks != self._known_leaks:
            self._known_leaks = leaks
            logger.warning(
                f"the scheduler has lost track of {', '.join(leaks)}; this is a bug, and a restart frees them"
            )


def check_prompt(request: Request, info: RunnerInfo, takes_embeds: bool) -> None:
    prompt, context, vocabulary = request.prompt_ids, info.context_length, info.vocab_size
    if not prompt:
        raise RequestError("prompt", "is empty; give at least one token")
    longest = context if request.params.max_tokens == 0 else context - 1
    if len(prompt) > longest:
        raise RequestError(
            "prompt", f"has {len(prompt)} tokens, and the context of {context} allows {longest}; shorten it"
        )
    for token in (min(prompt), max(prompt)):
        if not 0 <= token < vocabulary:
            raise RequestError("prompt", f"token id {token} is outside the vocabulary of 0 to {vocabulary - 1}")
    if request.embeds is not None:
        if not takes_embeds:
            raise RequestError("input_embeds", "this model needs token ids in its layers; give text or token ids")
        if len(request.embeds) != len(prompt) * info.hidden_size * FP32_BYTES:
            raise RequestError("input_embeds", f"must have {info.hidden_size} numbers for each of {len(prompt)} tokens")
