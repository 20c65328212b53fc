"""The spellings of the numbers within a schema's bounds.

llguidance's own ranges bar 0.9 under a maximum of 0.95, let some exclusive bounds through, and turn `1e-5` into `1`.
"""

import operator
from collections.abc import Sequence
from decimal import Decimal

from kt_service.text.grammar.lark import pattern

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


def decimals(bounds: Bounds) -> str:
    """A terminal's body for those without an exponent."""
    return " & ".join(pattern(_within(*bound)) for bound in bounds)


def scientific(bounds: Bounds) -> list[str]:
    """Expressions for those with an exponent, in each decade that fits whole."""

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
