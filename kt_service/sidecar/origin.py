"""The note in an arena's header that says which weights an update left there."""

from typing import NamedTuple, Self

import msgpack

from kt_service import _engine

LONGEST_PATH, LONGEST_VERSION = 2048, 256  # in bytes, so that the note fits


class Origin(NamedTuple):
    weight_version: str = ""
    model_path: str = ""  # this and the next are empty unless the weights are all those of one checkpoint
    fingerprint: str = ""

    @classmethod
    def of(cls, arena: _engine.Arena) -> Self | None:
        """None if no update has touched the arena."""
        if not arena.whole:
            return cls()
        return cls(*msgpack.unpackb(arena.note)) if arena.note else None

    def commit_to(self, arena: _engine.Arena) -> None:
        arena.commit(msgpack.packb(self))
