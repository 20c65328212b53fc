"""The process that holds llguidance's table of tokens, and forks a worker for each grammar.

Building the table holds the GIL, and a grammar can take any time or memory, or overflow the stack. Out here, that
stalls and ends nobody else. A worker sends a mask, reads the tokens that were output, and so on until its socket
closes. In between it may be asked for the masks after some drafts, which it takes back at once.
"""

import fcntl
import os
import pickle
import re
import resource
import signal
import socket
import time
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import NoReturn

import psutil
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from kt_service.common.errors import StartError
from kt_service.common.processes.parent_death import is_cut, tie

# A reply's first byte. A mask has a bit for each token, then one for "complete".
MASK, SLOW_MASK, FAILURE = b"+", b"~", b"-"
DONE = b"."  # follows the masks after drafts
# An order's first byte, which tokens follow.
TAKE, TRY = b"t", b"?"
LONGEST_ORDER = 4096
NO_PROCESS = "no process could be started for it"
LONGEST_FAILURE = 600
# In CPU time. A step waits for its masks, so a grammar that has overdrawn its allowance is called slow.
MASK_SECONDS = 0.5
ALLOWANCE_SECONDS = 0.01  # for each mask, and as much again for all those after a step's drafts
OVERDRAFT_SECONDS = 0.05
SPARE_MEMORY = 1 << 30
# Otherwise, fixed text would be forced as the tokenizer splits it, which depends on what came before.
OPTIONS = '%llguidance {"no_forcing": true}\n'
LIMITS = LLParserLimits(max_items_in_row=10_000, step_max_items=1_000_000, verbose_errors=False)


def serve(on_ready: Callable[[], None], orders: int, size: int, seconds: float, model: str | None = None) -> None:
    """`model` is a KeptModel's address. With none, the tokens are single bytes, which is enough to check a grammar."""
    tokens = _kept_tokens(model, size) if model else [bytes([byte]) for byte in range(0xFF)]
    table = token_table(tokens, max(size, len(tokens)))
    del tokens
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    on_ready()
    with socket.socket(fileno=orders) as parent:
        while descriptors := socket.recv_fds(parent, 1, 2)[1]:
            with open(descriptors[0], "rb") as file, socket.socket(fileno=descriptors[1]) as client:
                try:
                    if os.fork() == 0:
                        _work(table, file.fileno(), client, seconds)
                except OSError as error:
                    with suppress(OSError):
                        client.send(FAILURE + f"{NO_PROCESS} ({error.strerror})".encode())


def token_table(tokens: Sequence[bytes], size: int) -> LLTokenizer:
    """Its EOS is an extra token after the model's, since each request has its own tokens that end it."""
    padded = [*tokens, *[b""] * (size - len(tokens)), b"\xff<complete>"]
    source = SimpleNamespace(tokens=padded, eos_token_id=size, bos_token_id=None)
    return LLTokenizer(TokenizerWrapper(source))


def _kept_tokens(model: str, size: int) -> list[bytes]:
    # The front end's checks need no tokenizer, and transformers takes seconds to import.
    from kt_service.checkpoint.folders import linked_folder
    from kt_service.checkpoint.kept_model import KeptModel
    from kt_service.text.tokenizer.detokenizer import Vocabulary
    from kt_service.text.tokenizer.tokenizer import load_tokenizer

    kept = KeptModel.at(model)
    with linked_folder(kept.tokenizer) as folder:
        tokenizer = load_tokenizer(folder, kept.trusts_code)
    if tokenizer is None:
        raise StartError(f"grammars need a tokenizer, and {kept.name} has none")
    return Vocabulary(tokenizer).for_grammars(size)


def _work(table: LLTokenizer, file: int, client: socket.socket, seconds: float) -> NoReturn:
    try:
        grammar, taken = pickle.loads(os.pread(file, os.fstat(file).st_size, 0))
        _confine(client.fileno())
        signal.setitimer(signal.ITIMER_PROF, seconds)  # its signal kills
        with _dying_with(client):
            matcher = LLMatcher(table, OPTIONS + grammar, log_level=0, limits=LIMITS)
            matcher.consume_tokens(taken)
            mask = matcher.compute_bitmask()
        if not matcher.is_error():
            client.send(MASK + mask)
        overdrawn = 0.0
        while not matcher.is_error() and (order := client.recv(LONGEST_ORDER)):
            signal.setitimer(signal.ITIMER_PROF, MASK_SECONDS)
            start, tokens = time.thread_time(), array("I", order[1:]).tolist()
            if order.startswith(TRY):
                _try_drafts(matcher, tokens, client, start + ALLOWANCE_SECONDS)
            else:
                matcher.consume_tokens(tokens)
                mask = matcher.compute_bitmask()
            overdrawn = max(0.0, overdrawn + time.thread_time() - start - ALLOWANCE_SECONDS)
            if not matcher.is_error():
                speed = SLOW_MASK if overdrawn > OVERDRAFT_SECONDS else MASK
                client.send(DONE if order.startswith(TRY) else speed + mask)
        client.send(FAILURE + _plainly(matcher.get_error()).encode())
    finally:
        os._exit(0)


def _try_drafts(matcher: LLMatcher, drafts: list[int], client: socket.socket, deadline: float) -> None:
    """Sends the mask after each draft, as long as the grammar allows them and there is time."""
    tried = 0
    while tried < len(drafts) and time.thread_time() < deadline and matcher.try_consume_tokens([drafts[tried]]):
        tried += 1
        mask = matcher.compute_bitmask()
        if matcher.is_error():
            return
        client.send(MASK + mask)
    matcher.rollback(tried)


@contextmanager
def _dying_with(client: socket.socket) -> Iterator[None]:
    """The client says nothing before the first mask, so until then its socket serves as a parent-death pipe."""
    tie(client.fileno(), os.getpid())
    if is_cut(client.fileno()):
        raise ConnectionError
    yield
    fcntl.fcntl(client, fcntl.F_SETFL, 0)


def _plainly(error: str) -> str:
    """Strips an error of the lines and positions of our Lark, which the user never saw."""
    if error.startswith("NoExtension"):
        return "it allows no text here"
    reason = re.split(r"\n *\d+ \| |\n<non-verbose", error)[0]
    reason = " ".join(re.sub(r"(at )?\d+\(\d+\): |failed to compile JSON schema: ", "", reason).split())
    if len(reason) > LONGEST_FAILURE:
        reason = f"{reason[: LONGEST_FAILURE // 3]} ... {reason[-LONGEST_FAILURE // 3 :]}"
    return reason


def _confine(kept: int) -> None:
    """The parent takes the closing of a pipe for our server's death, so no copy may stay open here."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Rust's last words
    os.closerange(3, kept)
    os.closerange(kept + 1, max(map(int, os.listdir("/proc/self/fd"))) + 1)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # a lower limit is already set
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + SPARE_MEMORY,) * 2)
