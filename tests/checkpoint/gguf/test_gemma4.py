"""What only Gemma 4's GGUFs have, and the header of the published Q4_K_M file."""

import math
import re
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

from kt_service.checkpoint.adapter.stored import open_adapter
from kt_service.checkpoint.converter import Converter
from kt_service.checkpoint.families import read_config
from kt_service.checkpoint.weights import open_checkpoint, open_stored
from kt_service.common.errors import RequestError, StartError
from tests.runner.models.test_gguf import TOLERANCE, distance, fresh_scores
from tests.support.adapters import random_lora
from tests.support.gguf_models import convert
from tests.support.gguf_originals import CONFIGS, write_original
from tests.support.releases import write_twin

PUBLISHED = Path(__file__).parents[3].parent / "shared/published/newer/Gemma-4-26B-A4B"


@pytest.fixture(scope="module")
def conversion(tmp_path_factory):
    return convert(write_original(tmp_path_factory.mktemp("original"), "gemma4"))


def with_divisors(conversion, divisors):
    tensors = {name: tensor for name, tensor in conversion.tensors.items() if name != "rope_freqs.weight"}
    return replace(
        conversion, tensors=tensors | ({"rope_freqs.weight": ("F32", np.float32(divisors))} if divisors else {})
    )


@pytest.mark.parametrize("rotated", [1, 13, 32])
def test_a_tensor_says_which_pairs_rotate(conversion, tmp_path, rotated):
    path = with_divisors(conversion, [1] * rotated + [1e30] * (32 - rotated)).write(tmp_path / "model.gguf")
    assert read_config(path).full_rope.still_pairs == 32 - rotated


