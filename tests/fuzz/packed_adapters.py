"""An adapter that is accepted may change its own rows, and no others."""

import numpy as np

from kt_service import _engine
from tests.engine.harness import Harness, arena_of
from tests.fuzz.mutations import damaged_header
from tests.fuzz.samples import memory_file, packed_adapter, resized
from tests.support.reference import Encoding, random_batch, random_expert

HEADER_WORDS = 6 + 2 * 10  # with the forms of two layers


class Target:
    def __init__(self, folder):
        rng = np.random.default_rng(0)
        arena = arena_of(*([random_expert(rng, Encoding("bf16"), 64, 160) for _ in range(3)] for _ in range(2)))
        self._layout, self._harness = arena.layout, Harness(arena, "auto", (1,))
        self._images = [packed_adapter(arena.layout, rank) for rank in (4, 16, 40)]
        self._batch = random_batch(rng, [9, 2, 20], 64)
        self._slots = np.arange(len(self._batch[0]), dtype=np.int32) % 2
        with memory_file(self._images[0], is_sealed=True) as memfd:
            self._plain_rows = self._run(_engine.PackedAdapter(memfd, arena.layout))

    def case(self, rng):
        image = resized(rng, damaged_header(rng, rng.choice(self._images), HEADER_WORDS))
        if rng.random() < 0.2:  # the factors may hold any bits
            image = image[:4096] + rng.randbytes(len(image[4096:]))
        with memory_file(image, is_sealed=rng.random() < 0.95) as memfd:
            try:
                adapter = _engine.PackedAdapter(memfd, self._layout)
            except ValueError:
                return "refused"
        assert all(layer.offset + layer.bytes <= len(image) for layer in filter(None, adapter.layers))
        assert np.array_equal(self._run(adapter), self._plain_rows)
        return "computed"

    def _run(self, adapter):
        return np.array([self._harness.run(*self._batch, layer, self._slots, [adapter])[::2] for layer in (0, 1)])
