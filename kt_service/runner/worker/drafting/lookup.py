"""N-gram lookup: where a request's last tokens have occurred in it before, what followed there may follow again."""

from bisect import bisect
from itertools import accumulate, cycle, islice, takewhile
from operator import mul
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from kt_service.runner.layers.batch import ForwardBatch
from kt_service.runner.offload.stream import upload
from kt_service.runner.scheduler.sequence import Chunk, Sequence
from kt_service.runner.worker.drafting.drafter import Drafter
from kt_service.runner.worker.forward import Forward
from kt_service.runner.worker.graphs import DecodeGraphs
from kt_service.runner.worker.inputs import pending_tokens
from kt_service.runner.worker.layerwise import LayerCaches

# Matches fall into classes by their length. Each class has a chance that the next token matches too.
CLASS_STARTS = (2, 3, 4, 6, 9, 16)
FIRST_CHANCES = (0.1, 0.25, 0.4, 0.55, 0.7, 0.85, 0.93)
OWN_RATE, SHARED_RATE = 1 / 16, 1 / 128  # at which a request learns those, and at which later ones do from it
LONG_MATCH = 9  # from this length on, a match is followed, and no better one is sought
# An edit's copy goes on soon after the place where it broke off. A match there counts as so much longer.
RESUMING_TOKENS, RESUMING_BONUS = 24, 3


class Lookup:
    """One request's tokens, and the earlier place that best matches their end."""

    def __init__(self, sequence: Sequence, shared: list[float]) -> None:
        self._tokens = np.empty(sequence.max_length, np.int32)
        self._tokens[: sequence.prompt_length], self._count = sequence.request.prompt_ids, sequence.prompt_length
        self._own, self._shared = list(shared), shared
        self._source = self._length = 0  # the token after the match, and the match's length; 0 is no match
        self._broke_off = -RESUMING_TOKENS - 1

    def extend(self, tokens: list[int]) -> None:
        """Each token shows whether the match was right, so it learns even while nothing is drafted."""
        for token in tokens:
            if self._length:
                is_right, kind = int(self._tokens[self._source]) == token, bisect(CLASS_STARTS, self._length)
                self._own[kind] += OWN_RATE * (is_right - self._own[kind])
                self._shared[kind] += SHARED_RATE * (is_right - self._shared[kind])
                if not is_right and self._length >= LONG_MATCH:
                    self._broke_off = self._source
                self._source, self._length = self._source + 1, (self._length + 1) * is_right
            self._tokens[self._count] = token
            self._count += 1
        if tokens and self._length < LONG_MATCH:
            self._search()

    def __len__(self) -> int:
        return self._count

    def continuation(self, count: int) -> list[int]:
        """The next tokens, or none. A match that runs into the text's end repeats."""
        known = self._tokens[self._source : min(self._count, self._source + count)]
        return list(islice(cycle(known.tolist()), count)) if self._length else []

    def chances(self, count: int) -> list[float]:
        """Of each of those tokens to be right, if all before it are."""
        return [self._own[bisect(CLASS_STARTS, self._length + n)] for n in range(count if self._length else 0)]

    def _search(self) -> None:
        """It scans with numpy, since an index of a long prompt would be slow to build in Python."""
        last = self._count - 1
        ends = np.flatnonzero(self._tokens[:last] == self._tokens[last])
        self._length = 0
        for length in range(1, LONG_MATCH + 1):
            if not len(ends):
                break
            first = np.searchsorted(ends, self._broke_off - 1)
            resumes = first < len(ends) and ends[first] < self._broke_off + RESUMING_TOKENS
            if (worth := length + RESUMING_BONUS * bool(resumes)) >= self._length:
                self._source, self._length = int(ends[first if resumes else -1]) + 1, worth
            ends = ends[(ends >= length) & (self._tokens[ends - length] == self._tokens[last - length])]


class LookupDrafter(Drafter):
    """The host does not know what the step under way has sampled. It drafts on as if that matched, and the device
    drops those drafts if it did not.
    """

    def __init__(self) -> None:
        self._lookups: WeakKeyDictionary[Sequence, Lookup] = WeakKeyDictionary()
        self._chances = list(FIRST_CHANCES)

    def chances(self, sequence: Sequence, drafts: int) -> list[float]:
        unknown = _unknown_tokens(sequence)
        return list(accumulate(self._lookup(sequence).chances(unknown + drafts), mul))[unknown:]

    def learn(self, sequence: Sequence, drafts: int, accepted: int) -> None:
        """The text itself tells more."""

    def propose(
        self, chunks: list[Chunk], batch: ForwardBatch, sampled: Tensor | None, graphs: DecodeGraphs | None
    ) -> Tensor:
        drafts, device = chunks[0].drafts, batch.token_ids.device
        width = 0 if sampled is None else sampled.shape[1]
        texts = np.full((len(chunks), width + drafts), -1, np.int32)
        for text, chunk in zip(texts, chunks, strict=True):
            lookup, unknown = self._lookup(chunk.sequence), _unknown_tokens(chunk.sequence)
            chances = accumulate(lookup.chances(unknown + drafts)[unknown:], mul)
            tokens = lookup.continuation(unknown + len(list(takewhile(chunk.min_chance.__le__, chances))))
            text[: len(tokens)] = tokens
        expected = upload(texts, torch.int32, device)
        if sampled is None:
            return expected
        pending = pending_tokens(chunks, sampled)
        is_new = pending >= 0
        following = expected.gather(1, is_new.sum(1, keepdim=True) + torch.arange(drafts, device=device))
        return following.masked_fill_((is_new & (pending != expected[:, :width])).any(1, keepdim=True), -1)

    def follow(self, chunks: list[Chunk], forward: Forward, sampled: Tensor | None, caches: LayerCaches) -> None:
        """It reads the tokens on the host."""

    def record(self, graphs: DecodeGraphs) -> None:
        """It has no graphs."""

    def close(self) -> None:
        self._lookups.clear()

    def _lookup(self, sequence: Sequence) -> Lookup:
        if (lookup := self._lookups.get(sequence)) is None:
            lookup = self._lookups[sequence] = Lookup(sequence, self._chances)
        lookup.extend([token for token in sequence.token_ids[len(lookup) :] if token >= 0])
        return lookup


def _unknown_tokens(sequence: Sequence) -> int:
    """The most that the step under way adds."""
    return 1 + sequence.slack if sequence.token_ids[-1] < 0 else 0
