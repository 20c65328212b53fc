"""Chooses between the sidecar, streaming and both for a prompt, from times measured on this machine."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np
import torch

from kt_service.runner.offload.dispatch import Dispatch
from kt_service.runner.offload.stream import Stream

FEWEST_ROWS = 16
CLEAR_LEAD = 4  # once streaming is this many times as fast, the sidecar is timed no further
MIN_GAIN = 0.03  # of sharing; less may be noise


class Switch(Protocol):
    @property
    def point(self) -> int | None:
        """The fewest rows from which streaming beats the sidecar, if it ever does."""

    def streamed_share(self, rows: int) -> float: ...


@dataclass(frozen=True)
class Threshold:
    point: int | None

    def streamed_share(self, rows: int) -> float:
        return float(self.point is not None and rows >= self.point)


class Timing(NamedTuple):
    """Seconds for one layer."""

    rows: int
    sidecar: float
    streamed: float
    shared: float


class MeasuredSwitch:
    def __init__(self, timings: list[Timing], most_rows: int) -> None:
        """Past the last timing, the sidecar's time grows with the rows, and the copies take as long as before."""
        self.timings = timings
        rows, last = np.arange(most_rows + 1), timings[-1]
        timed_rows, *columns = zip(*timings, strict=True)
        sidecar, streamed, shared = (np.interp(rows, timed_rows, column) for column in columns)
        sidecar *= np.maximum(1, rows / last.rows)

        streaming_loses = (sidecar <= streamed) | (rows < timings[0].rows)
        self.point = None if streaming_loses[-1] else int(rows[streaming_loses][-1]) + 1
        self._shares = (rows >= (self.point or len(rows))).astype(float)
        sharing_wins = (shared < (1 - MIN_GAIN) * np.minimum(sidecar, streamed)) & (rows <= last.rows)
        sharing_wins[: timings[0].rows] = False
        self._shares[sharing_wins] = (sidecar / (sidecar + streamed))[sharing_wins]  # both sides end together

    def streamed_share(self, rows: int) -> float:
        return float(self._shares[rows])


def measure(dispatch: Dispatch, queue: Stream, mailbox_rows: int) -> list[Timing]:
    """On random rows and uniform routing. Every path meets the same layers, whose resident shares may differ.

    All ranks stream at once, as they will, and the slowest counts.
    """
    assert dispatch.gpu
    grouped, group = dispatch.gpu.grouped, dispatch.gpu.group
    layout = grouped.layout
    layers = layout.layers // 3, 2 * layout.layers // 3  # in turn, so that weights come from DRAM
    generator = torch.Generator(queue.device).manual_seed(0)

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.float32, device=queue.device, generator=generator)

    def seconds(layer: int, rows: int, share: float) -> float:
        experts = replace(dispatch, streamed_share=share, may_fetch_ahead=False)
        weights, ids = random(rows, layout.experts).topk(grouped.top_k)
        inputs = random(rows, layout.hidden).bfloat16(), ids.int(), weights
        queue.mark().synchronize()
        start = time.perf_counter()
        dispatch.link.begin_step()
        experts.submit(layer, *inputs)
        experts.wait()
        queue.mark().synchronize()
        dispatch.link.end_step()
        return float(max(group.gather(time.perf_counter() - start)))

    return climb(lambda rows, share: min(seconds(layer, rows, share) for layer in layers), mailbox_rows)


def climb(seconds: Callable[[int, float], float], most_rows: int) -> list[Timing]:
    timings: list[Timing] = []
    rows = min(FEWEST_ROWS, most_rows)
    while True:
        sidecar, streamed = seconds(rows, 0), seconds(rows, 1)
        timings.append(Timing(rows, sidecar, streamed, seconds(rows, sidecar / (sidecar + streamed))))
        if rows == most_rows or sidecar > CLEAR_LEAD * streamed:
            return timings
        rows = min(2 * rows, most_rows)
