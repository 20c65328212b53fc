"""Each backend's LoRA against float64: sites of mixed widths in one store, and rows of mixed adapters and ranks."""

from contextlib import ExitStack, closing

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16

from kt_service.common.settings import Settings
from kt_service.runner.kernels.cpu.backend import CpuBackend
from kt_service.runner.kernels.gpu.backend import TritonBackend
from kt_service.runner.kernels.lora import Columns, LoRASlots, PairStore
from kt_service.runner.kernels.torch_backend import TorchBackend
from tests.runner.kernels.triton_harness import compiled_for, every_target, interpreted, machine_code, resources

MAX_RANK = 40
SITES = {  # inputs, and each part's width
    "qkv": (96, (144, 48, 48)),
    "deep": (608, (40,)),
    "odd": (96, (7, 130, 1)),
    "heads": (72, (3 * 44,)),
    "table": (160, (261,)),
}
# By slot, the rank of each part of a site; 0 is absent. Slot 2 is empty.
RANKS = {1: (16, 16, 16), 3: (5, 0, 40), 4: (33, 2, 0)}
BATCHES = {
    "one row": [3],
    "decodes": [4, 0, 1, 3, 2, 1, 0, 4, 4, 3, 1, 0, 0, 0, 0, 0, 0, 3],
    "prompts": [1, 0, 3] + [4] * 70 + [0] * 9 + [3] * 6,
}
ON_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("torch cuda", "triton cuda")]
every_batch = pytest.mark.parametrize("batch", BATCHES.values(), ids=BATCHES)


@pytest.fixture(params=["torch cpu", "native cpu", "triton cpu", *ON_GPU])
def kernels(request):
    kind, device = request.param.split()
    with ExitStack() as stack:
        if request.param == "triton cpu":
            stack.enter_context(interpreted())
        if kind == "native":
            yield stack.enter_context(closing(CpuBackend(Settings(model=""))))
        else:
            yield {"torch": TorchBackend, "triton": TritonBackend}[kind](torch.device(device))


class Slots:
    """A store whose slots have held other adapters before, and hold NaN beyond the present ones."""

    def __init__(self, kernels, sites=SITES):
        self.device, self.store = kernels.device, kernels.operation(PairStore)(kernels)
        self.sites = {
            name: self.store.add_site(*shape, by_rows=name not in ("heads", "table")) for name, shape in sites.items()
        }
        self.store.allocate(4, MAX_RANK)
        self.matrices, self._random = {}, np.random.default_rng(0)
        for slot in range(1, 5):
            self.set_slot(slot, (MAX_RANK,) * 3, np.nan)
        self.store.set_slot(2, None)
        del self.matrices[2]
        for slot, ranks in RANKS.items():
            self.set_slot(slot, ranks)

    def set_slot(self, slot, ranks, factor=1.0):
        def matrix(rank, width):
            return (self._random.normal(size=(rank, width)) * factor).astype(bfloat16) if rank else None

        self.matrices[slot] = {
            site: [matrix(rank, site.inputs + width) for rank, width in zip(ranks, site.widths, strict=False)]
            for site in self.sites.values()
        }
        self.store.set_slot(slot, self.store.pack(self.matrices[slot].items()))

    def factors(self, slot, site, part=0):
        """A [rank, in] and B [out, rank] in float64, of rank 0 where there is no pair."""
        matrix = self.matrices[slot][site][part] if slot in self.matrices else None
        matrix = np.zeros((0, site.inputs + site.widths[part])) if matrix is None else matrix.astype(float)
        return torch.from_numpy(matrix[:, : site.inputs]), torch.from_numpy(matrix[:, site.inputs :]).T

    def slots(self, batch):
        on_host = torch.tensor(batch, dtype=torch.int32)
        return LoRASlots(on_host.to(self.device), on_host)


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape) + shape[-1]))


def assert_added(out, before, x, down, up):
    """That `out` gained x @ down @ up, to within BF16's rounding of the first product and of a BF16 `out`."""
    low = x.double() @ down
    expected = before.double() + low @ up
    bound = 2**-8 * (low.abs() + 1e-3) @ up.abs() + torch.finfo(out.dtype).eps * expected.abs() * bool(len(up))
    assert ((out.cpu() - expected).abs() <= bound).all()


