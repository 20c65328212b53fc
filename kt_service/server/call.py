"""What the generation routes have in common. Each API is a subclass that only translates."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from kt_service.errors import RequestError
from kt_service.records import Request
from kt_service.server.fields import Fields
from kt_service.server.model import Model
from kt_service.text import checks
from kt_service.text.completion import Completion
from kt_service.text.grammar import CONSTRAINTS

Json = dict[str, Any]

# Spelled in every API as in SamplingParams.
SAMPLING_FIELDS = (
    *("temperature", "top_k", "top_p", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty"),
    *("logit_bias", "stop", "stop_token_ids", "stop_regex", "ignore_eos", "skip_special_tokens"),
    *CONSTRAINTS,
)
LONGEST_RID = 1024
MOST_REQUESTS = 1024  # in one call: prompts times n
MOST_PROMPT_TOKENS = 1 << 24  # in all of them; about what the largest body can spell out
MOST_PROMPT_SCORES = 1 << 22  # with their alternatives; each takes some 200 bytes until it is sent


class Call(ABC):
    """What a caller asks at once. The constructor reads and admits it, on a worker thread. All of it runs, or none."""

    def __init__(self, body: Fields, model: Model) -> None:
        self.model = model
        self.streamed = body.take_flag("stream")
        self.spelling: dict[str, str] = {}  # our name for a field, and the caller's
        with self.in_callers_terms():
            self.requests = self.read(body)
        if (tokens := sum(len(request.prompt_ids) for request in self.requests)) > MOST_PROMPT_TOKENS:
            raise RequestError("body", f"has {tokens} prompt tokens in all, over {MOST_PROMPT_TOKENS}; split it")
        if (scores := sum(map(_prompt_scores, self.requests))) > MOST_PROMPT_SCORES:
            raise RequestError("body", f"asks for {scores} scores of prompts, over {MOST_PROMPT_SCORES}; split it")

    @contextmanager
    def in_callers_terms(self) -> Iterator[None]:
        try:
            yield
        except RequestError as error:
            raise RequestError(self.spelling.get(error.field, error.field), error.problem) from None

    @abstractmethod
    def read(self, body: Fields) -> list[Request]: ...

    @abstractmethod
    def callers_id(self, index: int) -> str:
        """The id under which the caller knows this request, and may abort it."""


class HttpCall(Call):
    # Seconds of silence after which a stream sends a comment. SGLang's own clients would take one for JSON.
    longest_silence: float | None = None

    @abstractmethod
    def response(self, wholes: list[Completion]) -> Json | str:
        """Here and in events, a string is JSON that is already encoded."""

    @abstractmethod
    def events(self, index: int, piece: Completion) -> Iterable[Json | str]:
        """What a stream sends for the next piece of a request. Never runs twice at once, but on any thread."""

    def last_events(self) -> Iterable[Json | str]:
        """What a stream sends when every request has ended."""
        return ()


def checked_rid(value: Any) -> str:
    if len(checks.text("rid", value)) > LONGEST_RID:
        raise checks.wrong("rid", f"at most {LONGEST_RID} characters long", value)
    return value


def _prompt_scores(request: Request) -> int:
    params = request.params
    if params.prompt_logprobs_from is None:
        return 0
    return (len(request.prompt_ids) - params.prompt_logprobs_from) * (1 + params.alternatives)
