"""Spells the numbers and strings within a schema's limits, where llguidance's JSON grammar cannot do it for us.

Its ranges bar 0.9 under a maximum of 0.95, let some exclusive bounds through, and turn `1e-5` into `1`.
Bounds are held as doubles, and one beyond 2^63 is tightened to that. Beside `multipleOf`, a bound with a fraction can
bar a shorter spelling next to it: 99.9 under 99.99, though not 99.90.
"""

import operator
import re
from collections.abc import Sequence
from decimal import Decimal

from kt_service.text.grammar.lark import ANY_TEXT, pattern

Bounds = Sequence[tuple[str, float]]  # keywords with their values

COMPARISONS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}
FRACTION = r"(\.[0-9]+)?"
UNSIGNED = f"(0|[1-9][0-9]*){FRACTION}"
EXPONENTS = range(-30, 31)
PATTERN_PIECE = re.compile(r"(?s)\\.|\[(?:\\.|[^\]\\])*\]?|\(\?<?[=!]|.")
SET_OPERATOR = re.compile(r"(?<=&)&|(?<=~)~")  # in a class, Rust takes the pair for one
LOOKAROUNDS = ("(?=", "(?!", "(?<=", "(?<!")

DATE = r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])"
TIME = r"([01]\d|2[0-3]):[0-5]\d:([0-5]\d|60)(\.\d+)?"
OFFSET = r"([zZ]|[+-]\d\d:\d\d)"
BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
# The formats that llguidance knows in JSON, and their outlines for a string that is written without quotes.
FORMATS = {
    "date": DATE,
    "date-time": f"{DATE}[tT]{TIME}{OFFSET}",
    "email": r"[^\s@]+@[^\s@]+",
    "hostname": r"[a-zA-Z\d.-]+",
    "ipv4": rf"({BYTE}\.){{3}}{BYTE}",
    "ipv6": r"[\da-fA-F:.]{2,45}",
    "uuid": r"[\da-fA-F]{8}(-[\da-fA-F]{4}){3}-[\da-fA-F]{12}",
}
# pydantic and zod mean more by these than llguidance allows, such as `10:15:00`, `PT1.5S` or a URL in Japanese.
WIDER_FORMATS = {
    "time": f"{TIME}{OFFSET}?",
    "duration": r"-?P((\d+[YMWD]){1,4}|(\d+[YMWD]){0,4}T(\d+(\.\d+)?[HMS]){1,3})",
    "uri": r'[a-zA-Z][a-zA-Z\d+.-]*:[^\x00-\x20"<>\\]*',
}


def decimals(bounds: Bounds) -> str:
    """Gives a terminal's body for the numbers within the bounds that have no exponent."""
    return " & ".join(pattern(_within(*bound)) for bound in bounds)


def scientific(bounds: Bounds) -> list[str]:
    """Gives expressions for the numbers with an exponent, in each decade that lies whole within the bounds."""

    def fits(number: float, is_reached: bool) -> bool:
        return all(COMPARISONS[word](number, bound) or (number == bound and not is_reached) for word, bound in bounds)

    options = []
    for sign in ("", "-"):
        powers = [power for power in EXPONENTS if fits(float(f"{sign}1e{power}"), True)]
        decades = [power for power in powers if fits(float(f"{sign}1e{power + 1}"), False)]
        for digits, exponents in ((r"1(\.0+)?", powers), (f"[1-9]{FRACTION}", decades)):
            if spelled := "|".join(f"{'-' if power < 0 else '[+]?'}0?{abs(power)}" for power in exponents):
                options.append(f"{sign}{digits}[eE]({spelled})")
    return [pattern("|".join(options))] if options else []


def _within(keyword: str, bound: float) -> str:
    """A pattern for the numbers that one bound allows."""
    holds, size = COMPARISONS[keyword], abs(bound)
    around = _around(f"{Decimal(str(size)):f}")
    options = []
    for sign, direction in (("", 1), ("-", -1)):
        if direction * bound < 0:  # all numbers of this sign lie on one side of the bound
            options += [sign + UNSIGNED] * holds(0, bound)
        else:
            options += [sign + text for side, texts in around.items() if holds(direction * side, 0) for text in texts]
    return "|".join(options)


def _around(size: str) -> dict[int, list[str]]:
    """Patterns for the unsigned numbers below this one (-1), equal to it (0) and above it (1)."""
    whole, _, fraction = size.partition(".")
    fraction, length = fraction.rstrip("0"), len(whole)
    below = [f"(0|[1-9][0-9]{{0,{length - 2}}}){FRACTION}"] if length > 1 else []
    above = [f"[1-9][0-9]{{{length},}}{FRACTION}", rf"{whole}\.{fraction}0*[1-9][0-9]*"]
    for place, digit in enumerate(map(int, whole + fraction)):
        if place < length:
            head, rest = whole[:place], f"[0-9]{{{length - place - 1}}}{FRACTION}"
        else:
            head, rest = rf"{whole}\.{fraction[: place - length]}", "[0-9]*"
            below.append(head.removesuffix(r"\."))
        lowest = int(place == 0 and length > 1)
        below += [f"{head}[{lowest}-{digit - 1}]{rest}"] * (digit > lowest)
        above += [f"{head}[{digit + 1}-9]{rest}"] * (digit < 9)
    return {-1: below, 0: [rf"{whole}\.{fraction}0*" if fraction else rf"{whole}(\.0+)?"], 1: above}


def has_lookaround(source: str) -> bool:
    return any(piece in LOOKAROUNDS for piece in PATTERN_PIECE.findall(source))


def alternatives(source: str) -> list[str]:
    """Splits a pattern at its top level, and drops lookarounds: llguidance has none, and they only narrow a match."""
    found: list[list[str]] = [[]]
    groups: list[str] = []
    skipping = 0  # of those groups, the ones that are lookarounds
    for piece in PATTERN_PIECE.findall(source):
        if piece == "(" or piece in LOOKAROUNDS:
            groups.append(piece)
            skipping += piece != "("
        if piece == "|" and not groups:
            found.append([])
        elif not skipping:
            found[-1].append(SET_OPERATOR.sub(r"\\\g<0>", piece) if piece.startswith("[") else piece)
        if piece == ")" and groups:
            skipping -= groups.pop() != "("
    return ["".join(pieces) for pieces in found]


def containing(source: str) -> str:
    """A terminal's expression for the texts in which a schema's pattern finds a match."""
    options = []
    for option in alternatives(source):
        pieces = PATTERN_PIECE.findall(option)
        begins, ends = pieces[:1] == ["^"], pieces[-1:] == ["$"]
        inner = pattern(f"({option[begins : len(option) - ends]})", "dw")
        options.append(f"{'' if begins else ANY_TEXT} {inner} {'' if ends else ANY_TEXT}")
    return f"({' | '.join(options)})"


def limit_on_text(keyword: str, value: object) -> str:
    """A terminal's expression for the texts that one keyword allows."""
    match keyword:
        case "pattern":
            return containing(str(value))
        case "format":
            return pattern(FORMATS[str(value)], "d")
        case "minLength":
            return pattern(f"(?s:.{{{value},}})")
    return pattern(f"(?s:.{{0,{value}}})")
