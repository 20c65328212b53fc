"""Each rank's cut of the weights, and the sizes that are refused."""

import shutil
from importlib.resources import files

import numpy as np
import pytest

from kt_service.checkpoint.cuts import WHOLE, Cut
from kt_service.checkpoint.formats import exact_values
from kt_service.checkpoint.shards import Shard
from kt_service.checkpoint.weights import open_checkpoint
from kt_service.common.errors import StartError
from tests.runner.kernels.stacks import random_stack
from tests.support.checkpoints import change_config, write_random_checkpoint
from tests.support.reference import BLOCK_ENCODINGS, ENCODINGS, OTHER_INT4, UINT4
from tests.support.releases import write_release


def shaped(name, folder, **changes):
    shutil.copy(files("kt_service.bench") / f"shapes/{name}.json", folder / "config.json")
    return open_checkpoint(change_config(folder, **changes), "dummy")


@pytest.mark.parametrize(
    ("name", "size", "cause", "sizes"),
    [
        ("qwen3-30b", 3, "the 32 attention heads do not divide among 3 ranks", "1, 2, 4, 8, 16, 32"),
        ("gpt-oss-120b", 6, "the 64 attention heads", "1, 2, 4, 8, 16, 32"),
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


@pytest.mark.parametrize("encoding", [*ENCODINGS, *OTHER_INT4, *UINT4, *BLOCK_ENCODINGS], ids=str)
def test_a_cut_keeps_every_value_even_inside_a_group(encoding):
    (matrix,), values = random_stack(384, [(encoding, 80)])
    for rows, columns in (
        (slice(16, 48), slice(128, 256)),
        (slice(64, 96), slice(80, 272)),
        (slice(0, 9), slice(320, 448)),
    ):
        cut = Cut((slice(32, 48), rows), columns)
        kept, (left, right) = exact_values(cut.of_matrix(matrix)), cut.margins(matrix.encoding, 384)
        np.testing.assert_allclose(kept[:, left : kept.shape[1] - right], cut.of(values.numpy()), rtol=1e-6)
        assert max(left, right) < 128 and (columns.start % 128 or left == right == 0)


def test_an_mlp_with_too_few_groups_is_cut_inside_them(tmp_path):
    name, checkpoint = (
        "model.layers.5.mlp.shared_experts.down_proj.weight",
        shaped("deepseek-v3", tmp_path, num_hidden_layers=6),
    )
    assert [Shard(checkpoint, 1, size).cut(name).columns for size in (16, 32)] == [slice(128, 256), slice(64, 128)]
