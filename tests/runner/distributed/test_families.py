"""Two ranks against the reference and against one on the CPU, for each family, without an adapter and with one."""

from contextlib import ExitStack

import pytest

from kt_service.common.records import Request, SamplingParams
from kt_service.runner.worker import start
from tests.runner.distributed.groups import follow_interpreted
from tests.runner.distributed.models import DIVISIBLE, base_reference, without_close_choices, write_adapter
from tests.support.loops import complete, load, running_loop
from tests.support.parity import ON_GPU, RANDOM_BOUND, check_interpreted, make_reference, random_texts

TEXTS = {"prefill batched": random_texts((17, 140)), "decode batched": random_texts([12] * 9)}
NEAR_TIE = 0.1  # between two log-probabilities
CASES = [pytest.param(name, {}, id=name, marks=[pytest.mark.long] * (name != "qwen3_moe")) for name in DIVISIBLE]
TRITON = ON_GPU | {"gpu_kernels": "triton", "kt_gpu_prefill_token_threshold": 0, "gpu_pull_share": 0}
CASES += [
    pytest.param(
        n, TRITON | {"disable_cuda_graph": True, "skip_server_warmup": True}, id=f"{n}, cuda", marks=pytest.mark.gpu
    )
    for n in DIVISIBLE
]


def answers(loop, adapter):
    scoring = {"prompt_logprobs_from": 1, "logprobs": True, "top_logprobs": 20}
    params = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True, **scoring)
    return complete(loop, *(Request(str(n), text, params, adapter) for n, text in enumerate(random_texts((9, 30)))))


def assert_alike(one, two):
    for ours, theirs in zip(one.prompt_alternatives, two.prompt_alternatives, strict=True):
        assert ours[0][1] - dict(ours)[theirs[0][0]] < NEAR_TIE
        assert len(dict(ours).keys() & dict(theirs).keys()) >= 18
    assert len(one.prompt_alternatives) >= 8 and len(one.token_ids) == len(two.token_ids) == 8
    for scores, ours, theirs in zip(one.alternatives, one.token_ids, two.token_ids, strict=True):
        if ours != theirs:  # the outputs may part only at a near tie
            assert dict(scores)[ours] - dict(scores)[theirs] < NEAR_TIE
            break


@pytest.mark.parametrize(("name", "runner"), CASES)
def test_two_ranks_against_one(name, runner, tmp_path):
    model = without_close_choices(DIVISIBLE[name](tmp_path))
    references = {None: base_reference(name, model), "tuned": write_adapter(name, model, tmp_path / "adapter")}
    options, two_ranks = {"chunked_prefill_size": 100, "max_total_tokens": 1024}, runner | {"tp_size": 2}
    with ExitStack() as stack:
        loops = [stack.enter_context(running_loop(model.release, **options | ranks)) for ranks in ({}, two_ranks)]
        assert any(path.startswith("2 ranks over") for path in loops[1].info.paths)
        for loop in loops:
            load(loop, "tuned", tmp_path / "adapter")
        for adapter, (folder, load_reference) in references.items():
            for mode, texts in TEXTS.items():
                reference = make_reference(folder, texts, load_reference)
                assert max(reference.ratio(loop, mode, adapter) for loop in loops) <= RANDOM_BOUND
            for one, two in zip(*(answers(loop, adapter) for loop in loops), strict=True):
                assert_alike(one, two)


@pytest.mark.long
@pytest.mark.parametrize("name", ["qwen3_5", "deepseek_v3, fp8", "deepseek_v4, mxfp4"])
def test_a_ranks_shapes_on_interpreted_triton_kernels(name, tmp_path, monkeypatch):
    model = without_close_choices(DIVISIBLE[name](tmp_path))
    monkeypatch.setattr(start, "follow", follow_interpreted)
    check_interpreted(model.release, make_reference(model.twin, random_texts((3, 3, 3))), tp_size=2)
