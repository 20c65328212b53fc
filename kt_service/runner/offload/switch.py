"""Chooses between the sidecar, streaming and both for a prompt, from times measured on this machine."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count, cycle, islice
from statistics import mode
from typing import TypeVar

import numpy as np
import torch

from kt_service.runner.kernels.experts import ExpertShapes
from kt_service.runner.offload.balance import READINGS, Recent, SidecarTimes
from kt_service.runner.offload.link import ExpertLink
from kt_service.runner.offload.pulling import MAX_CHOICES
from kt_service.runner.offload.size_classes import expert_bytes_of
from kt_service.runner.offload.staging import Staging
from kt_service.runner.offload.stream import Stream

MIN_TOKENS = 16
# Of the sidecar's time for a layer. A shared layer takes a server's core 2.5 ms to divide and launch, and real routing
# leaves the sidecar less than uniform routing does.
MIN_SHARED_SECONDS = 3e-3
PULLED_GAIN = 1.35  # a step that is small enough to pull experts has some of PCIe's help without sharing
TRIAL_BYTES = 128 << 20  # of experts in one trial
TRIALS = 3
TRIAL_ROWS = (1, 4, 8, 16, 32, 64, 128, 256)  # for each expert
CLEAR_LEAD = 6  # once a copy is this many times as fast, the sidecar is timed no further

Tokens = TypeVar("Tokens", float, np.ndarray)


@dataclass(frozen=True)
class Threshold:
    point: int | None  # the fewest tokens from which streaming beats the sidecar, if it ever does

    def streamed_share(self, tokens: int) -> float:
        return float(self.point is not None and tokens >= self.point)


def chosen_share(tokens: Tokens, top_k: int, experts: int) -> Tokens:
    """The share of a layer's experts that some token chooses, if routing is uniform."""
    return 1 - (1 - top_k / experts) ** tokens


class MeasuredSwitch:
    """Reckons with uniform routing and one size of expert. The balance divides a shared layer by its own."""

    def __init__(
        self,
        times: SidecarTimes,
        copy_seconds: float,
        experts: int,
        top_k: int,
        step_tokens: int,
        max_tokens: int,
        load: Callable[[], float],
    ) -> None:
        """`copy_seconds` is for one expert. The sidecar takes at most `step_tokens` at once.

        `load` gives its time for a layer now, as a multiple of what `times` says for one with no resident experts.
        """
        self._step_tokens, self._load = step_tokens, load
        tokens = np.arange(max(step_tokens, max_tokens) + 1)
        at_once = tokens.clip(1, step_tokens)
        chosen = experts * chosen_share(at_once, top_k, experts)
        # The seconds of a layer that has no resident experts, on each side alone.
        self._sidecar = np.maximum.accumulate(chosen * times.at(at_once * top_k / chosen) * tokens / at_once)
        self._copies = chosen * copy_seconds
        self._crossing = int(tokens[self._sidecar <= self._copies][-1]) + 1
        self._unshared = self._sidecar / np.where(tokens * top_k <= MAX_CHOICES * experts, PULLED_GAIN, 1)

    @property
    def point(self) -> int | None:
        point = max(self._crossing, self._shares_from())
        return point if point < len(self._sidecar) else None

    def streamed_share(self, tokens: int) -> float:
        """The share of the absent experts that is expected to cross PCIe. At 0 and 1, one side takes no part."""
        if tokens > self._step_tokens:
            return 1
        sidecar, copies = self._sidecar[tokens], self._copies[tokens]
        return float(sidecar / (sidecar + copies)) if tokens >= self._shares_from() else 0

    def _shares_from(self) -> int:
        load = self._load()
        return max(MIN_TOKENS, int(self._unshared.searchsorted(MIN_SHARED_SECONDS / load if load else math.inf)))


Switch = Threshold | MeasuredSwitch


def time_copies(staging: Staging) -> float:
    """Gives the mean seconds of a copy of an expert of the commonest size. The staging remembers their rates."""
    copier, layout = staging.copier, staging.copier.layout
    for layers in (range(copier.pinned_layers), range(copier.pinned_layers, layout.layers)):
        for layer in islice(cycle(layers), READINGS):
            enough = math.ceil(TRIAL_BYTES / 4 / copier.expert_bytes[layer])
            staging.begin(layer)
            staging.fetch(np.arange(min(staging.room(layer), layout.experts, enough)))
    staging.begin(0)
    copier.stream.synchronize()
    return float(np.mean([staging.byte_seconds(layer) for layer in range(layout.layers)])) * mode(copier.expert_bytes)


def time_sidecar(
    link: ExpertLink, shapes: ExpertShapes, stream: Stream, step_tokens: int, copy_seconds: float
) -> SidecarTimes:
    """Gives some experts the same number of random rows each. Every trial takes other ones, which come from DRAM."""
    layout, top_k, device = shapes.layout, shapes.top_k, stream.device
    timed_bytes = mode(sizes := expert_bytes_of(layout))
    layers = [layer for layer, size in enumerate(sizes) if size == timed_bytes]
    sets = max(1, min(TRIAL_BYTES // (top_k * timed_bytes), layout.experts // top_k, step_tokens))
    generator, trials = torch.Generator(device).manual_seed(0), count()

    def seconds(rows: int) -> float:
        x = torch.randn(rows * sets, layout.hidden, device=device, generator=generator).bfloat16()
        choices = torch.arange(sets * top_k, dtype=torch.int32, device=device).view(sets, top_k).repeat(rows, 1)
        weights, each = torch.ones(choices.shape, device=device), Recent()
        link.begin_step()
        for _ in range(TRIALS):
            lap, turn = divmod(next(trials), len(layers))
            ids = (choices + lap * sets * top_k) % layout.experts
            start = stream.record_time()
            link.submit(layers[turn], x, ids, weights)
            link.wait()
            each.note_span(start, stream.record_time(), sets * top_k)
        stream.synchronize()
        link.end_step()
        return each.median()

    times = SidecarTimes([], [])
    for rows in TRIAL_ROWS:
        if rows * sets > step_tokens:
            break
        times.rows.append(rows)
        times.seconds.append(max([seconds(rows), *times.seconds]))
        if rows > 1 and times.seconds[-1] > CLEAR_LEAD * copy_seconds:
            break
    return times
