"""Stands in for a trainer: changes a checkpoint's weights, and broadcasts them."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta

import torch
from torch.distributed import PrefixStore, ProcessGroupGloo, TCPStore

from kt_service.common.records import GroupAddress, SentTensor
from tests.support.checkpoints import read_weights, replace_weights
from tests.support.loops import await_change
from tests.support.parity import our_logprobs, random_texts

GROUP = "trainer"
PATIENCE = timedelta(seconds=120)
TEXTS = random_texts((5, 40))
COMPANIONS = re.compile(r"(\.weight\w*|\.scale|_blocks|_scales|\.input_scale)$")


def trained(original, folder, changes=lambda name: True):
    """A copy in which every tensor is upside down. That keeps any format valid, and any weight's size."""
    weights = read_weights(original)
    for name, tensor in weights.items():
        if changes(name) and not name.endswith("_shape"):
            bits = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
            weights[name] = bits.flip(list(range(tensor.ndim))).view(tensor.dtype)
    replace_weights(shutil.copytree(original, folder), weights)
    return folder


def in_calls(tensors, calls=3):
    """Neighbours, such as q and k or gate and up, go in different calls. A weight's scales go with it."""
    weights = list(dict.fromkeys(COMPANIONS.sub("", name) for name in sorted(tensors)))
    call_of = {weight: place % calls for place, weight in enumerate(weights)}
    return [{n: t for n, t in tensors.items() if call_of[COMPANIONS.sub("", n)] == call} for call in range(calls)]


def scores(loop):
    return our_logprobs(loop, TEXTS, "prefill batched")


def described(tensors):
    return [SentTensor(name, str(t.dtype).removeprefix("torch."), t.shape) for name, t in tensors.items()]


class Trainer:
    """Rank 0 of a gloo group, on a thread. The prefixes are those that torch gives a trainer's own group."""

    def __init__(self, ranks=1):
        self._store = TCPStore("127.0.0.1", 0, is_master=True, timeout=PATIENCE, wait_for_workers=False)
        self.address = GroupAddress("127.0.0.1", self._store.port, 1, 1 + ranks, GROUP, "gloo")
        self._thread = ThreadPoolExecutor(1)
        self._thread.submit(self._form)

    def send(self, tensors):
        def broadcast():
            for tensor in tensors:
                self._group.broadcast(tensor.contiguous().reshape(-1).view(torch.uint8), 0).wait()

        return self._thread.submit(broadcast)

    def die(self):
        """After what it has been told to send."""
        self._thread.submit(lambda: vars(self).update(_group=None))

    def _form(self):
        store = PrefixStore("cpu/", PrefixStore(f"{GROUP}/", PrefixStore(GROUP, self._store)))
        self._group = ProcessGroupGloo(store, 0, self.address.world_size, PATIENCE)


@contextmanager
def training(loop, ranks=1):
    """Gives a function that broadcasts some tensors to the loop, and raises its refusal. No request may be open."""

    def send(tensors, **options):
        sent = trainer.send(tensors.values())
        try:
            await_change(loop, loop.weights.from_trainer(GROUP, described(tensors), **options))
        finally:
            sent.result()

    send.trainer = trainer = Trainer(ranks)
    await_change(loop, loop.weights.join(trainer.address))
    try:
        yield send
    finally:
        trainer.die()
        await_change(loop, loop.weights.leave(GROUP))


def from_disk(loop, folder, **options):
    await_change(loop, loop.weights.from_disk(str(folder), **options))
