"""SGLang's `/generate`."""

import time
from collections.abc import Iterator
from typing import Any

from kt_service.common.records import Request
from kt_service.server.api.call import HttpCall
from kt_service.server.api.sglang.answer import Answer
from kt_service.server.api.sglang.request import SglangCall
from kt_service.text.output.completion import Completion


class GenerateCall(SglangCall, HttpCall):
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
