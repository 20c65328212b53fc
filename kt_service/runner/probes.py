"""Asks a silent runner whether its step makes progress, for the server's watchdog."""

import os
import socket
import struct
from collections.abc import Callable
from contextlib import suppress

from kt_service.common.errors import ServiceError

MAILBOX_WORDS = struct.Struct("<128xQ632xQ120xQ")  # request, reply and heartbeat, as in csrc/amx/mailbox.h


class Probe:
    """Looks for progress within a step, and never waits for the runner, whose GIL may be held."""

    def __init__(self, asking: socket.socket, mailbox: int) -> None:
        """`answer_probes` is at the socket's other end. `mailbox` is a descriptor."""
        self._asking, self._mailbox = asking, mailbox
        self._seen: tuple[int, ...] = ()

    def has_progressed(self) -> bool:
        """Whether the runner has moved on since the last call."""
        return self._mailbox_has_moved() | self._runner_says_so()

    def _mailbox_has_moved(self) -> bool:
        """It moves in every layer that the sidecar has a part in, inside CUDA graphs too."""
        request, reply, heartbeat = MAILBOX_WORDS.unpack(os.pread(self._mailbox, MAILBOX_WORDS.size, 0))
        # The heart beats for the work of other clients too, which counts only while ours waits behind it.
        before, self._seen = self._seen, (request, reply, heartbeat if request != reply else 0)
        return self._seen != before

    def _runner_says_so(self) -> bool:
        """Reads the answer to the question before, and asks again."""
        answer = b""
        with suppress(OSError):
            answer = self._asking.recv(4096, socket.MSG_DONTWAIT)
        with suppress(OSError):  # the runner is dead, or far behind with its answers
            self._asking.send(b"?", socket.MSG_DONTWAIT)
        return bool(answer)


def answer_probes(descriptor: int, has_progressed: Callable[[], bool]) -> None:
    """Runs on a thread of the runner. It ends in silence when a rank does, which the main thread reports."""
    with socket.socket(fileno=descriptor) as asking, suppress(OSError, ServiceError):
        while asking.recv(4096):
            if has_progressed():
                asking.send(b".")
