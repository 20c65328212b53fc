import numpy as np
import pytest
import torch
import triton.language as tl

from kt_service.runner.kernels import expert_cache as reference
from kt_service.runner.kernels.choices import LOG_FIELDS, Pulls
from kt_service.runner.kernels.expert_cache import CLOSED, EMPTY, Span
from kt_service.runner.kernels.gpu import expert_cache as gpu
from tests.runner.kernels.triton_harness import compiled_for, every_target, resources

LAYERS, EXPERTS, TOP_K = 3, 11, 3
CPU = torch.device("cpu")


def ints(values, device):
    return torch.tensor(np.array(values), dtype=torch.int32, device=device)


def pulls_of(layer, most, device, layers=LAYERS, experts=EXPERTS):
    table = ints([np.arange(experts + 1).clip(max=most)] * layers, device)
    return Pulls(layer, table, ints(np.zeros((3, LOG_FIELDS)), device))


def pairs(moves):
    return moves[1 : 1 + 2 * moves[0]].view(-1, 2).tolist()


@pytest.fixture(params=["reference", "triton"])
def tables(request, triton_device):
    """Layer 1's experts 0 and 1 score lowest, then expert 5 of layer 0. One slot is closed, and one has no memory."""
    module, device = (reference, CPU) if request.param == "reference" else (gpu, triton_device)
    tables = module.CacheTables([0] * LAYERS, EXPERTS, TOP_K, 6, device)
    tables.assign(ints([[0, 1, 2, 3, 5], [11, 12, 5, 30, EMPTY]], device))
    tables.open_slots[0, 1] = 5
    for number, rate in {11: 0, 12: 0.01, 5: 0.5, 30: 0.9, 11 + 7: 0.3, 11 + 9: 0.2}.items():
        tables.rates.view(2, -1)[:, number] = rate
    return tables


def test_the_best_misses_take_the_worst_slots_but_no_hits(tables):
    device = tables.owners.device
    rest, moves = tables.admit(ints([[4, 0, 9], [7, -1, 4]], device), pulls := pulls_of(1, 2, device))
    assert pairs(moves) == [[7, 1], [9, 2]] and rest.tolist() == [[4, -1, -1], [-1, -1, 4]]
    assert tables.owners.tolist() == [11, 18, 20, 30, CLOSED, EMPTY]
    assert (tables.slot_of.flatten() >= 0).nonzero().flatten().tolist() == [11, 18, 20, 30]
    assert tables.tally[1].tolist() == [1, 0, 0, 0, 2, 0, 0, 1, 0, 1, 0, 1, 2]
    assert pulls.log[1, 1:].tolist() == [1, 6, 3, 2]


@pytest.mark.parametrize(("open_slots", "pulled"), [(0, 0), (5, 3), (6, 4)])
def test_no_more_are_pulled_than_there_are_slots_for(tables, open_slots, pulled):
    device = tables.owners.device
    tables.open_slots[0, 1] = open_slots
    rest, moves = tables.admit(ints([[0, 2, 3], [4, 5, 6]], device), pulls_of(1, 9, device))
    assert moves[0] == pulled and (rest >= 0).sum() == 5 - pulled and tables.owners[4] == CLOSED


@pytest.mark.parametrize("module", [reference, gpu])
def test_pulls_stay_with_empty_slots_until_those_are_full(module, triton_device, monkeypatch):
    device = CPU if module is reference else triton_device
    if device.type == "cpu":
        monkeypatch.setattr(reference, "WINDOW", 4)
        monkeypatch.setattr(gpu, "WINDOW", tl.constexpr(4))
    window, experts = reference.WINDOW, 3 * reference.WINDOW
    tables = module.CacheTables([0] * LAYERS, experts, 1, experts, device)
    owners = np.arange(experts)
    owners[window : window + 3] = EMPTY
    tables.assign(ints([range(experts), owners], device))
    tables.open_slots[0, 1] = experts
    pulls = pulls_of(1, 1, device, experts=experts)
    slots = [pairs(tables.admit(ints([[expert]], device), pulls)[1])[0][1] for expert in range(5)]
    assert slots == [0, window, window + 1, window + 2, 2 * window]


def test_an_offer_replaces_only_clearly_worse_experts_of_its_layer(tables):
    tables.rates[:, 1, 1] = 0.19
    offered = np.full(EXPERTS, -1)
    offered[[0, 7, 9]] = 2, 1, 0
    assert pairs(tables.admit_offered(1, ints(offered, tables.owners.device))) == [[1, 0]]
    assert tables.owners[:4].tolist() == [18, 12, 5, 30] and tables.slot_of[1, [0, 7]].tolist() == [-1, 0]


