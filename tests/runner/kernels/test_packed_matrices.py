"""The Triton products with packed matrices, against float64 and the values that `gguf` gives."""

import pytest
import torch

from kt_service.runner.kernels.compressed_attention import GroupedLinear
from kt_service.runner.kernels.gpu import backend, tile_products
from kt_service.runner.kernels.gpu.backend import TritonBackend
from kt_service.runner.kernels.torch_backend import ResidualNorm, activate
from tests.runner.kernels.stacks import QUANTISED, STACKS, random_stack
from tests.runner.kernels.triton_harness import compiled_for, every_target, machine_code, resources
from tests.support.reference import BLOCK_ENCODINGS

EXACT, ROUNDED = 1e-4, 2.0**-8  # of the sum of the products' sizes
QUICK = ("q8_0", "q4_k", "q6_k", "nvfp4")
every_encoding = pytest.mark.parametrize(
    "encoding", [pytest.param(it, id=str(it), marks=[pytest.mark.long] * (it.format not in QUICK)) for it in QUANTISED]
)


def random_inputs(tokens, depth):
    return torch.randn(tokens, depth, generator=torch.Generator().manual_seed(0)).bfloat16()


def assert_is_product(ours, x, values, bound):
    assert ours.dtype == torch.float32 and ours.shape == (len(x), len(values))
    error, size = (ours.cpu() - x.double() @ values.T), x.double().abs() @ values.abs().T
    assert (error.abs() <= bound * size).all() and error.norm() <= bound / 8 * size.norm()


@every_encoding
def test_each_encoding_in_each_product(triton_device, encoding):
    kernels, (parts, values) = TritonBackend(triton_device), random_stack(512, [(encoding, 21)])
    matrix = kernels.load_matrix(parts)
    for tokens in (1, 3, 70):
        x = random_inputs(tokens, 512)
        is_rounded = tokens == 70 or (tokens > 1 and encoding in BLOCK_ENCODINGS)
        assert_is_product(kernels.linear(x.to(triton_device), matrix), x, values, ROUNDED if is_rounded else EXACT)


@pytest.mark.parametrize("tokens", [1, 3, 37, 70])
@pytest.mark.parametrize("stack", STACKS)
def test_a_stack_of_several_encodings(triton_device, monkeypatch, stack, tokens):
    monkeypatch.setattr(backend, "SLAB_WEIGHTS", 128 * STACKS[stack][0])
    kernels, (parts, values) = TritonBackend(triton_device), random_stack(*STACKS[stack])
    x, bias = random_inputs(tokens, values.shape[1]), torch.randn(len(values))
    ours = kernels.linear(x.to(triton_device), kernels.load_matrix(parts), bias.to(triton_device))
    assert_is_product(ours.cpu() - bias, x, values, EXACT if tokens == 1 else ROUNDED)


@pytest.mark.parametrize(("stack", "has_delta"), [("attention", True), ("ragged", True), ("factors", False)])
def test_a_product_adds_to_the_residual_once_and_norms_it(triton_device, stack, has_delta):
    torch.manual_seed(0)
    kernels, (parts, values) = TritonBackend(triton_device), random_stack(*STACKS[stack])
    matrix, bias = kernels.load_matrix(parts), torch.randn(len(values))
    residual, delta, (weight,) = torch.randn(3, 1, values.shape[1])
    row, residual = residual.double(), residual.to(triton_device)
    norm = ResidualNorm(residual, delta.to(triton_device) if has_delta else None, 0.3, weight.to(triton_device), 2)
    for _ in range(2):  # the second finds what the first has left in the counter
        x, out = kernels.norm_linear(norm, matrix, bias.to(triton_device))
        torch.testing.assert_close(residual.cpu(), row.add_(delta, alpha=0.3 * has_delta).float())
        normed = row / (row.square().mean() + 2).sqrt() * weight
        torch.testing.assert_close(x.cpu().double(), normed, rtol=2**-8 + 1e-5, atol=1e-6)
        assert_is_product(out.cpu() - bias, x.cpu(), values, EXACT)


@pytest.mark.gpu
def test_no_program_reads_a_residual_that_another_has_added_to():
    kernels = TritonBackend(torch.device("cuda"))
    matrix = kernels.load_matrix(random_stack(1024, [("q8_0", 8192)])[0])
    residual, delta, weight = torch.randn(3, 1, 1024, device="cuda")
    for _ in range(200):
        expected = residual + delta
        x, out = kernels.norm_linear(ResidualNorm(residual, delta, 1.0, weight[0], 1e-6), matrix)
        assert torch.equal(residual, expected)
        torch.testing.assert_close(out, kernels.linear(x, matrix), rtol=0, atol=1e-3)
        delta = torch.randn_like(delta) - residual


@pytest.mark.parametrize("formats", [("q8_0", "q8_0"), ("q4_k", "q6_k"), ("int8", "nvfp4")])
def test_gate_and_up_with_their_activation(triton_device, formats):
    kernels, (parts, values) = TritonBackend(triton_device), random_stack(384, [(format, 32) for format in formats])
    x = random_inputs(1, 384)
    ours = kernels.gated_linear(x.to(triton_device), kernels.load_matrix(parts), "gpt_oss", 1.5)
    exact = activate(*(x.double() @ values.T).chunk(2, 1), "gpt_oss", 1.5)
    assert ours.dtype == torch.bfloat16
    torch.testing.assert_close(ours.cpu().double(), exact, rtol=2**-7, atol=1e-5)


