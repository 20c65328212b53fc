import ctypes
import fcntl
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

from kt_service import _engine
from kt_service.sidecar.adapters import packed_file
from tests.engine.harness import Harness, arena_of
from tests.support.reference import (
    Encoding,
    RoutedAdapter,
    assert_close,
    random_batch,
    random_expert,
    random_factors,
    run_experts,
)

HIDDEN, MAX_ROWS, TOP_K = 96, 40, 3


class Service:
    def __init__(self, resources, threads):
        rng = np.random.default_rng(0)
        self.layers = [[random_expert(rng, Encoding("bf16"), HIDDEN, 160) for _ in range(4)] for _ in range(2)]
        self.arena = arena_of(*self.layers)
        self.server = _engine.Server(Harness(self.arena, "auto", threads).engine)
        self.resources, self.pools = resources, len(threads)

    def connect(self, sleeps, rows=MAX_ROWS, top_k=TOP_K, **options):
        """Returns a client, its number, and the sidecar's end of its connection."""
        ours, theirs = map(self.resources.enter_context, socket.socketpair())
        with os.fdopen(os.memfd_create("test", os.MFD_ALLOW_SEALING)) as mailbox:
            number = self.server.attach(mailbox.fileno(), rows, top_k)
            with pytest.raises(PermissionError):
                os.ftruncate(mailbox.fileno(), 0)
            return (
                _engine.Client(mailbox.fileno(), self.server.doorbell, ours.fileno(), sleeps, **options),
                number,
                theirs,
            )

    def add_adapter(self, mailbox, rank):
        """Returns its number, and its factors for each layer."""
        rng = np.random.default_rng(rank)
        factors = [random_factors(rng, 4, HIDDEN, 160, rank) for _ in self.layers]
        with packed_file(RoutedAdapter(*factors), self.arena.layout) as memfd:
            return self.server.add_adapter(mailbox, memfd), factors

    def check_calls(self, client, seed, calls=20, seated=()):
        """`seated` holds the factors of slots 1, 2 and so on, or None for an empty slot."""
        rng = np.random.default_rng(seed)
        for _ in range(calls):
            layer, batch = int(rng.integers(2)), random_batch(rng, rng.integers(1, 25, 4).tolist(), HIDDEN)
            slots = rng.integers(0, len(seated) + 1, len(batch[0]), np.int32) if seated else None
            client.sums[:] = np.nan
            call(client, layer, *batch, slots)
            assert not client.failure
            expected = run_experts(self.layers[layer], *batch, slots, [it and it[layer] for it in seated])
            assert_close(client.sums[: len(batch[0])], expected)


def call(client, *request):
    client.open_step()
    client.submit(*request)
    client.wait()
    client.close_step()


@pytest.fixture(params=[(2,), (1, 1)], ids=["one pool", "two pools"])
def service(request):
    with ExitStack() as resources:
        yield Service(resources, request.param)


def test_sleeping_and_spinning_clients_share_a_server(service):
    clients = [service.connect(sleeps)[0] for sleeps in (True, False, True)]
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(service.check_calls, clients, range(3)))


@pytest.mark.parametrize(("layer", "expert"), [(2, 0), (-1, 0), (0, 4), (0, -7)])
def test_a_bad_request_fails_only_its_client(service, layer, expert):
    bad, good = service.connect(True)[0], service.connect(True)[0]
    x, ids, weights = random_batch(np.random.default_rng(0), [2, 2], HIDDEN)
    call(bad, layer, x, np.full_like(ids, expert), weights)
    assert bad.failure == _engine.REFUSED
    service.check_calls(good, 0, 3)


def test_a_ruined_header_harms_no_other_client(service):
    bad, good = service.connect(True)[0], service.connect(True)[0]
    memory = np.ctypeslib.as_array((ctypes.c_uint8 * bad.size).from_address(bad.address))
    rng = np.random.default_rng(0)
    for seed in range(10):
        noise = rng.integers(0, 256, bad.size, np.uint8)
        for start in range(0, 1024, 4):  # word by word, in Python: sanitizers would flag a native racing copy
            memory[start : start + 4].view(np.uint32)[0] = noise[start : start + 4].view(np.uint32)[0]
        service.check_calls(good, seed, 1)


def test_a_wait_ends_when_the_sidecar_is_gone(service):
    client, number, connection = service.connect(True)
    other = service.connect(True)[0]
    service.server.detach(number)
    service.check_calls(other, 0, 2)  # by now the server has let go of the first mailbox
    connection.close()
    call(client, 0, *random_batch(np.random.default_rng(0), [2, 2], HIDDEN))
    assert client.failure not in (0, _engine.REFUSED)


@pytest.mark.long
def test_a_wait_lasts_as_long_as_the_heartbeat(service):
    """The job grows until it takes several times the silence that the client allows."""
    rng, rows, seconds = np.random.default_rng(0), 256, 0
    while seconds < 1.5:
        rows *= 2
        client = service.connect(True, rows, 64, silence_ms=600)[0]
        x, ids = np.ones((rows, HIDDEN), np.uint16) << 13, rng.integers(0, 4, (rows, 64), np.int32)
        start = time.monotonic()
        call(client, 0, x, ids, np.ones(ids.shape, np.float32))
        seconds = time.monotonic() - start
        assert not client.failure

    client.submit(0, x, ids, np.ones(ids.shape, np.float32))
    time.sleep(0.05)
    service.check_calls(service.connect(True, silence_ms=600)[0], 0, 1)  # it attaches in the middle of that job


