"""SGLang's request, over HTTP or gRPC: reads one prompt or a batch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from kt_service.errors import RequestError
from kt_service.records import Request, SamplingParams, Scores
from kt_service.server.call import MOST_REQUESTS, SAMPLING_FIELDS, Call, checked_rid
from kt_service.server.fields import Fields
from kt_service.text import checks
from kt_service.text.admission import MOST_COPIES
from kt_service.text.completion import Completion

# With each, how many lists deep one prompt is.
PROMPT_FIELDS = {"text": 0, "input_ids": 1, "input_embeds": 2}
# Likewise for the fields that hold one value for all prompts, or a list with one for each.
ITEM_FIELDS = {
    "sampling_params": 0,
    "lora_path": 0,
    "rid": 0,
    "return_logprob": 0,
    "logprob_start_len": 0,
    "top_logprobs_num": 0,
    "token_ids_logprob": 1,
}
SAMPLING_NAMES = {name: name for name in SAMPLING_FIELDS} | {
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "seed": "sampling_seed",
    "keep_stop": "no_stop_trim",
}
SPELLING = {ours: f"sampling_params.{theirs}" for ours, theirs in (SAMPLING_NAMES | {"n": "n"}).items()} | {
    "top_logprobs": "top_logprobs_num",
    "logprobs_of": "token_ids_logprob",
}

LABELS = ("conversation_id", "routing_key", "custom_labels", "log_metrics")  # none can change an answer
# Each with the values that ask for nothing. sglang-router sends several of those unasked.
UNSUPPORTED: dict[str, list[Any]] = {
    **{name: [[]] for name in ("image_data", "audio_data", "video_data", "modalities")},
    **{name: [False] for name in ("return_hidden_states", "return_routed_experts", "return_entropy", "return_bytes")},
    **{name: [False] for name in ("background", "no_logs", "require_reasoning")},
    **{name: [] for name in ("session_params", "custom_logit_processor", "extra_key", "lora_id", "bootstrap_host")},
    "priority": [0],
}
UNSUPPORTED_IN_SAMPLING: dict[str, list[Any]] = {
    "spaces_between_special_tokens": [True, False],  # only transformers' Python tokenizers heed it
    "structural_tag": [],
    "custom_params": [{}],
}


@dataclass(frozen=True)
class Item:
    """One of the answers that a call asks for."""

    request: Request
    id: str  # as the caller knows it
    listed_from: int  # the first position of the prompt among the scores
    interval: int  # tokens between a stream's messages

    def prompt_scores(self, first: Completion) -> tuple[list[int], list[float | None], list[Scores | None]]:
        """The listed tokens of the prompt, with their scores and alternatives, from the answer's first piece."""
        ids = first.prompt_ids[self.listed_from :][: 1 + len(first.prompt_logprobs)]
        return ids, [None, *first.prompt_logprobs][: len(ids)], [None, *first.prompt_alternatives][: len(ids)]


