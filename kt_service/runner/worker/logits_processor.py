"""Changes logits before the draw, as some requests ask: bias, penalties, `min_tokens` and grammars.

A request's state lasts from step to step, pre-empted or not, so a step's work does not grow with the context.
"""

import sys
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import ClassVar, Self
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from kt_service.common.records import Request
from kt_service.runner.offload.stream import upload
from kt_service.runner.scheduler.sequence import Sequence
from kt_service.text.grammar.matchers import Matcher

# A tally's whole part counts the token in the output. This is added while the repetition penalty applies to it.
REPEATS = 0.5


class Bias:
    """A `logit_bias` on the device. The requests of one call have the same mapping, and so share this."""

    # By the identity of the mapping, which each keeps alive.
    _in_use: ClassVar[WeakValueDictionary[int, "Bias"]] = WeakValueDictionary()

    def __init__(self, by_token: Mapping[int, float]) -> None:
        self._by_token = by_token
        self._tensors: tuple[Tensor, Tensor] | None = None

    @classmethod
    def of(cls, by_token: Mapping[int, float]) -> "Bias":
        return cls._in_use.setdefault(id(by_token), cls(by_token))

    def add_to(self, logits: Tensor) -> None:
        if self._tensors is None:
            tokens, values = list(self._by_token), list(self._by_token.values())
            self._tensors = upload(tokens, torch.int64, logits.device), upload(values, logits.dtype, logits.device)
        logits.index_add_(0, *self._tensors)


class LogitsProcessor:
    """Keeps one request's bias, penalty counts and grammar from step to step."""

    def __init__(self, request: Request, eos_token_ids: Collection[int], matcher: Matcher | None) -> None:
        self._request, self._matcher = request, matcher
        params = request.params
        self.penalties = params.repetition_penalty, params.frequency_penalty, params.presence_penalty
        self._eos = () if params.ignore_eos else eos_token_ids
        self._output_length = 0
        self._is_closed = False
        self._failure: str | None = None
        self.bias = Bias.of(params.logit_bias) if params.logit_bias else None
        self._window = params.repeat_last_n if params.repeat_last_n >= 0 else sys.maxsize
        self._recent: Counter[int] = Counter()  # the tokens in that window, if there is a repetition penalty
        self.tally: Tensor | None = None  # FP32 [vocabulary], if there are penalties

    @classmethod
    def of(
        cls, request: Request, eos_token_ids: Collection[int], open_matcher: Callable[[str], Matcher]
    ) -> Self | None:
        """Gives None for a request that needs no processor."""
        processor = cls(request, eos_token_ids, open_matcher(request.grammar) if request.grammar else None)
        return processor if processor.is_active else None

    @property
    def error(self) -> str | None:
        return self._failure or (self._matcher.error if self._matcher else None)

    @property
    def is_active(self) -> bool:
        """Whether it still changes anything."""
        lasts = self._matcher or self._request.params.logit_bias or self._penalises
        return not self._is_closed and bool(lasts or self._is_too_short)

    @property
    def _penalises(self) -> bool:
        return self.penalties != (1, 0, 0)

    @property
    def _is_too_short(self) -> bool:
        return self._output_length < self._request.params.min_tokens

    def is_ready(self) -> bool:
        return self._matcher is None or self._matcher.is_ready()

    def take(self, token: int) -> None:
        """Call it as soon as the host knows a token, so that the grammar's work overlaps the next step's layers."""
        if self._matcher:
            self._matcher.take(token)

    def close(self) -> None:
        self._is_closed, self.bias, self.tally = True, None, None
        if self._matcher:
            self._matcher.close()

    def follow(self, token_ids: list[int], size: int, device: torch.device) -> None:
        """Counts the tokens that are new since the last step."""
        prompt = self._request.prompt_ids
        first = len(prompt) if self._request.embeds else 0  # embeddings have no tokens to repeat
        repeats = self.penalties[0] != 1
        if self._penalises and self.tally is None:
            self.tally = torch.zeros(size, dtype=torch.float32, device=device)
            if repeats:
                self._recent.update(prompt[max(first, len(prompt) - self._window) :])
                self.tally.index_fill_(0, upload(list(self._recent), torch.int64, device), REPEATS)
        for position in range(len(prompt) + self._output_length, len(token_ids)):
            self._output_length += 1
            if self.tally is None:
                continue
            token = token_ids[position]
            self._recent[token] += repeats
            self.tally[token].add_(1 + REPEATS * (self._recent[token] == 1))
            if repeats and position - self._window >= first:
                self._recent[gone := token_ids[position - self._window]] -= 1
                if not self._recent[gone]:
                    self.tally[gone].sub_(REPEATS)

    def allowed(self, size: int) -> np.ndarray | None:
        """Which tokens may come next, or None for all. At least one may."""
        ends = [token for token in {*self._request.params.stop_token_ids, *self._eos} if token < size]
        if self._matcher and (mask := self._matcher.next_mask()):
            bits = np.unpackbits(np.frombuffer(mask, np.uint8), count=size + 1, bitorder="little").view(bool)
            allowed, may_end = bits[:size], bits[size]
            allowed[[token for token in ends if token in self._eos]] = False  # one that is not special passes for text
            allowed[ends] |= may_end
            if not allowed.any():
                self._failure = "the grammar failed: no token of this model can " + ("end it" if may_end else "go on")
                return None
        elif self._is_too_short:
            allowed = np.ones(size, bool)
        else:
            return None
        if self._is_too_short and np.count_nonzero(allowed) > np.count_nonzero(allowed[ends]):
            allowed[ends] = False
        return allowed


