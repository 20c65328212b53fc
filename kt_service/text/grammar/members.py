"""Lets an object's members come in any order, with one of llguidance's parameters to remember which have come.

llguidance's own objects follow the schema's order, so a model that began with a later key would lose those before it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")

BITS = 64
COUNTER_BITS = 12
COUNTER = f"[{BITS - COUNTER_BITS}:{BITS}]"
LARGEST_COUNT = 2**COUNTER_BITS - 1
ALWAYS = "ge(_, 0)"  # llguidance refuses a parametric rule that does not look at its parameter


class Transition(NamedTuple):
    parameter: str  # after the member
    condition: str  # under which it may come


@dataclass(frozen=True)
class Order(Generic[T]):
    transitions: list[tuple[T, Transition]]
    may_end: str
    may_go_on: str
    is_exact: bool  # else there are more members, or other bounds, than one parameter can follow


def any_order(
    required: Sequence[T], optional: Sequence[T], others: Sequence[T], least: int = 0, most: int | None = None
) -> Order[T]:
    """Each required member once, each optional one at most once and `others` at will, `least` to `most` in all.

    Required members that find no bit keep their order among themselves, and optional ones that find none may repeat.
    """
    least, most = max(least - len(required), 0), None if most is None else max(most - len(required), 0)
    is_bounded = bool(least) or most is not None
    counts_others = is_bounded and not optional and max(least, most or 0) < LARGEST_COUNT
    bits = BITS - COUNTER_BITS if len(required) > BITS or counts_others else BITS
    tracked, queued = [*required, *optional][:bits], required[bits:][:LARGEST_COUNT]
    free = [*[*required, *optional][len(tracked) + len(queued) :], *others]
    musts = min(len(required), bits)

    enough = room = ALWAYS
    if counts_others := counts_others and not queued:
        enough, room = f"ge({COUNTER}, {least})", ALWAYS if most is None else f"lt({COUNTER}, {most})"
    elif counts_bits := is_bounded and not free and musts < len(tracked):
        chosen = f"[{musts}:{len(tracked)}]"
        enough = f"bit_count_ge({chosen}, {min(least, BITS - 1)})"
        room = ALWAYS if most is None or most >= len(optional) else f"bit_count_lt({chosen}, {most})"

    transitions = [
        (member, Transition(f"set_bit({bit})", _both(f"bit_clear({bit})", ALWAYS if bit < musts else room)))
        for bit, member in enumerate(tracked)
    ]
    transitions += [
        (member, Transition(f"incr({COUNTER})", f"eq({COUNTER}, {place})")) for place, member in enumerate(queued)
    ]
    transitions += [(member, Transition(f"incr({COUNTER})" if counts_others else "_", room)) for member in free]

    has_required = f"is_ones([0:{musts}])" if musts else ALWAYS
    has_required = _both(has_required, f"eq({COUNTER}, {len(queued)})" if queued else ALWAYS)
    spare = room if free else _both(room, f"not(is_ones([0:{len(tracked)}]))") if tracked else f"not({ALWAYS})"
    keeps_bounds = not is_bounded or counts_others or counts_bits
    is_exact = keeps_bounds and len(required) <= bits + len(queued)
    may_go_on = spare if ALWAYS in (has_required, spare) else f"or(not({has_required}), {spare})"
    return Order(transitions, _both(has_required, enough), may_go_on, is_exact)


def _both(first: str, second: str) -> str:
    return second if first == ALWAYS else first if second == ALWAYS else f"and({first}, {second})"
