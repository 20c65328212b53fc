"""Messages between two ranks, over a socket pair, which has no address that anybody else could reach."""

import math
import socket
import struct
from dataclasses import dataclass
from typing import Any

import ml_dtypes  # noqa: F401  (it gives numpy the names of its types)
import msgpack
import numpy as np

HEADER = struct.Struct("Q")  # the bytes that follow
MAX_DESCRIPTORS = 8
ARRAY, DESCRIPTOR = range(2)


@dataclass(frozen=True)
class Descriptor:
    """An open file. It arrives as a number of the receiver's own."""

    number: int


class EncodedMessage:
    """A message of msgpack's values, numpy arrays and descriptors. It is encoded once, however many get it."""

    def __init__(self, value: Any) -> None:
        self.descriptors: list[int] = []
        body = msgpack.packb(value, default=self._encode, unicode_errors="surrogateescape")
        self.data = HEADER.pack(len(body)) + body

    def _encode(self, value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, np.ndarray):
            return msgpack.ExtType(ARRAY, msgpack.packb((value.dtype.name, value.shape, value.tobytes())))
        if isinstance(value, Descriptor):
            self.descriptors.append(value.number)
            return msgpack.ExtType(DESCRIPTOR, bytes([len(self.descriptors) - 1]))
        raise TypeError(f"a {type(value).__name__} cannot travel between ranks")


class Channel:
    """One end of the socket pair. Both directions raise OSError once the other side is gone."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)  # whatever default timeout the embedding program has set
        connection.set_inheritable(False)
        self._connection = connection

    def send(self, message: EncodedMessage) -> None:
        sent = socket.send_fds(self._connection, [message.data], message.descriptors) if message.descriptors else 0
        if sent < len(message.data):
            self._connection.sendall(memoryview(message.data)[sent:], socket.MSG_NOSIGNAL)

    def receive(self) -> tuple[Any, list[int]]:
        """The value, and the descriptors in it, which the caller closes."""
        start, descriptors, _, _ = socket.recv_fds(self._connection, HEADER.size, MAX_DESCRIPTORS)
        (size,) = HEADER.unpack(start + self._read(HEADER.size - len(start)))

        def decode(kind: int, data: bytes) -> Any:
            if kind == DESCRIPTOR:
                return descriptors[data[0]]
            dtype, shape, values = msgpack.unpackb(data)
            return np.frombuffer(values, dtype, math.prod(shape)).reshape(shape).copy()

        value = msgpack.unpackb(
            self._read(size), ext_hook=decode, strict_map_key=False, unicode_errors="surrogateescape"
        )
        return value, descriptors

    def close(self) -> None:
        self._connection.close()

    def _read(self, size: int) -> bytearray:
        left = memoryview(data := bytearray(size))
        while left:
            if not (count := self._connection.recv_into(left)):
                raise ConnectionResetError("the other rank has ended")
            left = left[count:]
        return data
