"""`kt-experts`, and the servers and `LLM`s that attach to it."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kt_service import LLM, ExpertClient, SamplingParams, ServiceError, StartError
from kt_service.checkpoint.converter import Converter
from kt_service.common.settings import Settings
from kt_service.sidecar import protocol
from kt_service.sidecar.address import private_address, socket_name
from kt_service.sidecar.process import start_sidecar
from tests.server.serving import ENDLESS, ENDLESS_CONTEXT, Server
from tests.sidecar.running import PAUSED_BEFORE_LOADING, ROOT, Experts, refusal
from tests.support.checkpoints import read_weights, replace_weights, write_random_checkpoint
from tests.support.processes import children_by_name, is_asleep, wait_until

GREEDY = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True, logprobs=True)
ON_CPU = {"device": "cpu", "context_length": 64}
PAUSED_WHILE_IMPORTING = """if True:
    import runpy, sys
    sys.addaudithook(lambda event, arguments: event == "import" and arguments[0] == "numpy" and input("paused"))
    runpy.run_module("kt_service.cli.experts", run_name="__main__")
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return write_random_checkpoint(folder, "qwen3_moe", max_position_embeddings=ENDLESS_CONTEXT)


@pytest.fixture(scope="module")
def experts(folder):
    with Experts(folder) as experts:
        yield experts.ready()
        assert "Traceback" not in experts.output


@pytest.fixture(scope="module")
def expected(folder):
    with LLM(folder, **ON_CPU) as llm:
        return llm.generate("hello", GREEDY)


def clients(experts):
    return protocol.ask(experts.address, "stats")["clients"]


def attach(model, experts, **options):
    start_sidecar(Settings(model=str(model), experts=experts.address, **options), model).close()


def test_it_loads_no_torch_and_sleeps(experts):
    pids = experts.process.pid, experts.pid
    assert not any("libtorch" in Path(f"/proc/{pid}/maps").read_text() for pid in pids)
    assert "Routed experts: bf16" in experts.output
    wait_until(lambda: is_asleep(pids), patience=30)


def test_it_takes_only_its_own_flags(folder):
    assert "unrecognized arguments: --device" in refusal(folder, "--device", "cpu")


def test_a_live_address_is_refused(folder, experts):
    assert "is in use" in refusal(folder, address=experts.address)
    attach(folder, experts)


def test_a_failed_start_leaves_no_socket(tmp_path, experts):
    address = Path(experts.address).with_name("other")
    assert "config.json" in refusal(tmp_path, address=address)
    assert not list(address.parent.glob("other*"))


@pytest.mark.long
def test_a_killed_sidecars_address_is_taken_again_and_a_signal_frees_it(folder):
    with Experts(folder) as first:
        first.ready().kill()
        assert Path(first.address).is_socket()
        with pytest.raises(StartError, match="no sidecar listens at"):
            LLM(folder, experts=first.address)
        with Experts(folder, address=first.address) as second, ExpertClient(second.ready().address):
            second.process.terminate()
            assert second.process.wait() == 0
        assert not list(Path(first.address).parent.glob("*.sock*"))


@pytest.mark.long
def test_clients_wait_for_the_load_but_another_model_is_refused_at_once(folder, tmp_path):
    with Experts(folder, launcher=("-c", PAUSED_BEFORE_LOADING)) as experts, ThreadPoolExecutor(1) as pool:
        client = pool.submit(ExpertClient, experts.once_it_says("paused").address)
        with pytest.raises(StartError, match="its model_type is qwen3_moe, not granitemoe"):
            LLM(write_random_checkpoint(tmp_path, "granitemoe"), experts=experts.address)
        assert not client.done()
        os.kill(experts.pid, signal.SIGUSR1)
        client.result().close()


@pytest.mark.long
def test_a_signal_while_loading_ends_it_and_the_wait_for_it(folder):
    with Experts(folder, launcher=("-c", PAUSED_BEFORE_LOADING)) as experts, ThreadPoolExecutor(1) as pool:
        client = pool.submit(ExpertClient, experts.once_it_says("paused").address)
        attach(folder, experts)
        experts.process.send_signal(signal.SIGINT)
        assert experts.process.wait() == 0
        assert not list(Path(experts.address).parent.glob("*.sock*"))
        with pytest.raises((StartError, ServiceError), match=experts.address):
            client.result()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_while_importing_ends_it_quietly(folder, number):
    with Experts(folder, launcher=("-c", PAUSED_WHILE_IMPORTING)) as experts:
        experts.once_it_says("paused").process.send_signal(number)
        assert (experts.process.wait(), "Traceback" in experts.output) == (0, False)


def test_several_llms_share_it_and_leave_it_running(folder, experts, expected):
    before = children_by_name(os.getpid())
    with (
        LLM(folder, experts=experts.address, **ON_CPU) as one,
        LLM(folder, experts=Path(experts.address), **ON_CPU) as other,
        ThreadPoolExecutor(2) as pool,
    ):
        assert children_by_name(os.getpid()) == before
        wait_until(lambda: clients(experts) == 2)
        assert list(pool.map(lambda llm: llm.generate("hello", GREEDY), (one, other))) == [expected] * 2
    wait_until(lambda: clients(experts) == 0)


