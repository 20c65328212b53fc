"""Updates on two ranks, each of which holds a share of the weights and of the resident experts."""

from functools import partial

import pytest
import torch

from kt_service.common.errors import RequestError
from tests.runner.distributed.groups import group_loop
from tests.runner.distributed.models import DIVISIBLE, write_qwen3
from tests.runner.weight_updates.training import GROUP, described, from_disk, in_calls, scores, trained, training
from tests.support.adapters import write_random_adapter
from tests.support.checkpoints import read_weights
from tests.support.loops import await_change, load, running_loop
from tests.support.parity import our_logprobs, random_texts
from tests.support.simulated_gpu import every_gpu

pytestmark = pytest.mark.long


@pytest.mark.parametrize("name", ["qwen3_5", "deepseek_v3, fp8", "deepseek_v4, mxfp4", "gpt_oss, mxfp4"])
def test_each_kind_of_mixer_is_cut_as_at_a_start(tmp_path, name):
    old = DIVISIBLE[name](tmp_path).release
    new = trained(old, tmp_path / "new")
    with running_loop(new, tp_size=2) as loop, training(loop, ranks=2) as send:
        fresh = scores(loop)
        from_disk(loop, old)
        assert (scores(loop) - fresh).abs().mean() > 0.1
        with pytest.raises(RequestError, match="nothing"):  # the follower must drop this one too
            send({"nothing": torch.ones(3)})
        for tensors in in_calls(read_weights(new)):
            send(tensors)
        assert torch.equal(scores(loop), fresh)


def test_a_trainer_dies_and_its_successor_fills_a_dummy_model(tmp_path):
    weights = read_weights(folder := write_qwen3(tmp_path))
    with running_loop(folder, tp_size=2, load_format="dummy") as loop:
        with training(loop, ranks=2) as send:
            send.trainer.send(list(weights.values())[:3])
            send.trainer.die()
            with pytest.raises(RequestError, match="the broadcast failed"):
                await_change(loop, loop.weights.from_trainer(GROUP, described(weights)))
        with training(loop, ranks=2) as send:
            send(weights)
        filled = scores(loop)
    with running_loop(folder, tp_size=2) as loop:
        assert torch.equal(filled, scores(loop))


@every_gpu
def test_resident_and_streamed_shares_follow_an_update_under_an_adapter(gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    old = write_qwen3(tmp_path / "old", num_experts_per_tok=7)  # all, so that rounding tips no choice
    new, adapter = trained(old, tmp_path / "new"), write_random_adapter(tmp_path / "adapter", old, rank=4)

    def adapted(loop):
        score = partial(our_logprobs, loop, adapter="tuned")
        return torch.cat([score(random_texts([7] * 4), "decode batched"), score(random_texts([70]), "prefill alone")])

    expected = {}
    for folder in (old, new):
        with running_loop(folder) as loop:
            load(loop, "tuned", adapter)
            expected[folder] = adapted(loop)
    assert (expected[old] - expected[new]).abs().mean() > 1

    options = {"kt_num_gpu_experts": 4, "kt_gpu_prefill_token_threshold": 64, "max_running_requests": 4}
    options |= {"max_loras_per_batch": 1, "max_lora_rank": 16, "skip_server_warmup": True}
    with group_loop(gpu, old, 2, **options) as loop, training(loop, ranks=2) as send:

        def check(folder):
            streamed = loop.runner.executors.streamed_experts
            assert (adapted(loop) - expected[folder]).abs().mean() < 0.05
            assert loop.runner.executors.streamed_experts > streamed

        load(loop, "tuned", adapter)
        assert (loop.runner.executors.resident.other_slot_of >= 0).sum() == 6
        check(old)
        send(read_weights(new))
        check(new)
        from_disk(loop, old)
        check(old)
