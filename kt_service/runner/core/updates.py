"""Turns what a step has computed for a request into what its caller sees."""

from collections.abc import Collection

from kt_service.common.records import EngineOutput
from kt_service.runner.scheduler.sequence import Chunk
from kt_service.runner.worker.outputs import ChunkResult


def record(chunk: Chunk, result: ChunkResult, eos_token_ids: Collection[int]) -> EngineOutput | None:
    """A request's first update comes when its prompt is done, with all its prompt scores."""
    sequence, params = chunk.sequence, chunk.sequence.params
    if not result.is_finite:
        problem = "the model's logits are not finite; check the checkpoint for damaged weights"
        return EngineOutput(sequence.id, finish_reason="error", error=problem)
    if result.error:
        return EngineOutput(sequence.id, finish_reason="error", error=result.error)
    sequence.prompt_logprobs += result.prompt_logprobs
    sequence.prompt_alternatives += result.prompt_alternatives
    if not chunk.samples and not chunk.ends_sequence:
        return None

    update = EngineOutput(sequence.id)
    if chunk.end == sequence.prompt_length:
        update.prompt_logprobs = list(sequence.prompt_logprobs)
        if params.alternatives:
            unscored = [None] if params.prompt_logprobs_from == 0 else []
            update.prompt_alternatives = [*unscored, *sequence.prompt_alternatives]
        update.cached_tokens = sequence.cached_tokens or 0
    if (token := result.token) is not None:
        update.token_ids.append(token)
        if params.logprobs:
            update.logprobs.append(result.logprob)
        if result.alternatives:
            update.alternatives.append(result.alternatives)
    if token in params.stop_token_ids or (token in eos_token_ids and not params.ignore_eos):
        update.finish_reason = "stop"
    elif chunk.ends_sequence:
        update.finish_reason = "length"
    return update
