"""The two kinds of rank. The leader starts the followers and watches them; when one ends, it ends them all."""

import logging
import os
import secrets
import select
import socket
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import InvalidStateError, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any, NoReturn

import torch
from torch import Tensor

from kt_service.common.errors import ServiceError, StartError
from kt_service.common.processes.child import Child
from kt_service.runner.distributed.channel import Channel, EncodedMessage
from kt_service.runner.distributed.collectives import Collectives, connect, device_of, meeting_file, ranks_per_device
from kt_service.runner.distributed.group import Group

logger = logging.getLogger(__name__)

BLAME_SECONDS = 2  # from a rank's sockets' closing to the news of its end


class ConnectedGroup(Group, ABC):
    """What the leader and the followers share: the collectives, and how a failure of one is reported."""

    is_alone = False
    _collectives: Collectives | None = None

    def sum(self, tensor: Tensor) -> Tensor:
        with self._connected() as collectives:
            collectives.sum(tensor := tensor.contiguous())
        return tensor

    def broadcast(self, tensor: Tensor) -> None:
        with self._connected() as collectives:
            collectives.broadcast(tensor)

    def stack(self, tensor: Tensor) -> Tensor:
        with self._connected() as collectives:
            return collectives.stack(tensor.contiguous())

    def _connect(self, file: int, device: torch.device) -> None:
        name = self.gather(secrets.token_hex(8))[0]  # now all have started, so none waits long at the file
        with self._blaming():
            self._collectives = connect(file, name, self.rank, self.size, device)
        self.fits_in_graphs = self._collectives.fits_in_graphs
        self.paths.append(f"{self.size} rank{'s' * (self.size > 1)} over {self._collectives.name}")

    @contextmanager
    def _connected(self) -> Iterator[Collectives]:
        assert self._collectives
        with self._blaming():
            yield self._collectives

    @contextmanager
    def _blaming(self) -> Iterator[None]:
        self.check()
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except (OSError, RuntimeError) as error:
            cause = str(error).partition("\n")[0]
            self._give_up(f"rank {self.rank} has lost touch with the others ({cause}); restart the server")

    @abstractmethod
    def _give_up(self, problem: str) -> NoReturn: ...


