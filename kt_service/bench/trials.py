"""Times requests in an engine core of the benchmark's own: in rounds, or beside a request that keeps decoding."""

import random
import statistics
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING

from kt_service.bench.report import positive
from kt_service.checkpoint.adapter.adapter import Adapter
from kt_service.common.errors import RequestError, ServiceError, StartError
from kt_service.common.records import EngineOutput, Request, RunnerInfo, SamplingParams
from kt_service.common.settings import Settings
from kt_service.sidecar.process import start_sidecar

if TYPE_CHECKING:
    from kt_service.bench.hooks import ChooseExperts
    from kt_service.runner.core.engine_core import EngineCore
    from kt_service.runner.offload.resident import Reading

REQUEST = Request("stream", [0], SamplingParams(max_tokens=64, ignore_eos=True, seed=0))
USUAL_STEPS = 9
LORA_RANK = 16


@contextmanager
def trial_core(settings: Settings, folder: Path, routing: "ChooseExperts | None" = None) -> Iterator["EngineCore"]:
    """A core with its own sidecar, which computes every prompt in full."""
    settings = replace(settings, disable_radix_cache=True)
    with (
        start_sidecar(settings, folder) as sidecar,
        sidecar.blamed(),
        core_beside(sidecar.address, settings, folder, routing) as core,
    ):
        yield core


@contextmanager
def core_beside(
    address: str, settings: Settings, folder: Path, routing: "ChooseExperts | None" = None
) -> Iterator["EngineCore"]:
    """It leaves the model's routing profile alone.

    Random text accepts no draft, so it has only a drafter that the settings name.
    """
    from kt_service.bench.hooks import reroute  # these import torch, which some benchmarks do without
    from kt_service.runner.core.engine_core import start_core

    if routing and settings.tp_size > 1:
        raise StartError("made-up routing works on one rank only; drop --tp-size")
    drafter = "none" if settings.speculative_algorithm == "auto" else settings.speculative_algorithm
    settings = replace(settings, speculative_algorithm=drafter)
    with closing(start_core(settings, folder, address, keeps_profile=False)) as core:
        if routing:
            reroute(core.runner, routing)
        yield core


@dataclass(frozen=True)
class Round:
    prefill_seconds: float  # until every request has its first token
    streamed_bytes: int
    step_seconds: float  # of decoding one token for each request, as are the next three
    engine_seconds: float
    expert_reads: float  # by the sidecar
    engine_bytes: float
    hit_rate: float  # of the decode steps' choices
    resident_bytes: int  # on all ranks, at the end
    tokens_per_step: float = 1.0  # of each request


def check_room(info: RunnerInfo, batch: int, prompt_tokens: int, output_tokens: int) -> None:
    length = prompt_tokens + output_tokens + 2
    if length > info.context_length or batch * length > info.cache_tokens:
        raise StartError(
            f"{batch} requests of {length} tokens do not fit a context of {info.context_length} and a cache of "
            f"{info.cache_tokens}; use fewer tokens, or raise --context-length and --max-total-tokens"
        )


def checked_step(core: "EngineCore") -> list[EngineOutput]:
    outputs = core.step()
    if error := next((output.error for output in outputs if output.error), None):
        raise ServiceError(error)
    return outputs


def drain(core: "EngineCore", ids: Iterable[str]) -> None:
    for id in ids:
        core.abort(id)
    while not core.idle:
        core.step()


