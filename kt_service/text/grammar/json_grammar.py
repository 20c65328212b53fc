"""The grammar of the JSON that a schema allows. Objects and arrays are written here, and llguidance does the rest."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from kt_service.common.errors import RequestError
from kt_service.text.grammar.lark import Lark, pattern, quote
from kt_service.text.grammar.limits import (
    COMPARISONS,
    FORMATS,
    WIDER_FORMATS,
    alternatives,
    containing,
    decimals,
    has_lookaround,
    limit_on_text,
    scientific,
)
from kt_service.text.grammar.members import BITS, Order, any_order
from kt_service.text.grammar.schemas import KEYWORDS, UNENFORCED, Branch, Parameters, Parts, Schemas

T = TypeVar("T")
Limits = list[tuple[str, Any]]  # keywords with their values
# What is left to the model instead of being refused: limits that no grammar can hold, or the schema's faults too.
Leniency = Literal["nothing", "limits", "faults"]

# Enough for any way of indenting. Left unbounded, whitespace is where a small model goes on for ever.
WHITESPACE = r"[ \t]{1,2}|(\r?\n){1,2}[ \t]{0,40}"
WHOLE_CHARACTER = r"(?i:[0-9abcef][0-9a-f]{3}|d[0-7][0-9a-f]{2})|(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})"
STRING_TEXT = rf'/([^"\\\x00-\x1f]|\\["\\\/bfnrt]|\\u({WHOLE_CHARACTER}))*/'
# Without the escapes, a model that sets out to write é as \u00e9 is forced into a control character.
SCALAR_OPTIONS = {"whitespace_flexible": False, "json_allow_general_unicode_escapes": True}
LARGEST_BOUND = 2**63 - 1024  # the last double that llguidance can turn into digits
LONGEST_COUNTED = 10_000  # characters: each takes about ten of the 250,000 states that llguidance's lexer may have
MAX_COUNTED_ITEMS = 1_000_000
NUMBER_KEYS = {"integer": r"^-?\d+$", "number": r"^-?\d+(\.\d+)?$"}
PYDANTIC_DECIMAL = r"^(?!^[-+.]*$)"  # how the pattern of a Decimal begins
LONGEST_QUOTED_FAULT = 300


@dataclass(frozen=True)
class Property:
    key: str | None  # None stands for all that `text` matches
    text: str  # a terminal's expression for the key
    parts: Parts


class JsonGrammar:
    """Writes the Lark rules for one schema. Its methods give None where no value fits."""

    _key_text = STRING_TEXT  # of a key that the schema does not name

    def __init__(self, lark: Lark, schemas: Schemas, leniency: Leniency, whitespace: str = WHITESPACE) -> None:
        self._lark, self._schemas, self._leniency = lark, schemas, leniency
        self._gap = f"{lark.terminal(pattern(whitespace))}?" if whitespace else ""
        self._comma, self._colon = (lark.terminal(f'{self._gap} "{mark}" {self._gap}') for mark in ",:")
        self._impossible = "no value fits it"

    def whole(self) -> str:
        return self.settled(self.any_of(self._schemas.branches(self._schemas.schema)))

    def arguments(self, parameters: Parameters) -> str:
        """A tool's arguments are an object, whatever else its schema allows."""
        return self.settled(self.any_of(parameters.shapes), lambda: self._object(Branch("object")))

    def settled(self, rule: str | None, anything: Callable[[], str | None] = lambda: None) -> str:
        """The rule for a whole schema, unless that has turned out to be faulty."""
        if self._leniency == "faults" and (rule := rule or anything()):
            return rule
        if self._schemas.faults or not rule:
            self.give_up(fault := [*self._schemas.faults, self._impossible][0])
            raise RequestError(self._schemas.field, f"is not a usable schema: {fault}")
        return rule

    def any_of(self, branches: Iterable[Branch]) -> str | None:
        return self._either(map(self._branch, branches))

    def members(
        self, shape: Branch, key_text: str, value_of: Callable[[Property], T | None]
    ) -> Order[tuple[Property, T]] | None:
        """Pairs an object's possible properties with their values. `key_text` is what the syntax takes as a key."""

        def possible(members: Iterable[Property]) -> list[tuple[Property, T]]:
            return [(member, value) for member in members if (value := value_of(member))]

        self._pass_over_unenforced(shape)
        names = _as_keys(self._schemas.branches(*shape.each("propertyNames")))
        keys = shape.declared | {key: None for branch in names for key in branch.values or ()}
        named = possible(Property(key, _spellings(key, 1), shape.member(key)) for key in keys)
        required = [pair for pair in named if pair[0].key in shape.required]
        optional = [pair for pair in named if pair[0].key not in shape.required]
        others = possible(self._other_members(shape, keys, names, key_text))
        least, most = shape.bounds("Properties")
        if len(required) < len(shape.required) or (least > len(named) and not others):
            return None
        order = any_order(required, optional, others, least, most)
        if not order.is_exact:
            self.give_up("too many required properties, or a bound on their number beside optional ones")
        return order

    def text_of(self, branch: Branch) -> str | None:
        """A terminal's body for the strings of a branch, without quotes or escapes. None if all strings fit."""
        self._pass_over_unenforced(branch)
        listed = [f"({' | '.join(map(quote, branch.values))})"] if branch.values else []
        for limits in self._attempts(branch):
            body = " & ".join([*listed, *(limit_on_text(*limit) for limit in limits)])
            if not limits or not (fault := self._lark.fault_of(body, is_terminal=True)):
                break
            self.give_up(fault)
        return body or None

    def give_up(self, fault: str) -> None:
        if self._leniency == "nothing":
            reason = fault.splitlines()[0][:LONGEST_QUOTED_FAULT]
            problem = f"cannot be enforced ({reason}); change the schema, or leave out `strict`"
            raise RequestError(self._schemas.field, problem)

    def _value(self, parts: Parts) -> str | None:
        branches = self._schemas.branches(*parts)
        return self._once(id(branches), lambda: self.any_of(branches))

    def _branch(self, branch: Branch) -> str | None:
        write = {"object": self._object, "array": self._array}.get(branch.kind, self._scalar)
        return self._once((branch.kind, id(branch.values), *sorted(map(id, branch.parts))), lambda: write(branch))

    def _once(self, key: object, write: Callable[[], str | None]) -> str | None:
        return self._lark.once(key, write, lambda: self.settled(None, lambda: self._value(())))

    def _object(self, shape: Branch) -> str | None:
        def entry(pair: tuple[Property, str]) -> str:
            return self._lark.rule(f"{self._key(pair[0])} {pair[1]}")

        if not (order := self.members(shape, self._key_text, lambda member: self._value(member.parts))):
            return None
        least, most = shape.bounds("Properties")
        pairs = [pair for pair, _ in order.transitions]
        if pairs and all(member.key is None for member, _ in pairs):  # recursion would limit the length of a map
            return self._enclosed("{}", self._row([], self._lark.either(map(entry, pairs)), least, most))
        return self._enclosed("{}", self._in_any_order(order, entry, may_be_empty=not (shape.required or least)))

    def _key(self, member: Property) -> str:
        """Gives the expression for a member's key and colon."""
        return self._lark.terminal(f'"\\"" ({member.text}) "\\""') + f" {self._colon}"

    def _array(self, branch: Branch) -> str | None:
        self._pass_over_unenforced(branch)
        least, most = branch.bounds("Items")
        first = [self._value(branch.item(place)) for place in range(branch.placed_items)]
        choices = self._schemas.branches(*branch.item(None))
        if True in branch.each("uniqueItems") and not first and all(choice.values for choice in choices):
            values = [Branch(choice.kind, choice.parts, [value]) for choice in choices for value in choice.values or ()]
            if least <= len(values) <= BITS:
                order = any_order([], list(filter(None, map(self._scalar, values))), [], least, most)
                return self._enclosed("[]", self._in_any_order(order, str, may_be_empty=not least))
        return self._enclosed("[]", self._row(first, self.any_of(choices), least, most))

    def _scalar(self, branch: Branch) -> str | None:
        self._pass_over_unenforced(branch)
        for limits in self._attempts(branch):
            if branch.values and not limits:  # llguidance would round large integers, and take one spelling only
                return self._lark.terminal(" | ".join(map(_spellings, branch.values)))
            if branch.kind == "string" and not limits:  # llguidance would bar `\/`, which models copy from results
                return self._lark.terminal(f'"\\"" {STRING_TEXT} "\\""')
            schema = {"type": branch.kind, "allOf": [{keyword: value} for keyword, value in limits] or [{}]}
            schema |= {"enum": branch.values} if branch.values else {}
            body = "%json " + json.dumps(schema | {"x-guidance": SCALAR_OPTIONS})
            if not limits or not (fault := self._lark.fault_of(body)):
                break
            if fault.startswith("Unsatisfiable") and self._leniency != "faults":
                self._impossible = fault
                return None
            self.give_up(fault)
        is_range = limits and all(word in COMPARISONS and abs(bound) <= LARGEST_BOUND for word, bound in limits)
        if branch.kind == "number" and is_range and not branch.values:
            return self._lark.either([self._lark.terminal(decimals(limits)), *scientific(limits)])
        return self._lark.rule(body)

    def _attempts(self, branch: Branch) -> Iterator[Limits]:
        """A branch's limits, and then ever fewer of them, for as long as they do not compile."""
        given = [(word, value) for word in KEYWORDS.get(branch.kind, ()) for value in branch.each(word)]
        if branch.each("pattern"):  # zod's says what it means by the format, which may be at odds with the standard
            given = [(word, value) for word, value in given if word != "format"]
        given = [_as_meant(word, value) for word, value in given]
        limits = [(word, usable) for word, value in given if (usable := self._usable(word, value)) is not None]
        yield limits
        yield [(word, value) for word, value in limits if word not in ("format", "pattern")]
        yield []

    def _usable(self, keyword: str, value: Any) -> Any:
        match keyword, value:
            case "format", _:  # to the standard, one that is unknown is a remark
                return value if isinstance(value, str) and value in FORMATS else None
            case "pattern", str():
                if has_lookaround(value) and not value.startswith(PYDANTIC_DECIMAL):
                    self.give_up("a pattern has a lookaround")
                return "|".join(alternatives(value))
            case "maxLength", int() if value > LONGEST_COUNTED and self._leniency != "nothing":
                return None
            case "minLength" | "maxLength", int() if not isinstance(value, bool):
                return value
            # Generators write the whole range of int64 or of a float as bounds. Tightening those allows nothing new.
            case "minimum" | "exclusiveMinimum", int() | float() if not isinstance(value, bool):
                return max(value, -LARGEST_BOUND)
            case "maximum" | "exclusiveMaximum" | "multipleOf", int() | float() if not isinstance(value, bool):
                return min(value, LARGEST_BOUND)
        self.give_up(f"`{keyword}` has a value of the wrong type")
        return None

    def _other_members(self, shape: Branch, keys: Iterable[str], names: list[Branch], text: str) -> Iterator[Property]:
        """The keys that the schema does not name: those of each of its patterns, and then the rest."""
        limits = [self.text_of(branch) for branch in names if not branch.values]
        if not limits:
            return
        if None not in limits:
            text += f" & ({' | '.join(f'({limit})' for limit in limits)})"
        if named := " | ".join(_spellings(key, 1) for key in keys):
            text += f" & ~({named})"
        unmatched = text
        for source in dict.fromkeys(source for sources in shape.each("patternProperties", dict) for source in sources):
            matching = containing(self._usable("pattern", source))
            if fault := self._lark.fault_of(matching, is_terminal=True):
                self.give_up(fault)
            else:
                unmatched += f" & ~{matching}"
            yield Property(None, text if fault else f"{text} & {matching}", shape.undeclared(source))
        yield Property(None, unmatched, shape.undeclared(None))

    def _in_any_order(self, order: Order[T], write: Callable[[T], str], may_be_empty: bool) -> str:
        if not order.transitions:
            return ""
        item, rest = self._lark.declare(), self._lark.declare()
        options = [
            f"{write(member)} {rest}::{move.parameter} %if {move.condition}" for member, move in order.transitions
        ]
        self._lark.define(f"{item}::_", *options)
        self._lark.define(f"{rest}::_", f"{self._comma} {item}::_ %if {order.may_go_on}", f'"" %if {order.may_end}')
        return self._lark.rule(f"{item}::0x0") + "?" * may_be_empty

    def _row(self, first: list[str | None], rest: str | None, least: int, most: int | None) -> str | None:
        """`least` to `most` items: the `first` ones in their order, and then any number of the `rest`."""
        items = (first or [rest])[:most]
        if None in items:
            items, rest = items[: items.index(None)], None
        if (most is not None and least > most) or (least > len(items) and not rest):
            return None
        row = ""
        if rest and items and most != len(items):
            limit = "" if most is None or most > MAX_COUNTED_ITEMS else most - len(items)
            row = f"({self._comma} {rest}){{{max(least - len(items), 0)},{limit}}}"
        for place, item in reversed(list(enumerate(items))):
            row = self._lark.rule(f"{self._comma if place else ''} {item} {row}") + "?" * (place >= least)
        return row

    def _enclosed(self, brackets: str, inner: str | None) -> str | None:
        opener, closer = map(self._lark.terminal, (f'"{brackets[0]}" {self._gap}', f'{self._gap} "{brackets[1]}"'))
        return None if inner is None else self._lark.rule(f"{opener} {inner} {closer}")

    def _either(self, options: Iterable[str | None]) -> str | None:
        return self._lark.either(possible) if (possible := list(filter(None, options))) else None

    def _pass_over_unenforced(self, branch: Branch) -> None:
        if unenforced := [keyword for keyword in UNENFORCED if branch.each(keyword)]:
            self.give_up(f"no grammar can hold a value to `{unenforced[0]}`")


def _as_meant(keyword: str, value: Any) -> tuple[str, Any]:
    is_wider = keyword == "format" and isinstance(value, str) and value in WIDER_FORMATS
    return ("pattern", f"^({WIDER_FORMATS[value]})$") if is_wider else (keyword, value)


def _as_keys(names: list[Branch]) -> list[Branch]:
    """Keeps the string branches. Where a map's keys are numbers, pydantic and zod give the schema of the numbers."""
    if strings := [branch for branch in names if branch.kind == "string"]:
        return strings
    return [
        Branch("string", ({"pattern": NUMBER_KEYS[branch.kind]},), branch.values and [*map(json.dumps, branch.values)])
        for branch in names
        if branch.kind in NUMBER_KEYS
    ]


def _spellings(value: Any, trimmed: int = 0) -> str:
    """A terminal's body for a constant, with `trimmed` characters taken off each end of its JSON."""
    texts = [json.dumps(value, ensure_ascii=ensure_ascii) for ensure_ascii in (False, True)]
    texts += [str(int(value))] if isinstance(value, float) and value.is_integer() else []
    return " | ".join(quote(text[trimmed : len(text) - trimmed]) for text in dict.fromkeys(texts))
