"""Qwen3.8-Flash-Next at its real sizes: the names and shapes of its releases, and the machine that serves it."""

import csv
import json
import math
import re
import shutil
import struct

import pytest

from kt_service.bench.shaped import SHAPES, shaped
from kt_service.checkpoint.families import read_config
from kt_service.checkpoint.weights import open_stored
from kt_service.common.errors import StartError
from kt_service.common.settings import Settings
from tests.runner.plan.plans import budget, pretend_ram, pretend_table_in_ram
from tests.support.gguf_files import KEYS, header_and_size
from tests.text.families import PUBLISHED_FOLDER

GIB, CONTEXT = 1 << 30, 131072
# What is free on a desktop with 96 GB and a 16 GB card, once its system, its display and CUDA have started.
RAM_GIB, CARD_GIB = 88, 14.5
PUBLISHED = PUBLISHED_FOLDER / "newer/Qwen3.8-Flash-Next"
LAYERS = {"all": range(48), "full": range(3, 48, 4), "linear": [n for n in range(48) if n % 4 != 3], "1": [1]}
LARGER_GATE_AND_UP, LARGER_DOWN = (2,), (2, 4, 30, 46, 47)  # the layers of UD-Q4_K_XL that have them
GGUF_KEYS = {
    "block_count": 48, "context_length": 262144, "embedding_length": 2560, "attention.head_count": 24,
    "attention.head_count_kv": 2, "attention.key_length": 256, "attention.layer_norm_rms_epsilon": 1e-6,
    "rope.freq_base": 1e7, "rope.dimension_count": 64, "expert_count": 512, "expert_used_count": 10,
    "ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.group_count": 16, "ssm.time_step_rank": 48,
    "ssm.inner_size": 6144, "hyper_connection.count": 4, "hyper_connection.low_rank": 320,
    "attention.indexer.head_count": 4, "attention.indexer.key_length": 128, "attention.indexer.top_k": 2048,
    "attention.compress_ratios": [0, 0, 0, 4] * 12, "ple.layers": [1], "ple.ngram_size": 3, "ple.heads_per_ngram": 8,
    "ple.conv_kernel": 4, "ple.eos_token_id": 248044,
}  # fmt: skip

needs_published = pytest.mark.skipif(not PUBLISHED.exists(), reason="needs the published tensor list")


def expert_types(layer):
    return (*["Q5_K" if layer in LARGER_GATE_AND_UP else "Q4_K"] * 2, "Q8_0" if layer in LARGER_DOWN else "Q5_1")


def listed_tensors():
    """Each with its layer, its name, its shape, and GGUF's name and type."""
    with (PUBLISHED / "tensors-collapsed.tsv").open() as file:
        for layers, name, shape, *in_gguf in list(csv.reader(file, delimiter="\t"))[1:]:
            for layer in LAYERS.get(layers, [None]):
                yield layer, name, tuple(map(int, shape.split(","))), *in_gguf


def write_holes(path, header, size):
    with path.open("wb") as file:
        file.write(header)
        file.truncate(len(header) + size)
    return path


def write_bf16_release(folder):
    header, size = {}, 0
    for layer, name, shape, gguf_name, _ in listed_tensors():
        root = "" if name.startswith(("lm_head", "mtp.")) else "model.language_model."
        name = f"{root}{name}" if layer is None else f"{root}layers.{layer}.{name}"
        dtype, item = ("I64", 8) if gguf_name.startswith("key:") else ("BF16", 2)
        for each in [name.replace("{0..127}", str(shard)) for shard in range(128 if "{" in name else 1)]:
            header[each] = {"dtype": dtype, "shape": shape, "data_offsets": [size, size + item * math.prod(shape)]}
            size += item * math.prod(shape)
    text = json.dumps(header).encode()
    shutil.copy(PUBLISHED / "config.json", folder)
    return write_holes(folder / "model.safetensors", struct.pack("<Q", len(text)) + text, size).parent


