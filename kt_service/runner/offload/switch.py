"""Chooses between the sidecar, streaming and both for a prompt, from times measured on this machine."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from kt_service.runner.offload.dispatch import Dispatch, GpuExperts
from kt_service.runner.offload.link import ExpertLink
from kt_service.runner.offload.stream import Stream
from kt_service.runner.offload.streaming import Staging, StreamedDispatch

MIN_TOKENS = 16
CLEAR_LEAD = 4  # once streaming is this many times as fast, the sidecar is timed no further
MIN_GAIN = 0.03  # of sharing; less may be noise


@dataclass(frozen=True)
class Threshold:
    point: int | None  # the fewest tokens from which streaming beats the sidecar, if it ever does

    def streamed_share(self, tokens: int) -> float:
        return float(self.point is not None and tokens >= self.point)


class Timing(NamedTuple):
    """The seconds that one layer takes for so many tokens on each path."""

    tokens: int
    sidecar: float
    streamed: float
    shared: float


class MeasuredSwitch:
    def __init__(self, timings: list[Timing], max_tokens: int) -> None:
        """Past the last timing, the sidecar's time grows with the tokens, and the copies take as long as before."""
        self.timings = timings
        tokens, last = np.arange(max_tokens + 1), timings[-1]
        timed_tokens, *columns = zip(*timings, strict=True)
        sidecar, streamed, shared = (np.interp(tokens, timed_tokens, column) for column in columns)
        sidecar *= np.maximum(1, tokens / last.tokens)

        streaming_loses = (sidecar <= streamed) | (tokens < timings[0].tokens)
        self.point = None if streaming_loses[-1] else int(tokens[streaming_loses][-1]) + 1
        self._shares = (tokens >= (self.point or len(tokens))).astype(float)
        sharing_wins = (shared < (1 - MIN_GAIN) * np.minimum(sidecar, streamed)) & (tokens <= last.tokens)
        sharing_wins[: timings[0].tokens] = False
        self._shares[sharing_wins] = (sidecar / (sidecar + streamed))[sharing_wins]  # both sides end together

    def streamed_share(self, tokens: int) -> float:
        return float(self._shares[tokens])


Switch = Threshold | MeasuredSwitch


def measure(gpu: GpuExperts, link: ExpertLink, staging: Staging, stream: Stream, step_tokens: int) -> list[Timing]:
    """Times each path on random tokens with uniform routing, in the same layers, since resident shares may differ.

    All ranks stream at once, as they will, and the slowest counts.
    """
    grouped, group = gpu.grouped, gpu.group
    layout = grouped.layout
    layers = layout.layers // 3, 2 * layout.layers // 3  # in turn, so that weights come from DRAM
    generator = torch.Generator(stream.device).manual_seed(0)

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.float32, device=stream.device, generator=generator)

    def seconds(layer: int, tokens: int, share: float) -> float:
        experts = StreamedDispatch(link, gpu, staging, share, may_fetch_ahead=False) if share else Dispatch(link, gpu)
        weights, ids = random(tokens, layout.experts).topk(grouped.top_k)
        inputs = random(tokens, layout.hidden).bfloat16(), ids.int(), weights
        stream.synchronize()
        start = time.perf_counter()
        link.begin_step()
        experts.submit(layer, *inputs)
        experts.wait()
        stream.synchronize()
        link.end_step()
        return float(max(group.gather(time.perf_counter() - start)))

    return climb(lambda tokens, share: min(seconds(layer, tokens, share) for layer in layers), step_tokens)


def climb(seconds: Callable[[int, float], float], max_tokens: int) -> list[Timing]:
    timings: list[Timing] = []
    tokens = min(MIN_TOKENS, max_tokens)
    while True:
        sidecar, streamed = seconds(tokens, 0), seconds(tokens, 1)
        timings.append(Timing(tokens, sidecar, streamed, seconds(tokens, sidecar / (sidecar + streamed))))
        if tokens == max_tokens or sidecar > CLEAR_LEAD * streamed:
            return timings
        tokens = min(2 * tokens, max_tokens)
