import pytest
import torch

from kt_service.runner.kernels import choices as reference
from kt_service.runner.kernels.gpu import choices as gpu
from tests.runner.kernels.triton_harness import compiled_for, every_target


def test_resident_experts_are_skipped_and_every_choice_is_counted(triton_device):
    ids = torch.randint(-1, 5, (101, 3), generator=torch.Generator().manual_seed(0), dtype=torch.int32)
    slot_of = torch.tensor([0, -1, -1, 7, -1], dtype=torch.int32)
    for module in (reference, gpu):
        counts = torch.ones(5, dtype=torch.int32, device=triton_device)
        rest = module.skip_resident(ids.to(triton_device), slot_of.to(triton_device), counts)
        assert rest.tolist() == [[-1 if id in (0, 3) else id for id in row] for row in ids.tolist()]
        assert counts.tolist() == [1 + (ids == id).sum() for id in range(5)]


@pytest.mark.parametrize(("share", "taken"), [(0.1, []), (0.25, [1]), (0.5, [1, 2, 4]), (1, [1, 2, 4, 7, 10])])
def test_a_share_of_the_chosen_experts_is_taken(triton_device, share, taken):
    ids = torch.tensor([[7, -1, 2]] * 100 + [[10, 4, 1]], dtype=torch.int32)
    for module in (reference, gpu):
        rest, slot_of = module.take_share(ids.to(triton_device), 11, share)
        assert rest.tolist() == [[-1 if id in taken else id for id in row] for row in ids.tolist()]
        assert slot_of.tolist() == [id if id in taken else -1 for id in range(11)]


@every_target
def test_it_compiles(target):
    with compiled_for(target):
        gpu.skip_resident(torch.zeros(4, 8, dtype=torch.int32), *torch.zeros(2, 128, dtype=torch.int32))
        gpu.take_share(torch.zeros(4, 8, dtype=torch.int32), 384, 0.25)