@pytest.mark.parametrize(
    ("divisors", "message"),
    [
        ([], "must hold 32 numbers"),
        ([1] * 16, "must hold 32 numbers"),
        ([1] * 8 + [4] * 24, "scales RoPE's frequencies"),
        ([1e30] * 24 + [1] * 8, "scales RoPE's frequencies"),
    ],
)
def test_other_frequencies_are_refused(conversion, tmp_path, divisors, message):
    with pytest.raises(StartError, match=rf"model\.gguf: rope_freqs\.weight {message}"):
        read_config(with_divisors(conversion, divisors).write(tmp_path / "model.gguf"))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"expert_count": 0}, "holds a dense model"),
        ({"attention.shared_kv_layers": 1}, "shared_kv_layers = 1 is not supported"),
        ({"embedding_length_per_layer_input": 256}, "per_layer_input = 256 is not supported"),
        ({"rope.dimension_count_swa": 16}, "dimension_count_swa = 16 is not supported"),
        ({"attention.head_count_kv": [2, 1, 1]}, "head_count_kv must have a value for each of 2 layers"),
        ({"attention.head_count_kv": [2, 0]}, "num_key_value_heads must be a whole number"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(conversion, tmp_path, keys, message):
    with pytest.raises(StartError, match=message):
        read_config(replace(conversion, keys=conversion.keys | keys).write(tmp_path / "model.gguf"))


@pytest.mark.long
def test_nvfp4_has_the_experts_scales_in_its_factors(tmp_path):
    """They must count once, also in a converted folder, whose other weights no longer lie beside the experts."""
    original = write_original(tmp_path / "original", "gemma4", moe_intermediate_size=64)
    conversion, random = convert(original, "BF16", ("unmerged",)), np.random.default_rng(0)
    for layer in range(CONFIGS["gemma4"]["num_hidden_layers"]):
        name, blocks = f"blk.{layer}.ffn_down_exps", random.integers(0, 256, (7, 128, 36), np.uint8)
        blocks[..., :4] = random.integers(48, 64, (7, 128, 4))  # the scales of each 16
        factors = np.geomspace(0.005, 0.08, 7, dtype=np.float32)
        values = gguf.dequantize(blocks, gguf.GGMLQuantizationType.NVFP4) * factors[:, None, None]
        conversion.exact[f"model.layers.{layer}.experts.down_proj"] = torch.from_numpy(values)
        scales = factors * conversion.tensors[f"{name}.scale"][1]
        conversion.tensors |= {f"{name}.weight": ("NVFP4", blocks), f"{name}.scale": ("F32", scales)}
    path = conversion.write(tmp_path / "model.gguf")
    Converter(path, tmp_path / "converted", "auto").run(1, lambda _: None, lambda _: None)
    expected = fresh_scores(write_twin(original, tmp_path / "twin", conversion.exact))
    assert max(distance(fresh_scores(one), expected) for one in (path, tmp_path / "converted")) < TOLERANCE / 4

    checkpoint = open_checkpoint(path, "auto")
    assert open_adapter(random_lora(original, targets="experts.up").save(tmp_path / "up"), checkpoint).expert_rank
    with pytest.raises(RequestError, match="down_proj, which this model's conversion has multiplied"):
        open_adapter(random_lora(original, targets="experts.down").save(tmp_path / "down"), checkpoint)


def published_shape(name):
    """As llama.cpp creates them, with the rows first."""
    layer, stem = re.fullmatch(r"(?:blk\.(\d+)\.)?(.+?)(?:\.weight)?", name).groups()
    dim, kv_heads = (512, 2) if int(layer or 0) % 6 == 5 else (256, 8)
    return {
        "token_embd": (262144, 2816),
        "rope_freqs": (256,),
        "attn_q": (16 * dim, 2816),
        "attn_output": (2816, 16 * dim),
        **dict.fromkeys(("attn_k", "attn_v"), (kv_heads * dim, 2816)),
        **dict.fromkeys(("attn_q_norm", "attn_k_norm"), (dim,)),
        **dict.fromkeys(("ffn_gate", "ffn_up"), (2112, 2816)),
        "ffn_down": (2816, 2112),
        "ffn_gate_inp": (128, 2816),
        "ffn_gate_up_exps": (128, 1408, 2816),
        "ffn_down_exps": (128, 2816, 704),
        "ffn_down_exps.scale": (128,),
        "layer_output_scale": (1,),
    }.get(stem, (2816,))


def write_published_header(path):
    """Its tensors are holes, as in the plan of a file on the hub. The list of keys cuts its arrays short."""
    writer, text = gguf.GGUFWriter(path, "gemma4"), (PUBLISHED / "gguf-Q4_K_M.metadata.txt").read_text()
    for key, kind, value in re.findall(r"(gemma4\.\S+) (\S+) += (.+)", text):
        if kind.startswith("arr"):
            period = [item == "true" if "bool" in kind else int(item) for item in re.findall(r"\w+", value)[:6]]
            writer.add_array(key, period * 5)
        else:
            writer.add_float32(key, float(value)) if kind == "f32" else writer.add_uint32(key, int(value))
    size = 0
    for name in (PUBLISHED / "gguf-Q4_K_M.tensor-names.txt").read_text().split():
        shape = published_shape(name)
        kind = "F32" if len(shape) == 1 or "gate_inp" in name else "Q5_0" if shape[-1] % 256 else "Q4_K"
        weights, block_bytes = gguf.GGML_QUANT_SIZES[kind := gguf.GGMLQuantizationType[kind]]
        writer.add_tensor_info(name, shape, np.float32, own := math.prod(shape) // weights * block_bytes, kind)
        size += own + 32
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("r+b") as file:
        file.truncate(path.stat().st_size + size)
    return path


@pytest.mark.skipif(not PUBLISHED.exists(), reason="the published files are not here")
def test_the_published_file_has_the_published_config_and_every_name_is_used(tmp_path):
    model = open_stored(write_published_header(tmp_path / "model.gguf"))
    assert replace(model.family.config, eos_token_ids=(1,)) == read_config(PUBLISHED)
    assert len(model.experts.tensors) + 1 == 658  # with rope_freqs, the sum of the counts of its types
    assert {tuple(one.format for one in layer) for layer in model.experts.encoding.layers} == {("q4_k", "q4_k", "q5_0")}
