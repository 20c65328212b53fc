"""The Triton products against float64."""

import re

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16, float8_e4m3fn

from kt_service.checkpoint.formats import BF16, Encoding, Matrix, exact_values
from kt_service.runner.kernels.gpu import backend, vector_products
from kt_service.runner.kernels.gpu.backend import TritonBackend
from kt_service.runner.kernels.torch_backend import ResidualNorm, TorchBackend, activate
from tests.runner.kernels.triton_harness import compiled_for, every_target, machine_code, resources

E4M3 = np.arange(256, dtype=np.uint8).view(float8_e4m3fn).astype(np.float32)
FINITE_CODES = np.flatnonzero(np.isfinite(E4M3)).astype(np.uint8)
STACKS = {  # the depth, then each part's kind and rows
    "bf16": (2100, [("bf16", 7), ("bf16", 4)]),
    "wide bf16": (300, [("bf16", 75)]),
    "whole bf16": (400, [("bf16", 30), ("bf16", 7)]),
    "rows": (96, [("tensor", 33), ("row", 38)]),
    "blocks": (2208, [("block", 16), ("block", 21)]),
    "ragged blocks": (288, [("block", 137), ("block", 24)]),
    "mixed": (192, [("row", 5), ("block", 130), ("bf16", 3), ("tensor", 17)]),
}


