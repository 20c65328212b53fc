"""Adapters that PEFT itself makes and runs, on a small model of each family that transformers has."""

import re
import warnings
from collections.abc import Callable
from copy import deepcopy
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from tests.runner.models import deepseek_v4, grouped_query, test_deepseek_v2, test_qwen3_5_moe
from tests.runner.models.gemma4 import write_gemma4
from tests.runner.models.qwen4 import write_qwen4
from tests.runner.models.test_glm4_moe_lite import write_glm_flash
from tests.runner.models.test_qwen3_next import write_qwen3_next
from tests.support.checkpoints import change_config, write_checkpoint, write_random_checkpoint
from tests.support.releases import QWEN_SIZES, write_gpt_oss_release, write_release, write_twin

FUSED = ["experts.gate_up_proj", "experts.down_proj"]


class Model(NamedTuple):
    release: Path  # what we serve
    twin: Path  # the same values unquantised, for transformers


def _plain(write: Callable[[Path], Path]) -> Callable[[Path], Model]:
    return lambda root: Model(*[write(root / "model")] * 2)


def _quantised_qwen(root: Path, layout: str) -> Model:
    original = write_random_checkpoint(root / "original", "qwen3_moe", **QWEN_SIZES)
    return Model(
        root / "release", write_twin(original, root / "twin", write_release(original, root / "release", layout))
    )


def _gpt_oss(root: Path) -> Model:
    original = grouped_query.write_model(root / "original", "gpt_oss")
    return Model(
        root / "release", write_twin(original, root / "twin", write_gpt_oss_release(original, root / "release"))
    )


def _qwen3_5(folder: Path) -> Path:
    return write_checkpoint(folder, test_qwen3_5_moe.published_config(), test_qwen3_5_moe.random_weights())


def _dbrx(folder: Path) -> Path:
    """transformers overlooks attn_config.rope_theta."""
    theta = grouped_query.PUBLISHED["dbrx"]["attn_config"]["rope_theta"]
    return change_config(grouped_query.write_model(folder, "dbrx"), rope_theta=theta)


MODELS = {
    **{name: _plain(partial(write_random_checkpoint, family=name)) for name in ("qwen3_moe", "granitemoe")},
    **{
        name: _plain(partial(grouped_query.write_model, family=name))
        for name in ("mixtral", "olmoe", "qwen2_moe", "glm4_moe", "minimax_m2")
    },
    "qwen3_5": _plain(_qwen3_5),
    "qwen3_next": _plain(write_qwen3_next),
    "qwen4": _plain(partial(write_qwen4, indexer_budget=2048)),
    "gemma4": _plain(write_gemma4),
    "glm4_moe_lite": _plain(write_glm_flash),
    "dbrx": _plain(_dbrx),
    "gpt_oss, mxfp4": _gpt_oss,
    "qwen3_moe, nvfp4": partial(_quantised_qwen, layout="nvfp4, modelopt"),
    "deepseek_v2_lite": lambda root: Model(*test_deepseek_v2.write_published(root, "v2-lite")),
    "deepseek_v3, fp8": lambda root: Model(*test_deepseek_v2.write_published(root, "v3")),
    "kimi_k25, int4": lambda root: Model(*test_deepseek_v2.write_published(root, "k2.5")),
    # A choice of experts or entries that rounding tips over would be most of any error.
    "deepseek_v4, mxfp4": lambda root: Model(*deepseek_v4.write_release(root, num_hash_layers=3, index_topk=200)),
}


def base_model(folder: Path, dtype: torch.dtype = torch.float32) -> torch.nn.Module:
    return deepcopy(_loaded(folder, dtype))


@cache
def _loaded(folder: Path, dtype: torch.dtype) -> torch.nn.Module:
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


def every_target(model: torch.nn.Module, pattern: str = "") -> dict[str, list[str]]:
    """As options of LoraConfig: the modules and parameters in whose names `pattern` is found."""
    modules = [name for name, m in model.named_modules() if isinstance(m, torch.nn.Linear | torch.nn.Embedding)]
    modules = [name for name in modules if not name.endswith(".ngram_embedding")]  # which stays in its file
    bare = r"\.(gate\.weight|router\.weight|experts\.gate_up_proj|experts\.down_proj|experts\.mlp\.(w1|v1|w2))$"
    parameters = [
        n for n, _ in model.named_parameters() if re.search(bare, n) and n.removesuffix(".weight") not in modules
    ]
    return {
        "target_modules": [name for name in modules if re.search(pattern, name)],
        "target_parameters": [name for name in parameters if re.search(pattern, name)],
    }


def save_with_peft(model: torch.nn.Module, folder: Path, gain: float = 0.5, **options) -> PeftModel:
    """As if trained: each delta is about `gain` times the size of a matrix that keeps its input's size."""
    generator = torch.Generator().manual_seed(0)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        adapted = get_peft_model(model, LoraConfig(**{"r": 6, "lora_alpha": 9, "task_type": "CAUSAL_LM"} | options))
        for layer in adapted.modules():
            if rank := getattr(layer, "r", {}).get("default"):
                if layer.lora_embedding_A:
                    a, b, depth = (
                        layer.lora_embedding_A["default"],
                        layer.lora_embedding_B["default"],
                        layer.out_features,
                    )
                else:
                    a, b, depth = layer.lora_A["default"].weight, layer.lora_B["default"].weight, layer.in_features
                a.normal_(0, depth**-0.5, generator=generator)
                b.normal_(0, gain / abs(layer.scaling["default"]) * rank**-0.5, generator=generator)
        adapted.save_pretrained(folder)
    return adapted


def load_peft(adapter: Path, folder: Path, dtype: torch.dtype) -> Callable[[torch.Tensor], torch.Tensor]:
    """With its first argument given, a `load` for `make_reference`."""
    with warnings.catch_warnings(action="ignore"):
        model = PeftModel.from_pretrained(base_model(folder, dtype), adapter)
    return lambda ids: model(ids[None], use_cache=False).logits[0]


def confuse_inputs_and_outputs(model: torch.nn.Module) -> torch.nn.Module:
    """Makes today's PEFT store fused experts as 0.19.0 did, which is how 0.18 did those held as [out, in]."""
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            module.is_transposed = not getattr(module, "is_transposed", False)
    return model
