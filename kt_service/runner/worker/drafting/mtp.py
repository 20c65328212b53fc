"""Drafts with a model's MTP head, all on the device.

After each step, the head's mixer caches the step's positions. The rest of its layer waits until drafts are wanted, and
then runs on each sequence's last position alone.
"""

import math
from dataclasses import replace
from itertools import accumulate, islice
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.functional import pad

from kt_service.runner.kernels.sampling import Draw, draw_tokens, logprobs_of
from kt_service.runner.kernels.torch_backend import TorchBackend
from kt_service.runner.layers.batch import DraftHead, ForwardBatch
from kt_service.runner.offload.stream import upload
from kt_service.runner.scheduler.acceptance import RunningAcceptance
from kt_service.runner.scheduler.sequence import Chunk, Sequence
from kt_service.runner.worker.drafting.drafter import Drafter
from kt_service.runner.worker.forward import Forward
from kt_service.runner.worker.graphs import DecodeGraphs, Hidden
from kt_service.runner.worker.inputs import accepted_drafts, next_tokens, one_token_each
from kt_service.runner.worker.layerwise import LayerCaches


class MtpDrafter(Drafter):
    lookahead = 1

    def __init__(self, head: DraftHead, kernels: TorchBackend) -> None:
        self._head = head
        self._draw, self._logprobs = kernels.operation(draw_tokens), kernels.operation(logprobs_of)
        self._acceptance = RunningAcceptance()
        # What the mixer gave at the last position of each sequence that the last step sampled for.
        self._mixed: Hidden | None = None
        self._rows: WeakKeyDictionary[Sequence, int] = WeakKeyDictionary()

    def chances(self, sequence: Sequence, drafts: int) -> list[float]:
        return self._acceptance.chances(sequence, drafts) if sequence in self._rows else []

    def learn(self, sequence: Sequence, drafts: int, accepted: int) -> None:
        self._acceptance.learn(sequence, drafts, accepted)

    def propose(
        self, chunks: list[Chunk], batch: ForwardBatch, sampled: Tensor | None, graphs: DecodeGraphs | None
    ) -> Tensor:
        assert self._mixed, "every decode follows a step that sampled"
        rows = [self._rows.get(chunk.sequence) for chunk in chunks]
        floors = [math.inf if row is None else chunk.min_chance for row, chunk in zip(rows, chunks, strict=True)]
        residual, delta = self._mixed
        if graphs and rows == list(range(len(rows))):  # as in most steps. A graph takes copies
            residual, delta = residual[: len(rows)], delta[: len(rows)]
        else:
            index = upload([row or 0 for row in rows], torch.int64, residual.device)
            residual, delta = residual[index], delta[index]
        arguments = batch, residual, delta, upload(floors, torch.float32, residual.device)
        return graphs.call(self._draft, *arguments)[: len(chunks)].clone() if graphs else self._draft(*arguments)

    def follow(self, chunks: list[Chunk], forward: Forward, sampled: Tensor | None, caches: LayerCaches) -> None:
        if sampled is not None and all(chunk.is_decode for chunk in chunks):
            arguments = forward.sub_batches[0].batch, *forward.hidden, sampled
            if forward.graphs:
                residual, delta = forward.graphs.call(self._follow_decodes, *arguments)
                mixed = residual.clone(), delta.clone()
            else:
                mixed = self._follow_decodes(*arguments)
        else:
            mixed = self._follow_prompts(chunks, forward, sampled, caches)
        if sampled is not None:
            sequences = [chunk.sequence for chunk in chunks if chunk.samples]
            self._mixed, self._rows = mixed, WeakKeyDictionary(zip(sequences, range(len(sequences)), strict=True))

    def record(self, graphs: DecodeGraphs) -> None:
        for size, drafts in graphs.shapes:
            hidden = graphs.hidden_like(size, drafts)
            sampled = hidden[0].new_zeros(size, 1 + drafts, dtype=torch.int64)
            mixed = graphs.add(self._follow_decodes, size, drafts, *hidden, sampled)
            if drafts:
                graphs.add(self._draft, size, drafts, *map(torch.zeros_like, mixed), hidden[0].new_zeros(size))

    def close(self) -> None:
        del self._head, self._mixed

    def _follow_decodes(self, batch: ForwardBatch, residual: Tensor, delta: Tensor, sampled: Tensor) -> Hidden:
        residual, delta = self._mix(self._head.state_of(residual, delta), batch, sampled.clamp(min=0).flatten().int())
        if (width := sampled.shape[1]) == 1:
            return residual, delta
        last = torch.arange(0, len(residual), width, device=sampled.device) + accepted_drafts(sampled)
        return residual[last], delta[last]

    def _follow_prompts(
        self, chunks: list[Chunk], forward: Forward, sampled: Tensor | None, caches: LayerCaches
    ) -> Hidden:
        residual, delta = forward.hidden
        ids, ends = next_tokens(chunks, sampled, residual.device), accumulate(chunk.num_tokens for chunk in chunks)
        ids = pad(ids, (0, len(residual) - len(ids)))  # a prompt's lone token runs in a graph, as the decodes do
        wanted = [end - 1 for chunk, end in zip(chunks, ends, strict=True) if chunk.samples]
        first, residuals, deltas = 0, [], []
        for _, batch, copies in forward.sub_batches:
            own = slice(first, first + len(batch.token_ids))
            own_ids = ids[own].clone()  # for Triton compiles a kernel anew for an address that is not aligned
            mixed = self._mix(self._head.state_of(residual[own], delta[own]), replace(batch, reads_last=True), own_ids)
            caches.copy_in(-1, copies)
            rows = upload([row - first for row in wanted if first <= row < own.stop], torch.int64, ids.device)
            residuals.append(mixed[0][rows])
            deltas.append(mixed[1][rows])
            first = own.stop
        return torch.cat(residuals), torch.cat(deltas)

    def _draft(self, batch: ForwardBatch, residual: Tensor, delta: Tensor, floors: Tensor) -> Tensor:
        """Each draft is the head's likeliest token. Its further passes write where the step's tokens will."""
        depth = len(batch.token_ids) // len(floors) - 1
        steps = list(islice(one_token_each(batch), max(1, depth - 1)))
        guesses = [self._guess(residual, delta, self._own(steps[0], steps[0].token_ids))]
        for step in steps[: depth - 1]:
            state, tokens, _ = guesses[-1]
            guesses.append(self._guess(*self._mix(state, step, tokens), self._own(step, tokens)))
        _, drafts, logprobs = zip(*guesses, strict=True)
        is_likely = torch.cat(logprobs, 1).cumsum(1).exp_() >= floors[:, None]  # which no NaN is
        return torch.stack(drafts, 1).masked_fill_(~is_likely, -1)

    def _guess(self, residual: Tensor, delta: Tensor, batch: ForwardBatch) -> tuple[Tensor, Tensor, Tensor]:
        """Runs the rest of the head. Gives its state, its likeliest tokens, and their log-probabilities."""
        state, logits = self._head.head(residual, self._head.layer.feed(residual, delta, batch))
        columns = self._draw(logits, [Draw(0, logits.shape[1], 1, 0, 0)] * len(logits))
        return state, self._head.tokens[columns], self._logprobs(logits, columns[:, None])

    def _mix(self, state: Tensor, batch: ForwardBatch, ids: Tensor) -> Hidden:
        batch = self._own(batch, ids)
        residual = self._head.embed(state, batch)
        return residual, self._head.layer.mix(residual, None, batch)

    def _own(self, batch: ForwardBatch, ids: Tensor) -> ForwardBatch:
        return replace(batch, token_ids=ids, experts=self._head.experts, lora_slots=None, embeds=None)
