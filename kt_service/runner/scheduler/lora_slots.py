"""Gives adapters the runner's slots. More adapters than slots take turns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(eq=False)
class LoRARef:
    id: int  # from 1, and never given again: a name may come back with other weights
    name: str
    path: str
    loaded: Any = None
    users: int = 0  # sequences that wait, run or have a step under way


@dataclass
class LoRASlot:
    slot: int
    adapter: LoRARef | None = None  # it stays after its last sequence, until another needs the slot
    sitters: int = 0  # sequences that run or have a step under way
    turn_ends: int = 0  # the number of the first request that came after the turn began


class LoRASlotPool:
    """A turn serves the requests that waited when it began. Later ones join it only while nobody waits for a slot."""

    def __init__(self, slots: int, seat: Callable[[int, Any], None]) -> None:
        """`seat` puts a loaded adapter, or None, in a slot."""
        self._put = seat
        self._seats = [LoRASlot(slot + 1) for slot in range(slots)]  # the one vacated longest ago first

    @property
    def sitters(self) -> int:
        return sum(seat.sitters for seat in self._seats)

    def has_room(self, adapter: LoRARef, number: int, is_contested: bool) -> bool:
        """For the request of that number. `is_contested`: an older one has found no room."""
        if (seat := self._seat_for(adapter)) is None:
            return False
        return not is_contested or (seat.adapter is adapter and number < seat.turn_ends)

    def sit(self, adapter: LoRARef, next_number: int) -> int:
        seat = self._seat_for(adapter)
        assert seat
        if seat.adapter is not adapter:
            self._put(seat.slot, adapter.loaded)
            seat.adapter = adapter
        if not seat.sitters:
            seat.turn_ends = next_number
        seat.sitters += 1
        return seat.slot

    def rise(self, slot: int) -> None:
        seat = next(seat for seat in self._seats if seat.slot == slot)
        seat.sitters -= 1
        self._seats.remove(seat)
        self._seats.append(seat)

    def forget(self, adapter: LoRARef) -> None:
        if (seat := self._seat_for(adapter)) and seat.adapter is adapter:
            self._put(seat.slot, None)
            seat.adapter = None
            self._seats.remove(seat)
            self._seats.insert(0, seat)

    def _seat_for(self, adapter: LoRARef) -> LoRASlot | None:
        vacant = None
        for seat in self._seats:
            if seat.adapter is adapter:
                return seat
            if not vacant and not seat.sitters:
                vacant = seat
        return vacant
