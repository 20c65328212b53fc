"""What OpenAI's two routes have in common: n choices for each prompt, in one envelope, with their usage."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

from kt_service.common.records import Request
from kt_service.server.api.call import HttpCall, Json
from kt_service.server.api.openai.options import OpenAIFields
from kt_service.text.output.completion import Completion

Body = TypeVar("Body", bound=OpenAIFields)


class Choice(ABC):
    """Follows one request. A plain response is what it makes of the whole, so a stream cannot differ from that."""

    @abstractmethod
    def add(self, piece: Completion) -> Json:
        """The members of a chunk's choice, with its `logprobs` and `finish_reason`."""

    def whole(self, completion: Completion) -> Json:
        return self.add(completion)

    @abstractmethod
    def is_empty(self, members: Json) -> bool: ...


class OpenAICall(HttpCall, Generic[Body]):
    shape: type[Body]
    id_prefix: str
    response_object: str
    chunk_object: str

    def read(self, body: Any) -> list[Request]:
        fields = self.shape.read(body)
        self.streamed, self.n = fields.stream, fields.n
        self.adapter = self.model.adapter_for(fields.model, fields.lora_path)
        self._name = self.model.name_of(self.adapter)
        self._created = int(time.time())
        self._id = fields.rid or f"{self.id_prefix}-{uuid.uuid4().hex}"
        self._last_usage = fields.stream_options.include_usage
        self._running_usage = fields.stream_options.continuous_usage_stats
        prompts = self.admit(fields, self.model.sampling_defaults | fields.sampling(self.spelling))
        requests = [copy for request in prompts for copy in self.model.admission.copies(request, self.n)]
        self._choices: dict[int, Choice] = {}
        self._generated = [0] * len(requests)
        self._cached = [0] * len(requests)
        return requests

    @abstractmethod
    def admit(self, body: Body, sampling: dict[str, Any]) -> list[Request]:
        """One request for each prompt."""

    @abstractmethod
    def new_choice(self, index: int) -> Choice: ...

    def callers_id(self, index: int) -> str:
        return self._id

    def response(self, wholes: list[Completion]) -> Json:
        choices = [
            self._count(index, whole) | self.new_choice(index).whole(whole) for index, whole in enumerate(wholes)
        ]
        return self._envelope(self.response_object, choices) | {"usage": self._total_usage()}

    def events(self, index: int, piece: Completion) -> Iterator[Json]:
        if index not in self._choices:
            self._choices[index] = self.new_choice(index)
        choice = self._choices[index]
        members = self._count(index, piece) | choice.add(piece)
        chunk = self._envelope(self.chunk_object, [members])
        if self._running_usage:
            chunk["usage"] = self._usage(range(index, index + 1), self._generated[index])
        elif self._last_usage:
            chunk["usage"] = None
        if piece.finish_reason or not choice.is_empty(members) or (self._running_usage and piece.token_ids):
            yield chunk

    def last_events(self) -> Iterator[Json]:
        if self._last_usage:
            yield self._envelope(self.chunk_object, []) | {"usage": self._total_usage()}

    def _count(self, index: int, piece: Completion) -> Json:
        """Also gives the members that every choice has."""
        self._generated[index] += len(piece.token_ids)
        self._cached[index] = piece.cached_tokens
        return {"index": index, "matched_stop": piece.matched_stop}

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {"id": self._id, "object": kind, "created": self._created, "model": self._name, "choices": choices}

    def _total_usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        return self._usage(range(0, len(self.requests), self.n), sum(self._generated))

    def _usage(self, prompts: range, generated: int) -> Json:
        prompt = sum(len(self.requests[index].prompt_ids) for index in prompts)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached[index] for index in prompts)},
        }
