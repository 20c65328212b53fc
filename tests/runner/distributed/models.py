"""A small model of each family, in sizes that divide between two ranks, with an adapter on every target."""

import json
from functools import partial
from pathlib import Path
from unittest.mock import patch

from kt_service.checkpoint.families import read_config
from tests.runner.models import deepseek_v4, grouped_query, test_deepseek_v2, test_qwen3_5_moe
from tests.runner.models.gemma4 import write_gemma4
from tests.runner.models.plain_decoders import load_plain
from tests.runner.models.qwen4 import write_qwen4
from tests.runner.models.test_qwen3_next import write_qwen3_next
from tests.support.adapters import random_lora
from tests.support.checkpoints import change_config, write_random_checkpoint
from tests.support.parity import load_transformers
from tests.support.peft_adapters import MODELS, Model, base_model, every_target, load_peft, save_with_peft

FOUR_HEADS = {"num_attention_heads": 4}
ONE_KV_HEAD = FOUR_HEADS | {"num_key_value_heads": 1}  # which each rank repeats
MLA = FOUR_HEADS | {"num_key_value_heads": 4, "v_head_dim": 64, "n_shared_experts": 5}
COMPRESSED = FOUR_HEADS | {"o_groups": 2, "o_lora_rank": 128, "num_hash_layers": 3, "index_topk": 200}
UNKNOWN_TO_TRANSFORMERS = ("deepseek", "xverse", "grok-1")


def write_qwen3(folder: Path, **changes) -> Path:
    return write_random_checkpoint(folder, "qwen3_moe", **FOUR_HEADS | changes)


def _gqa(family: str, root: Path, **changes) -> Model:
    return Model(*[grouped_query.write_model(root / "model", family, **changes)] * 2)


def _mla(name: str, root: Path) -> Model:
    return Model(*test_deepseek_v2.write_published(root, name, **MLA))


def _qwen3_5(root: Path, key_heads: int) -> Model:
    sizes = FOUR_HEADS | {"linear_num_key_heads": key_heads, "linear_num_value_heads": 8}
    text = test_qwen3_5_moe.TEXT_CONFIG | sizes
    with patch.multiple(test_qwen3_5_moe, HEADS=4, KEY_HEADS=key_heads, VALUE_HEADS=8, TEXT_CONFIG=text):
        return MODELS["qwen3_5"](root)


def _hybrid(write, root: Path) -> Model:
    with patch.multiple(test_qwen3_5_moe, HEADS=4, KEY_HEADS=2, VALUE_HEADS=8):
        return Model(*[write(root / "model", **FOUR_HEADS)] * 2)


DIVISIBLE = {
    "qwen3_moe": lambda root: Model(*[write_qwen3(root / "model")] * 2),
    **{name: MODELS[name] for name in ("granitemoe", "mixtral", "olmoe", "qwen2_moe", "dbrx", "gpt_oss, mxfp4")},
    **{name: partial(_gqa, name) for name in UNKNOWN_TO_TRANSFORMERS},
    **{name: partial(_gqa, name, **ONE_KV_HEAD) for name in ("glm4_moe", "minimax_m2")},
    "qwen3_5": partial(_qwen3_5, key_heads=2),
    "qwen3_5, one key head": partial(_qwen3_5, key_heads=1),
    "qwen3_next": partial(_hybrid, write_qwen3_next),
    "qwen4": partial(
        _hybrid, partial(write_qwen4, linear_num_key_heads=2, linear_num_value_heads=8, indexer_budget=2048)
    ),
    "gemma4": lambda root: Model(*[write_gemma4(root / "model", top_k_experts=7, **FOUR_HEADS)] * 2),
    "glm4_moe_lite": MODELS["glm4_moe_lite"],
    "deepseek_v2_lite": partial(_mla, "v2-lite"),
    "deepseek_v3, fp8": partial(_mla, "v3"),
    "kimi_k25, int4": partial(_mla, "k2.5"),
    "deepseek_v4, mxfp4": lambda root: Model(*deepseek_v4.write_release(root, **COMPRESSED)),
}


def without_close_choices(model: Model) -> Model:
    """Every token takes every expert: in so small a model, a choice that rounding tips changes the likely tokens."""
    config = read_config(model.twin)
    every = {"num_experts_per_tok": config.num_experts, "moe_top_k": config.num_experts, "n_group": 1, "topk_group": 1}
    for path in {folder / "config.json" for folder in model if config.model_type != "deepseek_v4"}:  # it has tables
        values = json.loads(path.read_text(), object_hook=lambda old: {key: every.get(key, old[key]) for key in old})
        path.write_text(json.dumps(values))
    return model


def base_reference(name: str, model: Model):
    """The folder and the `load` for `make_reference`."""
    return model.twin, load_plain if name in UNKNOWN_TO_TRANSFORMERS else load_transformers


def write_adapter(name: str, model: Model, folder: Path):
    """Gives the same for the model with this adapter."""
    if name in UNKNOWN_TO_TRANSFORMERS:
        lora = random_lora(model.twin)
        if lora.family.config.tied_embedding:  # the reference has one table for both
            lora.dense[lora.family.head] = lora.dense[lora.family.embedding]
        lora.save(folder)
        return lora.save_merged(folder / "merged"), load_plain
    base = base_model(model.twin)
    targets = every_target(base)
    adapted = save_with_peft(base, folder, **targets)
    change_config(folder, "adapter_config.json", target_modules=targets["target_modules"])
    if adapted.config.model_type not in ("dbrx", "deepseek_v4"):
        return model.twin, partial(load_peft, folder)
    adapted.merge_and_unload().save_pretrained(folder / "merged")  # PEFT cannot run these two
    return folder / "merged", load_transformers
