"""After an update, an MTP head drafts bit for bit what one that started on those weights does."""

import pytest
import torch

from kt_service.common.records import Request, SamplingParams
from tests.runner.models.heads import write_with_head
from tests.runner.models.ngrams import is_table, without_table
from tests.runner.weight_updates.training import from_disk, in_calls, scores, trained, training
from tests.runner.worker.test_head import DRAFTING, drafts_of, warnings_in
from tests.support.checkpoints import read_weights, replace_weights
from tests.support.gguf_models import convert, mixed
from tests.support.gguf_originals import WITH_HEAD, write_original
from tests.support.loops import complete, running_loop
from tests.support.simulated_gpu import every_gpu, gpu_loop

pytestmark = pytest.mark.long


def fresh_drafts(model, **options):
    with running_loop(model, **DRAFTING | options) as core:
        return drafts_of(core)


def is_of_head(name):
    return name.startswith("mtp.")


@pytest.mark.parametrize(
    ("family", "format"),
    [("qwen3_5_moe", "auto"), ("qwen4_exp", "auto"), ("deepseek_v3", "int8"), ("deepseek_v4", "auto")],
)
def test_a_head_takes_a_broadcast_in_parts_and_then_a_folder(tmp_path, caplog, family, format):
    old = write_with_head(tmp_path / "old", family)
    new = trained(old, tmp_path / "new", lambda name: not is_table(name))
    with running_loop(old, expert_format=format, **DRAFTING) as core, training(core) as send:
        before = drafts_of(core)
        for tensors in in_calls(without_table(read_weights(new))):
            send(tensors)
        assert torch.equal(drafts_of(core), fresh_drafts(new, expert_format=format))
        from_disk(core, old)
        assert torch.equal(drafts_of(core), before)
    assert not warnings_in(caplog)


def test_a_head_in_a_gguf_takes_one_from_beside_another(tmp_path):
    old, new = (write_original(tmp_path / str(n), "qwen3_5_moe", seed=n, **WITH_HEAD["qwen3_5_moe"]) for n in (0, 1))
    served, other = convert(old, mixed).write(old / "M.gguf"), convert(new, mixed, ("no head",)).write(new / "M.gguf")
    convert(new, mixed, ("head",)).write(new / "mtp-M.gguf")
    with running_loop(served, **DRAFTING) as core:
        from_disk(core, other)
        assert torch.equal(drafts_of(core), fresh_drafts(other))


def test_an_update_without_a_head_or_with_a_bad_one_leaves_it_and_succeeds(tmp_path, caplog):
    old = write_with_head(tmp_path / "old")
    new = trained(old, tmp_path / "new", lambda name: not is_of_head(name))
    expected, weights = fresh_drafts(new), read_weights(new)
    replace_weights(new, {name: tensor for name, tensor in weights.items() if not is_of_head(name)})
    with running_loop(old, **DRAFTING) as core, training(core) as send:
        from_disk(core, new)
        assert torch.equal(drafts_of(core), expected) and not warnings_in(caplog)
        before = scores(core)
        for name in ("mtp.fc.weight", "mtp.layers.0.mlp.experts.1.up_proj.weight"):
            for bad in (weights[name] * torch.nan, weights[name][1:]):
                send({name: bad})
        assert torch.equal(drafts_of(core), expected) and torch.equal(scores(core), before)
        assert core.weights.version == "5"
    assert [line.partition(":")[0] for line in warnings_in(caplog)] == [
        "the MTP head is not updated, which costs only speed"
    ] * 4


@every_gpu
def test_a_bank_and_the_graphs_that_hold_it_follow_an_update(gpu, tmp_path):
    old = write_with_head(tmp_path / "old")
    new = trained(old, tmp_path / "new", is_of_head)
    options = DRAFTING | {"max_running_requests": 1, "max_loras_per_batch": 0, "skip_server_warmup": True}

    def proposed(core):
        drafter, drafts = core.runner.drafter, []
        own = type(drafter).propose
        drafter.propose = lambda *arguments: drafts.append(own(drafter, *arguments)) or drafts[-1]
        complete(core, Request("one", list(range(3, 40)), SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)))
        return torch.cat(drafts).tolist()

    with gpu_loop(gpu, new, **options) as core:
        expected = proposed(core)
    with gpu_loop(gpu, old, **options) as core:
        assert proposed(core) != expected
        from_disk(core, new)
        assert proposed(core) == expected