def random_part(random, kind, rows, depth):
    if kind == "bf16":
        return Matrix(BF16, random.normal(size=(rows, depth)).astype(bfloat16))
    codes = random.choice(FINITE_CODES, (rows, depth))
    if kind == "block":
        blocks = random.uniform(0.001, 0.02, (-(-rows // 128), -(-depth // 128))).astype(np.float32)
        return Matrix(Encoding("fp8_block"), codes, blocks.repeat(8, 0)[: -(-rows // 16)])
    factors = random.uniform(0.001, 0.02, rows if kind == "row" else 1).astype(np.float32)
    return Matrix(Encoding("fp8"), codes, factors=np.resize(factors, rows))


def random_parts(depth, kinds):
    random = np.random.default_rng(0)
    return [random_part(random, kind, rows, depth) for kind, rows in kinds]


@pytest.fixture(autouse=True)
def few_routers(monkeypatch):
    """All these matrices are as small as routers, which a few rows do not take in tiles."""
    monkeypatch.setattr(backend, "ROUTER_ROWS", 12)


@pytest.mark.parametrize("rows", [1, 3, 37, 300])
@pytest.mark.parametrize("stack", STACKS)
def test_linear(triton_device, monkeypatch, stack, rows):
    depth, kinds = STACKS[stack]
    monkeypatch.setattr(backend, "SLAB_WEIGHTS", 128 * depth)
    kernels, parts = TritonBackend(triton_device), random_parts(depth, kinds)
    x = torch.randn(rows, depth, generator=torch.Generator().manual_seed(0)).bfloat16()
    ours = kernels.linear(x.to(triton_device), kernels.load_matrix(parts)).cpu()
    if rows > backend.TILE_PRODUCT_ROWS:  # the weights are rounded as the torch backend's are
        weights = TorchBackend(torch.device("cpu")).load_matrix(parts).double()
    else:
        weights = torch.from_numpy(np.concatenate([exact_values(part) for part in parts]))
    assert ours.dtype == torch.float32 and ours.shape == (rows, len(weights))
    assert ((ours - x.double() @ weights.T).abs() <= 2e-6 * (x.double().abs() @ weights.abs().T)).all()


def assert_is_product(ours, x, parts, bias=0):
    weights = torch.from_numpy(np.concatenate([exact_values(part) for part in parts])).double()
    assert ours.dtype == torch.float32 and ours.shape == (len(x), len(weights))
    assert ((ours - bias - x.double() @ weights.T).abs() <= 2e-6 * (x.double().abs() @ weights.abs().T)).all()


@pytest.mark.parametrize("rows", [1, 3])
def test_each_piece_gets_its_own_bias(triton_device, rows):
    kernels, parts = TritonBackend(triton_device), random_parts(*STACKS["mixed"])
    x, bias = torch.randn(rows, 192).bfloat16(), torch.randn(155)
    ours = kernels.linear(x.to(triton_device), kernels.load_matrix(parts), bias.to(triton_device))
    assert_is_product(ours.cpu(), x, parts, bias)


@pytest.mark.parametrize(("rows", "has_delta"), [(1, True), (1, False), (2, True), (3, False)])
@pytest.mark.parametrize("stack", ["bf16", "wide bf16", "blocks", "mixed"])
def test_a_product_adds_to_the_residual_once_and_norms_it(triton_device, monkeypatch, stack, rows, has_delta):
    monkeypatch.setattr(vector_products, "FULL_GRID", 2)  # so that a program takes several tiles
    monkeypatch.setattr(vector_products, "SMALL_WIDTH", 72)
    torch.manual_seed(0)
    depth, kinds = STACKS[stack]
    kernels, parts = TritonBackend(triton_device), random_parts(depth, kinds)
    matrix, bias = kernels.load_matrix(parts), torch.randn(sum(count for _, count in kinds))
    wider, delta, weight = torch.randn(rows, depth + 16), torch.randn(rows, depth), torch.randn(depth)
    exact, wider = wider.double(), wider.to(triton_device)
    norm = ResidualNorm(wider[:, 16:], delta.to(triton_device) if has_delta else None, 0.3, weight.to(triton_device), 2)
    for _ in range(2):  # the second finds what the first has left in the counter
        x, out = kernels.norm_linear(norm, matrix, bias.to(triton_device))
        row = exact[:, 16:].add_(delta, alpha=0.3 * has_delta)
        torch.testing.assert_close(wider.cpu(), exact.float())
        normed = row / (row.square().mean(1, keepdim=True) + 2).sqrt() * weight
        assert x.dtype == torch.bfloat16
        torch.testing.assert_close(x.cpu().double(), normed, rtol=2**-8 + 1e-5, atol=1e-6)
        assert_is_product(out.cpu(), x.cpu(), parts, bias)


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "width"), [(1, 8192), (5, 513), (8, 257)])
def test_no_program_reads_a_residual_that_another_has_added_to(monkeypatch, rows, width):
    monkeypatch.setattr(backend, "ROUTER_ROWS", 640)
    kernels, matrix = TritonBackend(torch.device("cuda")), [torch.randn(width, 2048, device="cuda").bfloat16()]
    residual, delta, weight = torch.randn(3, rows, 2048, device="cuda")
    for _ in range(200):
        expected = residual + delta
        x, out = kernels.norm_linear(ResidualNorm(residual, delta, 1.0, weight[0], 1e-6), matrix)
        assert torch.equal(residual, expected)
        torch.testing.assert_close(out, kernels.linear(x, matrix), rtol=0, atol=1e-3)
        delta = torch.randn_like(delta) - residual


@pytest.mark.parametrize(
    ("kinds", "activation", "limit"),
    [(("bf16", "bf16"), "swiglu", 0), (("block", "block"), "gpt_oss", 7), (("row", "bf16"), "gelu", 0)],
)
@pytest.mark.parametrize("rows", [1, 3])
def test_gate_and_up_with_their_activation(triton_device, monkeypatch, kinds, activation, limit, rows):
    monkeypatch.setattr(vector_products, "FULL_GRID", 2)
    kernels, parts = TritonBackend(triton_device), random_parts(2208, [(kind, 21) for kind in kinds])
    x = torch.randn(rows, 2208, generator=torch.Generator().manual_seed(0)).bfloat16() / 16
    gate, up = (x.double() @ torch.from_numpy(exact_values(part)).double().T for part in parts)
    ours = kernels.gated_linear(x.to(triton_device), kernels.load_matrix(parts), activation, limit)
    assert ours.dtype == torch.bfloat16
    torch.testing.assert_close(ours.cpu().double(), activate(gate, up, activation, limit), rtol=2**-7, atol=1e-5)


@pytest.mark.parametrize("size", [2.0**-40, 1.0, 2.0**40])
@pytest.mark.parametrize("rows", [1, 2, 300])
def test_every_code_is_exact(triton_device, rows, size):
    kernels = TritonBackend(triton_device)
    matrix = kernels.load_matrix([Matrix(Encoding("fp8"), FINITE_CODES[:, None], factors=np.ones(254, np.float32))])
    ours = kernels.linear(torch.full((rows, 1), size, dtype=torch.bfloat16, device=triton_device), matrix)
    assert (ours.cpu().numpy() == E4M3[FINITE_CODES] * size).all()


@pytest.mark.parametrize("kind", ["bf16", "row", "block"])
def test_embed(triton_device, kind):
    kernels, reference = TritonBackend(triton_device), TorchBackend(triton_device)
    parts, ids = random_parts(224, [(kind, 150)]), torch.tensor([149, 0, 77, 0], dtype=torch.int32).to(triton_device)
    assert torch.equal(
        kernels.embed(ids, kernels.load_matrix(parts)), reference.embed(ids, reference.load_matrix(parts))
    )


@pytest.mark.parametrize("kind", ["row", "block"])
def test_fp8_weights_take_a_byte_each(kind):
    (matrix,) = TritonBackend(torch.device("cpu")).load_matrix(random_parts(1024, [(kind, 192), (kind, 100)]))
    assert matrix.codes.nbytes + matrix.scales.nbytes < 1.005 * 292 * 1024


@every_target
@pytest.mark.parametrize("kind", ["bf16", "block", pytest.param("row", marks=pytest.mark.long)])
def test_they_compile_once_to_wide_loads(target, kind):
    backend = TritonBackend(torch.device("cpu"))
    matrix = backend.load_matrix(random_parts(7168, [(kind, 128)]))
    with compiled_for(target) as kernels:
        for rows in (1, 2, 16, 33, 64, 257):
            backend.linear(torch.empty(rows, 7168, dtype=torch.bfloat16), matrix)
        row = torch.empty(1, 7168)
        x, _ = backend.norm_linear(ResidualNorm(row, row, 1, row[0], 1e-6), matrix)
        backend.gated_linear(x, matrix, "swiglu", 0)
        wide = backend.load_matrix(random_parts(1024, [(kind, 4352)]))
        backend.linear(torch.empty(16, 1024, dtype=torch.bfloat16), wide)
        backend.norm_linear(ResidualNorm(row[:, :1024], row[:, :1024], 1, row[0], 1e-6), wide)
    assert len(kernels) == (5 if kind == "bf16" else 10)
    for kernel in kernels:
        code = machine_code(kernel)
        assert ".128" in code and "LDG.E.U8" not in code and "LDG.E.S8" not in code
        assert ("HMMA" in code or "HGMMA" in code) == (kernel.name in ("_tile_product", "_sliced_product"))
        assert not re.search(r"(mul|fma)\S*\.ftz", kernel.asm["ptx"])  # decoding relies on subnormal numbers
        assert not resources(kernel)["STACK"]
