from unittest.mock import MagicMock

import pytest
import torch
import triton
import triton.language as tl

from kt_service.runner.kernels.gpu.launch import Launch


@triton.jit(do_not_specialize=["offset"])
def shift(x, out, offset, SIZE: tl.constexpr):
    items = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    tl.store(out + items, tl.load(x + items) + offset)


def test_triton_is_asked_once_for_each_type_and_alignment():
    kernel, x = MagicMock(), torch.zeros(8)
    launch, ask = Launch(kernel, "fixed", num_warps=2), kernel.__getitem__.return_value
    for number, tensor in enumerate([x, x[4:], x[1:], x[2:], x.int()]):
        launch((number, 1, 1), tensor, number)
    assert [(call.args[1:], call.kwargs) for call in ask.call_args_list] == [
        ((number, "fixed"), {"num_warps": 2}) for number in (0, 2, 4)
    ]
    compiled = ask.return_value.__getitem__
    assert [call.args for call in compiled.call_args_list] == [((1, 1, 1),), ((3, 1, 1),)]
    assert [call.args[1:] for call in compiled.return_value.call_args_list] == [(1, "fixed"), (3, "fixed")]


@pytest.mark.gpu
def test_later_launches_take_other_grids_numbers_and_alignments():
    launch, x = Launch(shift, 512), torch.arange(4096.0, device="cuda")
    for programs, start, offset in (1, 0, 1), (2, 4, 16), (3, 1, 0), (2, 3, 7):
        launch((programs, 1, 1), x[start:], out := torch.full((512 * programs,), torch.nan, device="cuda"), offset)
        assert torch.equal(out, x[start:][: len(out)] + offset)
