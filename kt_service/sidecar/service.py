"""Answers the sidecar's sockets, from before the experts are loaded. Rows never pass through Python."""

import os
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import asdict
from typing import Any, NoReturn

import zmq

from kt_service import _engine
from kt_service.common.memory_file import new_memory_file
from kt_service.sidecar import protocol
from kt_service.sidecar.address import Listeners, control_endpoint
from kt_service.sidecar.fingerprint import ModelFingerprint
from kt_service.sidecar.startup import Loaded


class Service:
    """The thread that answers the sidecar's sockets. It lasts as long as its process."""

    def __init__(self, address: str, listeners: Listeners) -> None:
        self.fingerprint: ModelFingerprint | None = None  # set as soon as it is known, if strangers may attach
        self._serving: tuple[Loaded, _engine.Server] | None = None
        self._connections: dict[int, socket.socket] = {}
        self._mailboxes: dict[int, int] = {}  # both by the connection's descriptor
        # Mapping and freeing adapters takes time, which the sockets must not wait for.
        self._background = ThreadPoolExecutor(1)
        self._awaiting: set[socket.socket] = set()  # the answer to a request about an adapter
        self._borrower: int | None = None  # the mailbox of the client that may write the arena
        self._door = threading.Lock()  # so that none attaches while it is being lent
        self._listener = socket.socket(fileno=os.dup(listeners.attach))
        self._control: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.REP)
        self._control.setsockopt(zmq.IPC_FILTER_UID, os.geteuid())
        self._control.setsockopt(zmq.MAXMSGSIZE, protocol.MAX_MESSAGE_BYTES)
        self._control.setsockopt(zmq.USE_FD, os.dup(listeners.control))  # its own bind would delete any file there
        self._control.bind(control_endpoint(address))
        self._poller = zmq.Poller()
        self._poller.register(self._control, zmq.POLLIN)
        self._poller.register(self._listener.fileno(), zmq.POLLIN)

    def start(self) -> None:
        self._answering = ThreadPoolExecutor(1).submit(self._run)

    def offer(self, loaded: Loaded) -> None:
        """From now on, clients get mailboxes."""
        self._serving = loaded, _engine.Server(loaded.engine)

    def wait(self) -> NoReturn:
        self._answering.result()

    def _run(self) -> NoReturn:
        while True:
            for source, _ in self._poller.poll():
                if source is self._control:
                    self._control.send(protocol.encode(**self._answer(self._control.recv_multipart()[0])))
                elif source == self._listener.fileno():
                    self._accept()
                else:
                    self._hear(self._connections[source])

    def _answer(self, message: bytes) -> dict[str, Any]:
        try:
            op = protocol.decode(message).get("op")
        except ValueError as error:
            return {"error": str(error)}
        if op == "model":
            model = self.fingerprint
            if model and self._serving:
                model = model.after_updates(self._serving[0].arena)
            return {"card": model and asdict(model), "loading": self._serving is None, "pid": os.getpid()}
        if op not in ("describe", "stats"):
            return {"error": "op must be model, describe or stats"}
        if self._serving is None:
            return {"error": "the experts are still loading"}
        loaded, _ = self._serving
        return loaded.description if op == "describe" else {**loaded.engine.counters(), "clients": len(self._mailboxes)}

    def _accept(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except OSError:  # out of descriptors: the newcomer waits until a client leaves
            return time.sleep(protocol.RETRY_SECONDS)
        if protocol.is_same_user(connection):
            connection.setblocking(False)
            self._connections[connection.fileno()] = connection
            self._poller.register(connection.fileno(), zmq.POLLIN)
        else:
            connection.close()

    def _hear(self, connection: socket.socket) -> None:
        """The first message attaches a connection, later ones are about adapters, and its end detaches it."""
        mailbox = self._mailboxes.get(connection.fileno())
        with suppress(OSError), ExitStack() as received:  # an error means that the client is gone
            message, descriptors, _, _ = socket.recv_fds(connection, protocol.MAX_MESSAGE_BYTES, 1)
            for descriptor in descriptors:
                received.callback(os.close, descriptor)
            if message and mailbox is None:
                with self._door:
                    return self._attach(connection, message, descriptors)
            if message and mailbox is not None and connection not in self._awaiting:
                self._awaiting.add(connection)
                self._background.submit(
                    self._answer_client, connection, mailbox, message, descriptors, received.pop_all()
                )
                return
        self._poller.unregister(connection.fileno())
        del self._connections[connection.fileno()]
        if self._serving and mailbox is not None:
            self._background.submit(self._take_arena_from, mailbox)
            self._background.submit(self._serving[1].detach, self._mailboxes.pop(connection.fileno()))
        self._background.submit(connection.close)  # after any answer, which must not reach the descriptor's next owner

    def _answer_client(
        self, connection: socket.socket, mailbox: int, message: bytes, descriptors: list[int], received: ExitStack
    ) -> None:
        lent: list[int] = []
        try:
            with received:
                answer = self._obey(mailbox, protocol.decode(message), descriptors, lent)
        except (ValueError, TypeError, OSError, MemoryError) as error:
            answer = {"error": str(error)[:1000]}
        self._awaiting.remove(connection)
        with suppress(OSError):
            socket.send_fds(connection, [protocol.encode(**answer)], lent)
        for descriptor in lent:
            os.close(descriptor)

    def _obey(self, mailbox: int, request: dict[str, Any], descriptors: list[int], lent: list[int]) -> dict[str, Any]:
        assert self._serving
        _, server = self._serving
        match request.get("op"):
            case "add_adapter":
                if not descriptors:
                    raise ValueError("the adapter's descriptor did not arrive; raise the sidecar's `ulimit -n`")
                return {"adapter": server.add_adapter(mailbox, descriptors[0])}
            case "remove_adapter":
                server.remove_adapter(mailbox, request.get("adapter", 0))
            case "borrow_arena":
                lent.append(self._lend_arena(mailbox))
            case "return_arena":
                self._take_arena_from(mailbox)
            case _:
                raise ValueError("op must be add_adapter, remove_adapter, borrow_arena or return_arena")
        return {}

    def _lend_arena(self, mailbox: int) -> int:
        assert self._serving
        with self._door:
            if (others := len(self._mailboxes) - 1) > 0:
                raise ValueError(f"its experts cannot change while other clients use them, as {others} do; stop those")
            descriptor = os.open(f"/proc/self/fd/{self._serving[0].read_only_arena}", os.O_RDWR)
            self._borrower = mailbox
        return descriptor

    def _take_arena_from(self, mailbox: int) -> None:
        if self._borrower == mailbox:
            self._borrower = None

    def _attach(self, connection: socket.socket, message: bytes, kept_mailbox: list[int]) -> None:
        if self._serving is None or self._borrower is not None:
            connection.send(protocol.encode(loading=True))
            return
        loaded, server = self._serving
        mailbox = os.dup(kept_mailbox[0]) if kept_mailbox else new_memory_file("kt-mailbox")
        try:
            request = protocol.Attach(**protocol.decode(message))
            self._mailboxes[connection.fileno()] = server.attach(mailbox, request.max_rows, loaded.formula.top_k)
        except (ValueError, TypeError, OSError) as error:
            connection.send(protocol.encode(error=str(error)[:1000]))
        else:
            descriptors = protocol.Attachment(loaded.read_only_arena, mailbox, server.doorbell)
            socket.send_fds(connection, [protocol.encode()], descriptors)
        finally:
            os.close(mailbox)
