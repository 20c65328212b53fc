import gc
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kt_service import ExpertClient, RequestError, ServiceError, StartError
from kt_service.client.expert_client import MAILBOX_ROWS
from kt_service.sidecar import protocol
from tests.checkpoint.serving import exact_output
from tests.sidecar.running import Experts
from tests.support.checkpoints import read_weights, write_random_checkpoint
from tests.support.processes import is_gone, wait_until
from tests.support.reference import assert_close


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_random_checkpoint(tmp_path_factory.mktemp("model"), "qwen3_moe")


@pytest.fixture(scope="module")
def experts(folder):
    with Experts(folder) as experts:
        yield experts.ready()


@pytest.fixture
def client(experts):
    with ExpertClient(experts.address) as client:
        yield client


@pytest.fixture(scope="module")
def check(folder):
    weights = read_weights(folder)

    def check(out, layer, x, ids, routing):
        arrays = (tensor.cpu().numpy() for tensor in (x.bfloat16().float(), ids, routing.float()))
        assert_close(out.cpu().numpy(), exact_output(weights, layer, *arrays))

    return check


def random_rows(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(-1, 7, (count, 5), generator=generator)
    return torch.randn(count, 160, generator=generator), ids, torch.rand(count, 5, generator=generator)


def run(client, layer, *rows):
    client.submit(layer, *rows)
    return client.wait()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_any_number_of_rows_comes_back_and_stays_valid(client, check, device):
    counts = (3, 0, 1, MAILBOX_ROWS, 2 * MAILBOX_ROWS + 1)
    requests = [(count % 3, *(tensor.to(device) for tensor in random_rows(count, count))) for count in counts]
    outs = [run(client, *request) for request in requests]
    client.close()
    for out, request in zip(outs, requests, strict=True):
        assert (out.dtype, out.shape, out.device.type) == (torch.float32, request[1].shape, device)
        check(out, *request)


def test_it_describes_the_model_and_checks_it_if_asked(folder, experts, tmp_path):
    with ExpertClient(experts.address, model=folder) as client:
        info = client.info
    assert (info.model_type, info.moe_layers) == ("qwen3_moe", (0, 1, 2))
    assert (info.hidden_size, info.num_experts, info.top_k) == (160, 7, 5)
    with pytest.raises(StartError, match="holds another model"):
        ExpertClient(experts.address, model=write_random_checkpoint(tmp_path, "qwen3_moe", seed=1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_types_and_strides_are_taken(client, check, dtype):
    x, ids, weights = (tensor.T.contiguous().T for tensor in random_rows(9))
    rows = x.to(dtype), ids.to(torch.int16), weights.to(dtype)
    check(run(client, 1, *rows), 1, *rows)


def test_the_inputs_may_change_after_submit(client, check):
    x, ids, weights = random_rows(MAILBOX_ROWS + 2)
    given = x.bfloat16(), ids.int(), weights.clone()
    client.submit(2, *given)
    for tensor in given:
        tensor.zero_()
    check(client.wait(), 2, x, ids, weights)


@pytest.mark.parametrize(
    ("field", "spoil"),
    [
        *(("layer", lambda _, layer=layer: layer) for layer in (3, -1, True, 1.0, None)),
        *(("x", spoil) for spoil in (torch.Tensor.numpy, torch.Tensor.int, torch.Tensor.to_sparse, torch.sum)),
        ("x", lambda x: x[None]),
        ("x", lambda x: x[:, 1:]),
        ("x", lambda x: x.to("meta")),
        ("x", torch.Tensor.requires_grad_),
        *(("ids", spoil) for spoil in (torch.Tensor.float, torch.Tensor.bool, torch.Tensor.tolist)),
        ("ids", lambda ids: ids[1:]),
        *(("ids", lambda ids, id=id: ids.index_fill(1, torch.tensor([4]), id)) for id in (7, -2, 1 << 32)),
        ("weights", lambda weights: weights[:, 1:]),
        ("weights", torch.Tensor.long),
    ],
)
def test_bad_input_is_named_and_harms_nothing(client, check, field, spoil):
    good = dict(zip(("layer", "x", "ids", "weights"), (1, *random_rows(4)), strict=True))
    with pytest.raises(RequestError) as error:
        client.submit(**good | {field: spoil(good[field] + 0)})
    assert error.value.field == field
    check(run(client, *good.values()), *good.values())


def test_calls_out_of_order_are_refused(client, check):
    with pytest.raises(RequestError, match="call submit"):
        client.wait()
    client.submit(0, *random_rows(2))
    with pytest.raises(RequestError, match="call wait"):
        client.submit(1, *random_rows(3))
    check(client.wait(), 0, *random_rows(2))
    client.submit(0, *random_rows(2))
    client.close()
    for call in (client.wait, lambda: client.submit(0, *random_rows(2))):
        with pytest.raises(ServiceError, match="is closed"):
            call()


def test_threads_get_their_own_results_and_wait_for_nobody(client, check):
    requests = [(seed % 3, *random_rows(1 + seed % 7, seed)) for seed in range(60)]
    client.submit(0, *random_rows(MAILBOX_ROWS + 1))
    with ThreadPoolExecutor(4) as pool:
        outs = list(pool.map(lambda request: run(client, *request), requests))
    check(client.wait(), 0, *random_rows(MAILBOX_ROWS + 1))
    for out, request in zip(outs, requests, strict=True):
        check(out, *request)


def test_an_interrupt_spoils_no_request(client, check, monkeypatch):
    def interrupt():
        monkeypatch.undo()
        raise KeyboardInterrupt

    with ThreadPoolExecutor(1) as other:
        other.submit(client.submit, 0, *random_rows(5)).result()
        monkeypatch.setattr(client._link, "wait", interrupt)
        with pytest.raises(KeyboardInterrupt):
            client.submit(1, *random_rows(5, seed=1))
        check(run(client, 2, *random_rows(5, seed=2)), 2, *random_rows(5, seed=2))
        check(other.submit(client.wait).result(), 0, *random_rows(5))


def test_a_fork_must_make_its_own(client, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ServiceError, match="after a fork"):
        patch.setattr(os, "getpid", lambda: 0)
        client.submit(0, *random_rows(1))


def test_a_dropped_client_leaves_nothing(experts):
    gc.collect()
    descriptors = len(os.listdir("/proc/self/fd"))
    ExpertClient(experts.address).submit(0, *random_rows(1))
    assert len(os.listdir("/proc/self/fd")) == descriptors
    wait_until(lambda: protocol.ask(experts.address, "stats")["clients"] == 0)


@pytest.mark.parametrize("number", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.long)])
def test_a_dead_or_stopped_sidecar_is_an_error_not_a_hang(folder, number):
    with Experts(folder) as experts, ExpertClient(experts.ready().address) as client:
        os.kill(pid := experts.pid, number)
        wait_until(lambda: is_gone(pid))  # kt-experts kills one that stays stopped
        for _ in range(2):
            with pytest.raises(ServiceError, match="has ended or stopped answering"):
                run(client, 0, *random_rows(2))