def process_logits(logits: Tensor, sequences: list[Sequence]) -> Tensor:
    """Changes a copy of FP32 [sequences, vocabulary] logits, in the order in which transformers would."""
    processors: dict[int, LogitsProcessor] = {
        row: processor
        for row, sequence in enumerate(sequences)
        if (processor := sequence.logits_processor) and processor.is_active
    }
    if not processors:
        return logits
    logits, size, device = logits.clone(), logits.shape[1], logits.device
    for row, processor in processors.items():
        processor.follow(sequences[row].token_ids, size, device)
        if processor.bias:
            processor.bias.add_to(logits[row])

    if tallies := {row: processor.tally for row, processor in processors.items() if processor.tally is not None}:
        index = upload(list(tallies), torch.int64, device)
        penalties = upload([processors[row].penalties for row in tallies], torch.float32, device)
        logits[index] = _penalised(logits[index], torch.stack(list(tallies.values())), penalties)

    if masks := {row: mask for row, processor in processors.items() if (mask := processor.allowed(size)) is not None}:
        index = upload(list(masks), torch.int64, device)
        logits[index] = logits[index].masked_fill_(_banned(list(masks.values()), device), -torch.inf)
    return logits


def _penalised(logits: Tensor, tallies: Tensor, penalties: Tensor) -> Tensor:
    repetition, frequency, presence = penalties.split(1, dim=1)
    factors = torch.where(tallies.frac() > 0, repetition, 1.0)
    logits = torch.where(logits < 0, logits * factors, logits / factors)
    counts = tallies.floor_()
    return logits.addcmul_(counts, frequency, value=-1).addcmul_(counts.clamp_(max=1), presence, value=-1)


def _banned(masks: list[np.ndarray], device: torch.device) -> Tensor:
    """Gives the tokens that the masks forbid. The masks cross to the device as bits."""
    packed = upload(np.stack([np.packbits(mask, bitorder="little") for mask in masks]), torch.uint8, device)
    bits = upload([1 << bit for bit in range(8)], torch.uint8, device)
    return (packed[:, :, None] & bits).flatten(1)[:, : len(masks[0])] == 0
