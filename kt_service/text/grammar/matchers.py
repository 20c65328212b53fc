"""Follows grammars in other processes (`matcher_process.py`), which start when they are first needed."""

import hashlib
import pickle
import socket
import threading
import time
import weakref
from array import array
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from kt_service.common.errors import RequestError, ServiceError
from kt_service.common.memory_file import new_memory_file
from kt_service.common.processes.child import Child
from kt_service.common.settings import Settings
from kt_service.text.grammar import matcher_process
from kt_service.text.grammar.matcher_process import (
    DONE,
    FAILURE,
    LONGEST_FAILURE,
    MASK,
    NO_PROCESS,
    SLOW_MASK,
    TAKE,
    TRY,
)

CHECK_SECONDS = 2.0  # of CPU time, so a busy machine refuses no more than an idle one
COMPILE_SECONDS = 20.0  # for a grammar that has passed the check, now with all tokens
PATIENCE = 60.0  # by the clock, for a worker that somebody has stopped
IDLE_PATIENCE = 300.0  # the same while no step waits for it, which includes reading the tokenizer
MAX_REMEMBERED = 1 << 14
TOO_MUCH = "it takes too much time or memory, or is nested too deeply"


class WorkerSource:
    """Gets a worker process for each grammar, from any thread. If their parent dies, the next grammar starts one."""

    def __init__(self, **arguments: Any) -> None:
        self._arguments = arguments
        self._lock = threading.Lock()
        self._started: tuple[Child, socket.socket, weakref.finalize] | None = None
        self.longest_reply = 4 * LONGEST_FAILURE + max(arguments["size"], 256) // 8 + 8

    def worker(self, grammar: str, taken: Sequence[int] = ()) -> socket.socket:
        """It begins after `taken`. Raises BlockingIOError while the process is hundreds of grammars behind."""
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        try:
            with theirs, open(new_memory_file("grammar"), "wb") as file, self._lock:
                pickle.dump((grammar, list(taken)), file)
                file.flush()
                socket.send_fds(self._orders(), [b"."], [file.fileno(), theirs.fileno()])
        except OSError:
            ours.close()
            raise
        return ours

    def failure(self) -> str | None:
        """Why the process has ended, if it has."""
        with self._lock:
            failure = self._started and self._started[0].failure(within=0)
        return str(failure) if failure else None

    def close(self) -> None:
        if self._started:
            self._started[2]()
        self._started = None

    def _orders(self) -> socket.socket:
        if self._started is None or self._started[0].failure(within=0):
            self.close()
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with theirs:
                arguments = self._arguments | {"orders": theirs.fileno()}
                child = Child("grammar process", matcher_process.serve, arguments, [theirs.fileno()])
            ours.setblocking(False)
            self._started = child, ours, weakref.finalize(self, _stop, child, ours)
        return self._started[1]


def _stop(child: Child, orders: socket.socket) -> None:
    orders.close()
    child.close()


class Checker:
    """Finds out whether grammars compile, for any number of threads at once."""

    def __init__(self, vocab_size: int) -> None:
        self._source = WorkerSource(size=vocab_size, seconds=CHECK_SECONDS)
        self._faults: dict[bytes, str] = {}  # agents send the same tools on every turn, and a batch has one grammar

    def check(self, field: str, grammar: str) -> None:
        digest = hashlib.sha256(grammar.encode()).digest()
        if (fault := self._faults.get(digest)) is None:
            if len(self._faults) >= MAX_REMEMBERED:
                self._faults.clear()
            fault = self._faults[digest] = self._fault_of(field, grammar)
        if fault:
            raise RequestError(field, fault)

    def close(self) -> None:
        self._source.close()

    def _fault_of(self, field: str, grammar: str) -> str:
        try:
            reply = b""
            with self._source.worker(grammar) as worker, suppress(ConnectionError):
                worker.settimeout(PATIENCE)
                reply = worker.recv(self._source.longest_reply)
        except OSError as error:
            raise ServiceError(f"cannot check the grammar in {field} ({error}); try again") from None
        if not reply:
            if failure := self._source.failure():
                raise ServiceError(failure)
            return f"cannot be compiled: {TOO_MUCH}; simplify it"
        if (reason := reply[1:].decode(errors="replace")).startswith(NO_PROCESS):  # not the grammar's fault
            raise ServiceError(f"cannot check the grammar in {field}: {reason}; try again")
        return "" if reply.startswith(MASK) else f"cannot be compiled: {reason}"


