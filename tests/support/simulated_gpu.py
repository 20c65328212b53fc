"""Stands in for a GPU's streams and graphs, so that the code around them runs on the CPU and its races show.

Computing happens at once. Everything else happens as late as CUDA would allow:
- A copy poisons its target when it is queued, and fills it only when somebody waits for it.
- A copy into a slot fails unless its stream has waited for the last computing that read the slot.
- An adapter's factors lie at another address than on the host. They are poisoned when they are let go, and the copier
  fails at its close if the host had not by then waited for the last computing that read them.
- A download holds garbage until a later event is reached.
- A replay runs the recorded function on the recorded inputs, and fails if it reads a value on the host.
"""

import threading
import weakref
from collections import deque
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from kt_service.runner.kernels.delta_net import gated_delta_net
from kt_service.runner.kernels.side_stream import SideStream
from kt_service.runner.kernels.torch_backend import PagedBatch, TorchBackend
from kt_service.runner.offload.copier import Copier, Reachable
from kt_service.runner.offload.stream import Stream
from tests.support.loops import running_loop
from tests.support.simulated_memory import SimulatedMemory

POISON = 0xFF  # NaN in every float format, and -1 in integers
every_gpu = pytest.mark.parametrize("gpu", ["simulated", pytest.param("cuda", marks=pytest.mark.gpu)])


class LateStream(Stream):
    def __init__(self, device):
        super().__init__(device)
        self.pending = deque()
        self.lock = threading.RLock()  # adapters are loaded and unloaded in other threads
        self.events = self.followed = self.reached = 0
        self.last_read = {}  # by the address of a slot or a factor: how many events there were when it was read

    def record_event(self):
        with self.lock:
            self.events += 1
            event = LateEvent(self, self.events)
            self.pending.append(event)
        return event

    def wait_event(self, event):
        if event.stream is not self:
            self.followed = max(self.followed, event.number)
            event.synchronize()

    def download(self, tensor):
        values, host = tensor.clone(), poisoned(torch.empty_like(tensor))
        self.pending.append(lambda: host.copy_(values))
        return host


class LateEvent:
    def __init__(self, stream, number):
        self.stream, self.number, self._queries = stream, number, 0

    def query(self):
        self._queries += 1
        if self._queries > 2:
            self.synchronize()
        return self.stream.reached >= self.number

    @torch.inference_mode()
    def synchronize(self):
        with self.stream.lock:
            while self.stream.reached < self.number:
                if callable(work := self.stream.pending.popleft()):
                    work()
                else:
                    self.stream.reached = work.number


class CopyStream(LateStream):
    def write(self, target, values):
        values = torch.tensor(values)
        poisoned(target)
        self.pending.append(lambda: target.copy_(values))


class LateCopier(Copier):
    name = "in a simulation"

    def __init__(self, arena, computing):
        super().__init__(arena, CopyStream(computing.device))
        self._computing = computing
        self.let_go = []  # kept, so that a stale address finds poison
        self._still_read = False

    def upload(self, data):
        return self._watched(super().upload(data).owner)

    def pin(self, data):
        return self._watched(torch.tensor(data))

    pin_copy = pin

    def close(self):
        super().close()
        assert not self._still_read, "factors were let go while they may still have been read"

    def _watched(self, copy):
        weakref.finalize(owner := torch.empty(0), self._let_go, copy)
        return Reachable(copy.data_ptr(), owner)

    @torch.inference_mode()
    def _let_go(self, copy):
        for address, read in list(self._computing.last_read.items()):
            self._still_read |= 0 <= address - copy.data_ptr() < len(copy) and read >= self._computing.reached
        self.let_go.append(poisoned(copy))

    def copy(self, bank, numbers, slots):
        for slot in slots:
            read = self._computing.last_read.get(bank[slot].data_ptr(), -1)
            assert read < self.stream.followed, "a copy may overwrite a slot that is still being read"
        super().copy(bank, numbers, slots)

    def _move(self, bank, runs):
        for source, target, size, count, source_pitch, pitch in runs.tolist():
            rows = poisoned(bank.as_strided((count, size), (pitch, 1), bank.storage_offset() + target))
            records = np.stack([self._weights[source + row * source_pitch :][:size] for row in range(count)])
            self.stream.pending.append(partial(rows.copy_, torch.from_numpy(records)))


