"""Checks SamplingParams, and gives them back in plain types that travel between processes."""

from collections.abc import Mapping
from typing import Any

from kt_service.errors import RequestError
from kt_service.records import RunnerInfo, SamplingParams
from kt_service.text import checks
from kt_service.text.stop_regex import compiled

RANGES = {
    "temperature": (0, 1_000_000),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
}
FLAGS = ("keep_stop", "ignore_eos", "skip_special_tokens", "logprobs")
LARGEST_BIAS = 100
# Stops are tested after every token, on a thread that all requests share.
MOST_STOPS = 64
LONGEST_STOP = 1024
MOST_STOP_TOKENS = 1024
MOST_TOP_LOGPROBS = 128
MOST_LOGPROBS_OF = 256
MOST_PROMPT_ALTERNATIVES = 1 << 20  # in all; they come in one message


def checked_params(given: SamplingParams, prompt_length: int, info: RunnerInfo) -> SamplingParams:
    """Without the constraint, which travels as a grammar."""
    values: dict[str, Any] = {name: checked_shape(name, getattr(given, name)) for name in (*RANGES, "top_k")}
    values |= {name: checks.flag(name, getattr(given, name)) for name in FLAGS}
    values |= {
        "top_k": min(values["top_k"], info.vocab_size),
        "logit_bias": _logit_bias(given.logit_bias, info.vocab_size),
        "seed": None if given.seed is None else checks.whole_number("seed", given.seed, -(2**63), 2**64 - 1),
        "stop": _stops("stop", given.stop),
        "stop_regex": _stop_regex(given.stop_regex),
        "stop_token_ids": _few_tokens("stop_token_ids", given.stop_token_ids, MOST_STOP_TOKENS, info.vocab_size),
    }
    values |= _lengths(given, prompt_length, info.context_length) | _scores(given, prompt_length, info.vocab_size)
    return SamplingParams(**values)


def checked_shape(name: str, value: Any) -> float:
    """One of the numbers that shape the distribution."""
    if name == "top_k":
        if checks.whole_number(name, value, -1, 2**63 - 1) == 0:
            raise checks.wrong(name, "at least 1, or -1 to keep every token", value)
        return int(value)
    if checks.number(name, value, *RANGES[name]) == 0 and name == "top_p":
        raise checks.wrong(name, "above 0 (temperature 0 is greedy)", value)
    return float(value)


def overflow(field: str, problem: str, context: int, cure: str) -> RequestError:
    """In OpenAI's words: agents look for them, and then shorten their conversation instead of giving up."""
    return RequestError(field, f"{problem}, as this model's maximum context length is {context} tokens; {cure}")


def _lengths(given: SamplingParams, prompt_length: int, context: int) -> dict[str, Any]:
    room = context - prompt_length
    most = room if given.max_tokens is None else checks.whole_number("max_tokens", given.max_tokens, 0, 2**63 - 1)
    if most > room:
        problem = f"{most} and the prompt's {prompt_length} tokens do not fit"
        raise overflow("max_tokens", problem, context, f"ask for at most {room}")
    least = checks.whole_number("min_tokens", given.min_tokens, 0, 2**63 - 1)
    if least > most:
        raise RequestError("min_tokens", f"is {least}, but the output has at most {most} tokens; lower it")
    return {"max_tokens": most, "min_tokens": least}


def _scores(given: SamplingParams, prompt_length: int, vocab_size: int) -> dict[str, Any]:
    top = checks.whole_number("top_logprobs", given.top_logprobs, 0, min(MOST_TOP_LOGPROBS, vocab_size))
    named = _few_tokens("logprobs_of", given.logprobs_of, MOST_LOGPROBS_OF, vocab_size)
    values = {"top_logprobs": top, "logprobs_of": named}
    if given.prompt_logprobs_from is None:
        return values | {"logprobs": given.logprobs or bool(top or named)}
    first = checks.whole_number("prompt_logprobs_from", given.prompt_logprobs_from, 0, prompt_length)
    if (count := top + len(named)) * (prompt_length - first) > MOST_PROMPT_ALTERNATIVES:
        problem = f"{count} for each of {prompt_length - first} prompt tokens is more than {MOST_PROMPT_ALTERNATIVES}"
        raise RequestError("top_logprobs" if top else "logprobs_of", f"{problem}; ask for fewer, or score fewer tokens")
    return values | {"prompt_logprobs_from": first}


def _logit_bias(given: Any, vocab_size: int) -> dict[int, float]:
    if not isinstance(given, Mapping) or len(given) > vocab_size:
        raise checks.wrong("logit_bias", "a map from token ids to numbers", given)
    # JSON's keys are strings.
    keys = [int(key) if isinstance(key, str) and len(key) < 20 and key.isdecimal() else key for key in given]
    biases = [checks.number("logit_bias", bias, -LARGEST_BIAS, LARGEST_BIAS) for bias in given.values()]
    return dict(zip(checks.token_ids("logit_bias", keys, vocab_size), biases, strict=True))


def _stops(field: str, given: Any) -> list[str]:
    stops = [given] if isinstance(given, str) else given
    if not checks.is_list(stops) or len(stops) > MOST_STOPS:
        raise checks.wrong(field, f"a string or a list of at most {MOST_STOPS}", given)
    for stop in stops:
        if not 0 < len(checks.text(field, stop)) <= LONGEST_STOP:
            raise checks.wrong(field, f"1 to {LONGEST_STOP} characters long", stop)
    return [str(stop) for stop in stops]


def _stop_regex(given: Any) -> list[str]:
    patterns = _stops("stop_regex", given)
    if (length := sum(map(len, patterns))) > LONGEST_STOP:
        raise RequestError("stop_regex", f"has {length} characters in all; give at most {LONGEST_STOP}")
    compiled(tuple(patterns))
    return patterns


def _few_tokens(field: str, given: Any, most: int, vocab_size: int) -> list[int]:
    if checks.is_list(given) and len(given) > most:
        raise checks.wrong(field, f"a list of at most {most}", given)
    return checks.token_ids(field, given, vocab_size)