@pytest.mark.long
def test_a_server_attaches_and_ends_with_the_sidecar(folder, expected):
    with Experts(folder) as experts, Server(folder, "--experts", experts.ready().address, "--device", "cpu") as server:
        assert set(server.ready().pids) == {"front end", "runner"}
        sampling = {"max_new_tokens": 12, "temperature": 0, "ignore_eos": True}
        answer = server.post("/generate", {"text": "hello", "sampling_params": sampling})
        assert answer.json()["output_ids"] == expected.token_ids

        with LLM(folder, experts=experts.address, **ON_CPU) as llm:
            events = server.events("/generate", ENDLESS)
            next(events)
            assert llm.generate("hello", GREEDY) == expected
            experts.kill()
            cause = f"the sidecar at {experts.address} has ended"
            with pytest.raises(ServiceError, match=cause):
                llm.generate("hello", GREEDY)
        *_, error, _ = events
        assert cause in error["error"]["message"]
        assert (server.process.wait(), cause in server.output, "Traceback" in server.output) == (1, True, False)


@pytest.mark.long
def test_servers_come_and_go_and_an_idle_one_notices_the_sidecars_end(folder):
    with Experts(folder) as experts:
        flags = ("--experts", experts.ready().address, "--device", "cpu", "--context-length", 64)
        with Server(folder, *flags) as one, Server(folder, *flags) as other:
            one.ready(), other.ready()
            one.process.kill()
            wait_until(lambda: clients(experts) == 1)
            assert other.post("/generate", {"text": "a", "sampling_params": {"max_new_tokens": 2}}).status_code == 200
            experts.process.terminate()
            assert (other.process.wait(), "has ended" in other.output) == (1, True)


def test_a_client_that_never_rests_starves_nobody_and_may_be_killed(folder, experts, expected):
    script = """if True:
        import sys, numpy
        from kt_service import _engine
        from kt_service.sidecar import protocol
        connection, descriptors = protocol.attach(sys.argv[1], protocol.Attach(16))
        client = _engine.Client(descriptors.mailbox, descriptors.doorbell, connection.fileno(), False)
        rows = numpy.zeros((16, 160), "i2"), numpy.zeros((16, 5), "i4"), numpy.zeros((16, 5), "f4")
        client.open_step()
        while True:
            client.submit(0, *rows)
    """
    calls = protocol.ask(experts.address, "stats")["calls"]
    with subprocess.Popen([sys.executable, "-c", script, experts.address], cwd=ROOT) as greedy:
        try:
            wait_until(lambda: protocol.ask(experts.address, "stats")["calls"] > calls + 10)
            with LLM(folder, experts=experts.address, **ON_CPU) as llm:
                assert llm.generate("hello", GREEDY) == expected
            assert greedy.poll() is None
        finally:
            greedy.kill()
    wait_until(lambda: clients(experts) == 0 and is_asleep([experts.pid]))


def test_a_copy_with_other_shards_and_a_conversion_are_the_same_model(folder, experts, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    replace_weights(copy, dict(reversed(read_weights(folder).items())))
    attach(copy, experts)
    Converter(folder, tmp_path / "int8", "int8").run(1, lambda _: None, lambda _: None)
    attach(tmp_path / "int8", experts)
    with Experts(tmp_path / "int8") as converted:
        attach(folder, converted.ready())


@pytest.mark.parametrize("tuned", ["1.mlp.experts.4.up_proj", "2.self_attn.v_proj"])
def test_a_fine_tune_of_one_matrix_is_another_model(folder, experts, tmp_path, tuned):
    copy, weights = shutil.copytree(folder, tmp_path / "copy"), read_weights(folder)
    weights[f"model.layers.{tuned}.weight"] *= 1.01
    replace_weights(copy, weights)
    with pytest.raises(StartError, match=f"holds another model \\({folder}\\) than {copy}: its weights differ"):
        LLM(copy, experts=experts.address)


def test_other_settings_of_the_experts_make_another_model(folder, experts, tmp_path):
    write_random_checkpoint(tmp_path, "qwen3_moe", hidden_act="gelu")
    with pytest.raises(StartError, match="its activation is swiglu, not gelu"):
        attach(tmp_path, experts)
    with pytest.raises(StartError, match="only one of the two has --load-format dummy"):
        attach(folder, experts, load_format="dummy")


@pytest.mark.parametrize(
    "option",
    [
        {"expert_format": "int8"},
        {"kt_weight_path": "a"},
        {"kt_cpuinfer": 1},
        {"kt_threadpool_count": 1},
        {"kt_numa_nodes": [0]},
    ],
)
def test_a_flag_of_the_sidecar_is_refused_beside_a_running_one(folder, experts, option):
    with pytest.raises(StartError, match=f"--{next(iter(option)).replace('_', '-')} cannot change the running sidecar"):
        LLM(folder, experts=experts.address, **option)


def test_the_experts_need_no_free_memory_when_a_sidecar_has_them(folder, experts, monkeypatch):
    monkeypatch.setattr("kt_service.sidecar.preflight.free_memory", lambda: 0)
    LLM(folder, experts=experts.address, **ON_CPU).close()


def test_another_protocol_version_is_named(folder, experts, monkeypatch):
    theirs = protocol.VERSION
    monkeypatch.setattr(protocol, "VERSION", 99)
    with pytest.raises(StartError, match=f"protocol version {theirs}, not 99; run the same release"):
        LLM(folder, experts=experts.address)


def test_what_is_no_sidecar_is_an_error_not_a_hang(folder, monkeypatch):
    monkeypatch.setattr(protocol, "ANSWER_SECONDS", 0.1)
    for kind, message in ((socket.SOCK_SEQPACKET, "gave no answer"), (socket.SOCK_STREAM, "sidecar .*at")):
        with socket.socket(socket.AF_UNIX, kind) as other:
            other.bind(socket_name(address := private_address()))
            other.listen()
            with pytest.raises(StartError, match=message):
                LLM(folder, experts=address)


def test_a_servers_own_sidecar_takes_no_strangers(folder):
    with start_sidecar(Settings(model=str(folder)), folder) as sidecar:
        sidecar.wait_ready()
        with pytest.raises(StartError, match="private to its server"):
            ExpertClient(sidecar.address)
