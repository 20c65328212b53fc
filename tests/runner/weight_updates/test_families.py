"""After an update, a model computes bit for bit what one that started on those weights does."""

import re
from functools import partial

import pytest
import torch

from kt_service.checkpoint.converter import Converter
from kt_service.checkpoint.tensor_files import read_headers, weight_files
from kt_service.checkpoint.weights import open_stored
from kt_service.common.errors import RequestError, StartError
from kt_service.runner.weight_updates.names import WeightNames
from tests.runner.models.grouped_query import write_model
from tests.runner.models.ngrams import is_table, without_table
from tests.runner.weight_updates.training import from_disk, in_calls, scores, trained, training
from tests.support.checkpoints import read_weights, write_random_checkpoint
from tests.support.gguf_models import convert
from tests.support.gguf_originals import write_original
from tests.support.loops import await_change, running_loop
from tests.support.parity import interpreted_kernels, our_logprobs, random_texts
from tests.support.peft_adapters import MODELS, Model, base_model
from tests.support.releases import QWEN_SIZES, write_release
from tests.support.simulated_gpu import every_gpu, gpu_loop

OTHERS = ("gpt_oss", "grok-1", "xverse", "deepseek")  # that PEFT's tests lack
WRITERS = MODELS | {name: lambda root, name=name: Model(*[write_model(root / "model", name)] * 2) for name in OTHERS}
QUICK = ("deepseek_v3, fp8", "gpt_oss, mxfp4")


def cases(names, quick):
    return [pytest.param(name, marks=[] if name in quick else [pytest.mark.long]) for name in names]


def fresh_scores(folder, score=scores, **options):
    with running_loop(folder, **options) as loop:
        return score(loop)


def read(loop, name, count):
    await_change(loop, answer := loop.weights.read(name, count))
    return torch.tensor(answer.result())


@pytest.mark.parametrize("name", cases(WRITERS, QUICK))
def test_every_family_takes_a_broadcast_in_parts_and_then_a_folder(tmp_path, name):
    old = WRITERS[name](tmp_path)
    new = trained(old.release, tmp_path / "new", lambda tensor: not is_table(tensor))
    with running_loop(old.release) as loop, training(loop) as send:
        before = scores(loop)
        for tensors in in_calls(without_table(read_weights(new))):
            send(tensors)
        assert torch.equal(scores(loop), fresh_scores(new))
        assert (scores(loop) - before).abs().mean() > 0.1

        from_disk(loop, old.release)
        assert torch.equal(scores(loop), before)
        for tensor, values in without_table(read_weights(old.twin)).items():
            if re.search(r"(layers|blocks)\.1\.", tensor) and not re.search(r"experts\.[1-9]", tensor):
                tensor = f"language_model.{tensor}" if "k25" in name else tensor
                count = 2 if values.ndim > 2 else 170
                torch.testing.assert_close(read(loop, tensor, count), values[:count].float(), rtol=1e-6, atol=0)


@pytest.mark.long
@pytest.mark.parametrize("name", ["granitemoe", "mixtral"])
def test_the_parameters_of_a_transformers_model_fill_a_dummy_one(tmp_path, name):
    folder = MODELS[name](tmp_path).release
    parameters = {name: tensor.detach() for name, tensor in base_model(folder).named_parameters()}
    assert parameters.keys() != read_weights(folder).keys()
    with running_loop(folder, load_format="dummy") as loop, training(loop) as send:
        send(parameters)  # in FP32
        assert torch.equal(scores(loop), fresh_scores(folder))


