"""Each rank's cut of the weights, and the sizes that are refused."""

import shutil
from importlib.resources import files

import numpy as np
import pytest

from kt_service.checkpoint.cuts import WHOLE
from kt_service.checkpoint.formats import exact_values
from kt_service.checkpoint.shards import Shard
from kt_service.checkpoint.weights import open_checkpoint
from kt_service.common.errors import StartError
from tests.support.checkpoints import change_config, write_random_checkpoint
from tests.support.releases import write_release


def shaped(name, folder, **changes):
    shutil.copy(files("kt_service.bench") / f"shapes/{name}.json", folder / "config.json")
    return open_checkpoint(change_config(folder, **changes), "dummy")


@pytest.mark.parametrize(
    ("name", "size", "cause", "sizes"),
    [
        ("qwen3-30b", 3, "the 32 attention heads do not divide among 3 ranks", "1, 2, 4, 8, 16, 32"),
        ("gpt-oss-120b", 6, "the 64 attention heads", "1, 2, 4, 8, 16, 32"),
        ("deepseek-v3", 32, "down_proj.weight has 2048 columns, and each rank needs a block of 128", "1, 2, 4, 8, 16"),
        ("deepseek-v4-flash", 16, "the 8 groups of heads", "1, 2, 4, 8"),
        ("qwen3.5-35b", 32, "the 16 attention heads", "1, 2, 4, 8, 16"),
    ],
)
def test_a_size_that_cannot_work_is_refused_with_those_that_can(name, size, cause, sizes, tmp_path):
    with pytest.raises(StartError, match=f"--tp-size {size} cannot work: .*{cause}.*; use one of {sizes}$"):
        Shard(shaped(name, tmp_path), size - 1, size)


def test_kv_heads_that_neither_divide_nor_repeat_are_refused(tmp_path):
    with pytest.raises(StartError, match="the 4 KV heads do not divide among 6 ranks"):
        Shard(shaped("qwen3-30b", tmp_path, num_attention_heads=24), 0, 6)


def test_too_few_kv_heads_are_repeated(tmp_path):
    shards = [Shard(shaped("qwen3-30b", tmp_path), rank, 8) for rank in range(8)]
    rows = [shard.cut("model.layers.5.self_attn.v_proj.weight").of(np.arange(512)) for shard in shards]
    assert [(part[0], len(part)) for part in rows] == [(rank // 2 * 128, 128) for rank in range(8)]
    assert {(shard.config.num_heads, shard.config.num_kv_heads) for shard in shards} == {(4, 1)}


@pytest.mark.parametrize("layout", ["block fp8", "channel fp8"])
def test_cuts_keep_every_fp8_value_and_scale(layout, tmp_path):
    sizes = {"num_attention_heads": 4, "head_dim": 64, "hidden_size": 192}
    write_release(write_random_checkpoint(tmp_path / "bf16", "qwen3_moe", **sizes), tmp_path / "fp8", layout)
    checkpoint = open_checkpoint(tmp_path / "fp8", "auto")
    for part, axis in {"q": 0, "k": 0, "o": 1}.items():
        whole = checkpoint.read_matrix(name := f"model.layers.1.self_attn.{part}_proj.weight")
        halves = [exact_values(Shard(checkpoint, rank, 2).cut(name).of_matrix(whole)) for rank in range(2)]
        assert whole.encoding.format.startswith("fp8") and halves[0].shape == halves[1].shape
        assert (np.concatenate(halves, axis) == exact_values(whole)).all()
    assert Shard(checkpoint, 1, 2).cut("model.layers.1.mlp.gate.weight") == WHOLE
    if layout == "block fp8":
        with pytest.raises(
            StartError, match=r"o_proj.weight would be cut at column 64, inside a block of 128; .* 1, 2$"
        ):
            Shard(checkpoint, 0, 4)
