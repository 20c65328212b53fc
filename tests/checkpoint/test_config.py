import json

import pytest
from transformers import AutoConfig

from kt_service.checkpoint.config import wanted_context
from kt_service.checkpoint.families import read_config
from kt_service.common.errors import StartError
from kt_service.common.settings import Settings
from tests.support.checkpoints import COMMON, CONFIGS, EOS, FAMILIES


def write_config(folder, family="qwen3_moe", **changes):
    (folder / "config.json").write_text(json.dumps({"model_type": family} | COMMON | CONFIGS[family] | changes))
    return folder


@pytest.mark.parametrize("family", FAMILIES)
def test_published_and_transformers_spellings_agree(tmp_path, family):
    published = read_config(write_config(tmp_path, family))
    reference = AutoConfig.from_pretrained(tmp_path)
    reference.save_pretrained(tmp_path / "saved")
    assert "rope_parameters" in (tmp_path / "saved/config.json").read_text()
    assert read_config(tmp_path / "saved") == published
    assert (published.num_experts, published.rope.theta) == (7, reference.rope_parameters["rope_theta"])


@pytest.mark.parametrize(("original", "longest"), [(1600, 6400), (100, 2048)])
def test_added_yarn_allows_a_longer_context_when_asked(tmp_path, original, longest):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": original}
    config = read_config(write_config(tmp_path, rope_scaling=yarn))
    assert wanted_context(Settings(model="m"), config) == 2048
    assert wanted_context(Settings(model="m", context_length=longest), config) == longest
    with pytest.raises(StartError, match=f"at most the model's {longest:,}"):
        wanted_context(Settings(model="m", context_length=longest + 1), config)


def test_eos_ids_are_the_union_of_both_files_and_a_bom_is_tolerated(tmp_path):
    path = write_config(tmp_path) / "config.json"
    path.write_text(path.read_text() + "\r\n", encoding="utf-8-sig")
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [9, 0]}', encoding="utf-8-sig")
    assert read_config(tmp_path).eos_token_ids == (0, 9, EOS)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "llama"}, "llama.*granitemoe, .*qwen3_moe.*kt-experts.*load_transformers"),
        ({"quantization_config": {"bits": 4, "group_size": 64}}, "quantization_config without a quant_method"),
        ({"rope_scaling": "yarn"}, "rope_scaling must be an object"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantization_config.*hqq.*BF16 or FP8 release"),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": [1, 32]}}, "weight_block_size"),
        ({"quantization_config": {"transform_config": {"config_groups": {}}}}, "transform_config"),
        ({"swiglu_limit": -1}, "swiglu_limit must be"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 4}}, "rope_scaling.*linear"),
        ({"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6}}, "rope_parameters.factor is missing"),
        ({"hidden_act": "relu"}, "hidden_act.*relu"),
        ({"model_type": "granitemoe", "attention_bias": True}, "attention_bias"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"dual_chunk_attention_config": {"chunk_size": 1024}}, "dual_chunk_attention_config is not supported"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"vocab_size": "260"}, "vocab_size must be"),
        ({"rms_norm_eps": -1}, "rms_norm_eps must be"),
        ({"norm_topk_prob": "no"}, "norm_topk_prob must be"),
        ({"eos_token_id": "</s>"}, "eos_token_id must be"),
        ({"num_experts_per_tok": 8}, "num_experts_per_tok must be"),
        ({"num_key_value_heads": 4}, "num_key_value_heads must divide"),
    ],
)
def test_what_cannot_run_is_refused_by_name(tmp_path, changes, named):
    with pytest.raises(StartError, match=named):
        read_config(write_config(tmp_path, **changes))


@pytest.mark.parametrize("content", [None, b"{", b"[]", b"\xff\xfe"])
def test_a_missing_or_broken_config_is_named(tmp_path, content):
    if content:
        (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(StartError, match=r"config\.json"):
        read_config(tmp_path)
