"""An arena that opens must hold all that the engine then reads."""

import numpy as np

from kt_service import _engine
from kt_service.common.settings import FORMATS
from tests.engine.harness import Harness
from tests.fuzz.mutations import damaged_header
from tests.fuzz.samples import contents, memory_file, resized
from tests.support.reference import random_batch

HEADER_WORDS = 13


class Target:
    def __init__(self, folder):
        self._images = []
        for format in FORMATS:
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
        assert layout.format in FORMATS and layout.int4_scale in ("bfloat16", "float16", "float32")
        assert layout.layers * layout.layer_bytes == len(memoryview(arena)) < len(image)
        assert len(arena.note) < 4096
        batch = random_batch(np.random.default_rng(0), [2] * layout.experts, layout.hidden)
        assert not Harness(arena, "auto", (1,)).run(*batch, layer=layout.layers - 1).any()  # the weights are zeros
        return "computed"
