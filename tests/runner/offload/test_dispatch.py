"""A step whose few tokens share their experts, and one of which is padding."""

import numpy as np
import pytest
import torch

from kt_service.runner.kernels.gpu.backend import TritonBackend
from tests.runner.kernels.banks import to_device
from tests.runner.kernels.triton_harness import bytes_loaded, interpreted
from tests.runner.offload.test_conformance import BF16, EXPERTS, HIDDEN, LAYERS, PLAIN, random_layers, read, rig_of
from tests.support.reference import assert_close, run_experts

IDS = np.array([[4, 3, 2], [2, 4, 3], [0, 1, 2], [3, 2, 4]], np.int32)
PADDING = np.array([[0], [0], [-1], [0]], np.int32)


@torch.inference_mode()
def run_layers(executors, layers):
    rng, experts = np.random.default_rng(0), executors.dispatch(padding=torch.from_numpy(PADDING))
    for layer in range(layers):
        x, weights = rng.normal(size=(len(IDS), HIDDEN)).astype("bfloat16"), rng.random(IDS.shape, np.float32)
        experts.submit(layer, *to_device(x, IDS, weights))
        assert_close(experts.wait().numpy(), run_experts(random_layers(BF16, False)[layer], x, IDS | PADDING, weights))


@pytest.mark.long
@pytest.mark.parametrize("mixture", ["pulled and kept", "pulled"])
def test_a_missed_expert_is_read_once_by_the_sidecar_or_across_pcie(mixture):
    with interpreted(), rig_of(TritonBackend(torch.device("cpu")), BF16, "swiglu", 0, mixture) as rig:
        executors, link = rig.executors, rig.executors.link
        held = executors.resident.slot_of[0].numpy() >= 0 if executors.resident else np.zeros(EXPERTS, bool)
        missed = np.intersect1d(np.flatnonzero(~held), IDS | PADDING)
        with bytes_loaded(executors.pulling.copier.layer_in_place(0)) as loaded:
            run_layers(executors, 1)
        pulled = sum(loaded) / link.arena.layout.layer(0).expert_bytes
        assert 0.85 < pulled <= 1  # only a copy takes the padding of the records too
        assert link._harness.engine.counters()["expert_reads"] == len(missed) - 1 > 0


def test_padding_is_not_counted_where_all_experts_are_resident():
    with rig_of(PLAIN, BF16, "swiglu", 0, "resident") as rig:
        run_layers(rig.executors, LAYERS)
        assert read(rig.executors.resident).chosen.tolist() == [[0, 0, *[3] * (EXPERTS - 2)]] * LAYERS
