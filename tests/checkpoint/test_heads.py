"""Which checkpoints have an MTP head, and its tensors against those of real releases."""

import csv
import gzip
import json
from pathlib import Path

import pytest

from kt_service.bench.shaped import SHAPES, shaped
from kt_service.checkpoint.families import FAMILIES, read_config
from kt_service.checkpoint.heads import random_head, stored_head
from kt_service.checkpoint.release import read_release
from kt_service.checkpoint.tensor_files import StoredTensor
from kt_service.checkpoint.weights import open_checkpoint
from kt_service.common.errors import StartError
from kt_service.common.settings import Settings
from tests.runner.models.heads import write_with_head
from tests.support.checkpoints import read_weights, replace_weights, write_random_checkpoint
from tests.text.families import PUBLISHED_FOLDER

CONFIGS = PUBLISHED_FOLDER / "configs"
needs_published = pytest.mark.skipif(not CONFIGS.exists(), reason="needs the published configs and tensor lists")


def head_in(folder):
    return stored_head(open_checkpoint(folder, "auto").family, folder)


def family_of(folder):
    config = read_config(folder)
    return FAMILIES[config.model_type](config)


def listed(tensors):
    """From each one's type and shape."""
    return {name: StoredTensor(name, Path(), dtype, tuple(shape), 0, 0) for name, (dtype, shape) in tensors.items()}


@pytest.mark.parametrize(("family", "prefix"), [("qwen3_5_moe", "mtp."), ("deepseek_v3", "model.layers.3.")])
def test_the_tensors_decide_and_the_model_opens_whatever_they_are(tmp_path, family, prefix):
    weights = read_weights(folder := write_with_head(tmp_path, family))
    head, model = head_in(folder), open_checkpoint(folder, "auto")
    assert all(name.startswith(prefix) for name in head.checkpoint.weights)
    assert not any(name.startswith(prefix) for name in model.weights)
    replace_weights(folder, weights | {name: None for name in weights if name.startswith(prefix) and ".6." in name})
    with pytest.raises(StartError, match=r"lacks .*experts\.6\.gate_proj"):
        head_in(folder)
    replace_weights(folder, weights | {name: None for name in weights if name.startswith(prefix)})
    assert model.config.mtp_layers == 1 and head_in(folder) is None


def test_a_family_without_heads_has_none(tmp_path):
    folder = write_random_checkpoint(tmp_path, "qwen3_moe", num_nextn_predict_layers=1)
    assert head_in(folder) is None and random_head(family_of(folder), read_release(folder), "bf16") is None


@pytest.mark.parametrize("shape", SHAPES)
def test_a_shape_has_a_random_head_if_its_release_has_one(shape):
    with shaped(Settings(model=None), shape, None) as settings:
        folder = Path(settings.model)
        head = random_head(family_of(folder), read_release(folder), "bf16")
    assert (head is None) == (shape in ("gpt-oss-120b", "qwen3-30b"))
    if head:
        config = head.checkpoint.config
        assert head.experts.read(0, config.num_experts - 1).down.shape == (config.hidden_size, config.expert_width)
        drafted = sum(map(len, head.checkpoint.family.draft_tokens()))
        assert drafted == (131_392 if shape.startswith("qwen") else config.vocab_size)


@needs_published
def test_flash_nexts_head_has_the_published_tensors():
    folder = PUBLISHED_FOLDER / "newer/Qwen3.8-Flash-Next"
    with (folder / "tensors-collapsed.tsv").open() as file:
        rows = [row for row in csv.reader(file, delimiter="\t") if row[0] in ("all", "full", "mtp")]
    shapes = {"mtp.layers.0." * (layers != "mtp") + name: json.loads(f"[{shape}]") for layers, name, shape, *_ in rows}
    head = stored_head(family_of(folder), folder, listed({name: ("BF16", shape) for name, shape in shapes.items()}))
    assert {tensor.name for tensor in head.experts.tensors} == shapes.keys()


@needs_published
@pytest.mark.long
def test_dspark_is_no_head_though_its_blocks_are_as_a_heads():
    folder = CONFIGS / "0xSero--DeepSeek-V4-Flash-0731-REAP"
    headers = json.loads(gzip.decompress((folder / "headers.json.gz").read_bytes())).values()
    stored = {name: (it["dtype"], it["shape"]) for file in headers for name, it in file.items() if name[:4] == "mtp."}
    assert stored_head(family_of(folder), folder, listed(stored)) is None
    assert random_head(family_of(folder), read_release(folder), "mxfp4") is None

    first = {name.replace("mtp.2.", "mtp.0."): it for name, it in stored.items() if name.startswith("mtp.2.")}
    for part in "eh":
        first[f"mtp.0.{part}norm.weight"] = "BF16", [4096]
        first[f"mtp.0.{part}_proj.weight"] = "F8_E4M3", [4096, 4096]
        first[f"mtp.0.{part}_proj.scale"] = "F8_E8M0", [32, 32]
    head = stored_head(family_of(folder), folder, listed(first))
    unread = first.keys() - {tensor.name for tensor in head.experts.tensors}
    assert {name.split(".")[2] for name in unread} == {"markov_head", "confidence_head"}
    assert head.experts.encoding.format == "mxfp4"


@needs_published
def test_the_published_configs_that_announce_a_head():
    announced = {
        "Qwen--Qwen3.5-35B-A3B": True, "nvidia--Qwen3.6-35B-A3B-NVFP4": True, "deepseek-ai--DeepSeek-V3": True,
        "deepseek-ai--DeepSeek-V4-Flash": True, "zai-org--GLM-4.5": True, "zai-org--GLM-4.7-Flash": True,
        "deepseek-ai--DeepSeek-V4-Flash-0731": False, "moonshotai--Kimi-K2.5": False, "MiniMaxAI--MiniMax-M2.5": False,
    }  # fmt: skip
    for name, expected in announced.items():
        assert bool(random_head(family_of(CONFIGS / name), read_release(CONFIGS / name), "bf16")) == expected, name