class SglangCall(Call):
    renamed: ClassVar[Mapping[str, str]] = {}  # the fields that this protocol spells unlike `/generate`

    def read(self, body: Fields) -> list[Request]:
        self.items: list[Item] = []
        self._model_field = body.take("model")
        given = body.take_present(list(PROMPT_FIELDS))
        options = body.take_present(list(ITEM_FIELDS))
        body.take_present(LABELS)
        body.refuse_rest(UNSUPPORTED)
        if len(given) != 1:
            raise RequestError("text", "give exactly one of text, input_ids and input_embeds")
        [(field, prompts)] = given.items()
        self.spelling = {**SPELLING, "prompt": field, **self.renamed}
        self.is_batch = _is_list_of_values(prompts, PROMPT_FIELDS[field])
        if not self.is_batch:
            self._read_item(field, prompts, Fields(options))
        else:
            self._read_batch(field, prompts, options)
        return [item.request for item in self.items]

    def callers_id(self, index: int) -> str:
        return self.items[index].id

    def _read_batch(self, field: str, prompts: list[Any], options: dict[str, Any]) -> None:
        if len(prompts) > MOST_REQUESTS:
            raise RequestError(field, f"has {len(prompts)} prompts, over {MOST_REQUESTS}; split the batch")
        if isinstance(rid := options.get("rid"), str) and rid:
            options["rid"] = [f"{checked_rid(rid)}_{place}" for place in range(len(prompts))]
        columns = {name: _column(name, value, len(prompts)) for name, value in options.items()}
        for place, prompt in enumerate(prompts):
            try:
                self._read_item(field, prompt, Fields({name: column[place] for name, column in columns.items()}))
            except RequestError as error:
                raise RequestError(error.field, f"{error.problem} (item {place} of the batch)") from None

    def _read_item(self, field: str, prompt: Any, item: Fields) -> None:
        sampling = item.take_object("sampling_params")
        count = checks.whole_number("n", sampling.take("n", 1), 1, MOST_COPIES)
        if len(self.items) + count > MOST_REQUESTS:
            raise RequestError("n", f"makes more than {MOST_REQUESTS} answers in all; split the batch")
        interval = checks.whole_number("sampling_params.stream_interval", sampling.take("stream_interval", 1), 1, 2**31)
        rid = checked_rid(item.take("rid", ""))
        adapter = self.model.adapter_for(self._model_field, item.take("lora_path"))
        prompt = self._positions(field, prompt)
        scored = item.take_flag("return_logprob")
        listed_from = _listed_from(field, len(prompt), item.take("logprob_start_len", -1), scored)
        given = _sampling(sampling) | _scoring(item, scored)
        if scored and listed_from + 1 < len(prompt):  # as in SGLang, the first has no score
            given["prompt_logprobs_from"] = listed_from + 1
        admit = self.model.admission.admit_embeds if field == "input_embeds" else self.model.admission.admit
        request = admit(prompt, SamplingParams(**given), adapter=adapter)
        self.is_batch |= count > 1
        for number, copy in enumerate(self.model.admission.copies(request, count)):
            identity = f"{rid}_{number}" if rid and count > 1 else rid or copy.id
            self.items.append(Item(copy, identity, listed_from, interval))

    def _positions(self, field: str, prompt: Any) -> list[Any]:
        """A token id or an embedding for each, still unchecked."""
        if field == "text":
            return self.model.admission.tokenize(checks.text(field, prompt))
        if not isinstance(prompt, list):
            raise checks.wrong(field, f"a list of {'token ids' if field == 'input_ids' else 'rows'}", prompt)
        return prompt


def _is_list_of_values(value: Any, depth: int) -> bool:
    """Whether lists begin deeper than they do in one value, which has `depth` of them."""
    for _ in range(depth):
        if not isinstance(value, list) or not value:
            return False
        value = value[0]
    return isinstance(value, list) and (depth > 0 or bool(value))


def _column(name: str, value: Any, length: int) -> list[Any]:
    """A field's value for each prompt of a batch."""
    is_column = isinstance(value, list) and (
        not ITEM_FIELDS[name] or any(item is None or isinstance(item, list) for item in value)
    )
    if not is_column:
        return [value] * length
    if len(value) != length:
        raise RequestError(name, f"has {len(value)} items for {length} prompts; give one for each, or one for all")
    return value


def _sampling(sampling: Fields) -> dict[str, Any]:
    given = {ours: value for ours, theirs in SAMPLING_NAMES.items() if (value := sampling.take(theirs)) is not None}
    if "max_new_tokens" in sampling.nulls:  # to SGLang this is no limit, not the default
        given["max_tokens"] = None
    sampling.refuse_rest(UNSUPPORTED_IN_SAMPLING)
    return given


def _scoring(item: Fields, scored: bool) -> dict[str, Any]:
    """Without `return_logprob`, SGLang returns no scores of any kind."""
    top = checks.whole_number("top_logprobs_num", item.take("top_logprobs_num", 0), 0, 2**31)
    chosen = item.take("token_ids_logprob", [])
    if not isinstance(chosen, list):
        raise checks.wrong("token_ids_logprob", "a list of token ids", chosen)
    return {"logprobs": True, "top_logprobs": top, "logprobs_of": chosen} if scored else {}


def _listed_from(field: str, length: int, start: Any, scored: bool) -> int:
    """The first position of the prompt that the answer lists."""
    start = checks.whole_number("logprob_start_len", start, -1, length)
    if field != "input_embeds":
        return length - 1 if start == -1 else start
    if scored and 0 <= start < length - 1:
        raise RequestError("logprob_start_len", "input_embeds have no tokens to score; send -1")
    return length
