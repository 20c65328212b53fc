"""`Generate`: reads a message as the body of `/generate` that means the same, and writes the answers."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from google.protobuf.message import Message
from smg_grpc_proto.generated import sglang_scheduler_pb2 as proto

from kt_service.common.errors import RequestError
from kt_service.common.records import Request, Scores
from kt_service.server.api.call import MAX_PROMPT_TOKENS
from kt_service.server.api.sglang.request import Item, SglangCall
from kt_service.server.http.bodies import MAX_STRINGS
from kt_service.server.request_group import Pieces
from kt_service.text.output.completion import Completion, join

# Protobuf leaves a zero out, so these are what an absent field means. In the others, it means the default.
ZEROS = {"temperature": 0, "skip_special_tokens": False, "max_new_tokens": None}
RENAMED = {"request_id": "rid", "lora_id": "lora_path", "ebnf_grammar": "ebnf"}
SPELLING = {ours: theirs for theirs, ours in RENAMED.items()} | {
    "ebnf": "sampling_params.ebnf_grammar",
    "prompt": "tokenized.input_ids",
}


def as_body(request: proto.GenerateRequest, hidden_size: int) -> dict[str, Any]:
    """Passes on every field that is set, so that one which we lack is refused as it is over HTTP."""
    body: dict[str, Any] = {"logprob_start_len": 0} | _members(request)
    body["sampling_params"] = ZEROS | _members(request.sampling_params)
    for name in ("tokenized", "timestamp"):
        body.pop(name, None)
    if body.pop("data_parallel_rank", 0):
        raise RequestError("data_parallel_rank", "must be 0, since a server is one replica")
    prompt_ids = _members(request.tokenized).get("input_ids", [])
    if not (numbers := body.get("input_embeds")):
        body["input_ids"] = prompt_ids
    elif prompt_ids:
        raise RequestError("input_embeds", "cannot go with tokenized.input_ids; give one of them")
    else:
        body["input_embeds"] = [numbers[start : start + hidden_size] for start in range(0, len(numbers), hidden_size)]
    return body


def _members(message: Message) -> dict[str, Any]:
    members = {}
    for field, value in message.ListFields():
        if field.is_repeated:
            if len(value) > (most := MAX_PROMPT_TOKENS if field.name.startswith("input_") else MAX_STRINGS):
                raise RequestError(field.name, f"has more than {most} items; send less")
            value = dict(value) if isinstance(value, Mapping) else list(value)
        elif isinstance(value, Message) and not value.ByteSize():
            continue
        members[RENAMED.get(field.name, field.name)] = value
    return members


class GrpcCall(SglangCall):
    renamed = SPELLING

    def read(self, body: Any) -> list[Request]:
        requests = super().read(body)
        if requests[0].params.logprobs_of and not requests[0].params.max_tokens:
            raise RequestError("token_ids_logprob", "is scored at each generated token; ask for at least one")
        self._answers = [_Answer(item, index, self.streamed) for index, item in enumerate(self.items)]
        return requests

    def messages(self, request_id: str, pieces: Pieces) -> list[bytes]:
        return [
            proto.GenerateResponse(request_id=request_id or self.items[0].id, **part).SerializeToString()
            for index, parts in pieces.items()
            for part in self._answers[index].add(join(parts))
        ]


class _Answer:
    """A chunk holds what is new since the last one, and the closing message everything."""

    def __init__(self, item: Item, index: int, streamed: bool) -> None:
        self._item, self._streamed = item, streamed
        self._whole = proto.GenerateComplete(index=index, prompt_tokens=len(item.request.prompt_ids))
        self._chunk = proto.GenerateStreamChunk()

    def add(self, piece: Completion) -> Iterator[dict[str, Any]]:
        """Takes a piece, and yields the members of each message that is now due."""
        whole, chunk = self._whole, self._chunk
        chunk.token_ids.extend(piece.token_ids)
        whole.output_ids.extend(piece.token_ids)
        whole.completion_tokens, whole.cached_tokens = len(whole.output_ids), piece.cached_tokens
        if self._item.request.params.logprobs:
            self._score(piece)
        if self._streamed and len(chunk.token_ids) >= (1 if piece.finish_reason else self._item.interval):
            for count in ("index", "prompt_tokens", "completion_tokens", "cached_tokens"):
                setattr(chunk, count, getattr(whole, count))
            self._chunk = proto.GenerateStreamChunk()
            yield {"chunk": chunk}
        if piece.finish_reason:
            whole.finish_reason = piece.finish_reason
            if isinstance(piece.matched_stop, int):
                whole.matched_token_id = piece.matched_stop
            elif piece.matched_stop:
                whole.matched_stop_str = piece.matched_stop
            yield {"complete": whole}

    def _score(self, piece: Completion) -> None:
        params = self._item.request.params
        likeliest, chosen = slice(params.top_logprobs), slice(params.top_logprobs, None)
        if not self._whole.HasField("input_logprobs"):
            ids, logprobs, alternatives = self._item.prompt_scores(piece)
            of_prompt = proto.InputLogProbs(
                token_ids=ids,
                token_logprobs=[proto.InputTokenLogProb(value=logprob) for logprob in logprobs],
                top_logprobs=_rows(alternatives, likeliest) if params.top_logprobs else [],
            )
            self._chunk.input_logprobs.CopyFrom(of_prompt)
            self._whole.input_logprobs.CopyFrom(of_prompt)
        of_output = proto.OutputLogProbs(
            token_ids=piece.token_ids,
            token_logprobs=piece.logprobs,
            top_logprobs=_rows(piece.alternatives, likeliest) if params.top_logprobs else [],
            token_ids_logprobs=_rows(piece.alternatives, chosen) if params.logprobs_of else [],
        )
        self._chunk.output_logprobs.MergeFrom(of_output)
        self._whole.output_logprobs.MergeFrom(of_output)


def _rows(alternatives: Sequence[Scores | None], part: slice) -> list[proto.TopLogProbs]:
    rows = [(scores or [])[part] for scores in alternatives]
    return [proto.TopLogProbs(token_ids=[pair[0] for pair in row], values=[pair[1] for pair in row]) for row in rows]
