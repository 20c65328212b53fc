import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import zmq

from kt_service import _engine
from kt_service.common.errors import ServiceError
from kt_service.common.settings import Settings
from kt_service.sidecar import protocol
from kt_service.sidecar.adapters import packed_file
from kt_service.sidecar.address import control_endpoint, socket_name
from kt_service.sidecar.process import start_sidecar
from tests.support.checkpoints import write_random_checkpoint
from tests.support.reference import RoutedAdapter


@pytest.fixture(scope="module")
def sidecar(tmp_path_factory):
    folder = write_random_checkpoint(tmp_path_factory.mktemp("model"), "granitemoe")
    with start_sidecar(Settings(model=str(folder), isa="avx2", kt_cpuinfer=1), folder) as sidecar:
        sidecar.wait_ready()
        yield sidecar


def test_it_runs_the_forced_kernels_and_loads_no_torch(sidecar):
    description = protocol.ask(sidecar.address, "describe")
    assert (description["kernels"], description["threads"]) == ("avx2", [1])
    assert "libtorch" not in Path(f"/proc/{sidecar.pid}/maps").read_text()


def test_a_runner_gets_a_whole_read_only_arena_and_leaves_nothing(sidecar):
    connection, descriptors = protocol.attach(sidecar.address, protocol.Attach(4))
    with connection:
        assert _engine.Arena.open(descriptors.arena).whole
        with pytest.raises(OSError, match="Bad file descriptor"):
            os.write(descriptors.arena, b"x")
        assert protocol.ask(sidecar.address, "stats")["clients"] == 1
    for descriptor in descriptors:
        os.close(descriptor)
    assert any(protocol.ask(sidecar.address, "stats")["clients"] == 0 for _ in range(100))


@pytest.mark.parametrize("message", [b"\xc1", b"\x93\x01", b"\x01", b"\x81\x01\x01", protocol.encode(op=[], rows=1)])
def test_nonsense_gets_an_error_on_both_sockets(sidecar, message):
    with zmq.Context() as context, context.socket(zmq.REQ) as control:
        control.connect(control_endpoint(sidecar.address))
        control.send(message)
        assert protocol.decode(control.recv())["error"]
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.connect(socket_name(sidecar.address))
        connection.send(message)
        assert "error" in protocol.decode(connection.recv(protocol.MAX_MESSAGE_BYTES))


@pytest.mark.parametrize("rows", [0, -1, 1 << 40, "many"])
def test_an_impossible_mailbox_is_refused(sidecar, rows):
    with pytest.raises(ServiceError, match="the sidecar refused"):
        protocol.attach(sidecar.address, protocol.Attach(rows))


def test_a_refused_request_about_an_adapter_leaves_the_client_attached(sidecar):
    connection, descriptors = protocol.attach(sidecar.address, protocol.Attach(4))
    conversation, layout = (
        protocol.ClientChannel(sidecar.address, connection),
        _engine.Arena.open(descriptors.arena).layout,
    )
    wider = _engine.Layout(layers=layout.layers, experts=layout.experts, hidden=layout.hidden, width=2 * layout.width)
    empty = RoutedAdapter(*[{}] * layout.layers)
    with connection, packed_file(empty, layout) as fitting, packed_file(empty, wider) as unfitting:
        for ask, argument, problem in [
            (conversation.add_adapter, unfitting, "experts of another shape"),
            (conversation.add_adapter, descriptors.doorbell, "must be a memfd"),
            (conversation.remove_adapter, 1, "no such adapter"),
        ]:
            with pytest.raises(protocol.RefusedError, match=problem):
                ask(argument)
        assert conversation.add_adapter(fitting) == 1
        conversation.remove_adapter(1)
    for descriptor in descriptors:
        os.close(descriptor)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_gets_no_memory(sidecar):
    script = """if True:
        import os, socket, sys
        os.setuid(65534)
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        connection.connect("\\0" + sys.argv[1])
        print(connection.recv(1))
    """
    command = [sys.executable, "-c", script, sidecar.address[1:]]
    assert subprocess.run(command, capture_output=True, text=True, timeout=60).stdout == "b''\n"
