"""Divides a layer's experts between the sidecar and PCIe so that both end together, by times measured while serving."""

from collections import deque
from statistics import median_low, mode
from typing import NamedTuple

import numpy as np

from kt_service._engine import Layout
from kt_service.runner.offload.size_classes import expert_bytes_of
from kt_service.runner.offload.stream import TimedEvent

READINGS = 7  # whose median counts: few enough to follow a change within a prompt
# Of the copies that run beside the sidecar, the share that is started before the routing is known. It keeps PCIe busy
# while the GPU computes on the last of a layer's experts, and while the host looks at the next routing.
BLIND_SHARE = 0.5
MIN_GAIN = 0.08  # of sharing. Streaming alone can copy whole layers, which is 5% faster than choosing experts
HANDOFF_BYTES = 8  # of copies that each value of a row displaces: it leaves in BF16, and a kernel reads it back in FP32
POPULARITY_DECAY = 0.5  # from one prompt to the next


class Recent:
    """The median of a quantity's last few readings, or 0 before the first."""

    def __init__(self, *first: float) -> None:
        self._readings = deque(first, maxlen=READINGS)
        self._spans: deque[tuple[TimedEvent, TimedEvent, int]] = deque(maxlen=READINGS)

    def note(self, reading: float) -> None:
        self._readings.append(reading)

    def note_span(self, start: TimedEvent, end: TimedEvent, items: int = 1) -> None:
        """The seconds for each item become a reading once the device has got that far."""
        self._spans.append((start, end, items))

    def median(self) -> float:
        while self._spans and self._spans[0][1].query():
            start, end, items = self._spans.popleft()
            self.note(start.elapsed_time(end) / 1e3 / items)
        return median_low(self._readings or [0.0])


class SidecarTimes(NamedTuple):
    """The sidecar's seconds for one of many experts of the model's commonest size, by its number of rows."""

    rows: list[float]
    seconds: list[float]

    def at(self, rows: np.ndarray, scale: float = 1.0) -> np.ndarray:
        """An expert of `scale` times that size takes another time to read, which is about all that one row costs."""
        seconds = np.interp(rows, [0, *self.rows], [0, *self.seconds]) * np.maximum(1, rows / self.rows[-1])
        return seconds + (scale - 1) * np.minimum(seconds, self.seconds[0])


class Pace(NamedTuple):
    """The seconds that the GPU's side has lately taken."""

    copy_alone: float  # for one expert, in a layer in which the sidecar takes no part
    copy_shared: float
    gap: float  # between two layers' experts. Only those that are fetched ahead make progress in it


def divide(sidecar: np.ndarray, fetched: int, pace: Pace, handoff: float) -> tuple[int, float]:
    """Gives how many of the first experts to copy, and the time from this layer's routing to the next one's.

    `sidecar` has its seconds for each chosen expert that was not fetched ahead, the longest first. If it takes part,
    the `handoff` of its sums holds up both sides.
    """
    alone = max(fetched * pace.copy_alone, pace.gap) + len(sidecar) * pace.copy_alone
    copies = max(fetched * pace.copy_shared, pace.gap) + np.arange(len(sidecar)) * pace.copy_shared
    periods = np.maximum(pace.gap + sidecar[::-1].cumsum()[::-1], copies) + handoff
    if len(periods) and periods[best := int(periods.argmin())] < (1 - MIN_GAIN) * alone:
        return best, float(periods[best])
    return len(sidecar), alone


class Balance:
    """What prompts have taught so far: how fast the sidecar is beside the copies, and which absent experts they choose.

    Only the leading rank consults it.
    """

    def __init__(self, times: SidecarTimes, layout: Layout) -> None:
        self.times, self._hidden, self._expert_bytes = times, layout.hidden, expert_bytes_of(layout)
        self._timed_bytes = mode(self._expert_bytes)
        self.slowdown = Recent(1.0)  # the sidecar's time, as a multiple of `times`
        self._popularity = np.zeros((layout.layers, layout.experts))
        self._period = self._planned = 0.0  # of the layer that was divided last: its time, and the sidecar's by `times`
        self._calls = self._nanoseconds = 0

    def note_sidecar(self, calls: int, nanoseconds: int) -> None:
        """Call it with the sidecar's counts before each `choose`, once the layer before has ended."""
        if self._planned and calls == self._calls + 1:  # or a decode step has come between
            self.slowdown.note((nanoseconds - self._nanoseconds) / 1e9 / self._planned)
        self._calls, self._nanoseconds = calls, nanoseconds

    def choose(
        self, layer: int, rows: np.ndarray, fetched: np.ndarray, tokens: int, pace: Pace, shares: bool
    ) -> np.ndarray:
        """Gives the experts to copy beyond those that were fetched ahead. `rows` counts each absent expert's choices.

        Unless it `shares`, the sidecar gets none.
        """
        self._popularity[layer] = POPULARITY_DECAY * self._popularity[layer] + rows / tokens
        left = rows.copy()
        left[fetched] = 0
        # A copy takes as long for any expert, and the sidecar longer for one with many rows.
        busiest = np.argsort(-left, kind="stable")[: np.count_nonzero(left)]
        size = self._expert_bytes[layer]
        seconds = self.times.at(left[busiest], size / self._timed_bytes)
        sidecar = self.slowdown.median() * seconds
        handoff = pace.copy_alone * tokens * HANDOFF_BYTES * self._hidden / size
        count, self._period = divide(sidecar if shares else sidecar + np.inf, len(fetched), pace, handoff)
        self._planned = float(seconds[count:].sum())
        return busiest[:count]

    def ahead(self, layer: int, absent: np.ndarray, pace: Pace, most: int) -> np.ndarray:
        """Gives the experts to fetch before the layer's routing is known, going by the layer before."""
        count = round((pace.gap + BLIND_SHARE * max(0, self._period - pace.gap)) / pace.copy_shared)
        return absent[np.argsort(-self._popularity[layer, absent], kind="stable")[: min(count, most)]]