def time_round(
    core: "EngineCore", batch: int, prompt_tokens: int, output_tokens: int, seed: int, adapters: Sequence[str] = ()
) -> Round:
    """The requests take the adapters in turn."""
    from kt_service.runner.offload.size_classes import expert_bytes_of  # imports torch

    rng = random.Random(seed)
    names = [str(i) for i in range(batch)]
    for name, adapter in zip(names, cycle(adapters or [None]), strict=False):
        # Sampled, not greedy: a repeating token would keep choosing the same experts.
        params = SamplingParams(max_tokens=None, ignore_eos=True, seed=rng.getrandbits(32))
        core.add(Request(name, rng.choices(range(core.info.vocab_size), k=prompt_tokens), params, adapter))

    def step() -> dict[str, int]:
        outputs = checked_step(core)
        if not outputs and core.idle:
            raise StartError("the requests ran out of context; raise --context-length")
        return {output.id: len(output.token_ids) for output in outputs}

    streamed = core.runner.executors.streamed_bytes
    start, in_prefill = time.perf_counter(), set(names)
    while in_prefill:
        in_prefill -= step().keys()
    prefill_seconds = time.perf_counter() - start

    streamed = core.runner.executors.streamed_bytes - streamed
    first_reading = _read_cache(core)
    while not step():  # so that the clock starts between two decode steps, even where steps overlap
        pass
    steps, left, last_reading = [], batch * output_tokens, None
    before, start = core.experts.stats(), time.perf_counter()
    while left > 0:
        if left <= batch * (1 + core.runner.cache_size.drafts):
            last_reading = _read_cache(core)  # where steps overlap, the last timed one is queued by now
        steps.append(step())
        left -= sum(steps[-1].values())
    after, seconds = core.experts.stats(), time.perf_counter() - start
    if any(len(tokens) != batch for tokens in steps):
        raise StartError("the requests did not all decode together; raise --context-length and --max-total-tokens")
    each = output_tokens - left / batch
    drain(core, names)
    core.runner.stream.synchronize()
    hit_rate, resident = 0.0, 0
    if first_reading and last_reading:
        hit_rate = (last_reading.hits - first_reading.hits) / max(1, last_reading.choices - first_reading.choices)
        resident = int(last_reading.held.sum(1) @ expert_bytes_of(core.experts.layout))

    counters = "nanoseconds", "expert_reads", "bytes_read"
    nanoseconds, reads, size = ((after[name] - before[name]) / each for name in counters)
    engine = nanoseconds / 1e9, reads, size
    return Round(prefill_seconds, streamed, seconds / each, *engine, hit_rate, resident, each / len(steps))


def _read_cache(core: "EngineCore") -> "Reading | None":
    import torch

    resident = core.runner.executors.resident
    with torch.inference_mode():
        return resident.reading() if resident else None


class RunningRequest:
    """Keeps decoding while something else is timed, and notes how long it waits for each token."""

    def __init__(self, core: "EngineCore") -> None:
        self._core, self._last = core, time.perf_counter()
        self._gaps: list[float] = []
        self._ended: set[str] = set()
        core.add(REQUEST)
        self.decode_until(lambda: len(self._gaps) >= USUAL_STEPS)
        self.usual_gap = statistics.median(self._gaps)
        self._gaps.clear()

    def decode_until(self, is_done: Callable[[], bool]) -> None:
        while not is_done():
            for output in checked_step(self._core):
                if output.id == REQUEST.id:
                    before, self._last = self._last, time.perf_counter()
                    self._gaps.append(self._last - before)
                    if output.finish_reason:
                        self._core.add(REQUEST)
                elif output.finish_reason:
                    self._ended.add(output.id)

    def time_first_token(self, prompt: list[int], adapter: str | None = None) -> float:
        start = time.perf_counter()
        self._core.add(Request("first", prompt, SamplingParams(max_tokens=1), adapter))
        self.decode_until(lambda: "first" in self._ended)
        return time.perf_counter() - start

    def stop(self) -> float:
        """Ends after one more token, and gives the longest gap."""
        count = len(self._gaps)
        self.decode_until(lambda: len(self._gaps) > count)
        drain(self._core, [REQUEST.id])
        return max(self._gaps)


@dataclass(frozen=True)
class LoadTimes:
    seconds: float
    stall_seconds: float  # the stream's longest wait for a token, beyond its usual one


def add_adapter_arguments(parser: ArgumentParser, purpose: str) -> None:
    parser.add_argument("--adapters", type=positive, metavar="N", help=purpose)
    parser.add_argument("--lora-rank", type=positive, metavar="R", help=f"their rank (default: {LORA_RANK})")


def lora_rank(args: Namespace) -> int:
    if args.lora_rank and not args.adapters:
        raise StartError("--lora-rank is that of --adapters; add --adapters N, or drop it")
    return args.lora_rank or LORA_RANK


def time_load(core: "EngineCore", name: str, adapter: Adapter) -> LoadTimes:
    """The stall covers the adapter's first token too, for which it gets a slot."""
    stream, start = RunningRequest(core), time.perf_counter()
    try:
        loading = core.load_adapter(name, adapter)
        stream.decode_until(loading.done)
        loading.result()
    except RequestError as error:
        raise StartError(f"--adapters: {error.problem}") from None
    seconds = time.perf_counter() - start
    stream.time_first_token([0], name)
    return LoadTimes(seconds, max(0.0, stream.stop() - stream.usual_gap))
