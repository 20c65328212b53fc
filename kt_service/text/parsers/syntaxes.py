"""Each family's markup, as data, under the names that SGLang gives its parsers.

A marker is written with the white space that the family's template puts around it. Parsers and grammars take other
white space between markers too, so the same entry serves releases that differ only in that.

Where markup must be told from text that quotes it, the parser and the grammar share a regular expression from here.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any, Literal

from kt_service.checkpoint.gguf.vocabulary import GEMMA_ENDS

Markers = tuple[str, ...]

GAP = r"[ \t\r\n]{0,20}"  # between markers: bounded, so that a model cannot stay in it


@dataclass(frozen=True)
class ReasoningSyntax:
    opener: str = "<think>"
    closer: str = "</think>"
    inline: bool = False  # the reasoning stays in the content, with its markers
    channel: str = ""  # the token that begins the opener, if the model also writes its markers out of place
    switch: str = ""  # what a prompt holds that asks for reasoning, if the model writes empty reasoning without it


@dataclass(frozen=True, kw_only=True)
class Tags:
    """Arguments written one by one, with strings unquoted."""

    before_key: str
    key_end: str
    before_value: Markers = ()
    value_end: str
    padding: str = ""  # on both sides of a value
    flags: tuple[str, str] | None = None  # before a string, and before any other value; else the schema decides
    pythonic: bool = False  # the template writes True, False and None
    gap: str = GAP  # between one tag and the next

    def write(self, key: str, value: Any) -> str:
        is_text = isinstance(value, str)
        flag = self.flags[not is_text] if self.flags else ""
        text = value if is_text else json.dumps(value, ensure_ascii=False)
        parts = (self.before_key, key, self.key_end, *self.before_value, flag, self.padding, text, self.padding)
        return "".join(parts) + self.value_end


@dataclass(frozen=True, kw_only=True)
class CallSyntax:
    """A section of calls. One that has no `closer` holds a single call, and may be followed by another."""

    opener: str
    older_opener: str = ""  # read too, but never written
    may_omit_opener: bool = False  # the model often begins with `before_name`
    after_opener: Markers = ()
    before_name: Markers = ()
    name_end: str = ""
    before_arguments: Markers = ()
    tags: Tags | None = None  # None: the arguments are a JSON object
    delimiter: str = ""  # in that object, it stands for the quotes of a string, and the keys are bare
    after_arguments: Markers
    separator: str = ""
    closer: str = ""
    ids: Literal["numbered", "nine letters"] | None = None  # where the model writes a call's id itself
    result_role: str | None = None  # for a template that knows no tool results; None puts them in a user's turn
    single_types: bool = False  # the template shows one type for each value of a tool's schema

    @property
    def openers(self) -> Markers:
        return tuple(filter(None, (self.opener, self.older_opener)))

    @property
    def bare_opener(self) -> str:
        """What begins a call that lacks its opener, if the model writes such."""
        return self.before_name[0].strip() if self.may_omit_opener else ""

    def call_signs(self, names: Iterable[str]) -> dict[str, str]:
        """For each opener, a pattern for what follows it in a call. Before anything else, the opener is text."""
        named = f"(?:{'|'.join(map(re.escape, names))}){re.escape(self.name_end)}" + (f"{GAP}<" if self.tags else r"\{")
        first = next(iter(self.after_opener + self.before_name), "").strip()
        # A brace shows a call in the wrong syntax, which the grammar then puts right.
        sign = rf"{GAP}(?:{re.escape(first)}|\{{)" if first else rf"[A-Za-z0-9_]|{GAP}(?:{named}|\{{)"
        sign += "|[A-Za-z0-9_:]" if self.delimiter else ""  # so does a name without all of Gemma's `call:`
        return dict.fromkeys(self.openers, sign) | ({self.bare_opener: named} if self.bare_opener else {})

    @property
    def string_end(self) -> str:
        """A pattern for the end of an unquoted string: its closing tag, and after that a key or the end of the call.

        A closing tag without its padding is likelier to be the string's own, so it takes all of the call's end.
        """
        tags = self.tags
        assert tags
        markers = (tags.value_end, tags.before_key, *self.after_arguments)
        end, key, *closers = (re.escape(marker.strip()) for marker in markers)
        padding, gap = re.escape(tags.padding), tags.gap
        return f"(?:{padding})?{end}{gap}(?:{key}|{gap.join(closers)})|{padding}{end}{gap}{closers[0]}"

    def markers(self) -> Iterator[str]:
        yield from _strings(astuple(self))

    def write(self, calls: Sequence[tuple[str, Mapping[str, Any]]], first_number: int = 0) -> str:
        written = [self._write_call(*call, number) for number, call in enumerate(calls, first_number)]
        opening = self.opener + "".join(self.after_opener)
        if self.closer:
            return opening + self.separator.join(written) + self.closer
        return ("" if self.delimiter else "\n").join(opening + call for call in written)

    def _write_call(self, name: str, arguments: Mapping[str, Any], number: int) -> str:
        if self.tags:
            body = "".join(self.tags.write(key, value) for key, value in arguments.items())
        elif self.delimiter:
            body = _delimited(arguments, self.delimiter)
        else:
            body = json.dumps(arguments, ensure_ascii=False)
        label = f"{name}:{number}" if self.ids == "numbered" else name
        return "".join((*self.before_name, label, self.name_end, *self.before_arguments, body, *self.after_arguments))


def _delimited(value: Any, delimiter: str) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_delimited(item, delimiter)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_delimited(item, delimiter) for item in value) + "]"
    return delimiter + value + delimiter if isinstance(value, str) else json.dumps(value)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _strings(item)


ID_FIELD = (",", '"id"', ":", '"')  # after the arguments, where the ids are "nine letters"

HERMES = CallSyntax(
    opener="<tool_call>",
    before_name=("\n{", '"name"', ": ", '"'),
    name_end='"',
    before_arguments=(", ", '"arguments"', ": "),
    after_arguments=("}", "\n</tool_call>"),
)
GRANITE = replace(
    HERMES,
    older_opener="<|tool_call|>",  # 3.1's template still asks for this token, but the model spells out the other
    after_opener=("[",),
    before_name=("{", '"name"', ": ", '"'),
    after_arguments=("}",),
    separator=", ",
    closer="]",
    result_role="tool_response",
)
MISTRAL = replace(
    GRANITE, opener="[TOOL_CALLS]", older_opener="", after_opener=(" [",), ids="nine letters", result_role=None
)
DEEPSEEK_V31 = CallSyntax(
    opener="<｜tool▁calls▁begin｜>",
    before_name=("<｜tool▁call▁begin｜>",),
    before_arguments=("<｜tool▁sep｜>",),
    after_arguments=("<｜tool▁call▁end｜>",),
    closer="<｜tool▁calls▁end｜>",
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V31,
    before_name=("<｜tool▁call▁begin｜>", "function", "<｜tool▁sep｜>"),
    before_arguments=("\n```json\n",),
    after_arguments=("\n```", "<｜tool▁call▁end｜>"),
    separator="\n",
)
DEEPSEEK_V4 = CallSyntax(
    opener="<｜DSML｜tool_calls>",
    before_name=('\n<｜DSML｜invoke name="',),
    name_end='">',
    tags=Tags(
        before_key='\n<｜DSML｜parameter name="',
        key_end='"',
        flags=(' string="true">', ' string="false">'),
        value_end="</｜DSML｜parameter>",
    ),
    after_arguments=("\n</｜DSML｜invoke>",),
    closer="\n</｜DSML｜tool_calls>",
)
KIMI = CallSyntax(
    opener="<|tool_calls_section_begin|>",
    before_name=("<|tool_call_begin|>", "functions."),
    before_arguments=("<|tool_call_argument_begin|>",),
    after_arguments=("<|tool_call_end|>",),
    closer="<|tool_calls_section_end|>",
    ids="numbered",
)
QWEN_XML = CallSyntax(
    opener="<tool_call>",
    may_omit_opener=True,
    before_name=("\n<function=",),
    name_end=">",
    tags=Tags(before_key="\n<parameter=", key_end=">", value_end="</parameter>", padding="\n", pythonic=True),
    after_arguments=("\n</function>", "\n</tool_call>"),
)
GLM = CallSyntax(
    opener="<tool_call>",
    tags=Tags(
        before_key="\n<arg_key>", key_end="</arg_key>", before_value=("\n<arg_value>",), value_end="</arg_value>"
    ),
    after_arguments=("\n</tool_call>",),
)
MINIMAX = CallSyntax(
    opener="<minimax:tool_call>",
    before_name=('\n<invoke name="',),
    name_end='">',
    # These tags are common in XML files, and there they are indented.
    tags=Tags(before_key='\n<parameter name="', key_end='">', value_end="</parameter>", gap=r"(?:\r?\n){0,4}"),
    after_arguments=("\n</invoke>",),
    closer="\n</minimax:tool_call>",
)
GEMMA = CallSyntax(
    opener="<|tool_call>",
    may_omit_opener=True,
    before_name=("call:",),
    delimiter='<|"|>',
    after_arguments=("<tool_call|>",),
    single_types=True,
)

# These end a reply in any model that has them. Only generation_config.json says so, and a fine-tune may lack that file.
END_TOKENS = GEMMA_ENDS

HARMONY = "gpt-oss"  # one syntax for both reasoning and calls, with a parser of its own

CALL_SYNTAXES = {
    "deepseekv3": DEEPSEEK_V3,
    "deepseekv31": DEEPSEEK_V31,
    "deepseekv4": DEEPSEEK_V4,
    "gemma4": GEMMA,
    "granite": GRANITE,
    "kimi_k2": KIMI,
    "minimax-m2": MINIMAX,
    "mistral": MISTRAL,
    "qwen3_coder": QWEN_XML,
    **dict.fromkeys(("glm", "glm45", "glm47"), GLM),
    **dict.fromkeys(("hermes", "qwen", "qwen25"), HERMES),
}
REASONING_SYNTAXES = {
    **dict.fromkeys(("deepseek-r1", "deepseek-v3", "deepseek-v4", "glm45", "kimi_k2"), ReasoningSyntax()),
    **dict.fromkeys(("minimax", "qwen3", "qwen3-thinking"), ReasoningSyntax()),
    "gemma4": ReasoningSyntax("<|channel>thought", "<channel|>", channel="<|channel>", switch="<|think|>"),
    "kimi": ReasoningSyntax("◁think▷", "◁/think▷"),
    "minimax-append-think": ReasoningSyntax(inline=True),
}
