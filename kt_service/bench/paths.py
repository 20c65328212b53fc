"""Makes a running loop take one path for its routed experts, so that the paths can be timed in turns."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from kt_service.common.errors import StartError
from kt_service.runner.offload.switch import Threshold

if TYPE_CHECKING:
    from kt_service.runner.worker.runner import Runner


class Paths:
    def __init__(self, runner: "Runner", batches: list[int]) -> None:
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
