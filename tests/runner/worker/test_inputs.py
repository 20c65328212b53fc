import pytest
import torch

from kt_service.runner.scheduler.groups import FULL
from kt_service.runner.worker.inputs import made_up_chunk, make_batch


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        ([-1, -2, 7], [50, 60, 7]),
        ([-2, -1, -3], [60, 50, 70]),
        ([7, -2, -3], [7, 60, 70]),
        ([-1, -3], [50, 70]),
    ],
)
def test_tokens_that_the_host_lacks_come_from_the_step_before(ids, expected):
    chunks = [made_up_chunk(3, 1, [FULL]) for _ in ids]
    for chunk, token in zip(chunks, ids, strict=True):
        chunk.sequence.token_ids[3] = token
    batch = make_batch(chunks, [FULL], None, torch.device("cpu"), torch.tensor([[50], [60], [70]]), padding=1)
    assert batch.token_ids.tolist() == [*expected, 0]