def test_an_abandoned_request_does_not_answer_the_next(service):
    client = service.connect(True)[0]
    rng = np.random.default_rng(0)
    first, second = random_batch(rng, [20, 20, 20], HIDDEN), random_batch(rng, [1, 2], HIDDEN)
    client.submit(0, *first)
    call(client, 1, *second)
    assert_close(client.sums[: len(second[0])], run_experts(service.layers[1], *second))


def test_more_rows_than_the_mailbox_holds_are_refused(service):
    with pytest.raises(ValueError, match="holds 40 rows"):
        service.connect(True)[0].submit(0, *random_batch(np.random.default_rng(0), [MAX_ROWS], HIDDEN))


def test_each_client_has_its_own_adapters_and_seats(service):
    (first, first_box, _), (second, second_box, _) = service.connect(True), service.connect(False)
    one, ones_factors = service.add_adapter(first_box, 8)
    other, others_factors = service.add_adapter(second_box, 24)
    assert one == other
    first.set_slot(1, one)
    second.set_slot(2, other)
    service.check_calls(first, 0, 3, [ones_factors, None])
    service.check_calls(second, 0, 3, [None, others_factors])
    service.check_calls(second, 1, 2)  # the last request's slots are still in the mailbox
    second.set_slot(2, 0)
    service.check_calls(second, 2, 2, [None, None])


def test_adapters_come_and_go_while_requests_run(service):
    client, mailbox, _ = service.connect(True)
    number, factors = service.add_adapter(mailbox, 16)
    client.set_slot(1, number)
    with ThreadPoolExecutor(1) as thread:
        calls = thread.submit(service.check_calls, client, 0, 30, [factors])
        while not calls.done():
            service.server.remove_adapter(mailbox, service.add_adapter(mailbox, 4)[0])
        calls.result()


def test_an_adapter_that_is_removed_under_a_request_is_used_whole_or_refused(service):
    batch = random_batch(np.random.default_rng(0), [25] * 4, HIDDEN)
    slots = np.ones(len(batch[0]), np.int32)
    for delay in (0, 1e-5, 1e-4, 1e-3):
        client, mailbox, _ = service.connect(True)
        number, factors = service.add_adapter(mailbox, 16)
        client.set_slot(1, number)
        client.submit(0, *batch, slots)
        time.sleep(delay)
        service.server.remove_adapter(mailbox, number)
        client.wait()
        if not client.failure:
            assert_close(client.sums[: len(slots)], run_experts(service.layers[0], *batch, slots, factors[:1]))
            call(client, 0, *batch, slots)
        assert client.failure == _engine.REFUSED
        with pytest.raises(ValueError, match="no such adapter"):
            service.server.remove_adapter(mailbox, number)


@pytest.mark.parametrize("slot", [0, _engine.MAX_SLOTS + 1])
def test_a_slot_out_of_range_has_no_seat(service, slot):
    with pytest.raises(ValueError, match="slots are 1 to 64"):
        service.connect(True)[0].set_slot(slot, 0)


def test_the_host_can_end_a_wait_and_the_mailbox_serves_again_under_the_next_server(service):
    ours, _theirs = map(service.resources.enter_context, socket.socketpair())
    with os.fdopen(os.memfd_create("test", os.MFD_ALLOW_SEALING)) as mailbox, ThreadPoolExecutor(1) as thread:
        first = _engine.Server(Harness(service.arena, "auto", (1,) * service.pools).engine)
        first.attach(mailbox.fileno(), MAX_ROWS, TOP_K)
        doorbell = service.resources.enter_context(os.fdopen(os.dup(first.doorbell))).fileno()
        client = _engine.Client(mailbox.fileno(), doorbell, ours.fileno(), True, silence_ms=10**9)
        del first
        client.submit(0, *random_batch(np.random.default_rng(0), [2, 2], HIDDEN))
        waiting = thread.submit(client.wait)
        client.give_up()
        waiting.result()
        assert client.failure not in (0, _engine.REFUSED)

        service.server.attach(mailbox.fileno(), MAX_ROWS, TOP_K)
        client.reconnect(service.server.doorbell, ours.fileno())
        service.check_calls(client, 0, 3)


def test_a_mailbox_that_could_shrink_or_has_another_size_is_refused(service):
    for seals, problem in ((0, "must be sealed"), (fcntl.F_SEAL_SHRINK, "another sidecar's shape")):
        with os.fdopen(os.memfd_create("test", os.MFD_ALLOW_SEALING)) as mailbox:
            os.ftruncate(mailbox.fileno(), 4096)
            fcntl.fcntl(mailbox, fcntl.F_ADD_SEALS, seals)
            with pytest.raises(ValueError, match=problem):
                service.server.attach(mailbox.fileno(), MAX_ROWS, TOP_K)
    with pytest.raises(ValueError, match="writable memfd"):
        service.server.attach(service.server.doorbell, MAX_ROWS, TOP_K)
