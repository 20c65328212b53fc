"""Where a sidecar listens: two Unix sockets, at its address and beside it.

An address is a path. If it begins with `@`, it is an abstract name instead, and no file can outlive the sidecar.
"""

import errno
import os
import re
import secrets
import socket
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from xxhash import xxh3_64

from kt_service.common.errors import StartError

CONTROL_SUFFIX = ".control"
MAX_BYTES = 107 - len(CONTROL_SUFFIX)  # the kernel's limit
NETWORK_ADDRESS = re.compile(r"\w+://.*|[^/]*:\d+")


class Listeners(NamedTuple):
    """Descriptors of listening sockets."""

    attach: int
    control: int


def parse_address(given: str | os.PathLike[str]) -> str:
    """Makes a path absolute, so that it means the same in every process."""
    text = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(text, str) or text in ("", "@") or "\0" in text or NETWORK_ADDRESS.fullmatch(text):
        raise StartError(f"a sidecar's address is the path of a Unix socket, such as ~/experts.sock, not {given!r}")
    address = text if text.startswith("@") else os.path.abspath(os.path.expanduser(text))
    if len(os.fsencode(address)) > MAX_BYTES:
        raise StartError(f"the address {address} is over {MAX_BYTES} bytes, too long for a socket; shorten it")
    return address


def private_address() -> str:
    return f"@kt-{os.getpid()}-{secrets.token_hex(8)}"


def socket_name(address: str) -> str:
    return "\0" + address[1:] if address.startswith("@") else address


def control_endpoint(address: str) -> str:
    return f"ipc://{address}{CONTROL_SUFFIX}"


@contextmanager
def listening(address: str) -> Iterator[Listeners]:
    """Takes the address, unless it is in use. Leaving closes the sockets and removes their files."""
    with ExitStack() as resources:
        try:
            with _turn_to_bind(address):
                attach = _listen(address, socket.SOCK_SEQPACKET, resources)
                control = _listen(address + CONTROL_SUFFIX, socket.SOCK_STREAM, resources)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise StartError(f"{address} is in use; stop what listens there, or choose another address") from None
            raise StartError(f"cannot listen at {address} ({error.strerror}); choose another address") from None
        yield Listeners(attach, control)


@contextmanager
def listening_privately() -> Iterator[tuple[str, int]]:
    """A new abstract address, and the descriptor of a stream socket that listens at it."""
    with ExitStack() as resources:
        address = private_address()
        yield address, _listen(address, socket.SOCK_STREAM, resources)


@contextmanager
def _turn_to_bind(address: str) -> Iterator[None]:
    """A lock that leaves no file. A socket that is bound and does not listen yet would look stale to a rival."""
    digest = xxh3_64(os.fsencode(os.path.realpath(address))).hexdigest()
    with socket.socket(socket.AF_UNIX) as lock:
        lock.bind(f"\0kt-binding-{digest}")
        yield


def _listen(address: str, kind: socket.SocketKind, resources: ExitStack) -> int:
    listener = resources.enter_context(socket.socket(socket.AF_UNIX, kind))
    if address.startswith("@"):
        listener.bind(socket_name(address))
    else:
        _remove_if_stale(address, kind)
        listener.bind(address)
        resources.callback(_remove_if_same, address, os.lstat(address))
        os.chmod(address, 0o600)  # nobody can connect before `listen`
    listener.listen(socket.SOMAXCONN)
    listener.setblocking(False)
    return listener.fileno()


def _remove_if_stale(path: str, kind: socket.SocketKind) -> None:
    if not os.path.lexists(path):
        return
    if not stat.S_ISSOCK(os.lstat(path).st_mode):
        raise StartError(f"{path} exists and is not a socket; move it away, or choose another address")
    with socket.socket(socket.AF_UNIX, kind) as probe:
        probe.setblocking(False)
        if probe.connect_ex(path) == errno.ECONNREFUSED:
            os.unlink(path)


def _remove_if_same(path: str, ours: os.stat_result) -> None:
    with suppress(OSError):
        if os.path.samestat(os.lstat(path), ours):
            os.unlink(path)
