import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from kt_service.checkpoint.weights import open_checkpoint, open_stored
from kt_service.common.errors import StartError
from tests.support.checkpoints import FAMILIES, change_config, read_weights, replace_weights, write_random_checkpoint

EMBEDDING = "model.embed_tokens.weight"


def same(array: np.ndarray, tensor: torch.Tensor) -> bool:
    is_plain_bf16 = array.dtype == bfloat16 and array.flags.c_contiguous
    return is_plain_bf16 and np.array_equal(array.astype(np.float32), tensor.detach().bfloat16().float().numpy())


def expert_codes(folder, layer, expert):
    return [matrix.codes for matrix in open_stored(folder).experts.read(layer, expert)]


@pytest.fixture
def granite(tmp_path):
    return write_random_checkpoint(tmp_path / "a modèl", "granitemoe")


def change_tensors(folder, changes):
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({name: t.clone() for name, t in tensors.items() if t is not None}, folder / "model.safetensors")


def test_stacked_experts_are_gate_rows_then_up_rows(granite):
    stored = load_file(granite / "model.safetensors")
    gate, up, down = expert_codes(granite, 2, 4)
    assert same(np.concatenate((gate, up)), stored["model.layers.2.block_sparse_moe.input_linear.weight"][4])
    assert same(down, stored["model.layers.2.block_sparse_moe.output_linear.weight"][4])


def test_threads_read_split_experts_from_shards(tmp_path):
    folder = write_random_checkpoint(tmp_path, "qwen3_moe")
    stored = {name: t for path in folder.glob("*.safetensors") for name, t in load_file(path).items()}
    experts = open_stored(folder).experts
    places = [(layer, expert) for layer in range(3) for expert in range(7)] * 5
    with ThreadPoolExecutor(4) as pool:
        for (layer, expert), weights in zip(places, pool.map(lambda at: experts.read(*at), places), strict=True):
            for part, matrix in weights._asdict().items():
                assert same(matrix.codes, stored[f"model.layers.{layer}.mlp.experts.{expert}.{part}_proj.weight"])


def test_an_expert_out_of_range_is_not_read_from_the_next_tensor(granite):
    with pytest.raises(IndexError, match="no expert 7"):
        expert_codes(granite, 0, 7)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_saved_by_transformers_loads(tmp_path, family):
    published = write_random_checkpoint(tmp_path / "published", family)
    AutoModelForCausalLM.from_pretrained(published, dtype=torch.float32).save_pretrained(tmp_path / "saved")
    before, after = (expert_codes(tmp_path / name, 1, 3) for name in ("published", "saved"))
    assert all(map(np.array_equal, before, after))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_large_tensors_are_rounded_to_bf16_as_torch_does(tmp_path, dtype):
    folder = write_random_checkpoint(tmp_path, "granitemoe", vocab_size=20_001)
    table = torch.randn(20_001, 128, generator=torch.Generator().manual_seed(0)).to(dtype)
    change_tensors(folder, {EMBEDDING: table})
    assert same(open_checkpoint(folder, "auto").read(EMBEDDING), table)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.norm.weight": None}, "lacks model.norm.weight"),
        ({"model.norm.weight": torch.ones(64)}, r"model.norm.weight.*\[64\] where \[128\]"),
        ({"model.norm.weight": torch.ones(128, dtype=torch.int8)}, "model.norm.weight.* is I8"),
        ({"model.layers.0.self_attn.q_proj.bias": torch.ones(128)}, "holds model.layers.0.self_attn.q_proj.bias"),
    ],
)
def test_every_tensor_is_accounted_for(granite, changes, message):
    change_tensors(granite, changes)
    with pytest.raises(StartError, match=message):
        open_checkpoint(granite, "auto")


def test_redundant_tensors_are_skipped(granite):
    table = load_file(granite / "model.safetensors")[EMBEDDING].clone()
    unread = ("rotary_emb.inv_freq", "kv_scale", "q_scale", "k_proj.output_scale", "prob_output_scale")
    extra = {f"model.layers.0.self_attn.{name}": torch.ones(1) for name in (*unread, "o_proj.input_zero_point")}
    change_tensors(granite, {"lm_head.weight": table} | extra)
    assert same(open_checkpoint(granite, "auto").read(EMBEDDING), table)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "truncated: it has"),
        (lambda data: data[:100], "truncated or not a safetensors file"),
        (lambda data: b"", "truncated or not a safetensors file"),
        (lambda data: b"<html>Not found</html>", "truncated or not a safetensors file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
    ],
)
def test_a_damaged_file_is_named(granite, damage, message):
    path = granite / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(StartError, match=rf"model\.safetensors .*{message}"):
        open_checkpoint(granite, "auto")