class Leader(ConnectedGroup):
    def __init__(self, size: int, device: torch.device, main: Callable[..., None], arguments: dict[str, Any]) -> None:
        """Each follower runs `main(on_ready, place, **arguments)`, and makes a `Follower(**place)`."""
        super().__init__(0, size)
        self._orders: list[Channel] = []
        self._errands: list[Channel] = []
        self._asking = threading.Lock()
        self._followers: list[Child] = []
        if device.type == "cuda" and ranks_per_device(device, size) > 1:
            count = torch.cuda.device_count()
            logger.warning(
                f"{size} ranks share {count} GPU{'s' * (count > 1)}, which is slow; lower --tp-size to {count}"
            )
        with ExitStack() as resources:
            self._alarm = os.eventfd(0)
            resources.callback(os.close, self._alarm)
            for rank in range(1, size):
                place = {"rank": rank, "size": size, "device": str(device_of(rank, device))}
                self._start(place | {"file": meeting_file()}, main, arguments, resources)
            watcher = threading.Thread(target=self._watch, name="kt-ranks", daemon=True)
            watcher.start()
            resources.callback(setattr, self, "_collectives", None)
            resources.callback(watcher.join)
            resources.callback(os.eventfd_write, self._alarm, 1)
            self._connect(meeting_file(), device)
            self._resources = resources.pop_all()

    def tell(self, order: str, *arguments: Any) -> None:
        self._send(self._orders, (order, arguments))

    def ask(self, order: str, *arguments: Any) -> list[Any]:
        with self._asking:
            self._send(self._errands, (order, arguments))
            return self._receive(self._errands)

    def agree(self, value: Any) -> Any:
        self._send(self._orders, value)
        return value

    def gather(self, value: Any) -> list[Any]:
        return list(self.agree([value, *self._receive(self._orders)]))

    def close(self) -> None:
        self._resources.close()

    def _start(
        self, place: dict[str, Any], main: Callable[..., None], arguments: dict[str, Any], resources: ExitStack
    ) -> None:
        with ExitStack() as theirs:
            for kind, channels in (("orders", self._orders), ("errands", self._errands)):
                near, far = socket.socketpair()
                channels.append(Channel(resources.enter_context(near)))
                place[kind] = theirs.enter_context(far).fileno()
            files = [place[kind] for kind in ("orders", "errands", "file")]
            child = Child(f"process of rank {place['rank']}", main, arguments | {"place": place}, files)
        self._followers.append(resources.enter_context(child))
        child.guard()

    def _send(self, channels: list[Channel], value: Any) -> None:
        message = EncodedMessage(value)
        with self._blaming():
            for channel in channels:
                channel.send(message)

    def _receive(self, channels: list[Channel]) -> list[Any]:
        with self._blaming():
            return [channel.receive()[0] for channel in channels]

    def _give_up(self, problem: str) -> NoReturn:
        if not wait([self.failure], BLAME_SECONDS).done:
            self._fail(ServiceError(problem))
            os.eventfd_write(self._alarm, 1)
        error = self.failure.result()
        raise type(error)(str(error)) from None

    def _fail(self, error: StartError | ServiceError) -> None:
        with suppress(InvalidStateError):  # the first cause stands
            self.failure.set_result(error)

    def _watch(self) -> None:
        """Waits until a follower ends or the alarm rings, and then frees this rank from every wait for the others."""
        news = select.poll()
        for source in (self._alarm, *(follower.fileno() for follower in self._followers)):
            news.register(source, select.POLLIN)
        while self._alarm not in dict(news.poll()):
            if error := next(filter(None, (follower.failure(within=0) for follower in self._followers)), None):
                self._fail(error)
                break
        for follower in self._followers:
            follower.close()
        if self._collectives:
            self._collectives.abort()


class Follower(ConnectedGroup):
    """A rank other than 0, which lasts as long as its process."""

    def __init__(self, rank: int, size: int, device: str, orders: int, errands: int, file: int) -> None:
        super().__init__(rank, size)
        self._orders, self._errands = (Channel(socket.socket(fileno=number)) for number in (orders, errands))
        self._handlers: dict[str, Callable[..., Any]] = {}
        self.device = torch.device(device)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        self._connect(file, self.device)

    def obey(self, order: str, handler: Callable[..., Any]) -> None:
        self._handlers[order] = handler

    def agree(self, value: Any) -> Any:
        """Gives the leader's value. A descriptor in it is the caller's to close."""
        with self._blaming():
            return self._orders.receive()[0]

    def gather(self, value: Any) -> list[Any]:
        with self._blaming():
            self._orders.send(EncodedMessage(value))
        return list(self.agree(None))

    def serve(self, around: Callable[[], AbstractContextManager[None]]) -> NoReturn:
        """Carries out the leader's orders for good. `around` surrounds each one that is told."""
        threading.Thread(target=self._run_errands, daemon=True).start()
        while True:
            self._carry_out(self._orders, around)

    def _run_errands(self) -> None:
        try:
            while True:
                self._errands.send(EncodedMessage(self._carry_out(self._errands, nullcontext)))
        finally:
            self._errands.close()  # which the leader takes for a failure

    def _carry_out(self, channel: Channel, around: Callable[[], AbstractContextManager[None]]) -> Any:
        with self._blaming():
            (order, arguments), descriptors = channel.receive()
        try:
            with around():
                return self._handlers[order](*arguments)
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def _give_up(self, problem: str) -> NoReturn:
        time.sleep(BLAME_SECONDS)  # the leader ends us meanwhile, and names the rank that failed first
        raise ServiceError(problem)
