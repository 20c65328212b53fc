"""The conversions against llama.cpp itself: its converter makes the files, and its logits judge ours."""

import re
import shutil

import numpy as np
import pytest

from kt_service.checkpoint.gguf.header import read_gguf
from tests.support import llama_reference
from tests.support.checkpoints import read_weights, replace_weights
from tests.support.gguf_models import convert
from tests.support.gguf_originals import CONFIGS, WITH_HEAD, write_original
from tests.support.llama_reference import token_logprobs, values_of
from tests.support.loops import running_loop
from tests.support.parity import our_logprobs, random_texts
from tests.support.releases import write_release, write_twin

pytestmark = pytest.mark.long

TEXTS = random_texts((200, 60))
# llama.cpp tells DeepSeek-V2-Lite by its 27 layers, and GLM-4.7-Flash's routing by its sizes unless the file names it.
CHANGES = {
    "deepseek_v2_lite": {"num_hidden_layers": 27, "first_k_dense_replace": 25, "intermediate_size": 32},
    "glm4_moe_lite": {"scoring_func": "sigmoid"},
}
SETTINGS = {"kimi_k2": {"yarn_beta_fast": 1}}  # it does not read this key of the file
GROK_NAMES = {  # of the one port that the converter reads
    r"model\.embed_tokens": "transformer.in_out_embed",
    r"model\.norm": "transformer.rms_norm",
    r"model\.layers": "transformer.decoder_layer",
    r"\.scale": ".weight",
    "pre_attn_norm": "rms_norm",
    "post_attn_norm": "rms_norm_1",
    "pre_moe_norm": "rms_norm_2",
    "post_moe_norm": "rms_norm_3",
    **{
        f"attn.{p}_proj": f"multi_head_attention.{n}"
        for p, n in zip("qkvo", ("query", "key", "value", "linear"), strict=True)
    },
    "moe_block.gate": "router",
    "moe_block.experts": "moe",
}


def write_source(root, name, wide, **changes):
    """The original, and the same model in a form that the converter takes."""
    original = source = write_original(root / "original", name, wide, **CHANGES.get(name, {}) | changes)
    if name == "deepseek_v4":
        exact = write_release(original, source := root / "source", "mxfp4, deepseek", lambda name: ".experts." in name)
        original = write_twin(original, root / "twin", exact)
    if name == "grok-1":
        weights = read_weights(source := shutil.copytree(original, root / "source"))
        for pattern, replacement in GROK_NAMES.items():
            weights = {re.sub(pattern, replacement, name): weight for name, weight in weights.items()}
        replace_weights(source, dict(sorted(weights.items())), shards=1)
    return original, source


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """By name: the original, and llama.cpp's BF16 file of it."""
    llama_reference.library()
    models, jobs = {}, []
    for name in CONFIGS:
        root = tmp_path_factory.mktemp(name)
        original, source = write_source(root, name, wide=True)
        models[name] = original, root / "model.gguf"
        jobs.append((source, root / "model.gguf", {"no_mtp": "linear_num_key_heads" in CONFIGS[name]}))
    llama_reference.convert_all(jobs)
    return models


def served_logprobs(model, texts, mode="prefill batched", **options):
    with running_loop(model, **options) as loop:
        return our_logprobs(loop, texts, mode)


@pytest.mark.parametrize("name", CONFIGS)
def test_the_tests_converter_writes_what_llama_cpps_does(converted, tmp_path, name):
    original, path = converted[name]
    assert_same_files(convert(original, "BF16").write(tmp_path / "ours.gguf"), path)


@pytest.fixture(scope="module")
def converted_heads(tmp_path_factory):
    """By name: the original, beside which lie llama.cpp's files of the model and of its head alone."""
    originals, jobs = {}, []
    for name, changes in WITH_HEAD.items():
        originals[name], source = write_source(root := tmp_path_factory.mktemp(name), name, False, **changes)
        jobs += [(source, root / "model.gguf", {}), (source, root / "head.gguf", {"mtp_only": True})]
    llama_reference.convert_all(jobs)
    return originals


@pytest.mark.parametrize("name", WITH_HEAD)
def test_the_tests_converter_writes_heads_as_llama_cpps_does(converted_heads, tmp_path, name):
    original = converted_heads[name]
    for file, layouts in ("model.gguf", ()), ("head.gguf", ("head",)):
        ours = convert(
            original, lambda tensor: "Q8_0" if name == "deepseek_v4" and "eh_" in tensor else "BF16", layouts
        )
        assert_same_files(ours.write(tmp_path / file), original.with_name(file))


def assert_same_files(our_path, their_path):
    ours, theirs = read_gguf(our_path), read_gguf(their_path)
    assert ours.tensors.keys() == theirs.tensors.keys()
    for tensor in ours.tensors.values():
        expected = values_of(theirs.tensors[tensor.name]).squeeze()
        np.testing.assert_allclose(values_of(tensor).squeeze(), expected, 1e-6, err_msg=tensor.name)
    keys = {key: value for key, value in ours.metadata.items() if not key.startswith("tokenizer.")}
    assert keys.items() <= theirs.metadata.items()


@pytest.mark.parametrize("name", CONFIGS)
def test_a_converted_model_computes_as_its_original_and_as_llama_cpp(converted, tmp_path, name):
    original, path = converted[name]
    original = original.with_name("source") if name == "deepseek_v4" else original  # its experts stay MXFP4
    quantised = llama_reference.quantize(path, tmp_path / "Q4_K_M.gguf", "Q4_K_M")
    expected, plain, small = (served_logprobs(model, TEXTS) for model in (original, path, quantised))
    logits = (llama_reference.logits(one, TEXTS, 256, **SETTINGS.get(name, {})) for one in (path, quantised))
    theirs, their_small = (token_logprobs(one, TEXTS) for one in logits)
    pairs = (plain, expected), (plain, theirs), (small, their_small), (small, expected)
    to_original, to_theirs, to_their_small, cost = ((one - other).abs().median().item() for one, other in pairs)
    print(
        f"{name}: BF16 is {to_original:.4f} from the original and {to_theirs:.4f} from llama.cpp; "
        f"Q4_K_M is {to_their_small:.4f} from llama.cpp and {cost:.4f} from the original"
    )
    # Roundings explain up to 0.025, and llama.cpp's own way to rank DeepSeek-V2's groups 0.03. A wrong key gives 0.6.
    assert to_original < 0.001 and to_theirs < 0.05
    assert to_their_small < cost / 2
