"""Keeps every text in a conversation text, except the markup that the model itself wrote in its earlier replies."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from kt_service.common.errors import RequestError
from kt_service.text.chat.messages import Message
from kt_service.text.parsers.syntaxes import CallSyntax, ReasoningSyntax
from kt_service.text.parsers.tools import NAME_CHARACTERS
from kt_service.text.tokenizer.control_tokens import GUARD, ControlTokens

MAX_GUARDS = 1 << 18  # in one conversation; each is several times as long as a short token


@dataclass(frozen=True)
class ReplyMarkup:
    """What an assistant's content holds if the reply was not parsed, as with `LLM`. None of it opens a turn."""

    reasoning: ReasoningSyntax | None
    prompt_opens_reasoning: bool  # then a reply has the closer alone
    calls: CallSyntax | None
    call_tokens: Collection[str]

    def first_call(self, content: str) -> int | None:
        """Where a call begins. An opener in prose begins none."""
        if not (self.calls and self.call_tokens):
            return None
        markers = (*self.calls.after_opener, *self.calls.before_name)
        follower = rf"\s*{re.escape(markers[0].strip())}" if markers else NAME_CHARACTERS
        found = re.search(rf"(?:{'|'.join(map(re.escape, self.calls.openers))})(?:{follower}|\s*\Z)", content)
        return found.start() if found else None


class Escaper:
    """Puts the guards into one conversation."""

    def __init__(self, control: ControlTokens, markup: ReplyMarkup) -> None:
        self._control = control
        self._markup = markup
        self._guards = 0

    def value(self, value: Any) -> Any:
        """Any JSON value, with its keys."""
        if isinstance(value, str):
            return self._joined(self._control.guard(value))
        if isinstance(value, Mapping):
            return {self._key(key): self.value(item) for key, item in value.items()}
        return list(map(self.value, value)) if isinstance(value, list | tuple) else value

    def message(self, message: Message) -> Message:
        escaped = {name: self.value(item) for name, item in message.items() if name not in ("role", "content")}
        content = self._reply(message) if message["role"] == "assistant" else self.value(message["content"])
        return {"role": message["role"], "content": content} | escaped

    def _reply(self, message: Message) -> str:
        """A message that has a field for its reasoning or its calls has none of them in its content."""
        thought, answer = "", message["content"]
        if self._markup.reasoning and not message.get("reasoning_content"):
            thought, answer = self._split_reasoning(answer, self._markup.reasoning)
        if message.get("tool_calls") or (start := self._markup.first_call(answer)) is None:
            return thought + self.value(answer)
        tokens = "|".join(map(re.escape, self._markup.call_tokens))
        parts = re.split(f"({tokens})", answer[start:], maxsplit=MAX_GUARDS)
        parts[::2] = map(self.value, parts[::2])
        return "".join([thought, self.value(answer[:start]), *parts])

    def _split_reasoning(self, content: str, syntax: ReasoningSyntax) -> tuple[str, str]:
        """The reasoning, escaped between its markers, and the answer as it is."""
        thought, closer, answer = content.partition(syntax.closer)
        if thought.lstrip().startswith(syntax.opener):
            blanks, opener, thought = thought.partition(syntax.opener)
            return blanks + opener + self.value(thought) + closer, answer
        is_quoted = thought.endswith(" ") or answer.startswith("`")  # an answer may speak of the marker
        if closer and self._markup.prompt_opens_reasoning and not is_quoted:
            return self.value(thought) + closer, answer
        return "", content

    def _key(self, key: Any) -> Any:
        return self._joined(self._control.guard_key(key)) if isinstance(key, str) else key

    def _joined(self, slices: Iterable[str]) -> str:
        kept = []
        for piece in slices:
            self._guards += piece.count(GUARD)
            if self._guards > MAX_GUARDS:
                raise RequestError("messages", f"spell out more than {MAX_GUARDS} control tokens; send fewer")
            kept.append(piece)
        return "".join(kept)