@every_batch
def test_stacked_parts(kernels, batch):
    held = Slots(kernels)
    for site in (held.sites[name] for name in ("qkv", "deep", "odd")):
        x, before = random(len(batch), site.inputs).bfloat16(), random(len(batch), site.edges[-1] + 3)
        out, slots = before.to(kernels.device, copy=True), held.slots(batch)
        site.expand(site.shrink(x.to(kernels.device), slots), out[:, :-3], slots)
        assert torch.equal(out[:, -3:].cpu(), before[:, -3:])
        for row, slot in enumerate(batch):
            for part in range(len(site.widths)):
                (a, b), columns = held.factors(slot, site, part), slice(*site.edges[part : part + 2])
                assert_added(out[row, columns], before[row, columns], x[row], a.T, b.T)


@every_batch
def test_by_head_in_both_directions(kernels, batch):
    """Each of 3 heads has 44 rows of B. Its last 24 give outputs, and its first 20 take inputs."""
    held = Slots(kernels)
    site, slots, device = held.sites["heads"], held.slots(batch), kernels.device
    latents, queries = random(len(batch), 3, 72).bfloat16(), random(len(batch), 3, 28).bfloat16().float()
    values, absorbed = random(len(batch), 3, 24).bfloat16(), random(len(batch), 3, 72)
    new_values, new_absorbed = values.to(device, copy=True), absorbed.to(device, copy=True)
    site.add_by_head(latents.to(device), Columns(0), Columns(72 + 20, 44), new_values, slots)
    site.add_by_head(queries.to(device)[..., :20], Columns(72, 44), Columns(0), new_absorbed, slots)
    for row, slot in enumerate(batch):
        a, b = held.factors(slot, site)
        for head, own in enumerate(b.split(44)):
            assert_added(new_values[row, head], values[row, head], latents[row, head], a.T, own[20:].T)
            assert_added(new_absorbed[row, head], absorbed[row, head], queries[row, head, :20], own[:20], a)


@every_batch
def test_an_embedding_table(kernels, batch):
    held = Slots(kernels)
    site, before = held.sites["table"], random(len(batch), 160)
    ids, out = (260 - 37 * torch.arange(len(batch), dtype=torch.int32)) % 261, before.to(kernels.device, copy=True)
    site.add_looked_up(ids.to(kernels.device), out, held.slots(batch))
    for row, slot in enumerate(batch):
        a, b = held.factors(slot, site)
        assert_added(out[row], before[row], torch.eye(261)[ids[row]], b, a)


def test_a_broken_adapter_spoils_only_its_own_rows(kernels):
    held, batch = Slots(kernels), BATCHES["decodes"]
    held.set_slot(3, (8, 8, 8), np.inf)
    site, slots = held.sites["qkv"], held.slots(batch)
    out = torch.zeros(len(batch), site.edges[-1], device=kernels.device)
    site.expand(site.shrink(random(len(batch), 96).bfloat16().to(kernels.device), slots), out, slots)
    assert out.isfinite().all(1).tolist() == [slot != 3 for slot in batch]


def test_an_adapter_takes_the_bytes_of_its_own_rank():
    held = Slots(TorchBackend(torch.device("cpu")))
    packed = held.store.pack(held.matrices[1].items())
    assert packed.values.nbytes == held.store.slot_bytes(16) < held.store.values[0].nbytes


@every_target
def test_the_true_widths_compile_to_wide_loads(target):
    sites = {"qkv": (2048, (4096, 512, 512)), "heads": (512, (128 * 256,))}
    held = Slots(TritonBackend(torch.device("cpu")), sites)
    qkv, heads = held.sites.values()
    with compiled_for(target) as kernels:
        for rows in (1, 16, 65, 300):
            slots = held.slots([1] * (rows + 1))[rows % 2 :][:rows]
            qkv.expand(qkv.shrink(torch.empty(rows, 2048).bfloat16(), slots), torch.empty(rows, 5120), slots)
            queries, absorbed = torch.empty(rows, 128, 192)[..., :128], torch.empty(rows, 128, 512).bfloat16()
            heads.add_by_head(queries, Columns(512, 256), Columns(0), absorbed, slots)
    assert len(kernels) == 8
    for kernel in kernels:
        code = machine_code(kernel)
        assert ".128" in code and "LDG.E.U16" not in code and not resources(kernel)["STACK"]
