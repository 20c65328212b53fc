"""A request in progress, and the piece of it that one step computes."""

from array import array
from collections import defaultdict
from collections.abc import MutableSequence
from dataclasses import dataclass
from functools import cached_property
from random import Random
from typing import Any, NamedTuple

from kt_service.common.records import Request, Scores
from kt_service.runner.scheduler.groups import CacheGroup, PageCopy
from kt_service.runner.scheduler.lora_slots import LoRARef


class Sequence:
    def __init__(self, request: Request, context_length: int, adapter: LoRARef | None = None) -> None:
        self.request, self.id, self.adapter = request, request.id, adapter
        self.number = 0  # in the order of arrival
        self.slot = 0  # of its adapter, while it runs; 0 is the base model
        self.params = params = request.params
        self.prompt_length = self.length = len(request.prompt_ids)
        wanted = context_length if params.max_tokens is None else self.prompt_length + params.max_tokens
        self.max_length = min(wanted, context_length)
        self.cached = 0  # leading tokens that `pages` stand for
        self.cached_tokens: int | None = None  # those that it found in the prefix cache when it first ran
        # Arrays, because each step copies the tables, and numpy reads a list item by item.
        self.pages: defaultdict[CacheGroup, MutableSequence[int]] = defaultdict(lambda: array("i"))
        self.is_running = False
        self.chunks_under_way = 0
        self.has_last_chunk = False  # it is computed, or under way
        self.prompt_logprobs: list[float | None] = [None] if params.prompt_logprobs_from == 0 else []
        self.prompt_alternatives: list[Scores | None] = []
        self.scored = len(self.prompt_logprobs)  # with those of a step that is under way
        # One draw per output token, so the noise depends on neither batch mates nor pre-emption.
        self.random = Random(None if params.seed is None else params.seed % 2**64)
        self.logits_processor: Any = None  # the runner's state for penalties and grammars

    @cached_property
    def token_ids(self) -> list[int]:
        """The prompt, then the output: `length` in all. Made late, so that choices which wait share their prompt."""
        return list(self.request.prompt_ids)

    @property
    def is_full(self) -> bool:
        return len(self.token_ids) >= self.max_length

    @property
    def uncached(self) -> int:
        return len(self.token_ids) - self.cached

    @property
    def is_decoding(self) -> bool:
        return self.cached > 0 and self.uncached == 1

    @property
    def is_ready(self) -> bool:
        """Not while its grammar compiles, or while a slow one works out the next mask."""
        return self.logits_processor is None or self.logits_processor.is_ready()

    @property
    def reusable(self) -> int:
        """The leading tokens whose rows need not be computed, since they predict nothing that is asked for."""
        unscored = self._first_unscored
        return (unscored if unscored < self.prompt_length else len(self.token_ids)) - 1

    @property
    def _first_unscored(self) -> int:
        score_from = self.params.prompt_logprobs_from
        return self.prompt_length if score_from is None else score_from + self.scored

    def advance(self, chunk: "Chunk", token: int) -> None:
        """Counts the chunk as computed. `token` may stand in for one that is not known yet."""
        self.cached, self.has_last_chunk = chunk.end, chunk.ends_sequence
        self.scored += len(chunk.scored)
        if chunk.samples:
            self.token_ids.append(token)
            self.length += 1

    def next_chunk(self, max_tokens: int) -> "Chunk":
        end = min(len(self.token_ids), self.cached + max_tokens)
        scored = range(self._first_unscored, min(end + 1, self.prompt_length))
        return Chunk(self, self.cached, end, scored, samples=end == len(self.token_ids) and not self.is_full)


class Save(NamedTuple):
    """Copies that each layer makes when it has computed the rows before `position`, and no later one."""

    position: int
    copies: list[PageCopy]


@dataclass(frozen=True)
class Chunk:
    """Positions `start` to `end` of a sequence. The row of position p predicts the token at p + 1."""

    sequence: Sequence
    start: int
    end: int
    scored: range  # prompt positions whose log-probabilities this chunk must give
    samples: bool  # whether its last row picks a new token
    saves: tuple[Save, ...] = ()  # in order; start < position <= end

    @property
    def num_tokens(self) -> int:
        return self.end - self.start

    @property
    def ends_sequence(self) -> bool:
        """Whatever it samples."""
        return self.end + self.samples == self.sequence.max_length