def test_a_missing_shard_is_named(tmp_path):
    folder = write_random_checkpoint(tmp_path, "qwen3_moe")
    (folder / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(StartError, match="lacks model-00002-of-00002"):
        open_checkpoint(folder, "auto")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "has model-00001-of-00002.safetensors but no model.safetensors.index.json"),
        (b'{"weight_map": {', "index.json is not valid JSON"),
        (b'{"weight_map": {}}', "index.json has no weight_map"),
        (b"version https://git-lfs.github.com/spec/v1\n", "index.json is a Git LFS pointer"),
    ],
)
def test_a_missing_or_damaged_index_is_named(tmp_path, content, message):
    index = write_random_checkpoint(tmp_path, "qwen3_moe") / "model.safetensors.index.json"
    index.write_bytes(content) if content else index.unlink()
    with pytest.raises(StartError, match=message):
        open_checkpoint(tmp_path, "auto")


@pytest.mark.parametrize(
    ("family", "pattern", "named"),
    [
        ("qwen3_moe", "*", "config.json"),
        ("qwen3_moe", "*.safetensors", "model-00001-of-00002.safetensors"),
        ("granitemoe", "*.safetensors", "model.safetensors"),
    ],
)
def test_a_copy_of_the_hub_cache_with_dead_links_is_explained(tmp_path, family, pattern, named):
    for path in list(write_random_checkpoint(tmp_path, family).glob(pattern)):
        path.unlink()
        path.symlink_to("../../blobs/0123")
    with pytest.raises(StartError, match=rf"{named} is a link to \.\./\.\./blobs/0123, .*cp -rL"):
        open_checkpoint(tmp_path, "auto")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("pytorch_model-00001-of-00002.bin", r"only pickled weights \(pytorch_model-00001.*safetensors form"),
        ("consolidated.00.pt", "only pickled weights"),
        ("model.safetensors", "not a safetensors file"),
    ],
)
def test_weights_in_other_files_are_refused_and_never_unpickled(granite, name, message):
    class Marks:
        def __reduce__(self):
            return os.mkdir, (str(granite / "unpickled"),)

    (granite / "model.safetensors").unlink()
    (granite / name).write_bytes(pickle.dumps(Marks()))
    with pytest.raises(StartError, match=message):
        open_checkpoint(granite, "auto")
    assert not (granite / "unpickled").exists()


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("6.up_proj.weight", None, "lacks model.layers.2.mlp.experts.6.up_proj.weight"),
        ("6.down_proj.weight", torch.ones(64, 160), r"6.down_proj.weight in .* \[64, 160\] where \[160, 64\]"),
        ("7.up_proj.weight", torch.ones(64, 160), "holds model.layers.2.mlp.experts.7.up_proj.weight"),
    ],
)
def test_the_last_expert_is_accounted_for_from_the_headers_alone(tmp_path, monkeypatch, name, tensor, message):
    monkeypatch.delattr("kt_service.checkpoint.tensor_files._read_into")
    folder = write_random_checkpoint(tmp_path, "qwen3_moe")
    open_checkpoint(folder, "auto")
    replace_weights(folder, read_weights(folder) | {f"model.layers.2.mlp.experts.{name}": tensor})
    with pytest.raises(StartError, match=message):
        open_checkpoint(folder, "auto")


def test_dummy_weights_need_only_the_config_and_are_seeded_and_distinct(granite):
    (granite / "model.safetensors").unlink()
    with pytest.raises(StartError, match="--load-format dummy"):
        open_checkpoint(granite, "auto")
    change_config(granite, vocab_size=70_000)

    first, second = open_checkpoint(granite, "dummy"), open_checkpoint(granite, "dummy")
    assert np.array_equal(first.read(EMBEDDING), second.read(EMBEDDING))
    assert len({row.tobytes() for row in first.read(EMBEDDING)}) == 70_000


def test_reading_and_converting_import_no_torch(granite):
    code = (
        "import sys, kt_service.cli.convert as command\n"
        "sys.argv[1:] = sys.argv[1], sys.argv[1] + '.out', '--format=int8'; command.main()\n"
        "print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, granite], text=True).endswith("\nFalse\n")
