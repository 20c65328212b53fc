"""A request in progress, the chunk of it that one step computes, and that chunk's result."""

from array import array
from collections import defaultdict
from collections.abc import Collection, MutableSequence
from dataclasses import dataclass, field
from functools import cached_property
from random import Random
from typing import Any, NamedTuple

from kt_service.common.records import EngineOutput, Request, Scores
from kt_service.runner.scheduler.groups import CacheGroup, PageCopy
from kt_service.runner.scheduler.lora_slots import LoRARef

NOT_FINITE = "the model's logits are not finite; check the checkpoint for damaged weights"


class Sequence:
    """The state of one request. Only the scheduler changes it."""

    def __init__(
        self, request: Request, context_length: int, adapter: LoRARef | None = None, logits_processor: Any = None
    ) -> None:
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
        self.logits_processor = logits_processor  # the worker's state for penalties and grammars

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
        """Whether it can be scheduled: not while its grammar compiles, or a slow one works out the next mask."""
        return self.logits_processor is None or self.logits_processor.is_ready()

    @property
    def reusable(self) -> int:
        """The leading tokens that need not be computed, since they predict nothing that is asked for."""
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

    def commit(self, chunk: "Chunk", result: "ChunkResult", eos_token_ids: Collection[int]) -> EngineOutput | None:
        """Takes in a chunk's result. The first output comes when the prompt is done, with all its scores."""
        params, token = self.params, result.token
        if error := result.error if result.is_finite else NOT_FINITE:
            return EngineOutput(self.id, finish_reason="error", error=error)
        self.prompt_logprobs += result.prompt_logprobs
        self.prompt_alternatives += result.prompt_alternatives
        if not chunk.samples and not chunk.ends_sequence:
            return None

        output = EngineOutput(self.id)
        if chunk.end == self.prompt_length:
            output.prompt_logprobs = list(self.prompt_logprobs)
            if params.alternatives:
                unscored = [None] if params.prompt_logprobs_from == 0 else []
                output.prompt_alternatives = [*unscored, *self.prompt_alternatives]
            output.cached_tokens = self.cached_tokens or 0
        if token is not None:
            output.token_ids.append(token)
            if self.logits_processor:
                self.logits_processor.take([token])
            if params.logprobs:
                output.logprobs.append(result.logprob)
            if result.alternatives:
                output.alternatives.append(result.alternatives)
        if token in params.stop_token_ids or (token in eos_token_ids and not params.ignore_eos):
            output.finish_reason = "stop"
        elif chunk.ends_sequence:
            output.finish_reason = "length"
        return output

    def next_chunk(self, max_tokens: int) -> "Chunk":
        end = min(len(self.token_ids), self.cached + max_tokens)
        scored = range(self._first_unscored, min(end + 1, self.prompt_length))
        return Chunk(self, self.cached, end, scored, samples=end == len(self.token_ids) and not self.is_full)


class Save(NamedTuple):
    """Copies that each layer makes when it has computed the tokens before `position`, and no later one."""

    position: int
    copies: list[PageCopy]


@dataclass(frozen=True)
class Chunk:
    """Positions `start` to `end` of a sequence. Position p predicts the token at p + 1."""

    sequence: Sequence
    start: int
    end: int
    scored: range  # prompt positions whose log-probabilities this chunk must give
    samples: bool  # whether its last position picks a new token
    saves: tuple[Save, ...] = ()  # in order; start < position <= end

    @property
    def num_tokens(self) -> int:
        return self.end - self.start

    @property
    def ends_sequence(self) -> bool:
        """Whether the sequence reaches its length limit here, whichever token is sampled."""
        return self.end + self.samples == self.sequence.max_length


@dataclass
class ChunkResult:
    prompt_logprobs: list[float] = field(default_factory=list)  # of the chunk's scored positions
    token: int | None = None
    logprob: float = 0.0
    prompt_alternatives: list[Scores] = field(default_factory=list)  # these two only if asked for
    alternatives: Scores | None = None
    error: str | None = None  # of its grammar; the token then means nothing
    is_finite: bool = True  # the logits of its last position, and of those that it scored
