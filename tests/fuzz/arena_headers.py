"""An arena that opens must hold all that the engine then reads."""

import numpy as np

from kt_service import _engine
from tests.engine.harness import Harness
from tests.fuzz.mutations import damaged_header
from tests.fuzz.samples import contents, memory_file, resized
from tests.support.reference import ENCODINGS, random_batch

HEADER_WORDS = 15


class Target:
    def __init__(self, folder):
        self._images = []
        for format, *_ in ENCODINGS:
            layout = _engine.Layout(layers=2, experts=3, hidden=64, width=160, format=format, biased=format == "mxfp4")
            with memory_file() as memfd:
                _engine.Arena.create(memfd, layout).commit(b"a note")
                self._images.append(contents(memfd))

    def case(self, rng):
        image = resized(rng, damaged_header(rng, rng.choice(self._images), HEADER_WORDS))
        with memory_file(image, is_sealed=True) as memfd:
            try:
                arena = _engine.Arena.open(memfd)
            except (ValueError, OSError):
                return "refused"
        layout = arena.layout
        assert layout.bytes == len(memoryview(arena)) < len(image)
        assert len(arena.note) < 4096
        batch = random_batch(np.random.default_rng(0), [2] * layout.experts, layout.hidden)
        assert not Harness(arena, "auto", (1,)).run(*batch, layer=layout.layers - 1).any()  # the weights are zeros
        return "computed"
