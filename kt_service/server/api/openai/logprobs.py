"""Log-probabilities, in the shapes of both routes."""

from collections.abc import Sequence
from functools import cache

from kt_service.common.records import Scores
from kt_service.server.api.call import Json
from kt_service.text.admission import Admission

MAX_ALTERNATIVES = 20
MIN_LOGPROB = -9999.0  # JSON has no infinity


class Scorer:
    def __init__(self, admission: Admission) -> None:
        self._bytes_of = cache(admission.vocabulary.bytes_of)

    def for_chat(self, token_ids: Sequence[int], logprobs: Sequence[float], alternatives: Sequence[Scores]) -> Json:
        rows = zip(token_ids, logprobs, alternatives or [[]] * len(token_ids), strict=True)
        content = [
            self._entry(token_id, logprob) | {"top_logprobs": [self._entry(*score) for score in top]}
            for token_id, logprob, top in rows
        ]
        return {"content": content}

    def for_text(
        self,
        token_ids: Sequence[int],
        logprobs: Sequence[float | None],
        alternatives: Sequence[Scores | None],
        offsets: Sequence[int],
    ) -> Json:
        rows = zip(token_ids, logprobs, alternatives or [None] * len(token_ids), strict=True)
        return {
            "tokens": [self._name(token_id) for token_id in token_ids],
            "token_logprobs": [None if logprob is None else max(logprob, MIN_LOGPROB) for logprob in logprobs],
            "top_logprobs": [
                None if p is None else self._by_name([*(top or ()), (token, p)]) for token, p, top in rows
            ],
            "text_offset": list(offsets),
        }

    def _entry(self, token_id: int, logprob: float) -> Json:
        data = self._bytes_of(token_id)
        token = data.decode(errors="backslashreplace")
        return {"token": token, "logprob": max(logprob, MIN_LOGPROB), "bytes": list(data)}

    def _by_name(self, scores: Scores) -> dict[str, float]:
        named: dict[str, float] = {}
        for token_id, logprob in scores:  # of two tokens with one text, the likelier
            named.setdefault(self._name(token_id), max(logprob, MIN_LOGPROB))
        return named

    def _name(self, token_id: int) -> str:
        data = self._bytes_of(token_id)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
