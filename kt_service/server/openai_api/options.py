"""The fields that both routes have, and what becomes of those that neither reads."""

import difflib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from kt_service.errors import RequestError, warn
from kt_service.server.call import SAMPLING_FIELDS
from kt_service.server.fields import LONGEST_QUOTED_NAME, Fields
from kt_service.text import checks
from kt_service.text.grammar import CONSTRAINTS

SAMPLING = (*SAMPLING_FIELDS, "seed", "min_tokens")  # spelled as in SamplingParams
SHARED = (
    *SAMPLING,
    *("model", "lora_path", "rid", "n", "best_of", "stream", "stream_options", "logprobs", "response_format"),
    *("max_tokens", "max_completion_tokens", "no_stop_trim", "include_stop_str_in_output"),
)
# These say who asks, or are hints to other services. None changes what a right answer is.
HINTS = (
    *("user", "metadata", "store", "safety_identifier", "service_tier", "priority", "prediction", "verbosity"),
    *("prompt_cache_key", "prompt_cache_retention", "cache_prompt", "stream_reasoning", "include_reasoning"),
    *("reasoning_format", "models"),  # llama.cpp's and OpenRouter's, which would pass for misspellings
)
# Ignoring these would give something else than was asked for. Each has the values that ask for nothing.
LACKING: Mapping[str, Sequence[Any]] = {
    **dict.fromkeys(("audio", "web_search_options", "chat_template", "truncate_prompt_tokens", "prompt_logprobs"), ()),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs"), ()),
    **dict.fromkeys(("grammar", "custom_logit_processor", "session_params", "prompt_embeds", "input_ids"), ()),
    **dict.fromkeys(("functions", "bad_words", "allowed_token_ids"), ([],)),
    **dict.fromkeys(("return_hidden_states", "return_routed_experts", "use_beam_search", "echo"), (False,)),
    **dict.fromkeys(("suffix", "cache_salt", "extra_key"), ("",)),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
}
MISSPELT = 0.85  # difflib's ratio to a known name
MOST_UNKNOWN = 64  # in one request, and warned of in all

_warned: set[str] = set()


def read_sampling(body: Fields, spelling: dict[str, str]) -> dict[str, Any]:
    """Fields of SamplingParams. Those that came under another name get an entry in `spelling`."""
    given = body.take_present([*SAMPLING, "max_tokens"])
    aliases = {"max_completion_tokens": "max_tokens", "no_stop_trim": "keep_stop"}
    for theirs, ours in (aliases | {"include_stop_str_in_output": "keep_stop"}).items():
        if (value := body.take(theirs)) is not None:
            given[ours], spelling[ours] = value, theirs
    if (schema := _read_schema(body.take_object("response_format"))) is not None:
        if other := next((name for name in CONSTRAINTS if name in given), None):
            raise RequestError("response_format", f"cannot go with {other}; give one of them")
        given["json_schema"], spelling["json_schema"] = schema, "response_format"
    return given


def settle_rest(body: Fields, known: Collection[str]) -> None:
    """Clients add fields for other servers that their users cannot remove, so an unknown one is no error."""
    body.take_present(HINTS)
    unknown = [name for name in body.names_left() if name not in LACKING]
    if len(unknown) > MOST_UNKNOWN:
        raise RequestError("body", f"has {len(unknown)} unknown fields, and at most {MOST_UNKNOWN} are ignored")
    for whole_name in unknown:
        name = whole_name[:LONGEST_QUOTED_NAME]
        if meant := difflib.get_close_matches(name.lower(), [*SHARED, *known], 1, MISSPELT):
            raise RequestError(name, f"is not a field of this route; did you mean {meant[0]}?")
        if name not in _warned and len(_warned) < MOST_UNKNOWN:
            _warned.add(name)
            warn(f"a request has the unknown field {name!a}, which is ignored")
    body.take_present(unknown)
    body.refuse_rest(LACKING)


def _read_schema(form: Fields) -> Any:
    match kind := form.take("type", "text" if not form.names_left() else None):
        case "text":
            return None
        case "json_object":
            return form.take("schema", {"type": "object"})
        case "json_schema":
            named = form.take_object("json_schema")
            if (schema := named.take("schema", form.take("schema"))) is None:
                raise RequestError("response_format.json_schema.schema", "is missing; give the JSON schema there")
            options = schema.get("x-guidance", {}) if isinstance(schema, dict) else None
            if named.take_flag("strict") and isinstance(options, dict):
                return {**schema, "x-guidance": {**options, "lenient": False}}
            return schema
    raise checks.wrong("response_format.type", "text, json_object or json_schema", kind)
