"""The grammar of a reply in any syntax of `syntaxes`. Whatever it allows, `MarkedParser` reads as it was meant."""

import re
from collections.abc import Mapping

from kt_service.text.grammar.lark import ANY_TEXT, Lark, lacking, not_beginning, pattern, quote
from kt_service.text.parsers.reply import Tool, Turn, any_of
from kt_service.text.parsers.syntaxes import GAP, ID_FIELD, CallSyntax, ReasoningSyntax
from kt_service.text.parsers.tags_grammar import TagsGrammar

SENTENCE_END = "/[\\n.:!?>。：！？]/"  # after which an opener is no quotation


def marked_grammar(lark: Lark, turn: Turn, reasoning: ReasoningSyntax | None, calls: CallSyntax | None) -> str:
    """The start rule's body."""
    constrained = turn.answer_rule and lark.rule(turn.answer_rule)
    sections = _Sections(lark, turn, calls) if calls and turn.tools else None
    if sections:
        answer = sections.answer(constrained)
    else:
        answer = constrained or (_without_calls(lark, calls, turn.barred) if calls and turn.barred else ANY_TEXT)
    if not reasoning or turn.start in ("answer", "continued"):
        return answer
    if sections:
        reasoned = sections.reasoning(reasoning.closer, answer)
    else:
        gap = r"/\n{1,2}/?" if constrained else ""
        reasoned = f"{lark.until(reasoning.closer)} {gap} {answer}"
    if turn.start == "reasoning":
        return reasoned
    opener = lark.until(reasoning.opener, text=r"/[ \t\r\n]{0,2}/")
    return f"{opener} {reasoned} | {answer}"


def _without_calls(lark: Lark, syntax: CallSyntax, barred: Mapping[str, Tool]) -> str:
    """An opener is barred where calls begin, so that the model answers instead. Within a sentence it is quoted."""
    signs = syntax.call_signs(barred)
    beginnings = list(signs)
    # A model that spells its opener out would only misspell it, if it got as far as the first character.
    beginnings += [] if lark.is_token(syntax.opener) else [syntax.opener[0]]
    calls = [f"{SENTENCE_END} {quote(opener)} | {quote(opener)} {pattern(sign)}" for opener, sign in signs.items()]
    text = not_beginning(ANY_TEXT, pattern(f"{GAP}(?:{any_of(*beginnings)})"))
    return lark.terminal(f"{text} & {lacking(lark.terminal(' | '.join(calls)))}")


class _Prose:
    """Free text, in which an opener is only quoted unless its sign of a call follows."""

    def __init__(self, lark: Lark, signs: Mapping[str, str], unless: str = "") -> None:
        """The text does not begin with `unless`."""
        self._lark = lark
        self.to_opener = {opener: lark.declare() for opener in signs}
        # Each way to the start of a stretch without openers, and what that stretch does not begin with.
        self._stretches = [("", unless), *((self.to_opener[opener], pattern(sign)) for opener, sign in signs.items())]
        for opener, rule in self.to_opener.items():
            lark.define(rule, self.to_marker(opener))

    def to_marker(self, marker: str) -> str:
        lark = self._lark
        return lark.either(f"{before} {lark.until(marker, unless=sign)}" for before, sign in self._stretches)

    def to_end(self) -> str:
        lark = self._lark
        return lark.either(f"{way} {lark.terminal(not_beginning(ANY_TEXT, sign))}" for way, sign in self._stretches)


class _Sections:
    """The parts of a reply that may hold sections of calls."""

    def __init__(self, lark: Lark, turn: Turn, syntax: CallSyntax) -> None:
        self._lark, self._turn, self._syntax = lark, turn, syntax
        self._gap = lark.terminal(pattern(GAP))
        self._signs = syntax.call_signs(turn.tools)
        named = lark.either(map(self._named_call, turn.tools.values()))
        section = self._section(named)
        self._after = {opener: named if opener == syntax.bare_opener else section for opener in self._signs}
        self._at_once = lark.either(f"{lark.marker(opener, self._gap)} {rest}" for opener, rest in self._after.items())
        self._rest = self._after_first_section()

    def answer(self, constrained: str | None) -> str:
        calls = f"{self._at_once} {self._rest}"
        if self._turn.call_required:
            return self._lark.rule(calls)
        if constrained:
            return self._lark.either([calls, f"{self._gap} {constrained}"])
        prose = _Prose(self._lark, self._signs)
        return self._lark.either([f"{self._section_after(prose)} {self._rest}", prose.to_end()])

    def reasoning(self, closer: str, answer: str) -> str:
        """To the end of the reply. A call ends reasoning too, but only one that has its opener."""
        prose = _Prose(self._lark, {opener: self._signs[opener] for opener in self._syntax.openers})
        return self._lark.either([f"{prose.to_marker(closer)} {answer}", f"{self._section_after(prose)} {self._rest}"])

    def _section_after(self, prose: _Prose) -> str:
        return self._lark.either(f"{rule} {self._after[opener]}" for opener, rule in prose.to_opener.items())

    def _after_first_section(self) -> str:
        turn, syntax = self._turn, self._syntax
        if turn.call_required or turn.answer_rule or not turn.parallel:
            return self._lark.rule(
                f"{self._at_once}* {self._gap}" if turn.parallel and not syntax.closer else self._gap
            )
        further_key = ""  # which the parser would read as the call's
        if syntax.tags:
            tail = "".join(f"(?:{GAP}{re.escape(marker.strip())})?" for marker in syntax.after_arguments[1:])
            further_key = pattern(tail + GAP + re.escape(syntax.tags.before_key.strip()))
        prose = _Prose(self._lark, self._signs, unless=further_key)
        return self._lark.rule(f"{self._section_after(prose)}* {prose.to_end()}")

    def _section(self, named: str) -> str:
        """From after the opener."""
        syntax = self._syntax
        call = self._lark.rule(f"{self._spaced(*syntax.before_name)} {named}")
        more = f"({self._spaced(syntax.separator)} {call})*" if self._turn.parallel and syntax.closer else ""
        return self._lark.rule(f"{self._spaced(*syntax.after_opener)} {call} {more} {self._spaced(syntax.closer)}")

    def _named_call(self, tool: Tool) -> str:
        lark, syntax = self._lark, self._syntax
        if tags := syntax.tags:
            before = "" if syntax.before_name else self._gap
            head = lark.terminal(f"{before} {quote(tool.name + syntax.name_end)} {pattern(tags.gap)}")
            return lark.rule(f"{head} {TagsGrammar(lark, syntax, tags, tool).arguments()}")
        name = f"{quote(tool.name + ':')} /[0-9]{{1,6}}/" if syntax.ids == "numbered" else quote(tool.name)
        head = f"{lark.marker(syntax.name_end, after=name)} {self._spaced(*syntax.before_arguments)}"
        label = f'({self._spaced(*ID_FIELD)} /[a-zA-Z0-9]{{9}}"/)?' if syntax.ids == "nine letters" else ""
        arguments = tool.grammar(lark).arguments(tool.parameters)
        return lark.rule(f"{head} {self._gap} {arguments} {label} {self._spaced(*syntax.after_arguments)}")

    def _spaced(self, *markers: str) -> str:
        return " ".join(self._lark.marker(marker, self._gap) for marker in map(str.strip, markers) if marker)
