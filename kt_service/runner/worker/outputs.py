"""Samples tokens and scores them from a step's last hidden states, for only the positions that need it.

A sequence's token depends on no other. On a GPU this only queues work, so that the next step is prepared meanwhile.
"""

import math
from collections.abc import Callable, Iterator
from itertools import accumulate, islice

import torch
from torch import Tensor

from kt_service.common.records import SamplingParams, Scores
from kt_service.runner.offload.stream import Stream, sleep_until, upload
from kt_service.runner.scheduler.sequence import Chunk, ChunkResult, Sequence
from kt_service.runner.worker.logits_processor import process_logits
from kt_service.runner.worker.memory import SCORED_TOKENS

Head = Callable[[list[int]], Tensor]  # the logits of the step's tokens at some indices
FP32 = torch.finfo(torch.float32)
LIKELY_NUCLEUS = 256  # on the CPU, top-p sorts the vocabulary only if this many tokens fall short


class Outputs:
    """A step's sampled tokens and scores, which the device may still be computing."""

    def __init__(self, chunks: list[Chunk], head: Head, stream: Stream) -> None:
        self.chunks = chunks
        self.sampled: Tensor | None = None  # on the device, for each chunk that samples
        ends = list(accumulate(chunk.num_tokens for chunk in chunks))
        self._prompt_logprobs = [
            logprobs for chunk, end in zip(chunks, ends, strict=True) for logprobs in _score(chunk, end, head, stream)
        ]
        if sampling := [place for place, chunk in enumerate(chunks) if chunk.samples]:
            logits = head([ends[place] - 1 for place in sampling])
            sequences = [chunks[place].sequence for place in sampling]
            self.sampled = sample(process_logits(logits, sequences), sequences)
            self._tokens = stream.download(self.sampled)
            asking = {row: s.params for row, s in enumerate(sequences) if s.params.logprobs and s.params.alternatives}
            self._choices = PendingLogprobs(logits, self.sampled, asking, stream)
        others = [end - 1 for chunk, end in zip(chunks, ends, strict=True) if not chunk.samples]
        self._probes = stream.download(head(others).logsumexp(-1)) if others else None
        self._errors = [c.sequence.logits_processor.error if c.sequence.logits_processor else None for c in chunks]
        self._on_host = stream.record_event()

    def wait(self) -> list[ChunkResult]:
        sleep_until(self._on_host)
        scores = (score for logprobs in self._prompt_logprobs for score in logprobs.read())
        choices = iter([] if self.sampled is None else zip(self._tokens.tolist(), self._choices.read(), strict=True))
        probes = iter([] if self._probes is None else self._probes.tolist())
        results = [ChunkResult(error=error) for error in self._errors]
        for chunk, result in zip(self.chunks, results, strict=True):
            for logprob, alternatives in islice(scores, len(chunk.scored)):
                result.prompt_logprobs.append(logprob)
                if alternatives:
                    result.prompt_alternatives.append(alternatives)
            if chunk.samples:
                result.token, (result.logprob, result.alternatives) = next(choices)
            last = result.logprob if chunk.samples else next(probes)
            result.is_finite = all(map(math.isfinite, (last, *result.prompt_logprobs)))
        return results


class PendingLogprobs:
    """Brings to the host the log-probability of each row's token, and the alternatives of the rows in `asking`."""

    def __init__(self, logits: Tensor, tokens: Tensor, asking: dict[int, SamplingParams], stream: Stream) -> None:
        logprobs = logits.log_softmax(-1)
        self._chosen = stream.download(logprobs.gather(1, tokens[:, None])[:, 0])
        self._asking = asking
        if asking:
            if len(asking) < len(logprobs):
                logprobs = logprobs[upload(list(asking), torch.int64, logits.device)]
            self._top = max(params.top_logprobs for params in asking.values())
            ids = logprobs.topk(self._top).indices
            if width := max(len(params.logprobs_of) for params in asking.values()):
                named = [[*p.logprobs_of, *[0] * (width - len(p.logprobs_of))] for p in asking.values()]
                ids = torch.cat((ids, upload(named, torch.int64, logits.device)), 1)
            self._table = stream.download(ids), stream.download(logprobs.gather(1, ids))

    def read(self) -> list[tuple[float, Scores | None]]:
        alternatives = {}
        if self._asking:
            ids, logprobs = (part.tolist() for part in self._table)
            for place, (row, params) in enumerate(self._asking.items()):
                pairs = list(zip(ids[place], logprobs[place], strict=True))
                alternatives[row] = pairs[: params.top_logprobs] + pairs[self._top :][: len(params.logprobs_of)]
        return [(logprob, alternatives.get(row)) for row, logprob in enumerate(self._chosen.tolist())]


