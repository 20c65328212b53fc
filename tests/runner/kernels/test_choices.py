import pytest
import torch

from kt_service.runner.kernels import choices as reference
from kt_service.runner.kernels.choices import LOG_FIELDS, Pulls
from kt_service.runner.kernels.gpu import choices as gpu
from tests.runner.kernels.triton_harness import compiled_for, every_target


def zeros(*shape, device="cpu"):
    return torch.zeros(shape, dtype=torch.int32, device=device)


def random_ids(*shape):
    return torch.randint(-1, 5, shape, generator=torch.Generator().manual_seed(0), dtype=torch.int32)


def test_resident_experts_are_skipped_and_every_choice_is_counted(triton_device):
    ids, slot_of = random_ids(101, 3), torch.tensor([0, -1, -1, 7, -1], dtype=torch.int32)
    for module in (reference, gpu):
        counts = zeros(5, device=triton_device) + 1
        rest = module.skip_resident(ids.to(triton_device), slot_of.to(triton_device), counts)
        assert rest.tolist() == [[-1 if id in (0, 3) else id for id in row] for row in ids.tolist()]
        assert counts.tolist() == [1 + (ids == id).sum() for id in range(5)]


def test_several_layers_are_counted_at_once(triton_device):
    ids = random_ids(3, 101, 3)
    for module in (reference, gpu):
        counts = zeros(4, 5, device=triton_device)
        module.count_choices(ids.to(triton_device), counts[1:])
        assert counts.tolist() == [[0] * 5] + [[(own == id).sum() for id in range(5)] for own in ids]


@pytest.mark.parametrize("taken", [[], [1], [1, 2, 4], [1, 2, 4, 7, 10]])
def test_the_tables_number_of_the_chosen_experts_is_taken_and_logged(triton_device, taken):
    ids = torch.tensor([[7, -1, 2]] * 100 + [[10, 4, 1]], dtype=torch.int32)
    for module, device in ((reference, "cpu"), (gpu, triton_device)):
        pulls = Pulls(1, zeros(2, 12, device=device), zeros(3, LOG_FIELDS, device=device))
        pulls.table[1, 5] = len(taken)
        for _ in range(3):  # one more than the log holds
            rest, slot_of = module.take_share(ids.to(device), pulls)
        assert rest.tolist() == [[-1 if id in taken else id for id in row] for row in ids.tolist()]
        assert slot_of.tolist() == [id if id in taken else -1 for id in range(11)]
        assert pulls.log[0, 0] == 2 and pulls.log[1:, 1:].tolist() == [[1, 303, 5, len(taken)]] * 2
        assert pulls.log[2, 0] != pulls.log[1, 0]


@every_target
def test_it_compiles(target):
    with compiled_for(target):
        gpu.count_choices(zeros(3, 4, 8), zeros(3, 128))
        gpu.skip_resident(zeros(4, 8), *zeros(2, 128))
        gpu.take_share(zeros(4, 8), Pulls(0, zeros(3, 385), zeros(9, LOG_FIELDS)))
