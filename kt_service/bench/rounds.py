"""Times one round of requests through a step loop: their prefill, then some decode steps."""

import random
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import TYPE_CHECKING

from kt_service.common.errors import ServiceError, StartError
from kt_service.common.records import EngineOutput, Request, RunnerInfo, SamplingParams

if TYPE_CHECKING:
    from kt_service.runner.core.engine_core import EngineCore


@dataclass(frozen=True)
class Round:
    prefill_seconds: float  # until every request has its first token
    streamed_experts: int
    step_seconds: float  # of one decode step, as are the next two
    engine_seconds: float
    expert_reads: float  # by the sidecar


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
    rng = random.Random(seed)
    names = [str(i) for i in range(batch)]
    for name, adapter in zip(names, cycle(adapters or [None]), strict=False):
        # Sampled, not greedy: a repeating token would keep choosing the same experts.
        params = SamplingParams(max_tokens=None, ignore_eos=True, seed=rng.getrandbits(32))
        core.add(Request(name, rng.choices(range(core.info.vocab_size), k=prompt_tokens), params, adapter))

    def step() -> set[str]:
        outputs = checked_step(core)
        if not outputs and core.idle:
            raise StartError("the requests ran out of context; raise --context-length")
        return {output.id for output in outputs}

    streamed = core.runner.executors.streamed_experts
    start, in_prefill = time.perf_counter(), set(names)
    while in_prefill:
        in_prefill -= step()
    prefill_seconds = time.perf_counter() - start

    streamed = core.runner.executors.streamed_experts - streamed
    while not step():  # so that the clock starts between two decode steps, even where steps overlap
        pass
    before, start = core.experts.stats(), time.perf_counter()
    tokens = sum(len(step()) for _ in range(output_tokens))
    after, step_seconds = core.experts.stats(), (time.perf_counter() - start) / output_tokens
    if tokens != batch * output_tokens:
        raise StartError("the requests did not all decode together; raise --context-length and --max-total-tokens")
    drain(core, names)

    nanoseconds, reads = ((after[name] - before[name]) / output_tokens for name in ("nanoseconds", "expert_reads"))
    return Round(prefill_seconds, streamed, step_seconds, nanoseconds / 1e9, reads)