@pytest.mark.long
def test_bf16_enters_a_quantised_arena_only_if_the_flag_asked_for_that(tmp_path):
    old = write_random_checkpoint(tmp_path / "old", "qwen3_moe", **QWEN_SIZES)
    new, is_expert = trained(old, tmp_path / "new"), lambda name: ".experts." in name
    write_release(old, tmp_path / "int8", "int8", is_expert)
    with running_loop(tmp_path / "int8") as loop, training(loop) as send:
        before = scores(loop)
        for update in (partial(from_disk, loop, new), partial(send, read_weights(new))):
            with pytest.raises(RequestError, match=r"is bf16, but the served experts are int8.*--expert-format int8"):
                update()
        assert torch.equal(scores(loop), before)

    with running_loop(old, expert_format="int8") as loop, training(loop) as send:
        before = scores(loop)
        send(read_weights(new))
        after = scores(loop)
        assert torch.equal(after, fresh_scores(new, expert_format="int8"))
        from_disk(loop, old)
        assert torch.equal(scores(loop), before)
        Converter(new, tmp_path / "converted", "int8").run(1, lambda *_: None, lambda _: None)
        from_disk(loop, tmp_path / "converted")
        assert torch.equal(scores(loop), after)


@pytest.mark.long
def test_int4_takes_bf16_only_where_it_would_make_the_served_format(tmp_path):
    """It makes q4_k of gate's rows of 128, and q4_1 of down's of 96."""
    original = write_original(tmp_path / "original", "qwen3_moe")
    path = convert(original, lambda name: "Q4_1" if "_exps" in name else "BF16").write(tmp_path / "model.gguf")
    with running_loop(path, expert_format="int4") as loop, training(loop) as send:
        before, weights = scores(loop), read_weights(original)
        for update in (partial(from_disk, loop, original), partial(send, weights)):
            with pytest.raises(RequestError, match=r"is bf16, but the served experts are q4_1; give them so$"):
                update()
        assert torch.equal(scores(loop), before)
        send({name: weight for name, weight in weights.items() if "down_proj" in name})
        assert 0 < (scores(loop) - before).abs().median() < 0.5


def test_gptqs_tensors_are_refused_with_the_way_that_works(tmp_path):
    original = write_random_checkpoint(tmp_path / "original", "qwen3_moe", **QWEN_SIZES)
    write_release(original, release := tmp_path / "release", "gptq")
    with pytest.raises(StartError, match=r"qweight .*GPTQ or AWQ.*update from disk"):
        WeightNames(open_stored(release).family).match(read_headers(weight_files(release)))


@every_gpu
@pytest.mark.parametrize("name", cases(["qwen3_moe", "qwen3_5", "deepseek_v3, fp8"], quick=["qwen3_moe"]))
def test_recorded_graphs_and_resident_experts_follow_an_update(gpu, tmp_path, name, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    interpreted = name != "qwen3_moe"  # the quick stand-in replays only plain attention
    texts = random_texts([2 if interpreted and gpu != "cuda" else 7] * 4)
    old = MODELS[name](tmp_path).release
    new = trained(old, tmp_path / "new")
    decode = partial(our_logprobs, texts=texts, mode="decode batched")
    expected = {folder: fresh_scores(folder, decode) for folder in (old, new)}
    assert (expected[old] - expected[new]).abs().mean() > 1
    options = {"kt_num_gpu_experts": 4, "max_running_requests": 4, "max_loras_per_batch": 0}
    with gpu_loop(gpu, old, interpreted, **options) as loop, training(loop) as send:

        def check(folder):
            replays = loop.runner.graphs.replays
            assert (decode(loop) - expected[folder]).abs().quantile(0.75) < 0.1  # rounding may tip a routing over
            assert loop.runner.graphs.replays > replays and loop.runner.executors.resident.slots

        check(old)
        for tensors in in_calls(read_weights(new)):
            send(tensors)
        check(new)
        from_disk(loop, old)
        check(old)


@pytest.mark.long
def test_the_triton_back_end_holds_after_an_update_what_it_would_load(tmp_path):
    old = MODELS["deepseek_v4, mxfp4"](tmp_path).release
    new = trained(old, tmp_path / "new")
    score = partial(our_logprobs, texts=random_texts([6]), mode="prefill alone")
    options = {"max_total_tokens": 1024, "max_running_requests": 2}
    with interpreted_kernels(), running_loop(old, **options) as loop:
        from_disk(loop, new)
        assert torch.equal(score(loop), fresh_scores(new, score, **options))
