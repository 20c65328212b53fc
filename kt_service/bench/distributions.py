"""A model's whole next-token distributions over a text, which serving never gives out."""

from collections.abc import Iterator

import torch
from torch import Tensor

from kt_service.common.records import Request, SamplingParams
from kt_service.runner.scheduler.scheduler import Scheduler
from kt_service.runner.scheduler.sequence import Sequence
from kt_service.runner.worker.memory import SCORED_TOKENS
from kt_service.runner.worker.runner import Runner


def distributions(runner: Runner, token_ids: list[int], window: int) -> Iterator[tuple[Tensor, list[int]]]:
    """Log-probabilities [rows, vocabulary] with the token that follows each row. Each window starts afresh."""
    window = min(window, runner.plan.context_length)
    scheduler = Scheduler(runner.cache_groups, runner.cache_size)
    for first in range(0, len(token_ids) - 1, window):
        text = token_ids[first : first + window + 1]
        sequence = Sequence(Request("text", text[:-1], SamplingParams(max_tokens=0)), window)
        scheduler.add(sequence)
        while sequence.cached < sequence.prompt_length:
            [chunk] = scheduler.schedule()
            with runner.head_of([chunk]) as head:
                blocks = [
                    head(r.tolist()).log_softmax(-1).cpu() for r in torch.arange(chunk.num_tokens).split(SCORED_TOKENS)
                ]
            for logprobs in blocks:
                following = text[sequence.cached + 1 :][: len(logprobs)]
                sequence.cached += len(logprobs)
                yield logprobs, following
        scheduler.remove(sequence.id)
