from contextlib import closing
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from kt_service import _engine
from kt_service.checkpoint.formats import Encoding
from kt_service.runner.offload import copier
from tests.engine.harness import empty_arena
from tests.runner.offload.mixed import records_of
from tests.support.simulated_gpu import POISON, LateCopier, LateStream, poisoned

EXPERTS = 12
NUMBERS = np.array([42, 2, 3, *range(6, 22), 47, 0])  # lone ones, a short run, and a run across two layers
SLOTS = np.array([23, 0, 1, *range(3, 19), 21, 20])


def open_copier(kind, arena):
    if kind == "simulated":
        return LateCopier(arena, LateStream(torch.device("cpu")))
    copies = copier.CudaCopier(SimpleNamespace(arena=arena), torch.device("cuda", 0))
    assert copies.reaches(2) == (kind == "cuda")
    return copies


@pytest.mark.parametrize("kind", ["simulated", *(pytest.param(it, marks=pytest.mark.gpu) for it in ("cuda", "relay"))])
@pytest.mark.parametrize("width", [96, 384, 416, 1024], ids=["one slice", "equal", "a short one", "many"])
@pytest.mark.parametrize("max_pitch", [copier.MAX_PITCH, 1])
def test_a_slot_gets_its_experts_records_end_to_end(monkeypatch, kind, width, max_pitch):
    monkeypatch.setattr(copier, "MAX_PITCH", max_pitch)
    if kind == "relay":
        monkeypatch.setattr(copier, "register", Mock(side_effect=RuntimeError("refused")))
    encodings = [(Encoding(format),) * 3 for format in ("bf16", "bf16", "int8", "bf16")]
    arena = empty_arena(
        layout := _engine.Layout(layers=4, experts=EXPERTS, hidden=64, width=width, encodings=encodings)
    )
    weights = np.asarray(memoryview(arena))
    weights[:] = np.random.default_rng(0).integers(0, POISON, len(weights))
    with closing(open_copier(kind, arena)) as copies, copies.stream.current():
        for numbers, slots in ((NUMBERS, SLOTS), (2 * EXPERTS + np.array([0, *range(2, 12)]), SLOTS[2:13])):
            expected = np.full((24, layout.layer(numbers[0] // EXPERTS).expert_bytes), POISON, np.uint8)
            expected[slots] = [records_of(arena, *divmod(number, EXPERTS)) for number in numbers.tolist()]
            bank = poisoned(torch.empty(expected.shape, dtype=torch.uint8, device=copies.stream.device))
            copies.copy(bank, numbers, slots)
            copies.stream.synchronize()
            assert np.array_equal(bank.cpu().numpy(), expected)
