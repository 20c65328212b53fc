"""How clients talk to a sidecar.

Control is msgpack over ZMQ: `{"version", "op"}` in, the answer or `{"error"}` out. ZMQ cannot carry descriptors, so
a client attaches over a Unix socket: it sends an `Attach` and gets those of the arena, its mailbox and the doorbell,
or `{"loading"}` if it must ask again. The mailbox is served as long as that connection lasts. A client that has
outlived a sidecar sends its mailbox's descriptor along, and keeps that memory.

So do the client's adapters. On that connection, `{"op": "add_adapter"}` with a packed adapter's descriptor gets
`{"adapter": number}`, and `{"op": "remove_adapter", "adapter": number}` gets `{}`.
For a weight update, `{"op": "borrow_arena"}` gets the only client a writable descriptor of the arena. Nobody can attach
until it sends `{"op": "return_arena"}` or leaves.
A client that asks again before it has its answer is detached.
"""

import os
import socket
import struct
import threading
import time
from typing import Any, NamedTuple

import msgpack
import zmq

from kt_service.common.errors import ServiceError
from kt_service.sidecar.address import control_endpoint, socket_name

VERSION = 5  # it also stands for the layouts of the arena and the mailbox
MAX_MESSAGE_BYTES = 4096
ANSWER_SECONDS = 10
LOADING_ANSWER_SECONDS = 60  # a machine that is filling its memory can stall, and a load is dear to repeat
RETRY_SECONDS = 0.05


class Attach(NamedTuple):
    max_rows: int


class Attachment(NamedTuple):
    """The descriptors that an attached client gets, and must close."""

    arena: int
    mailbox: int
    doorbell: int


class RefusedError(ServiceError):
    """The sidecar is well, and has changed nothing."""


class ClientChannel:
    """A client's requests on its connection to the sidecar. Threads take turns."""

    def __init__(self, address: str, connection: socket.socket) -> None:
        self._address, self._connection = address, connection
        self._turn = threading.Lock()
        self._unanswered = False

    def attach(self, request: Attach, mailbox: int | None) -> list[int]:
        """Asks once for an Attachment's descriptors. None come while the sidecar loads."""
        answer = self._ask(encode(**request._asdict()), [] if mailbox is None else [mailbox])
        if not answer.get("loading") and len(answer["descriptors"]) != len(Attachment._fields):
            raise ServiceError("this process has too many open files to attach to the sidecar; raise `ulimit -n`")
        return list(answer["descriptors"])

    def add_adapter(self, memfd: int) -> int:
        return int(self._ask(encode(op="add_adapter"), [memfd])["adapter"])

    def remove_adapter(self, number: int) -> None:
        self._ask(encode(op="remove_adapter", adapter=number), [])

    def borrow_arena(self) -> int:
        """The caller closes the descriptor."""
        if not (descriptors := self._ask(encode(op="borrow_arena"), [])["descriptors"]):
            raise RefusedError("this process has too many open files to get the arena; raise `ulimit -n`")
        return int(descriptors[0])

    def return_arena(self) -> None:
        self._ask(encode(op="return_arena"), [])

    def _ask(self, message: bytes, descriptors: list[int]) -> dict[str, Any]:
        with self._turn:
            try:
                if self._unanswered:  # its caller was interrupted, or gave up
                    for descriptor in self._receive()[1]:
                        os.close(descriptor)
                socket.send_fds(self._connection, [message], descriptors)
                self._unanswered = True
                answer, received = self._receive()
                return _accepted(self._address, answer) | {"descriptors": received}
            except TimeoutError:
                raise _silent(self._address, LOADING_ANSWER_SECONDS) from None
            except OSError:
                raise _stopped(self._address) from None

    def _receive(self) -> tuple[bytes, list[int]]:
        answer, descriptors, _, _ = socket.recv_fds(self._connection, MAX_MESSAGE_BYTES, len(Attachment._fields))
        if not answer:
            raise _stopped(self._address)
        self._unanswered = False
        return answer, descriptors


def encode(**fields: Any) -> bytes:
    return msgpack.packb({"version": VERSION, **fields})


def decode(message: bytes) -> dict[str, Any]:
    """Raises ValueError for anything but a message of this version."""
    try:
        fields = msgpack.unpackb(message)
    except ValueError:
        raise ValueError("the message is not msgpack") from None
    version = fields.pop("version", None) if isinstance(fields, dict) else None
    if version != VERSION:
        raise ValueError(f"the message is of protocol version {version}, not {VERSION}")
    return fields


def is_same_user(connection: socket.socket) -> bool:
    _, user, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(user == os.geteuid())


def connect(address: str) -> socket.socket:
    """Until something is sent, the connection becomes readable only when the sidecar ends."""
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.settimeout(LOADING_ANSWER_SECONDS)
    try:
        connection.connect(socket_name(address))
        if not is_same_user(connection):
            raise PermissionError
    except OSError as error:
        connection.close()
        if isinstance(error, FileNotFoundError | ConnectionError):
            raise ServiceError(f"no sidecar listens at {address}; check the address, or start kt-experts") from None
        if isinstance(error, PermissionError):
            raise ServiceError(f"{address} belongs to another user; start your own kt-experts") from None
        raise ServiceError(f"cannot reach a sidecar at {address} ({error.strerror}); check the address") from None
    return connection


def ask(address: str, op: str) -> dict[str, Any]:
    with connect(address) as presence, zmq.Context() as context, context.socket(zmq.REQ) as control:
        control.linger = 0
        control.connect(control_endpoint(address))
        control.send(encode(op=op))
        readable, _, failed = zmq.select([control, presence], [], [presence], ANSWER_SECONDS)
        if control not in readable:
            raise _stopped(address) if readable or failed else _silent(address, ANSWER_SECONDS)
        return _accepted(address, control.recv())


def attach(address: str, request: Attach, mailbox: int | None = None) -> tuple[socket.socket, Attachment]:
    """Blocks while the sidecar loads."""
    connection = connect(address)
    try:
        while not (descriptors := ClientChannel(address, connection).attach(request, mailbox)):
            time.sleep(RETRY_SECONDS)
    except BaseException:
        connection.close()
        raise
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return connection, Attachment(*descriptors)


def _accepted(address: str, message: bytes) -> dict[str, Any]:
    try:
        answer = decode(message)
    except ValueError as error:
        raise ServiceError(
            f"cannot understand the sidecar at {address}: {error}; run the same release of kt-service on both sides"
        ) from None
    if "error" in answer:
        raise RefusedError(f"the sidecar refused: {answer['error']}")
    return answer


def _stopped(address: str) -> ServiceError:
    return ServiceError(f"the sidecar at {address} stopped before it answered; see its log")


def _silent(address: str, seconds: float) -> ServiceError:
    return ServiceError(f"the sidecar at {address} gave no answer within {seconds} seconds; restart it")
