"""An MTP head's routed experts, on each back end and in each format, against float64."""

from contextlib import closing, contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kt_service.checkpoint.formats import Encoding, ExpertEncoding, Matrix
from kt_service.checkpoint.packer import Packer
from kt_service.common.errors import StartError
from kt_service.common.settings import Settings
from kt_service.runner.kernels.cpu.backend import CpuBackend
from kt_service.runner.kernels.gpu.backend import TritonBackend
from kt_service.runner.kernels.torch_backend import TorchBackend
from kt_service.runner.offload.head_experts import head_experts
from tests.runner.kernels.banks import to_device
from tests.runner.offload.test_conformance import EXPERTS, MIXES, ROWS_PER_EXPERT, TOP_K, random_layers
from tests.support.reference import ENCODINGS, OTHER_INT4, assert_close, random_batch, run_experts
from tests.support.rounding import bound_for, inputs_to_bytes, weights_to_bf16
from tests.support.simulated_gpu import NoHostReads

ACTIVATION = {"activation": "swiglu", "limit": 0.7}
KINDS = [(encoding, 0) for encoding in ENCODINGS + OTHER_INT4] + [(mix, layer) for mix in MIXES for layer in (0, 1)]
PLAIN = TorchBackend(torch.device("cpu"))


def as_matrix(one):
    return Matrix(Encoding(*one.encoding), one.codes, one.scales, one.factors)


def source_of(weights):
    sizes = {"num_experts": EXPERTS, "hidden_size": len(weights[0][2].codes), "expert_width": len(weights[0][0].codes)}
    config = SimpleNamespace(moe_layers=(0,), top_k=TOP_K, expert_bias=False, **sizes)
    config.activation, config.activation_limit = ACTIVATION.values()
    return SimpleNamespace(
        config=config,
        encoding=ExpertEncoding.of([[matrix.encoding for matrix in weights[0]]]),
        read=lambda layer, expert: [*map(as_matrix, weights[expert])],
        origin=lambda layer, expert: f"expert {expert}",
    )


@contextmanager
def loaded(weights, kernels, name, in_ram=False, format="auto"):
    settings = Settings(model="", gpu_kernels=name)
    with closing(head_experts(Packer(source_of(weights), format), kernels, settings)) as experts:
        with torch.inference_mode():
            experts.load(in_ram)
        yield experts


@torch.inference_mode()
def check(experts, weights, device, rows=slice(None), guard=None):
    x, ids, shares = random_batch(np.random.default_rng(1), ROWS_PER_EXPERT, experts.layout.hidden, TOP_K)
    batch = x[rows].copy(), ids[rows], shares[rows]
    expected = run_experts(weights, *batch, **ACTIVATION)
    x[-1] = np.nan  # the row that chooses nothing
    inputs = to_device(x[rows], ids[rows], shares[rows], device)
    with guard or torch.no_grad():
        experts.submit(0, *inputs)
        out = experts.wait()
    bound = bound_for(expected, weights, *batch, roundings=[weights_to_bf16, inputs_to_bytes], **ACTIVATION)
    assert out.device.type == device.type and np.abs(expected).max() > 0
    assert_close(out.cpu().numpy(), expected, bound)


@pytest.fixture(scope="module")
def cpu():
    with closing(CpuBackend(Settings(model="", device="cpu"))) as kernels:
        yield kernels


@pytest.mark.parametrize(("kind", "layer"), KINDS, ids=str)
def test_on_the_engine_and_on_plain_kernels(cpu, kind, layer):
    weights = random_layers(kind, False)[layer]
    for kernels, name in (cpu, "torch"), (PLAIN, "triton"):
        with loaded(weights, kernels, name) as experts:
            check(experts, weights, kernels.device)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_beside_torchs_kernels_the_engine_brings_its_own_threads(device):
    weights, kernels = random_layers(ENCODINGS[0], False)[0], TorchBackend(torch.device(device))
    with loaded(weights, kernels, "torch", in_ram=True) as experts:
        check(experts, weights, kernels.device)


@pytest.mark.long
@pytest.mark.parametrize("kind", [ENCODINGS[-1], MIXES[0]], ids=str)
def test_on_triton_kernels_in_either_memory_and_without_reading_on_the_host(triton_device, kind):
    weights, is_real = random_layers(kind, False)[0], triton_device.type == "cuda"
    for in_ram in [False, True] if is_real else [False]:
        with loaded(weights, TritonBackend(triton_device), "triton", in_ram) as experts:
            for rows in slice(1), slice(None):
                check(experts, weights, triton_device, rows, NoHostReads())
            experts.pack(0, 2, None, as_matrix(weights[0][1]), None)
            changed = [*weights[:2], [weights[2][0], weights[0][1], weights[2][2]], *weights[3:]]
            check(experts, changed, triton_device)


@pytest.mark.parametrize("name", ["torch", "triton"])
def test_one_matrix_is_replaced_and_the_others_stay(cpu, name):
    weights = [list(expert) for expert in random_layers(MIXES[0], False)[0]]
    with loaded(weights, cpu if name == "torch" else PLAIN, name) as experts:
        for expert, part in (2, 1), (4, 2), (3, 0):
            weights[expert][part] = weights[0][part]
            experts.pack(0, expert, *(as_matrix(weights[0][part]) if n == part else None for n in range(3)))
        check(experts, weights, PLAIN.device)


@pytest.mark.parametrize("name", ["torch", "triton"])
def test_they_are_quantised_as_the_models_are(cpu, name):
    weights = random_layers(ENCODINGS[0], False)[0]
    x, ids, shares = random_batch(np.random.default_rng(1), ROWS_PER_EXPERT, len(weights[0][2].codes), TOP_K)
    with loaded(weights, cpu if name == "torch" else PLAIN, name, format="int8") as experts, torch.inference_mode():
        experts.submit(0, *to_device(x, ids, shares))
        out, expected = experts.wait().numpy(), run_experts(weights, x, ids, shares, **ACTIVATION)
    assert experts.encoding.format == "int8"
    assert 0.004 < np.linalg.norm(out - expected) / np.linalg.norm(expected) < 0.03


@pytest.mark.parametrize("name", ["torch", "triton"])
def test_weights_that_are_not_finite_are_refused(cpu, name):
    weights = [list(expert) for expert in random_layers(ENCODINGS[0], False)[0]]
    weights[3][1] = as_matrix(weights[3][1])
    weights[3][1] = Matrix(weights[3][1].encoding, np.full_like(weights[3][1].codes, np.nan))
    with pytest.raises(StartError, match="in expert 3"), loaded(weights, cpu if name == "torch" else PLAIN, name):
        pass
