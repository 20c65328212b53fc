"""SGLang's `/generate`: writes its answers, whole or as a stream."""

import time
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from kt_service.common.records import Request, Scores
from kt_service.server.api.call import HttpCall
from kt_service.server.api.sglang.request import GenerateFields, Item, SglangCall
from kt_service.server.http.bodies import encode, encode_large
from kt_service.text.output.completion import Completion
from kt_service.text.tokenizer.tokenizer import Tokenizer


class GenerateCall(SglangCall, HttpCall):
    shape = GenerateFields
    methods: ClassVar = ["POST", "PUT"]

    def read(self, body: Any) -> list[Request]:
        started, namer = time.monotonic(), None
        requests = super().read(body)
        if self.fields.return_text_in_logprobs:
            namer = self.model.admission.require_tokenizer("return_text_in_logprobs")
        self._answers = [Answer(item, namer, started, self.model.link.stats.weight_version) for item in self.items]
        return requests

    def response(self, wholes: list[Completion]) -> str:
        for answer, whole in zip(self._answers, wholes, strict=True):
            answer.add(whole)
        encoded = ",".join(answer.encoded() for answer in self._answers)
        return f"[{encoded}]" if self.is_batch else encoded

    def events(self, index: int, piece: Completion) -> Iterator[str]:
        answer = self._answers[index]
        answer.add(piece)
        if answer.is_due:
            yield answer.encoded(index if self.is_batch else None)


class Answer:
    """Writes one answer. Each event of a stream repeats all before it, so that part is kept encoded."""

    def __init__(self, item: Item, namer: Tokenizer | None, started: float, weight_version: str) -> None:
        self._item = item
        self._namer = namer  # gives each scored token its text
        self._started = started
        self._weight_version = weight_version  # the server's, until a piece names the one that computed it
        self._text = self._token_ids = ""  # these and the listings lack their quotes or brackets
        self._listings: dict[str, str] = {}
        self._generated = self._sent = self._cached = 0
        self._ending: dict[str, Any] | None = None

    @property
    def is_due(self) -> bool:
        return self._ending is not None or self._generated - self._sent >= self._item.interval

    def add(self, piece: Completion) -> None:
        self._text += encode(piece.text)[1:-1]
        self._token_ids = _extended(self._token_ids, piece.token_ids)
        self._generated += len(piece.token_ids)
        self._cached = self._cached or piece.cached_tokens
        self._weight_version = piece.weight_version or self._weight_version
        self._ending = _finish_reason(piece, self._generated)
        if self._item.request.params.logprobs:
            if not self._listings:
                self._list("input", *self._item.prompt_scores(piece))
            self._list("output", piece.token_ids, piece.logprobs, piece.alternatives)

    def encoded(self, index: int | None = None) -> str:
        self._sent = self._generated
        meta_info: dict[str, Any] = {
            "id": self._item.id,
            "finish_reason": self._ending,
            "prompt_tokens": len(self._item.request.prompt_ids),
            "completion_tokens": self._generated,
            "cached_tokens": self._cached,
            "weight_version": self._weight_version,
        }
        if self._ending:
            meta_info["e2e_latency"] = time.monotonic() - self._started
        parts = ['{"text":"', self._text, '","output_ids":[', self._token_ids, '],"meta_info":', encode(meta_info)[:-1]]
        for name, items in self._listings.items():
            parts += [f',"{name}":[', items, "]"]
        return "".join([*parts, "}}" if index is None else f'}},"index":{index}}}'])

    def _list(
        self, side: str, ids: list[int], logprobs: Sequence[float | None], alternatives: Sequence[Scores | None]
    ) -> None:
        params = self._item.request.params
        listings: dict[str, list[Any]] = {"token": self._triples(list(zip(ids, logprobs, strict=False)))}
        top = params.top_logprobs
        if top:
            listings["top"] = [scores and self._triples(scores[:top]) for scores in alternatives]
        if params.logprobs_of:
            listings["token_ids"] = [scores and self._triples(scores[top:]) for scores in alternatives]
        for kind, items in listings.items():
            name = f"{side}_{kind}_logprobs"
            self._listings[name] = _extended(self._listings.get(name, ""), items)

    def _triples(self, scores: Sequence[tuple[int, float | None]]) -> list[Any]:
        namer = self._namer
        return [(logprob, token_id, namer and namer.decode([token_id])) for token_id, logprob in scores]


def _extended(encoded: str, items: list[Any]) -> str:
    if not items:
        return encoded
    more = encode_large(items)[1:-1]
    return f"{encoded},{more}" if encoded else more


def _finish_reason(piece: Completion, generated: int) -> dict[str, Any] | None:
    match piece.finish_reason:
        case "stop":
            return {"type": "stop", "matched": piece.matched_stop}
        case "length":
            return {"type": "length", "length": generated}
        case "abort":
            return {"type": "abort", "message": "aborted by /abort_request"}
    return None
