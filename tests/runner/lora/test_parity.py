"""The parity test with an adapter, from its files through the step loop and the sidecar.

The reference is PEFT. Where PEFT cannot read a layout or computes it wrongly, it is the model merged in float64.
"""

from contextlib import ExitStack
from functools import cache, partial

import pytest

from tests.runner.models.grouped_query import write_model
from tests.runner.models.plain_decoders import load_plain
from tests.support import adapter_layouts
from tests.support.adapters import random_lora
from tests.support.checkpoints import change_config
from tests.support.loops import load, running_loop, unload
from tests.support.parity import ON_GPU, RANDOM_BOUND, load_transformers, make_reference, random_texts
from tests.support.peft_adapters import (
    FUSED,
    MODELS,
    Model,
    base_model,
    confuse_inputs_and_outputs,
    every_target,
    load_peft,
    save_with_peft,
)

CONFIG = "adapter_config.json"
MIN_EFFECT = 8  # of an adapter on the log-probabilities, in tolerances
TEXTS = {"prefill batched": random_texts((17, 140)), "decode batched": random_texts([18] * 7)}
BOTH_PHASES = {"modes": tuple(TEXTS)}
QUICK = ("qwen3_moe", "qwen3_5", "deepseek_v3, fp8", "qwen3_moe, nvfp4", "gpt_oss, mxfp4")
TARGETS = {  # as transformers names them
    "qwen3_moe": ("q_proj", "k_proj", "v_proj", "o_proj", "gate.weight", "gate_up_proj", "down_proj"),
    "granitemoe": ("embed_tokens", "lm_head", "router.weight"),  # the head is tied
    "qwen3_5": (
        *("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj", "q_proj"),
        *("shared_expert.gate_proj", "shared_expert.up_proj", "shared_expert.down_proj", "shared_expert_gate"),
    ),
    "qwen3_next": ("in_proj_qkvz", "in_proj_ba"),
    "qwen4": ("input_mix_weight_down", "input_mix_weight_up", "block_inject_weight"),
    "gemma4": (  # layer 1's k_proj also gives its values
        *("1.self_attn.k_proj", "v_proj", "router.proj", "mlp.up_proj", "experts.down_proj", "embed_tokens", "lm_head"),
    ),
    "deepseek_v3, fp8": (
        *("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "embed_tokens", "lm_head"),
        *("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"),
    ),
}

# These need a larger delta to show: the few outputs of the first two are gates, and Gemma's router has a small input.
GAINS = {"in_proj_a": 4, "shared_expert_gate": 4, "router.proj": 20}


class Served:
    """A model's loop, into which each test loads its adapter."""

    def __init__(self, model, loop, load_base=load_transformers):
        self.model, self.loop, self.load_base = model, loop, load_base
        self.bases = {}

    def check_against_peft(self, adapter, **options):
        self._check(adapter, self.model.twin, partial(load_peft, adapter), **options)

    def check_against_merged(self, adapter, merged, **options):
        self._check(adapter, merged, self.load_base, **options)

    def _check(self, adapter, folder, load_reference, modes=("prefill batched",)):
        load(self.loop, "tested", adapter)
        try:
            for mode in modes:
                if mode not in self.bases:
                    self.bases[mode] = make_reference(self.model.twin, TEXTS[mode], self.load_base)
                reference = make_reference(folder, TEXTS[mode], load_reference)
                effect = (reference.exact - self.bases[mode].exact).abs().mean() / (RANDOM_BOUND * reference.bf16_error)
                print(f"effect {effect:.1f}")
                assert reference.ratio(self.loop, mode, "tested") <= RANDOM_BOUND
                assert effect >= MIN_EFFECT
        finally:
            unload(self.loop, "tested")


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    """Starts each model once."""
    with ExitStack() as loops:

        @cache
        def start(name):
            model = MODELS[name](tmp_path_factory.mktemp("model"))
            return Served(model, loops.enter_context(running_loop(model.release, chunked_prefill_size=100)))

        yield start


@pytest.fixture
def served(request, serve):
    return serve(request.param)


def serving(*names):
    return pytest.mark.parametrize("served", names, indirect=True)


def save_every_target(served, folder, pattern="", **options):
    model = base_model(served.model.twin)
    targets = every_target(model, pattern)
    adapted = save_with_peft(model, folder, **targets, **options)
    # PEFT saves shortened names, which on loading it may take for the routed experts', at twice their rank.
    change_config(folder, CONFIG, target_modules=targets["target_modules"])
    return adapted


@serving(*(n if n in QUICK else pytest.param(n, marks=pytest.mark.long) for n in MODELS))
def test_all_targets(served, tmp_path):
    adapted = save_every_target(served, tmp_path)
    if adapted.config.model_type not in ("dbrx", "deepseek_v4"):
        served.check_against_peft(tmp_path, **BOTH_PHASES)
    else:  # PEFT merges, but cannot run, DBRX's experts and V4's grouped o_a_proj
        adapted.merge_and_unload().save_pretrained(tmp_path / "merged")
        served.check_against_merged(tmp_path, tmp_path / "merged", **BOTH_PHASES)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen3_next", "qwen4", "gemma4", "glm4_moe_lite"])
def test_all_targets_in_graphs_on_a_gpu(name, tmp_path):
    model = MODELS[name](tmp_path / "model")
    options = ON_GPU | {"kt_num_gpu_experts": 2, "cuda_graph_bs": (8,), "skip_server_warmup": True}
    with running_loop(model.release, chunked_prefill_size=100, max_total_tokens=1024, **options) as loop:
        save_every_target(served := Served(model, loop), tmp_path / "adapter")
        served.check_against_peft(tmp_path / "adapter", **BOTH_PHASES)


@pytest.mark.parametrize(
    ("served", "target"),
    [pytest.param(n, t, marks=[pytest.mark.long] * (n == "gemma4")) for n in TARGETS for t in TARGETS[n]],
    indirect=["served"],
)
def test_a_target_alone(served, tmp_path, target):
    save_every_target(served, tmp_path, rf"(^|\.){target}$", gain=GAINS.get(target, 2))
    served.check_against_peft(tmp_path, **BOTH_PHASES if target == "kv_b_proj" else {})  # decode absorbs it


@serving("gpt_oss, mxfp4")
@pytest.mark.parametrize("part", ["gate", "up"])
def test_gate_or_up_alone_across_the_clamp(served, tmp_path, part):
    lora = random_lora(served.model.twin, targets=rf"experts\.{part}", gain=1.5)
    served.check_against_merged(lora.save(tmp_path), lora.save_merged(tmp_path / "merged"))


@serving("qwen3_moe")
def test_peft_per_expert(served, tmp_path):
    lora = random_lora(served.model.twin, targets=r"self_attn|experts\.")
    targets = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
    served.check_against_peft(change_config(lora.save(tmp_path), CONFIG, target_modules=targets))


@serving("qwen3_moe")
def test_peft_fused_with_rslora_and_patterns(served, tmp_path):
    patterns = {"rank_pattern": {"k_proj": 17, "2.mlp.experts.down_proj": 1}, "alpha_pattern": {r".*\.1\..*": 30}}
    save_with_peft(base_model(served.model.twin), tmp_path, target_modules="all-linear", use_rslora=True, **patterns)
    served.check_against_peft(tmp_path)


@serving("qwen3_moe")
def test_peft_fused_and_swapped(served, tmp_path):
    model = confuse_inputs_and_outputs(base_model(served.model.twin))
    adapted = save_with_peft(model, tmp_path, target_modules=[], target_parameters=FUSED)
    adapted.merge_and_unload().save_pretrained(tmp_path / "merged")
    served.check_against_merged(change_config(tmp_path, CONFIG, peft_version="0.18.1"), tmp_path / "merged")


@serving("qwen3_5")
@pytest.mark.parametrize("layout", adapter_layouts.LAYOUTS[1:])
def test_a_layout_that_peft_cannot_read(served, tmp_path, layout):
    lora = random_lora(served.model.twin, targets=r"experts\.|in_proj_qkv")
    served.check_against_merged(layout(lora, tmp_path), lora.save_merged(tmp_path / "merged"))


@serving("qwen3_moe")
def test_one_experts_lost_delta_fails(served, tmp_path):
    lora = random_lora(served.model.twin)
    merged = lora.save_merged(tmp_path / "merged")
    lora.experts[1, "up"][1][3] = 0
    with pytest.raises(AssertionError, match="ratio"):
        served.check_against_merged(lora.save(tmp_path), merged)


@pytest.mark.long
@pytest.mark.parametrize("family", ["deepseek", "xverse", "grok-1"])
def test_all_targets_of_a_family_that_transformers_lacks(tmp_path, family):
    folder = write_model(tmp_path / "model", family)
    lora = random_lora(folder)
    if lora.family.config.tied_embedding:  # the reference has one table for both
        lora.dense[lora.family.head] = lora.dense[lora.family.embedding]
    with running_loop(folder) as loop:
        served = Served(Model(folder, folder), loop, load_plain)
        served.check_against_merged(lora.save(tmp_path / "a"), lora.save_merged(tmp_path / "merged"), **BOTH_PHASES)
