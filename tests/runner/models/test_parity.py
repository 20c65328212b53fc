import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from tests.support.checkpoints import FAMILIES, write_random_checkpoint
from tests.support.loops import running_loop
from tests.support.parity import (
    RANDOM_BOUND,
    REAL_BOUND,
    assert_parity,
    check_family,
    every_runner,
    make_reference,
    random_texts,
)
from tests.support.parity_texts import TEXTS


@pytest.fixture(scope="module", params=FAMILIES)
def random_model(request, tmp_path_factory):
    folder = write_random_checkpoint(tmp_path_factory.mktemp(request.param), request.param)
    return folder, make_reference(folder, random_texts())


@pytest.mark.long
@pytest.mark.real_model
def test_the_real_model(real_model):
    reference = make_reference(real_model, AutoTokenizer.from_pretrained(real_model)(TEXTS).input_ids)
    assert len(reference.exact) >= 1000
    with running_loop(real_model, chunked_prefill_size=200) as loop:
        assert_parity(loop, reference, REAL_BOUND)


@pytest.mark.real_model
def test_the_real_model_on_short_texts(real_model):
    """The BF16 reference takes minutes for all the texts on a CPU without BF16 instructions."""
    shortest = sorted(AutoTokenizer.from_pretrained(real_model)(TEXTS).input_ids, key=len)
    texts = [text[:length] for text, length in zip(shortest, (12, 20, 28), strict=False)]
    reference = make_reference(real_model, texts)
    with running_loop(real_model, chunked_prefill_size=40) as loop:
        assert_parity(loop, reference, REAL_BOUND, ["prefill batched", "decode batched"])


@every_runner
def test_a_random_model(random_model, runner):
    check_family(*random_model, runner)


def test_routing_weights_that_are_not_renormalised(tmp_path):
    folder = write_random_checkpoint(tmp_path, "qwen3_moe", norm_topk_prob=False, num_experts_per_tok=2)
    with running_loop(folder) as loop:
        assert make_reference(folder, random_texts()).ratio(loop, "prefill batched") <= RANDOM_BOUND


def zero_one_expert(tensors):
    if (stacked := tensors.get("model.layers.1.block_sparse_moe.output_linear.weight")) is not None:
        stacked[3] = 0
    else:
        tensors["model.layers.1.mlp.experts.3.down_proj.weight"].zero_()


def swap_gate_and_up_of_one_expert(tensors):
    if (stacked := tensors.get("model.layers.1.block_sparse_moe.input_linear.weight")) is not None:
        stacked[3] = torch.cat(stacked[3].chunk(2)[::-1])
    else:
        gate, up = (tensors[f"model.layers.1.mlp.experts.3.{part}_proj.weight"] for part in ("gate", "up"))
        gate[:], up[:] = up.clone(), gate.clone()


@pytest.mark.parametrize("plant", [zero_one_expert, swap_gate_and_up_of_one_expert])
def test_a_planted_fault_fails(random_model, tmp_path, plant):
    folder, reference = random_model
    faulty = shutil.copytree(folder, tmp_path / "faulty")
    files = {path: {n: t.clone() for n, t in load_file(path).items()} for path in faulty.glob("*.safetensors")}
    plant({name: tensor for tensors in files.values() for name, tensor in tensors.items()})
    for path, tensors in files.items():
        save_file(tensors, path)
    with running_loop(faulty) as loop:
        for mode in ("prefill batched", "decode batched"):
            assert reference.ratio(loop, mode) > 2 * RANDOM_BOUND
