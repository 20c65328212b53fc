"""Uses a started runner as serving never does: with other routing, on one path for its experts, or for all logits."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kt_service.common.errors import StartError
from kt_service.common.records import Request, SamplingParams
from kt_service.runner.layers.batch import Experts
from kt_service.runner.offload.switch import Threshold
from kt_service.runner.scheduler.scheduler import Scheduler
from kt_service.runner.scheduler.sequence import Sequence
from kt_service.runner.worker.memory import SCORED_TOKENS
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
        runner.graphs = None  # or a failed recording would leave them to be closed again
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


class Paths:
    """Makes the runner take one path for its routed experts, so that the paths can be timed in turns."""

    def __init__(self, runner: Runner, batches: list[int]) -> None:
        if not runner.executors.staging:
            raise StartError("--each-path needs streamed prefill, and so a GPU; drop it")
        self._runner, self._cpu_graphs = runner, runner.graphs
        if (graphs := runner.graphs) and runner.executors.pulling:
            with self.cpu():
                sizes = {graphs.size_for(batch) for batch in batches if batch <= graphs.sizes[-1]}
                self._cpu_graphs = runner.record_graphs(sorted(sizes)) if sizes else None

    @contextmanager
    def streamed(self) -> Iterator[None]:
        with self._switching_at(2):
            yield

    @contextmanager
    def cpu(self) -> Iterator[None]:
        """Nothing is streamed or pulled."""
        runner, pulling = self._runner, self._runner.executors.pulling
        graphs, share = runner.graphs, pulling.share if pulling else 0
        with self._switching_at(None):
            runner.graphs = self._cpu_graphs
            if pulling:
                pulling.share = 0
            yield
            runner.graphs = graphs
            if pulling:
                pulling.share = share

    def close(self) -> None:
        if self._cpu_graphs and self._cpu_graphs is not self._runner.graphs:
            self._cpu_graphs.close()

    @contextmanager
    def _switching_at(self, point: int | None) -> Iterator[None]:
        executors = self._runner.executors
        chosen, executors.switch = executors.switch, Threshold(point)
        yield
        executors.switch = chosen


def expert_paths(runner: Runner) -> dict[str, float | None]:
    """What the runner's start has chosen for the routed experts."""
    executors, plan = runner.executors, runner.plan.experts
    share = executors.pulling.share if executors.pulling else 0
    return {"resident_slots": plan.resident_slots, "switch_point": executors.switch_point, "pull_share": share}


def distributions(runner: Runner, token_ids: list[int], window: int) -> Iterator[tuple[Tensor, list[int]]]:
    """Gives log-probabilities [tokens, vocabulary] with the tokens that follow. Each window starts afresh."""
    window = min(window, runner.plan.context_length)
    scheduler = Scheduler(runner.cache_groups, runner.cache_size)
    for first in range(0, len(token_ids) - 1, window):
        text = token_ids[first : first + window + 1]
        sequence = Sequence(Request("text", text[:-1], SamplingParams(max_tokens=0)), window)
        scheduler.add(sequence)
        while sequence.cached < sequence.prompt_length:
            [chunk] = scheduler.schedule()
            with runner.head_of([chunk]) as head:
                blocks = [
                    head(r.tolist()).log_softmax(-1).cpu() for r in torch.arange(chunk.num_tokens).split(SCORED_TOKENS)
                ]
            for logprobs in blocks:
                following = text[sequence.cached + 1 :][: len(logprobs)]
                sequence.cached += len(logprobs)
                yield logprobs, following
        scheduler.remove(sequence.id)