def test_an_expert_that_has_got_a_slot_meanwhile_gets_no_second(tables):
    tables.assign(ints([[4, 0], [30, 2]], tables.owners.device))
    assert tables.owners.tolist() == [2, 12, 5, 30, EMPTY, EMPTY]
    assert tables.slot_of.flatten()[[2, 11, 30]].tolist() == [0, -1, 3]


def test_a_prompt_moves_the_rates_as_far_as_its_tokens_would(tables):
    tables.counts[2, :3] = reference.LONG_HALF_LIFE
    tables.learn(range(1, 3))
    assert tables.rates[:, 2, 0].tolist() == pytest.approx([1, 0.5])
    assert tables.rates[:, 2, 8].tolist() == pytest.approx([0, 0.45], abs=1e-6)
    assert tables.rates[1, 1, 7].item() == pytest.approx(0.3) and not tables.counts.any()


def test_the_kernels_follow_the_reference_through_many_steps(triton_device, monkeypatch):
    """The first layer is a size class of its own, whose few slots do not start at its first."""
    layers, experts, slots = (40, 250, 3000) if triton_device.type == "cuda" else (LAYERS, EXPERTS, 19)
    if triton_device.type == "cpu":
        monkeypatch.setattr(reference, "WINDOW", 8)
        monkeypatch.setattr(gpu, "WINDOW", tl.constexpr(8))
    rng = np.random.default_rng(0)
    rates, first = rng.random((2, layers, experts)) / 9, experts + rng.permutation((layers - 1) * experts)[: slots - 1]
    class_of = [1] + [0] * (layers - 1)
    both = (
        reference.CacheTables(class_of, experts, TOP_K, slots, CPU),
        gpu.CacheTables(class_of, experts, TOP_K, slots, triton_device),
    )
    for tables in both:
        tables.rates.copy_(torch.tensor(rates))
        tables.assign(ints([range(1, slots), first], tables.owners.device))
        tables.assign(ints([range(slots + 4, slots + 9), [0, 1, EMPTY, 2, 3]], tables.owners.device))
        tables.open_slots.copy_(torch.tensor([[0, slots], [4, 5]]))
    for step in range(6 * layers):
        ids = rng.random((rng.choice([1, 2, 5]), experts)).argsort()[:, :TOP_K]
        offered, outcomes = rng.permutation(experts) - experts // 2, []
        for tables in both:
            device, layer = tables.owners.device, step % layers
            rest, moves = tables.admit(ints(ids, device), pulls_of(layer, step % 7, device, layers, experts))
            kept = pairs(tables.admit_offered(layer, ints(offered, device))) if step % 4 == 0 else None
            outcomes.append((rest.tolist(), pairs(moves), kept, tables.owners.tolist(), tables.slot_of.tolist()))
        assert outcomes[0] == outcomes[1], step
    assert both[0].tally.tolist() == both[1].tally.tolist() and both[0].tally[:, reference.KEPT].sum() > 2 * layers
    assert sorted(both[0].slot_of[0].tolist())[-6:] == [-1, 4, 5, 6, 7, 8] and both[0].tally[0, reference.KEPT] > 2
    torch.testing.assert_close(both[0].rates, both[1].rates.cpu())


def test_experts_are_copied_from_slices_of_unequal_size(tables):
    device, sizes = tables.owners.device, (20_032, 20_032, 320)
    spans = tuple(Span(at, size, size) for at, size in zip((0, 81_920, 163_840), sizes, strict=True))
    source = torch.randint(255, (163_840 + 4 * 320,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    bank = torch.full((4, sum(sizes)), 255, dtype=torch.uint8, device=device)
    tables.copy(source.pin_memory() if bank.is_cuda else source, spans, bank, ints([2, 3, 0, 1, 2, 0, 1], device))
    for expert, slot in ((3, 0), (1, 2)):
        assert torch.equal(bank[slot].cpu(), torch.cat([source[at:][expert * size :][:size] for at, size, _ in spans]))
    assert (bank[1::2] == 255).all()


@every_target
def test_it_compiles_with_wide_copies(target):
    tables, bank = gpu.CacheTables([0] * 40, 384, 8, 5000, CPU), torch.empty(2, 1 << 20, dtype=torch.uint8)
    with compiled_for(target) as kernels:
        tables.copy(bank, (Span(0, 1 << 19, 1 << 19), Span(1 << 27, 1 << 19, 1 << 19)), bank, tables.counts[0])
        tables.admit(ints([[0] * 8], CPU), pulls_of(0, 1, CPU, 40, 384))
        tables.admit_offered(0, tables.slot_of[0])
        tables.assign(tables.counts[:2])
        tables.learn(range(2))
    assert "ld.global.v4" in kernels[0].asm["ptx"] and "st.global.v4" in kernels[0].asm["ptx"]
    assert not any(resources(kernel)["STACK"] for kernel in kernels)
