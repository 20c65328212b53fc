"""GGUF models through the step loop and the sidecar, against the safetensors of the same values."""

from functools import partial

import numpy as np
import pytest
import torch

from kt_service.checkpoint.selection import open_experts
from kt_service.checkpoint.weights import open_checkpoint
from kt_service.common.errors import RequestError, StartError
from kt_service.common.settings import Settings
from kt_service.runner.offload.placement import Profile
from tests.runner.models.ngrams import without_table
from tests.runner.weight_updates.training import from_disk
from tests.support.checkpoints import read_weights
from tests.support.gguf_models import convert, mixed, write_gguf_model
from tests.support.gguf_originals import write_original
from tests.support.loops import await_change, load, running_loop
from tests.support.parity import ON_GPU, every_runner, our_logprobs, random_texts
from tests.support.peft_adapters import base_model, every_target, save_with_peft
from tests.support.releases import write_twin

TEXTS = {"prefill batched": random_texts((17, 140)), "decode batched": random_texts((9, 12, 14))}
# Of the median difference. Rounding the inputs to integers gives up to 0.09, and another model over 0.7.
TOLERANCE = 0.14
OF_256 = partial(mixed, turns=("Q4_K", "Q6_K", "Q2_K", "IQ4_XS", "Q3_K", "Q5_K", "IQ3_S", "IQ2_XS"))


def cases(names, quick=()):
    return [pytest.param(name, marks=[] if name in quick else [pytest.mark.long]) for name in names]


def scores(loop, adapter=None):
    return [our_logprobs(loop, texts, mode, adapter) for mode, texts in TEXTS.items()]


def fresh_scores(model, **options):
    with running_loop(model, **options) as loop:
        return scores(loop)


def distance(ours, theirs):
    """The median overlooks the few tokens whose choice of experts a rounding tips over."""
    print(medians := [(one - other).abs().median().item() for one, other in zip(ours, theirs, strict=True)])
    return max(medians)


def are_equal(ours, theirs):
    return all(map(torch.equal, ours, theirs))


@pytest.mark.parametrize("name", cases(["granitemoe", "deepseek_v3", "qwen3_5_moe", "gpt_oss", "deepseek_v4", "dbrx"]))
def test_mixed_types(tmp_path, name):
    path, twin = write_gguf_model(tmp_path, name, mixed)
    assert distance(fresh_scores(path), fresh_scores(twin)) < TOLERANCE


@pytest.mark.long
@every_runner
def test_the_usual_types_on_every_runner(tmp_path, runner):
    """One model in two types, since each further one costs a GPU many seconds of compiling."""
    path, twin = write_gguf_model(tmp_path, "deepseek_v3", lambda name: "Q6_K" if "down" in name else "Q4_K", wide=True)
    options = {"skip_server_warmup": True, "disable_cuda_graph": True, "max_total_tokens": 1024}
    assert distance(fresh_scores(path, **runner | options), fresh_scores(twin)) < TOLERANCE


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen3_next", "qwen4_exp", "gemma4", "glm4_moe_lite"])
def test_q8_0_in_graphs_on_a_gpu(tmp_path, name):
    path, twin = write_gguf_model(tmp_path, name)
    options = ON_GPU | {"kt_num_gpu_experts": 2, "cuda_graph_bs": (4,), "skip_server_warmup": True}
    ours = fresh_scores(path, max_total_tokens=1024, max_loras_per_batch=0, **options)
    assert distance(ours, fresh_scores(twin)) < TOLERANCE


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.long)])
@pytest.mark.parametrize(
    "name",
    cases(
        ["qwen3_5_moe", "qwen3_next", "qwen4_exp", "granitemoe", "deepseek_v3", "gemma4", "glm4_moe_lite"],
        quick=["qwen3_5_moe"],
    ),
)
def test_an_adapter_that_peft_made_for_the_original(tmp_path, name, ranks):
    path, twin = write_gguf_model(tmp_path, name, OF_256 if ranks > 1 else mixed, wide=ranks > 1)
    model = base_model(twin)
    save_with_peft(
        model, tmp_path / "adapter", gain=1 if name in ("gemma4", "qwen4_exp") else 0.5, **every_target(model)
    )
    results = []
    for source, options in (twin, {}), (path, {"tp_size": ranks}):
        with running_loop(source, **options) as loop:
            load(loop, "tuned", tmp_path / "adapter")
            results.append((scores(loop), scores(loop, "tuned")))
    (base, tuned), (our_base, our_tuned) = results
    assert distance(base, tuned) > 4 * TOLERANCE
    assert max(distance(our_base, base), distance(our_tuned, tuned)) < TOLERANCE


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "ranks"), [("qwen3_5_moe", 2), ("qwen3_next", 2), ("qwen4_exp", 1), ("deepseek_v3", 1), ("gemma4", 1)]
)
def test_an_update_from_another_gguf(tmp_path, name, ranks):
    (old, _), (new, twin) = (write_gguf_model(tmp_path, name, mixed, seed=seed) for seed in (0, 1))
    smaller, _ = write_gguf_model(tmp_path, name, "Q4_0", seed=1)
    expected = fresh_scores(new, tp_size=ranks)
    with running_loop(old, tp_size=ranks) as loop:
        before = scores(loop)
        with pytest.raises(RequestError, match="is q4_0, but the served"):
            from_disk(loop, smaller)
        assert are_equal(scores(loop), before)
        from_disk(loop, new)
        new.unlink()
        assert are_equal(scores(loop), expected) and distance(expected, before) > 4 * TOLERANCE

        # Weights read back under their published names, and as they were published.
        for tensor, values in without_table(read_weights(twin)).items():
            if ".layers.0." in tensor and ".experts." not in tensor:
                served = tensor.replace("model.layers", loop.runner.weights.checkpoint.family.layers)
                await_change(loop, answer := loop.weights.read(served, 70))
                torch.testing.assert_close(torch.tensor(answer.result()), values[:70], rtol=1e-6, atol=1e-6)


def test_a_ggufs_experts_serve_a_safetensors_model_of_the_same_weights_only(tmp_path):
    original = write_original(tmp_path / "original", "kimi_k2")
    conversion = convert(original, lambda name: mixed(name) if "_exps" in name else "BF16")
    conversion.others["tokenizer.ggml.pre"] = "gpt-2"  # which makes it DeepSeek-V3's type
    path, twin = conversion.write(tmp_path / "model.gguf"), write_twin(original, tmp_path / "twin", conversion.exact)
    with running_loop(original, kt_weight_path=str(path)) as loop:
        assert "q5_1" in loop.info.expert_kernels
        assert distance(scores(loop), fresh_scores(twin)) < TOLERANCE
    other, _ = write_gguf_model(tmp_path, "kimi_k2", seed=1)
    with pytest.raises(StartError, match=r"holds another model than .*: its routers differ"):
        open_experts(Settings(model=str(original), kt_weight_path=str(other)), original)


def test_a_routing_profile_follows_a_model_to_its_gguf(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    original = write_original(tmp_path / "original", "qwen3_5_moe")
    own, other = convert(original).write(tmp_path / "model.gguf"), write_gguf_model(tmp_path, "qwen3_5_moe", seed=1)[0]
    Profile.of(open_checkpoint(original, "auto")).save(rates := np.arange(14.0).reshape(2, 7))
    assert np.array_equal(Profile.of(open_checkpoint(own, "auto")).load((2, 7)), rates)
    assert Profile.of(open_checkpoint(other, "auto")).load((2, 7)) is None