@pytest.mark.parametrize("formats", [("q8_0", "q8_0"), ("int8", "q4_0")])
def test_gate_and_up_of_a_few_tokens(triton_device, formats):
    kernels, (parts, _) = TritonBackend(triton_device), random_stack(160, [(format, 32) for format in formats])
    x, matrix = random_inputs(3, 160).to(triton_device), kernels.load_matrix(parts)
    apart = activate(*kernels.linear(x, matrix).double().chunk(2, 1), "gpt_oss", 1.5)
    torch.testing.assert_close(kernels.gated_linear(x, matrix, "gpt_oss", 1.5).double(), apart, rtol=2**-7, atol=1e-5)


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize(
    ("format", "depth"), [("q8_0", 96), ("q6_k", 640), ("nvfp4", 192), ("int8", 256), ("fp8_block", 160)]
)
def test_an_embedding_is_not_rounded(triton_device, format, depth, is_tied):
    kernels, (parts, values) = TritonBackend(triton_device), random_stack(depth, [(format, 37)])
    ids = torch.tensor([36, 0, 3, 21, 0], dtype=torch.int32)
    table = kernels.load_matrix(parts) if is_tied else kernels.load_table(*parts)
    tolerance = 2**-8 if is_tied and format == "fp8_block" else 1e-6  # that one is not packed
    torch.testing.assert_close(
        kernels.embed(ids.to(triton_device), table).cpu().double(), values[ids], rtol=tolerance, atol=0
    )


@pytest.mark.parametrize("tokens", [3, 9])
def test_a_tall_matrix_takes_two_panels_at_a_time(triton_device, monkeypatch, tokens):
    choose = tile_products.choose_tile
    monkeypatch.setattr(tile_products, "choose_tile", lambda tokens, matrix, _: choose(tokens, matrix, 40000))
    kernels, (parts, values) = TritonBackend(triton_device), random_stack(288, [("q8_0", 39), ("int8", 7)])
    x = random_inputs(tokens, 288)
    assert_is_product(kernels.linear(x.to(triton_device), kernels.load_matrix(parts)), x, values, ROUNDED)


def test_programs_share_the_columns_of_a_short_matrix(triton_device):
    kernels, (parts, values) = TritonBackend(triton_device), random_stack(4256, [("int8", 19), ("bf16", 4)])
    matrix, bias = kernels.load_matrix(parts), torch.randn(23)
    assert tile_products.choose_tile(3, *matrix, 23).parts == 5
    for _ in range(200 if triton_device.type == "cuda" else 2):  # each finds what the last has left in the counters
        x = torch.randn(3, 4256).bfloat16()
        ours = kernels.linear(x.to(triton_device), matrix, bias.to(triton_device))
        assert_is_product(ours.cpu() - bias, x, values, EXACT)


@pytest.mark.parametrize("tokens", [1, 3, 300])
def test_each_group_of_rows_meets_its_own_input(triton_device, tokens):
    kernels, ((stacked,), values) = TritonBackend(triton_device), random_stack(128, [("q4_k", 3 * 64)])
    x = random_inputs(tokens, 3 * 128)
    ours = kernels.operation(GroupedLinear)(kernels, stacked, 3)(x.to(triton_device))
    exact = torch.einsum("tgi,goi->tgo", x.double().unflatten(1, (3, -1)), values.unflatten(0, (3, -1))).flatten(1)
    torch.testing.assert_close(ours.cpu().double(), exact, rtol=2**-7, atol=0.02)


def test_weights_take_their_own_bytes():
    kernels, (parts, _) = TritonBackend(torch.device("cpu")), random_stack(256, [("q4_k", 128), ("q6_k", 64)])
    (matrix,) = kernels.load_matrix(parts)
    assert matrix.words.nbytes == sum(map(kernels.matrix_bytes, parts)) == 128 * 148 + 64 * 212


@every_target
def test_a_stack_takes_one_launch_and_hardly_spills(target):
    kernels, (parts, _) = TritonBackend(torch.device("cpu")), random_stack(2048, [("q4_k", 64), ("q8_0", 64)])
    matrix, row = kernels.load_matrix(parts), torch.empty(1, 2048)
    with compiled_for(target) as compiled:
        x, _ = kernels.norm_linear(ResidualNorm(row, row, 1, row[0], 1e-6), matrix)
        kernels.gated_linear(x, matrix, "swiglu", 0)
        for tokens in (2, 8):
            kernels.linear(x.expand(tokens, -1), matrix)
    assert [kernel.name for kernel in compiled] == ["_norm_vector_product", "_gated_vector_product", "_tile_product"]
    for kernel in compiled:
        assert ".128" in machine_code(kernel) and resources(kernel)["STACK"] <= 8  # registers are capped on purpose