def write_4_bit_gguf(path):
    constants, tensors = json.loads((PUBLISHED / "ngram-hash-constants.json").read_text()), {}
    keys = {f"qwen4exp.{key}": value for key, value in GGUF_KEYS.items()} | {"general.architecture": "qwen4exp"}
    keys |= {key: value for key, value in KEYS.items() if key.startswith("tokenizer.")}
    for layer, name, shape, names, kind in listed_tensors():
        if names.startswith("key:"):
            values = constants[name.rpartition(".")[2]]
            keys[names.removeprefix("key:")] = struct.pack(f"<IIQ{len(values)}Q", 9, 10, len(values), *values)
            continue
        shapes, kinds = [tuple(size for size in shape if size > 1)], [kind.replace("?", "F32")] * 2
        if "shard" in name:
            shapes = [(128 * shape[0], shape[1])]
        elif "gate_up_proj" in name:
            shapes, kinds = [(512, 640, 2560)] * 2, expert_types(layer)
        elif "experts.down_proj" in name:
            kinds = expert_types(layer)[2:]
        elif "index_qk_proj" in name:
            shapes = [(512, 2560), (128, 2560)]
        for each, kind, shape in zip(re.findall(r"\w[^+]*", names), kinds, shapes, strict=False):
            tensors[each if layer is None else f"blk.{layer}.{each}"] = kind, shape
    assert len(tensors) == 1224
    return write_holes(path, *header_and_size(keys, tensors))


@pytest.fixture
def desktop(pretend_gpu, monkeypatch):
    pretend_ram(monkeypatch, RAM_GIB * GIB)
    pretend_table_in_ram(monkeypatch)
    pretend_gpu(CARD_GIB)


def assert_fits(planned):
    print(*({name: round(size / GIB, 2) for name, size in of(CONTEXT).items()} for of in (planned.ram, planned.gpu)))
    assert planned.plan.context_length == CONTEXT and planned.plan.cache.keeps_prefixes
    assert planned.plan.experts.prefill_tokens >= 4096 and planned.resident_bytes > 4 * GIB
    assert sum(planned.gpu(CONTEXT).values()) <= planned.free_gpu
    assert 71 * GIB < planned.ram(CONTEXT)["routed experts"] < sum(planned.ram(CONTEXT).values()) < 80 * GIB


def test_96_gb_and_a_16_gb_card_serve_the_4_bit_release_at_a_long_context(tmp_path, desktop, monkeypatch):
    shutil.copy(SHAPES["qwen3.8-flash-next"], tmp_path / "config.json")
    experts = "/".join(",".join(expert_types(layer)) for layer in range(48)).lower()
    options = {"load_format": "dummy", "expert_format": experts, "dense_format": "int8", "gpu_kernels": "triton"}
    assert_fits(budget(tmp_path, context_length=CONTEXT, **options))
    assert_fits(drafting := budget(tmp_path, context_length=CONTEXT, speculative_algorithm="auto", **options))
    assert drafting.drafts.head
    pretend_ram(monkeypatch, 64 * GIB)
    with pytest.raises(StartError, match="the routed experts need 7"):
        budget(tmp_path, context_length=CONTEXT, **options)


@needs_published
def test_so_do_they_from_the_ggufs_own_tensors_whose_table_takes_no_ram(tmp_path, desktop):
    path = write_4_bit_gguf(tmp_path / "model.gguf")
    assert path.stat().st_size > 100 * GIB > RAM_GIB * GIB
    assert_fits(budget(path, context_length=CONTEXT, gpu_kernels="triton", speculative_algorithm="auto"))


@needs_published
def test_every_published_tensor_is_used_or_skipped_with_its_shape(tmp_path):
    bf16, gguf = open_stored(write_bf16_release(tmp_path)), open_stored(write_4_bit_gguf(tmp_path / "model.gguf"))
    shutil.copy(SHAPES["qwen3.8-flash-next"], tmp_path / "config.json")
    assert bf16.family.config == read_config(tmp_path)
    differing = {key for key, value in vars(bf16.family.config).items() if value != getattr(gguf.family.config, key)}
    assert differing <= {"eos_token_ids", "norm_eps", "mtp_layers"}  # that GGUF has no MTP head
    assert gguf.family.config.norm_eps == pytest.approx(1e-6)


def test_the_shape_has_4_bit_experts_and_8_bit_dense_weights_unless_told():
    with shaped(Settings(model=None), "qwen3.8-flash-next", 4) as settings:
        assert (settings.expert_format, settings.dense_format) == ("int4", "int8")
    with shaped(Settings(model=None, expert_format="q4_k"), "qwen3.8-flash-next", 4) as settings:
        assert (settings.expert_format, settings.dense_format) == ("q4_k", "int8")
