"""What --dense-format int8 and --kv-cache-dtype fp8_e4m3 let a 24 GB card hold, at the published models' sizes."""

import json

import pytest

from kt_service.common.errors import StartError
from kt_service.common.settings import SMALL_GPU_OPTIONS
from tests.runner.plan.plans import budget, pretend_ram, pretend_table_in_ram

CARD_GIB = 23  # what a 24 GB card has free once CUDA has started
COMMON = {"max_position_embeddings": 131072, "rms_norm_eps": 1e-6, "rope_theta": 1e6, "hidden_act": "silu"}
LATENT = {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
COLUMNS = (
    "num_hidden_layers",
    "hidden_size",
    "num_attention_heads",
    "num_key_value_heads",
    "intermediate_size",
    "vocab_size",
)
SIZES = {
    "glm4_moe": (92, 5120, 96, 8, 12288, 151552),
    "kimi_k2": (61, 7168, 64, 64, 18432, 163840),
    "deepseek_v2": (60, 5120, 128, 128, 12288, 102400),
    "minimax_m2": (62, 3072, 48, 8, 1536, 200064),
}


def experts(count, chosen, width, shared, dense_layers):
    sizes = {"n_routed_experts": count, "num_experts_per_tok": chosen, "moe_intermediate_size": width}
    return sizes | {"n_shared_experts": shared, "first_k_dense_replace": dense_layers, "n_group": 1, "topk_group": 1}


OTHERS = {
    "glm4_moe": experts(160, 8, 1536, 1, 3) | {"head_dim": 128, "partial_rotary_factor": 0.5},
    "kimi_k2": experts(384, 8, 2048, 1, 1) | LATENT | {"routed_scaling_factor": 2.8},
    "deepseek_v2": experts(160, 6, 1536, 2, 1) | LATENT,
    "minimax_m2": {"num_local_experts": 256, "num_experts_per_tok": 8, "head_dim": 128, "rotary_dim": 64}
    | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}},
}


@pytest.fixture
def plan(tmp_path, pretend_gpu, monkeypatch):
    pretend_ram(monkeypatch, 3 << 40)
    pretend_table_in_ram(monkeypatch)
    pretend_gpu(CARD_GIB)

    def planned(family, **options):
        config = {"model_type": family} | COMMON | dict(zip(COLUMNS, SIZES[family], strict=True)) | OTHERS[family]
        (tmp_path / "config.json").write_text(json.dumps(config))
        return budget(tmp_path, load_format="dummy", gpu_kernels="triton", **options)

    return planned


@pytest.mark.parametrize(("family", "context"), [("glm4_moe", 8192), ("kimi_k2", 65536), ("deepseek_v2", 65536)])
def test_the_largest_models_fit_with_the_options_that_their_refusal_names(plan, family, context):
    with pytest.raises(StartError, match=r"--dense-format int8 cuts .* and --kv-cache-dtype fp8_e4m3 cuts"):
        plan(family, context_length=context)
    planned = plan(family, **SMALL_GPU_OPTIONS)
    assert planned.plan.context_length >= context and planned.plan.experts.staging_slots
    assert sum(planned.gpu(planned.plan.context_length).values()) < planned.free_gpu


def test_minimaxs_context_doubles(plan):
    exact, small = (plan("minimax_m2", kv_cache_dtype=dtype).plan for dtype in ("auto", "fp8_e4m3"))
    assert small.context_length >= 2 * exact.context_length > 65536


def test_a_refusal_names_only_what_is_not_given_and_what_that_saves(plan):
    with pytest.raises(StartError, match=r"accuracy, --dense-format int8 cuts the weights to 16.0 GiB$"):
        plan("glm4_moe", kv_cache_dtype="fp8")
    with pytest.raises(StartError, match=r"accuracy, --kv-cache-dtype fp8_e4m3 cuts the KV cache from 368 to 184 KiB"):
        plan("glm4_moe", dense_format="int8", context_length=131072)
    with pytest.raises(StartError, match=r"lower it to \d+$"):
        plan("glm4_moe", context_length=131072, **SMALL_GPU_OPTIONS)
