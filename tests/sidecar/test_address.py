import os
import socket
import stat
import tempfile
from pathlib import Path

import pytest

from kt_service.common.errors import StartError
from kt_service.sidecar import address as addresses
from kt_service.sidecar import protocol
from kt_service.sidecar.address import listening, parse_address


@pytest.fixture
def path():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder) / "a"


def refused(path, message):
    with pytest.raises(StartError, match=message), listening(str(path)):
        pass


def test_only_the_user_can_reach_the_sockets_and_they_are_removed(path):
    umask = os.umask(0)
    try:
        with listening(str(path)):
            assert [stat.S_IMODE(file.stat().st_mode) for file in path.parent.iterdir()] == [0o600, 0o600]
    finally:
        os.umask(umask)
    assert not list(path.parent.iterdir())


def test_a_live_address_is_refused_and_stays_live(path):
    with listening(str(path)):
        refused(path, "is in use")
        protocol.connect(str(path)).close()


@pytest.mark.parametrize("suffix", ["", ".control"])
@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM])
def test_another_programs_socket_is_replaced_only_once_it_is_stale(path, kind, suffix):
    with socket.socket(socket.AF_UNIX, kind) as other:
        other.bind(f"{path}{suffix}")
        if kind == socket.SOCK_STREAM:
            other.listen()
        refused(path, "is in use")
        assert [file.name for file in path.parent.iterdir()] == [f"a{suffix}"]
    with listening(str(path)):
        protocol.connect(str(path)).close()


@pytest.mark.parametrize("suffix", ["", ".control"])
@pytest.mark.parametrize("make", [Path.touch, Path.mkdir, os.mkfifo, lambda path: path.symlink_to("nowhere")])
def test_no_other_kind_of_file_is_replaced(path, make, suffix):
    make(other := Path(f"{path}{suffix}"))
    before = other.lstat()
    refused(path, "exists and is not a socket")
    assert os.path.samestat(other.lstat(), before) and other.lstat().st_mode == before.st_mode
    assert list(path.parent.iterdir()) == [other]


def test_a_file_that_took_the_sockets_place_is_left(path):
    with listening(str(path)):
        path.unlink()
        path.write_text("mine")
    assert path.read_text() == "mine"


def test_a_rival_that_is_still_binding_keeps_the_address(path):
    with addresses._turn_to_bind(str(path)):
        refused(path, "is in use")


def test_a_missing_folder_is_named(path):
    refused(path / "b", "cannot listen at .*No such file")


@pytest.mark.parametrize("given", ["", "@", "a\0b", "tcp://localhost:1", "localhost:9000", 9000, b"a", "/" + "a" * 99])
def test_what_is_no_address_is_refused(given):
    with pytest.raises(StartError, match="address"):
        parse_address(given)


def test_paths_become_absolute():
    assert [parse_address(given) for given in ("a", Path("~/a"), "@a")] == [f"{Path.cwd()}/a", f"{Path.home()}/a", "@a"]
