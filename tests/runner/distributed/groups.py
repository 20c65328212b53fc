"""Engine cores of several ranks on the GPU's paths, and of one rank that still runs every collective."""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch

from kt_service.runner.distributed.collectives import Gloo
from kt_service.runner.distributed.members import Leader
from kt_service.runner.worker import start
from tests.support.simulated_gpu import gpu_loop, simulated_gpu


def _with_graphs():
    """A simulated graph is run again, so it can hold gloo's collectives."""
    return patch.object(Gloo, "fits_in_graphs", True)


def follow_in_simulation(on_ready, **arguments):
    with simulated_gpu(), _with_graphs():
        start.follow(on_ready, **arguments)


def follow_interpreted(on_ready, **arguments):
    from tests.support.parity import interpreted_kernels  # which imports transformers

    with interpreted_kernels():
        start.follow(on_ready, **arguments)


def follow_without_memory(on_ready, **arguments):
    with patch.object(start, "load_model", side_effect=torch.OutOfMemoryError):
        start.follow(on_ready, **arguments)


@contextmanager
def group_loop(gpu, folder, ranks, **options):
    """On one real GPU, two ranks use gloo, and one uses NCCL."""
    with ExitStack() as stack:
        if gpu != "cuda":
            stack.enter_context(patch.object(start, "follow", follow_in_simulation))
            stack.enter_context(_with_graphs())
        if ranks == 1:
            stack.enter_context(patch.object(start, "open_group", lambda _, __, device: Leader(1, device, print, {})))
        yield stack.enter_context(gpu_loop(gpu, folder, tp_size=ranks, **options))
