import pytest
import torch

pytestmark = pytest.mark.gpu
PIECE = 4 << 20


@pytest.fixture
def new_range():
    from kt_service import _cuda

    return lambda size, piece=PIECE: _cuda.AddressRange(0, size, piece)


def test_a_range_keeps_its_address_and_its_lower_pieces(new_range):
    memory = new_range(5 * PIECE + 3)
    memory.resize(1)
    tensor = torch.as_tensor(memory, device="cuda:0")
    assert (tensor.data_ptr(), len(tensor), memory.mapped) == (memory.address, 5 * PIECE + 3, PIECE)
    tensor[:PIECE] = 7
    for size, mapped in ((len(tensor), 6 * PIECE), (2 * PIECE, 2 * PIECE), (3 * PIECE + 1, 4 * PIECE)):
        torch.cuda.synchronize()
        memory.resize(size)
        tensor[PIECE:size] = 9
        assert memory.mapped == mapped and (tensor[:PIECE] == 7).all() and (tensor[PIECE:size] == 9).all()
    with pytest.raises(ValueError, match="holds"):
        memory.resize(len(tensor) + 1)


def test_a_range_that_cannot_grow_stays_as_it_was(new_range):
    too_much = 1 << 40
    memory = new_range(too_much, too_much)
    with pytest.raises(RuntimeError, match="out of memory"):
        memory.resize(1)
    assert memory.mapped == 0 and torch.ones(3, device="cuda").sum() == 3
