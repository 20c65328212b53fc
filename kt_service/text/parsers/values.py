"""Gives a type to an argument that is written without quotes, by the tool's schema."""

import json
from collections.abc import Mapping
from itertools import chain
from typing import Any, NoReturn

from kt_service.text.grammar.schemas import Branch, Parameters, kind_of

BLANKS = " \t\r\n"
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
ALL_VALUES: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def spellings(branch: Branch, pythonic: bool) -> list[str]:
    """Of a branch's values, if they can be listed."""
    words = [json.dumps(value) for value in branch.values or ALL_VALUES.get(branch.kind) or ()]
    return words + [python for python, word in PYTHON_WORDS.items() if pythonic and word in words]


def takes_any_text(branches: list[Branch]) -> bool:
    """Whether the value may be a string that is not from a list."""
    return any(branch.kind == "string" and not branch.values for branch in branches)


def reading_among(parameters: Parameters, key: str, written: Mapping[str, str], pythonic: bool) -> list[Branch]:
    """What an argument may be in the first shape that takes all that the call has `written`."""

    def takes(shape: Branch) -> bool:
        known = (name for name in written if name in shape.declared)
        return shape.required.keys() <= written.keys() and all(
            _fitting(written[name], parameters.branches(*shape.member(name)), pythonic) for name in known
        )

    shape = next((shape for shape in parameters.shapes if key in shape.declared and takes(shape)), None)
    return parameters.branches(*shape.member(key)) if shape else list(chain(*parameters.readings(key)))


def typed(text: str, branches: list[Branch], pythonic: bool) -> str:
    """The value in JSON: a string, unless it reads as something else that the branches allow."""
    if fitting := _fitting(text, branches, pythonic):
        return fitting
    may_be_string = any(branch.kind == "string" for branch in branches)
    word = _as_json(text.strip(BLANKS), pythonic=True)
    return word if not may_be_string and _parsed(word) else quoted(text)


def _fitting(text: str, branches: list[Branch], pythonic: bool) -> str | None:
    if any(text in (branch.values or ()) for branch in branches):
        return quoted(text)
    is_free = takes_any_text(branches)
    word = _as_json(text if is_free else text.strip(BLANKS), pythonic)
    for value in _parsed(word) if word == word.strip(BLANKS) else ():
        kinds = {kind_of(value), "number"} if kind_of(value) == "integer" else {kind_of(value)} - {"string"}
        if any(branch.kind in kinds and (not branch.values or value in branch.values) for branch in branches):
            return word
    return quoted(text) if is_free else None


def _as_json(word: str, pythonic: bool) -> str:
    return PYTHON_WORDS.get(word, word) if pythonic else word


def _parsed(word: str) -> list[Any]:
    """The value, alone in a list that is empty if the word is not JSON."""
    try:
        return [json.loads(word, parse_constant=_refuse)]
    except (ValueError, RecursionError):
        return []


def _refuse(word: str) -> NoReturn:
    raise ValueError(f"{word} is not JSON")