class Matchers:
    """The matchers of one engine core, for its thread alone."""

    def __init__(self, settings: Settings, model: str, vocab_size: int) -> None:
        """`model` is the address of a KeptModel."""
        self.source = WorkerSource(size=vocab_size, seconds=COMPILE_SECONDS, model=model)
        self.max_working = 2 * settings.max_running_requests  # a long queue must not mean as many processes
        self.working: set[Matcher] = set()

    def open(self, grammar: str) -> "Matcher":
        return Matcher(self, grammar)

    def close(self) -> None:
        for matcher in list(self.working):
            matcher.close()
        self.source.close()


class Matcher:
    """One request's way through its grammar. A failure shows in `error`, and leaves no mask."""

    def __init__(self, owner: Matchers, grammar: str) -> None:
        self._owner, self._grammar = owner, grammar
        self._worker: socket.socket | None = None
        self._mask: bytes | None = None
        self._is_closed = False
        self._is_quick = False  # compiled, and worth a step's waiting for its next mask
        self._asked_at = 0.0
        self._taken = array("I")
        self._awaits_tokens = False
        self._tries_drafts = True
        self.error: str | None = None

    def is_ready(self) -> bool:
        """Whether `next_mask` will hold nobody up. Starts compiling, if there is room for it, and never waits."""
        if self._is_closed or self._is_quick or self._mask:
            return True
        working = self._owner.working
        if not self._awaits_tokens and (self in working or len(working) < self._owner.max_working):
            self._hear(seconds=0)
        return self._is_closed or self._mask is not None

    def next_mask(self) -> bytes | None:
        """A bit for each token that may come next, and after those one that says that the output may end."""
        if self._mask is None and not self._is_closed:
            self._hear(PATIENCE)
        mask, self._mask, self._awaits_tokens = self._mask, None, True
        return mask

    def masks_after(self, drafts: list[int]) -> list[bytes]:
        """Call it after `next_mask`. They end early at a draft that is forbidden, or whose mask is slow or fails."""
        masks: list[bytes] = []
        if not (drafts and self._worker and self._is_quick and self._tries_drafts):
            return masks
        with suppress(OSError):
            self._worker.settimeout(PATIENCE)
            self._worker.send(TRY + array("I", drafts).tobytes())
            while (reply := self._worker.recv(self._owner.source.longest_reply)).startswith(MASK):
                masks.append(reply[1:])
            if reply == DONE:
                return masks
        # A failure is final, yet the output may never go that way. A new worker meets it again only if it does.
        self._worker.close()
        self._worker, self._is_quick, self._tries_drafts = None, False, False
        return masks

    def take(self, tokens: list[int]) -> None:
        """Passes on a step's output, once after each `next_mask`. The worker computes the next mask meanwhile."""
        self._taken.extend(tokens)
        self._awaits_tokens = False
        if self._worker:
            self._asked_at = time.monotonic()
            with suppress(OSError):  # the reply will be missed too
                self._worker.send(TAKE + array("I", tokens).tobytes())

    def close(self) -> None:
        self._is_closed, self._mask = True, None
        self._owner.working.discard(self)
        if self._worker:
            self._worker.close()

    def _hear(self, seconds: float) -> None:
        source = self._owner.source
        try:
            if self._worker is None:
                self._worker, self._asked_at = source.worker(self._grammar, self._taken), time.monotonic()
                self._owner.working.add(self)
            self._worker.settimeout(seconds)
            reply = self._worker.recv(source.longest_reply)
        except BlockingIOError:
            if self._worker is None or time.monotonic() - self._asked_at < IDLE_PATIENCE:
                return
            reply = FAILURE + b"its process does not answer; try again"
        except ConnectionError:
            reply = b""
        except OSError as error:
            reply = FAILURE + str(error).encode()
        if reply.startswith((MASK, SLOW_MASK)):
            self._mask, self._is_quick = reply[1:], reply.startswith(MASK)
        else:
            self.error = f"the grammar failed: {reply[1:].decode(errors='replace') or source.failure() or TOO_MUCH}"
            self.close()