class Watched:
    """Grouped experts, and their work, that note which slots and factors they read."""

    def __init__(self, inner, stream, deltas=None):
        self._inner, self._stream, self._deltas = inner, stream, deltas

    def __getattr__(self, name):
        return getattr(self._inner, name)

    def start(self, layer, x, ids, weights, deltas=None, padding=None):
        return Watched(self._inner.start(layer, x, ids, weights, deltas, padding), self._stream, deltas)

    def run(self, bank, slot_of):
        for slot in slot_of.numpy()[slot_of.numpy() >= 0]:
            self._stream.last_read[bank[int(slot)].data_ptr()] = self._stream.events
        if self._deltas:
            slots, table = (tensor.numpy() for tensor in self._deltas)
            assert (table[..., 0] >= 0).all(), "the adapters' table is read while it is being written"
            addresses = table[np.unique(slots[slots > 0]) - 1, ..., -1]
            self._stream.last_read.update(dict.fromkeys(addresses.ravel().tolist(), self._stream.events))
        self._inner.run(bank, slot_of)


class NoHostReads(TorchFunctionMode):
    FORBIDDEN = frozenset({"item", "tolist", "cpu", "nonzero", "bincount", "unique", "tensor", "new_tensor"})
    FORBIDDEN |= {"__bool__", "__int__", "__float__", "__index__", "masked_select"}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        assert name not in self.FORBIDDEN, f"a CUDA graph cannot hold {name}"
        if name in ("__getitem__", "__setitem__"):
            for index in args[1] if isinstance(args[1], tuple) else [args[1]]:
                assert not isinstance(index, list) and getattr(index, "dtype", None) != torch.bool
        return function(*args, **kwargs or {})


class SimulatedSideStream(SideStream):
    forks = joins = 0

    def fork(self):
        assert self.forks == self.joins, "a graph cannot end with work that was never joined"
        self.forks += 1
        return super().fork()

    def join(self):
        self.joins += 1


class Rerunner:
    """In place of the graphs' recorder. Whatever it times last is quickest, which is the side stream."""

    def __init__(self, guard):
        self._guard, self._seconds, self.side_stream = guard, 1.0, SimulatedSideStream()

    def seconds(self, run):
        self._seconds /= 2
        return self._seconds

    def record(self, run):
        def replay():
            with self._guard():
                return run()

        run()
        return replay


def with_the_devices_spans(positions, cache_slots, page_table, spans, device_spans, drafts=0):
    """For torch's kernels, which are much quicker than interpreted Triton. They read the spans on the host."""
    return PagedBatch(positions, cache_slots, page_table, device_spans, device_spans, drafts)

    def operation(self, reference):
        def with_true_spans(*args):
            return reference(*(replace(it, spans=it.device_spans) if isinstance(it, PagedBatch) else it for it in args))

        return with_true_spans if reference is gated_delta_net else reference


def poisoned(tensor):
    tensor.view(torch.uint8).fill_(POISON)
    return tensor


@contextmanager
def simulated_gpu(interpreted=False):
    from kt_service.runner.worker import start

    stream, grouped_experts = LateStream(torch.device("cpu")), start.grouped_experts
    stand_ins = {
        "worker.start.open_stream": lambda device: stream,
        "worker.start.open_memory": lambda device, settings: SimulatedMemory(stream),
        "worker.start.grouped_experts": lambda *args: Watched(grouped_experts(*args), stream),
        "offload.executors.CudaCopier": lambda link, *_: LateCopier(link.arena, stream),
        "worker.graphs.Recorder": lambda device: Rerunner(NoHostReads if interpreted else ExitStack),
    }
    with ExitStack() as stack:
        if interpreted:
            from tests.support.parity import interpreted_kernels

            stack.enter_context(interpreted_kernels())
            stand_ins["worker.runner.made_up_prompts"] = lambda *args: []  # they would take minutes
        else:
            stand_ins["worker.start.choose_backend"] = lambda device, settings: TorchBackend(device)
            stand_ins["worker.inputs.PagedBatch"] = with_the_devices_spans
        for name, stand_in in stand_ins.items():
            stack.enter_context(patch(f"kt_service.runner.{name}", stand_in))
        yield


@contextmanager
def gpu_loop(gpu, folder, interpreted=False, **options):
    """With the Triton back end's paths, but no resident or streamed experts unless the options ask for them."""
    defaults = {"gpu_kernels": "triton", "kt_num_gpu_experts": 0, "kt_gpu_prefill_token_threshold": 0}
    defaults |= {"max_running_requests": 8, "max_total_tokens": 2048, "gpu_pull_share": 0}
    with ExitStack() as stack:
        if gpu == "cuda":
            defaults |= {"device": "cuda", "gpu_memory": 24}
        else:
            stack.enter_context(simulated_gpu(interpreted))
        core = stack.enter_context(running_loop(folder, **defaults | options))
        if not core.runner.plan.pool_bytes and (staging := core.runner.executors.staging):
            with torch.inference_mode():
                for buffer in staging.buffers:
                    poisoned(buffer.memory)
            if gpu == "cuda":
                torch.cuda.synchronize()
        yield core
