"""A start loads the MTP head where it can, and otherwise says why n-gram lookup drafts."""

import logging
from unittest.mock import patch

import pytest
import torch

from kt_service.common.errors import StartError
from kt_service.common.records import Request, SamplingParams
from kt_service.runner.worker.drafting.lookup import LookupDrafter
from kt_service.runner.worker.drafting.mtp import MtpDrafter
from tests.runner.models.heads import FAMILIES, write_with_head
from tests.runner.plan.plans import budget, pretend_ram
from tests.support.checkpoints import read_weights, replace_weights, write_random_checkpoint
from tests.support.gguf_originals import write_original
from tests.support.loops import complete, running_loop
from tests.support.simulated_gpu import every_gpu, gpu_loop

DRAFTING = {"speculative_algorithm": "auto", "speculative_num_draft_tokens": 2}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_with_head(tmp_path_factory.mktemp("model"))


def drafts_of(core, prompt=tuple(range(3, 40))):
    """What the drafter proposes, and its logits, in a short greedy answer."""
    head, logits = core.runner.weights.head.layers, []
    own = head.head

    def noting(*hidden):
        state, ours = own(*hidden)
        logits.append(ours.clone())
        return state, ours

    with patch.object(head, "head", noting):
        complete(core, Request("one", list(prompt), SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)))
    return torch.cat(logits)


def line_of(core):
    [line] = (path for path in core.info.paths if "drafts" in path.split(",")[0])
    return line


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("family", [pytest.param(it, marks=[pytest.mark.long] * (it != "glm4_moe")) for it in FAMILIES])
def test_a_models_head_drafts_unasked_as_the_plan_said(tmp_path, family, caplog):
    folder = write_with_head(tmp_path, family)
    with running_loop(folder, **DRAFTING) as core:
        assert isinstance(core.runner.drafter, MtpDrafter) and core.runner.plan.cache.drafts == 2
        assert drafts_of(core).isfinite().all()
        planned = budget(folder, device="cpu", disable_radix_cache=True, **DRAFTING)
        assert line_of(core) == planned.drafts.line and "from the MTP head" in line_of(core)
        assert (planned.costs.page_bytes, planned.costs.row_bytes) == (
            core.runner._costs.page_bytes,
            core.runner._costs.row_bytes,
        )
    assert not warnings_in(caplog)


@every_gpu
@pytest.mark.parametrize("where", ["on the GPU", pytest.param("in RAM", marks=pytest.mark.long)])
def test_in_graphs_the_heads_experts_lie_on_the_gpu_or_else_in_ram(gpu, folder, where, monkeypatch):
    if where == "in RAM":
        monkeypatch.setattr("kt_service.runner.worker.draft_plan.GPU_SHARE", 0)
    options = {"max_running_requests": 2, "max_loras_per_batch": 0, "skip_server_warmup": True}
    with gpu_loop(gpu, folder, **DRAFTING | options) as core:
        request = Request("one", list(range(3, 40)), SamplingParams(temperature=0, max_tokens=6, ignore_eos=True))
        assert len(complete(core, request)[0].token_ids) == 6 and core.runner.graphs.replays
        assert line_of(core).endswith(where)


@pytest.mark.long
@pytest.mark.parametrize(
    ("options", "format"),
    [({"expert_format": "int8"}, "int8"), ({"load_format": "dummy", "expert_format": "q8_0"}, "q8_0")],
)
def test_its_experts_take_the_format_that_the_models_do(tmp_path, options, format):
    with running_loop(write_with_head(tmp_path, "glm4_moe"), **DRAFTING | options) as core:
        assert core.runner.weights.head.experts.encoding.format == format and drafts_of(core).isfinite().all()


@pytest.mark.long
def test_a_model_that_fits_only_with_the_smaller_recurrent_states_starts_without_drafts(folder, caplog, monkeypatch):
    pretend_ram(monkeypatch, 32 << 20)
    options = {"chunked_prefill_size": 64, "max_loras_per_batch": 0}
    with (
        pytest.raises(StartError, match="lower it to") as caught,
        running_loop(folder, max_total_tokens=10**7, **options),
    ):
        pass
    most = int(str(caught.value).rpartition(" ")[2])
    with running_loop(folder, max_total_tokens=most, speculative_algorithm="auto", **options) as core:
        assert line_of(core) == "no drafts, since they would leave too little memory for the context"
        assert warnings_in(caplog) == [line_of(core)] and core.runner.plan.cache.tokens == most


def without_a_tensor(folder, name="mtp.layers.0.mlp.experts.1.up_proj.weight"):
    replace_weights(write_with_head(folder), {k: v for k, v in read_weights(folder).items() if k != name})
    return folder


def with_a_nan(folder, name="mtp.layers.0.mlp.experts.1.up_proj.weight"):
    weights = read_weights(write_with_head(folder))
    replace_weights(folder, weights | {name: weights[name] * torch.nan})
    return folder


def headless(folder):
    return write_random_checkpoint(folder, "granitemoe")


WITHOUT_HEAD = {  # the model, the options, the reason, and whether that is worth a warning
    "asked for": (headless, {"speculative_algorithm": "EAGLE"}, "the model has no MTP head", True),
    "absent": (headless, {}, "the model has no MTP head", False),
    "unwanted": (write_with_head, {"speculative_algorithm": "NGRAM"}, None, False),
    "two ranks": (lambda folder: write_original(folder, "glm4_moe"), {"tp_size": 2}, "only with one rank", False),
    "mistyped": (write_with_head, {"speculative_draft_model_path": "/no/head"}, "/no/head holds no MTP head", True),
    "partial": (without_a_tensor, {}, "lacks mtp.layers.0.mlp.experts.1.up_proj.weight", True),
    "damaged": (with_a_nan, {}, "mtp.layers.0.mlp.experts.1.up_proj.weight", True),
}


@pytest.mark.parametrize(
    "case", [pytest.param(it, marks=[pytest.mark.long] * (it != "asked for")) for it in WITHOUT_HEAD]
)
def test_otherwise_lookup_drafts_and_the_start_says_why(tmp_path, caplog, case):
    write, options, reason, warns = WITHOUT_HEAD[case]
    with running_loop(write(tmp_path), **DRAFTING | options) as core:
        start, _, since = line_of(core).partition(", since ")
        is_fixed = (DRAFTING | options)["speculative_algorithm"] in ("auto", "NGRAM")
        count = "2 drafts a step" if is_fixed else "up to 2 drafts a step (tuned while serving)"
        assert isinstance(core.runner.drafter, LookupDrafter) and start == f"{count} by n-gram lookup"
        assert core.runner.depths(1) == ([2] if is_fixed else [1, 2])
        assert reason in since if reason else not since
        assert warnings_in(caplog) == [line_of(core)] * warns
        assert complete(core, Request("one", [5, 6, 5, 6, 5], SamplingParams(max_tokens=4, ignore_eos=True)))[
            0
        ].token_ids
