"""Whatever one client writes in its mailbox, it gets an answer, and another client gets the right one."""

import ctypes
import os
import time
from contextlib import ExitStack

import numpy as np

from kt_service import _engine
from tests.engine.test_mailbox import HIDDEN, Service, call
from tests.fuzz.mutations import damaged_header, damaged_words
from tests.fuzz.samples import memory_file, resized
from tests.support.reference import random_batch

# In 32-bit words, as csrc/amx/mailbox.h lays them out.
LINE, PAGE, TICKET, SHAPE_WORDS = 32, 1024, 32, 6
REQUEST = range(TICKET + 2, TICKET + 6)
OTHER_LINES = [line + word for line in range(0, 10 * LINE, LINE) if line != TICKET for word in range(4)]
IDS, WEIGHTS, SLOTS = (range(page * PAGE, page * PAGE + 12) for page in (1, 2, 3))


def words_of(client):
    return np.ctypeslib.as_array((ctypes.c_uint32 * (client.size // 4)).from_address(client.address))


class Target:
    def __init__(self, folder):
        self._lasting = ExitStack()  # holds the bystander's connection, which it looks at whenever a reply is late
        self._service = Service(self._lasting, (1, 1))
        self._batch = random_batch(np.random.default_rng(0), [4, 9, 1, 6], HIDDEN)
        self._bystander, _, self._lifeline = self._service.connect(True)
        self._fresh_image = words_of(self._bystander).tobytes()
        self._service.check_calls(self._bystander, seed=0, calls=1)
        self._right_answer = self._bystanders_answer()

    def case(self, rng):
        if rng.random() < 0.3:
            return self._open_damaged(rng)
        with ExitStack() as self._service.resources:
            client, mailbox, _ = self._service.connect(True)
            client.set_slot(1, self._service.add_adapter(mailbox, 4)[0])
            call(client, 1, *self._batch, np.arange(len(self._batch[0]), dtype=np.int32) % 2)
            assert not client.failure
            words = words_of(client)
            damaged_words(rng, words, rng.choice([REQUEST, REQUEST, OTHER_LINES, IDS, WEIGHTS, SLOTS]))
            status = self._ask_again(words)
            self._service.server.detach(mailbox)
        assert np.array_equal(self._bystanders_answer(), self._right_answer)
        return {0: "answered", _engine.REFUSED: "refused"}[status]

    def _ask_again(self, words):
        """The reply is the other copy of the ticket, and its status follows it."""
        words[TICKET] = ticket = 0x7E57AB1E
        os.eventfd_write(self._service.server.doorbell, 1)
        while not len(lines := np.flatnonzero(words[TICKET + LINE : PAGE : LINE] == ticket)):
            time.sleep(1e-4)
        return int(words[TICKET + LINE * (1 + lines[0]) + 2])

    def _bystanders_answer(self):
        self._bystander.sums[:] = np.nan
        call(self._bystander, 0, *self._batch)
        assert not self._bystander.failure
        return self._bystander.sums[: len(self._batch[0])].copy()

    def _open_damaged(self, rng):
        """A client reads the shape that the sidecar wrote."""
        with memory_file(image := resized(rng, damaged_header(rng, self._fresh_image, SHAPE_WORDS))) as memfd:
            try:
                client = _engine.Client(memfd, self._service.server.doorbell, self._lifeline.fileno(), True)
            except (ValueError, OSError):
                return "not opened"
        for array in (client.sums, client.tally):
            assert not array.size or 0 <= array.ctypes.data - client.address <= len(image) - array.nbytes
        return "opened"