def _score(chunk: Chunk, end_row: int, head: Head, stream: Stream) -> Iterator[PendingLogprobs]:
    params = chunk.sequence.params
    for done in range(0, len(chunk.scored), SCORED_TOKENS):
        positions = chunk.scored[done : done + SCORED_TOKENS]
        logits = head([end_row - chunk.end + position - 1 for position in positions])
        tokens = upload(chunk.sequence.token_ids[positions.start : positions.stop], torch.int64, logits.device)
        asking = dict.fromkeys(range(len(positions)), params) if params.alternatives else {}
        yield PendingLogprobs(logits, tokens, asking, stream)


def sample(logits: Tensor, sequences: list[Sequence]) -> Tensor:
    """One token for each row of FP32 [sequences, vocabulary]. Even a row of NaNs gets one in the vocabulary."""
    best, tokens = logits.max(-1)
    if rows := [row for row, sequence in enumerate(sequences) if not _is_greedy(sequence.params)]:
        index = upload(rows, torch.int64, logits.device)
        tokens[index] = _draw(logits[index].sub_(best[index, None]), [sequences[row] for row in rows])
    return tokens


def _is_greedy(params: SamplingParams) -> bool:
    return params.temperature == 0 or params.top_k == 1


def _draw(logits: Tensor, sequences: list[Sequence]) -> Tensor:
    """A race: the largest weight over exponential noise wins. Unlike a draw from the cumulative distribution, it
    almost never changes with the logits' rounding. A row's largest logit is 0, so nothing overflows."""
    vocabulary = logits.shape[1]
    params = [sequence.params for sequence in sequences]
    temperatures = [[min(max(p.temperature, FP32.tiny), FP32.max)] for p in params]
    weights = (logits / upload(temperatures, torch.float32, logits.device)).exp_()

    if rows := [row for row, p in enumerate(params) if 0 < p.top_k < vocabulary or p.top_p < 1]:
        index = upload(rows, torch.int64, logits.device)
        weights[index] *= _kept(logits[index], weights[index], [params[row] for row in rows])
    if any(p.min_p for p in params):  # the likeliest token weighs 1
        weights.masked_fill_(weights < upload([[p.min_p] for p in params], torch.float32, logits.device), 0)

    noise, generator = torch.empty_like(weights), torch.Generator(weights.device)
    for row, sequence in zip(noise, sequences, strict=True):
        row.uniform_(generator=generator.manual_seed(sequence.random.getrandbits(63)))
    # Several times faster on the CPU than `exponential_`. The clamp keeps the noise finite and above 0.
    return weights.div_(noise.clamp_(2**-25, 1 - 2**-24).neg_().log1p_().neg_()).argmax(-1)


def _kept(logits: Tensor, weights: Tensor, params: list[SamplingParams]) -> Tensor:
    """Which tokens pass top-k and then top-p. Those that tie with the last one pass too."""
    vocabulary = logits.shape[1]
    limits = [p.top_k if 0 < p.top_k < vocabulary else vocabulary for p in params]
    top_k = upload(limits, torch.int64, logits.device)[:, None]
    whole = weights.sum(-1, keepdim=True, dtype=torch.float64)
    top_p = upload([[p.top_p] for p in params], torch.float64, logits.device)

    first_try = max(limit if limit < vocabulary else min(LIKELY_NUCLEUS, vocabulary) for limit in limits)
    for candidates in (first_try, max(limits)) if logits.is_cpu else (max(limits),):
        ranked, ids = logits.topk(candidates)
        cumulative = weights.gather(1, ids).cumsum(-1, dtype=torch.float64)
        mass = torch.where(top_k <= candidates, cumulative.gather(1, top_k.clamp(max=candidates) - 1), whole)
        last = (cumulative < top_p * mass).sum(-1, keepdim=True)
        if candidates == max(limits) or last.max() < candidates:
            break
    return logits >= ranked.gather(1, last.clamp_(max=candidates - 1))  # the two sums round differently
