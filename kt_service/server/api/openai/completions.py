"""`/v1/completions`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import Field, SkipValidation, field_validator

from kt_service.common.errors import RequestError
from kt_service.common.records import Request, SamplingParams
from kt_service.server.api.call import MAX_REQUESTS, Json
from kt_service.server.api.openai.base import Choice, OpenAICall, OpenAIFields
from kt_service.server.api.openai.logprobs import MAX_ALTERNATIVES, Scorer
from kt_service.text.output.completion import Completion
from kt_service.text.tokenizer.detokenizer import text_and_offsets
from kt_service.text.validation import Whole

DEFAULT_MAX_TOKENS = 16


@dataclass(frozen=True)
class Prompt:
    text: str = ""
    offsets: Sequence[int] = ()  # of its tokens


class TextFields(OpenAIFields):
    # Admission checks it, once it knows that it fits.
    prompt: SkipValidation[str | list[int] | list[str | list[int]] | None] = None
    echo: bool = False
    logprobs: Whole | None = Field(None, ge=0, le=MAX_ALTERNATIVES)

    @field_validator("logprobs", mode="before")
    @classmethod
    def _flag_as_count(cls, value: Any) -> Any:
        """Some clients send `logprobs` as chat has it."""
        return 0 if value is True else None if value is False else value


class TextCall(OpenAICall[TextFields]):
    shape = TextFields
    id_prefix = "cmpl"
    response_object = chunk_object = "text_completion"

    def admit(self, body: TextFields, sampling: dict[str, Any]) -> list[Request]:
        admission, self._echo = self.model.admission, body.echo
        given: Any = body.prompt
        prompts = given if isinstance(given, list) and given and isinstance(given[0], str | list) else [given]
        if len(prompts) * self.n > MAX_REQUESTS:
            raise RequestError(
                "prompt", f"{len(prompts)} prompts times n = {self.n} are over {MAX_REQUESTS}; split them"
            )
        self._scorer = None
        if (top := body.logprobs) is not None:
            self._scorer = Scorer(admission)
            sampling |= {"logprobs": True, "top_logprobs": top, "prompt_logprobs_from": 0 if self._echo else None}
            self.spelling["top_logprobs"] = "logprobs"
        checked = admission.check(SamplingParams(**{"max_tokens": DEFAULT_MAX_TOKENS, **sampling}))
        self._prompts: list[Prompt] = []

        def admit_one(place: int) -> Request:
            request = admission.admit(prompts[place], checked, adapter=self.adapter)
            self._prompts.append(self._describe(prompts[place], request))
            return request

        return self.for_each_prompt(len(prompts), admit_one, "prompt {} of the list")

    def new_choice(self, index: int) -> Choice:
        return TextChoice(self._prompts[index // self.n], self._echo, self._scorer)

    def _describe(self, given: str | list[int], request: Request) -> Prompt:
        if not self._echo and not self._scorer:
            return Prompt()
        if isinstance(given, str) and not (self._echo and self._scorer):
            return Prompt(given)
        tokenizer = self.model.admission.require_tokenizer("echo")
        text, offsets = text_and_offsets(tokenizer, request.prompt_ids, request.params.skip_special_tokens)
        if isinstance(given, str) and text != given:  # it spells special tokens, and more may have been put before it
            text, offsets = text_and_offsets(tokenizer, request.prompt_ids, False)
            added = max(text.rfind(given), 0)
            return Prompt(given, [min(max(offset - added, 0), len(given)) for offset in offsets])
        return Prompt(text, offsets)


class TextChoice(Choice):
    def __init__(self, prompt: Prompt, echo: bool, scorer: Scorer | None) -> None:
        self._prompt = prompt
        self._unsent = prompt.text if echo else ""
        self._scorer = scorer
        self._scored = 0  # of the prompt's tokens

    def add(self, piece: Completion) -> Json:
        text, self._unsent = self._unsent + piece.text, ""
        return {"text": text, "logprobs": self._logprobs(piece), "finish_reason": piece.finish_reason}

    def is_empty(self, members: Json) -> bool:
        return not members["text"] and not (members["logprobs"] and members["logprobs"]["tokens"])

    def _logprobs(self, piece: Completion) -> Json | None:
        if not self._scorer:
            return None
        scored = slice(self._scored, self._scored + len(piece.prompt_logprobs))
        self._scored = scored.stop
        return self._scorer.for_text(
            [*piece.prompt_ids[scored], *piece.token_ids],
            [*piece.prompt_logprobs, *piece.logprobs],
            [*piece.prompt_alternatives, *piece.alternatives],
            [*self._prompt.offsets[scored], *(len(self._prompt.text) + offset for offset in piece.text_offsets)],
        )
