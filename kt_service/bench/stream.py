"""A request that keeps decoding while something else is timed, and notes how long it waits for each token."""

import statistics
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from kt_service.bench.rounds import checked_step, drain
from kt_service.common.records import Request, SamplingParams

if TYPE_CHECKING:
    from kt_service.runner.core.engine_core import EngineCore

REQUEST = Request("stream", [0], SamplingParams(max_tokens=64, ignore_eos=True, seed=0))
USUAL_STEPS = 9


class Stream:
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
        """After one more token. Gives the longest gap."""
        count = len(self._gaps)
        self.decode_until(lambda: len(self._gaps) > count)
        drain(self._core, [REQUEST.id])
        return max(self._gaps)
