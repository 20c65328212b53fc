"""Refuses a prompt that a started runner could not compute."""

from kt_service.common.errors import RequestError
from kt_service.common.records import Request, RunnerInfo

FP32_BYTES = 4


def check_prompt(request: Request, info: RunnerInfo, takes_embeds: bool) -> None:
    prompt, context, vocabulary = request.prompt_ids, info.context_length, info.vocab_size
    if not prompt:
        raise RequestError("prompt", "is empty; give at least one token")
    longest = context if request.params.max_tokens == 0 else context - 1
    if len(prompt) > longest:
        raise RequestError(
            "prompt", f"has {len(prompt)} tokens, and the context of {context} allows {longest}; shorten it"
        )
    for token in (min(prompt), max(prompt)):
        if not 0 <= token < vocabulary:
            raise RequestError("prompt", f"token id {token} is outside the vocabulary of 0 to {vocabulary - 1}")
    if request.embeds is not None:
        if not takes_embeds:
            raise RequestError("input_embeds", "this model needs token ids in its layers; give text or token ids")
        if len(request.embeds) != len(prompt) * info.hidden_size * FP32_BYTES:
            raise RequestError("input_embeds", f"must have {info.hidden_size} numbers for each of {len(prompt)} tokens")
