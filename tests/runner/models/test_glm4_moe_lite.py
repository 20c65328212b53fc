"""GLM-4.7-Flash with its published heads: 20 of them, with keys of 192 + 64 and values of 256."""

from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from kt_service.checkpoint.families import FAMILIES, read_config
from kt_service.checkpoint.weights import open_stored
from tests.runner.models.test_deepseek_v2 import CONFIGS, random_weights
from tests.support.checkpoints import write_checkpoint
from tests.support.loops import running_loop
from tests.support.parity import RANDOM_BOUND, every_runner, make_reference, random_texts
from tests.support.releases import write_release, write_twin

PUBLISHED = Path(__file__).parents[3].parent / "shared/published/configs/zai-org--GLM-4.7-Flash"
HEAD_SIZES = {"kv_lora_rank": 512, "qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256}
CONFIG = {key: value for key, value in CONFIGS["k2"].items() if key != "scoring_func"} | HEAD_SIZES
CONFIG |= {"model_type": "glm4_moe_lite", "num_hidden_layers": 2, "num_nextn_predict_layers": 1}


def write_glm_flash(folder, heads=4):
    config = CONFIG | {"num_attention_heads": heads, "num_key_value_heads": heads}
    return write_checkpoint(folder, config, random_weights(config))


@pytest.mark.long
@every_runner
def test_the_published_heads_in_both_forms_of_attention(tmp_path, runner):
    """Chunks of 450 tokens expand the latents, and shorter ones absorb them."""
    original = write_glm_flash(tmp_path / "original", heads=20)
    exact = write_release(original, tmp_path / "release", "channel fp8", lambda name: "_proj" in name)
    reference = make_reference(write_twin(original, tmp_path / "twin", exact), random_texts((1100, 20)))
    with running_loop(tmp_path / "release", chunked_prefill_size=450, **runner) as loop:
        assert reference.ratio(loop, "mixed batched") <= RANDOM_BOUND


def test_a_model_saved_by_transformers_is_the_same_model(tmp_path):
    """It drops the MTP layer, which the config goes on announcing."""
    published = write_glm_flash(tmp_path / "published", heads=1)
    AutoModelForCausalLM.from_pretrained(published, dtype=torch.bfloat16).save_pretrained(tmp_path / "saved")
    before, after = open_stored(published), open_stored(tmp_path / "saved")
    assert after.family.config == before.family.config
    for name, weight in before.dense.items():
        assert weight.read_exact().tobytes() == after.dense[name].read_exact().tobytes(), name
    for ours, theirs in zip(before.experts.read(1, 3), after.experts.read(1, 3), strict=True):
        assert ours.codes.tobytes() == theirs.codes.tobytes()


@pytest.mark.skipif(not PUBLISHED.exists(), reason="the published files are not here")
def test_the_published_config_gives_the_names_and_shapes_that_transformers_has():
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(PUBLISHED))
    theirs = {name: tensor.shape for name, tensor in model.state_dict().items() if ".experts." not in name}
    config = read_config(PUBLISHED)
    assert FAMILIES[config.model_type](config).dense_shapes() == theirs
    assert config.attention_scale == model.model.layers[0].self_attn.scaling
