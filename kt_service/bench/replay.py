"""Puts other routing, such as a trace, in the place of a model's own."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kt_service.runner.layers.batch import Experts
from kt_service.runner.worker.runner import Runner

ChooseExperts = Callable[[int, Tensor], Tensor]  # takes a MoE layer's number and its ids, and gives the ids to use


class Rerouted(NamedTuple):
    experts: Experts
    choose: ChooseExperts

    def submit(self, layer: int, x: Tensor, ids: Tensor, weights: Tensor) -> None:
        self.experts.submit(layer, x, self.choose(layer, ids), weights)

    def wait(self) -> Tensor:
        return self.experts.wait()


def reroute(runner: Runner, choose: ChooseExperts) -> None:
    """Makes a started runner use those experts. Its CUDA graphs hold the routing, so they are recorded again."""
    executors: Any = runner.executors
    dispatch = executors.dispatch
    executors.dispatch = lambda *arguments: Rerouted(dispatch(*arguments), choose)
    if graphs := runner.graphs:
        graphs.close()
        runner.record_graphs(graphs.sizes)


class Replay:
    """Each step takes the next token. A step's tokens lie far apart in the trace, as separate requests would.

    Its place is kept on the device, so that it moves on inside a CUDA graph too.
    """

    def __init__(self, trace: np.ndarray, device: torch.device) -> None:
        self._trace = torch.from_numpy(trace).to(device).transpose(0, 1).contiguous()
        self._place = torch.zeros(1, dtype=torch.int64, device=device)

    def rewind(self) -> None:
        self._place.zero_()

    def __call__(self, layer: int, ids: Tensor) -> Tensor:
        rows, tokens = len(ids), self._trace.shape[1]
        if layer == 0:
            places = (torch.arange(rows, device=ids.device) * max(1, tokens // rows) + self._place) % tokens
            self._place += 1
            self._step = self._trace.index_select(1, places)
        if self._step.shape[1] != rows:  # a long prefill, resumed after a decode
            return self._trace[layer, torch.arange(rows, device=ids.device) % tokens]
        return self._step[layer]
