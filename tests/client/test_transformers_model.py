"""`transformers` models around a sidecar, against the same models run by `transformers` alone."""

import re
from unittest.mock import patch

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, core_model_loading

from kt_service import LLM, StartError, load_transformers
from kt_service.checkpoint.families import FAMILIES
from kt_service.sidecar import protocol
from tests.runner.models.gemma4 import write_gemma4
from tests.sidecar.running import ROOT, Experts
from tests.support.checkpoints import COMMON, _write_tokenizer, write_random_checkpoint
from tests.support.releases import write_gpt_oss_release, write_twin

SIZES = {"vocab_size": COMMON["vocab_size"], "hidden_size": 96, "num_hidden_layers": 3, "intermediate_size": 160}
SIZES |= {"num_attention_heads": 6, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 256}
# Each has no family here, and stands for one way to name the experts.
STRANGERS = {
    "ernie4_5_moe": {"moe_num_experts": 7, "moe_k": 5, "moe_intermediate_size": 64, "moe_layer_start_index": 1},
    "phimoe": {"num_local_experts": 7, "num_experts_per_tok": 2, "hidden_act": "gelu"},
    "granitemoeshared": {"num_local_experts": 7, "num_experts_per_tok": 5, "shared_intermediate_size": 64},
    "flex_olmo": {"num_experts": 7, "num_experts_per_tok": 5, "hidden_act": "gelu_pytorch_tanh"},
}
FUSED = {"flex_olmo"}


def write_with_transformers(folder, model_type, **config):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SIZES | config))
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            gain = 4 if name.endswith("experts.down_proj") else 1
            torch.nn.init.normal_(weight, std=gain * weight.shape[-1] ** -0.5)
    model.bfloat16().save_pretrained(folder, save_original_format=model_type not in FUSED, max_shard_size="1MB")
    _write_tokenizer(folder)
    return folder


def run_documented(heading, folder, address):
    """The first Python block under a heading of the sidecar's page, with our model and address."""
    page = (ROOT / "docs/python.md").read_text()
    code = re.search(f"## {heading}\n.*?```python\n(.*?)```", page, re.DOTALL)[1]
    names = {}
    exec(re.sub('"ibm-granite/.*?"', repr(str(folder)), code).replace("~/experts.sock", address), names)
    return names


def count_values(model, of_experts):
    weights = model.state_dict(keep_vars=True)
    return sum(weight.numel() for name, weight in weights.items() if (".experts." in name) == of_experts)


@torch.no_grad()
def check_parity(folder, address):
    """In FP32, so that the sidecar's rounding is all that differs. It must cost less than BF16 does."""
    ids = torch.randint(256, (2, 40), generator=torch.Generator().manual_seed(0))
    plain = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with patch.object(core_model_loading, "_materialize_copy", wraps=core_model_loading._materialize_copy) as reads:
        ours = load_transformers(folder, experts=address, dtype=torch.float32)
    read = sum(torch.Size(call.args[0].get_shape()).numel() for call in reads.call_args_list)
    assert 0 < read <= count_values(plain, of_experts=False) == count_values(ours, of_experts=False)
    assert count_values(ours, of_experts=True) == 0 < count_values(plain, of_experts=True)

    exact = plain(ids).logits
    rounded = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)(ids).logits
    error, bf16_error = ((logits - exact).abs().mean() for logits in (ours(ids).logits, rounded))
    assert error < bf16_error < 0.1 * exact.std()


@pytest.mark.parametrize(
    "model_type",
    [
        "ernie4_5_moe",
        "flex_olmo",
        *(pytest.param(name, marks=pytest.mark.long) for name in ("phimoe", "granitemoeshared")),
    ],
)
def test_a_model_with_no_family_runs_as_in_transformers(tmp_path, model_type):
    assert model_type not in FAMILIES
    folder = write_with_transformers(tmp_path, model_type, **STRANGERS[model_type])
    with Experts(folder) as experts:
        check_parity(folder, experts.ready().address)
        with pytest.raises(StartError, match=f"{model_type} is not supported"):
            LLM(folder, experts=experts.address)


@pytest.mark.parametrize("family", ["gpt_oss", pytest.param("qwen3_moe", marks=pytest.mark.long)])
def test_a_model_with_a_family_runs_as_in_transformers(tmp_path, family):
    with Experts(write_random_checkpoint(tmp_path, family)) as experts:
        check_parity(tmp_path, experts.ready().address)


@pytest.mark.long
def test_gemma_4_runs_as_in_transformers(tmp_path):
    with Experts(write_gemma4(tmp_path)) as experts:
        check_parity(tmp_path, experts.ready().address)


@torch.no_grad()
def test_a_release_with_only_its_experts_quantised_needs_no_quantiser(tmp_path):
    original, release = write_random_checkpoint(tmp_path / "original", "gpt_oss"), tmp_path / "release"
    twin = write_twin(original, tmp_path / "twin", write_gpt_oss_release(original, release))
    options, ids = {"dtype": torch.float32, "sliding_window": 5}, torch.arange(40)[None]
    with Experts(release) as experts:
        ours = load_transformers(release, experts=experts.ready().address, **options)(ids).logits
    exact = AutoModelForCausalLM.from_pretrained(twin, **options)(ids).logits
    assert ours.dtype == torch.float32 and ((ours - exact).norm(dim=-1) / exact.norm(dim=-1)).median() < 0.01


@pytest.fixture(scope="module")
def stranger(tmp_path_factory):
    folder = write_with_transformers(tmp_path_factory.mktemp("model"), "flex_olmo", **STRANGERS["flex_olmo"])
    with Experts(folder) as experts:
        yield folder, experts.ready().address


def test_the_documented_code_runs(stranger, caplog):
    folder, address = stranger
    calls = protocol.ask(address, "stats")["calls"]
    names = run_documented("Running a `transformers` model", folder, address)
    plain = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    start, output = names["prompt"].input_ids.shape[1], names["output"]
    logits = plain(output).logits[0, start - 1 : -1]
    assert (logits.amax(1) - logits.gather(1, output[0, start:, None])[:, 0]).max() < 0.1  # greedy, but for near ties
    assert protocol.ask(address, "stats")["calls"] - calls == 3 * len(logits) > 0

    names = run_documented("`ExpertClient`", folder, address)
    expected = plain.model.layers[0].mlp.experts(names["x"], names["ids"], names["weights"])
    assert (names["sums"] - expected).norm() < 0.01 * expected.norm()


def test_the_experts_tensors_are_not_reported_as_left_over(stranger):
    with patch("transformers.modeling_utils.log_state_dict_report") as report:
        load_transformers(stranger[0], experts=stranger[1])
    loading = report.call_args.kwargs["loading_info"]
    assert not loading.unexpected_keys | loading.missing_keys


def test_gating_that_only_the_code_shows_is_refused(stranger):
    def alternating(self, gate_up):
        return self.act_fn(gate_up[..., ::2]) * gate_up[..., 1::2]

    with (
        patch("transformers.models.flex_olmo.modeling_flex_olmo.FlexOlmoExperts._apply_gate", alternating),
        pytest.raises(StartError, match="FlexOlmoExperts does not compute the plain gelu_tanh"),
    ):
        load_transformers(stranger[0], experts=stranger[1])


def test_experts_that_cannot_be_replaced_are_refused_before_they_are_read(tmp_path):
    config = {"num_local_experts": 7, "num_experts_per_tok": 1, "head_dim": 16, "intermediate_size_mlp": 64}
    with (
        Experts(write_with_transformers(tmp_path, "llama4_text", **config)) as experts,
        patch.object(AutoModelForCausalLM, "from_pretrained", side_effect=AssertionError),
        pytest.raises(StartError, match=r"experts of layers \[0, 1, 2\], but Llama4ForCausalLM has"),
    ):
        load_transformers(tmp_path, experts=experts.ready().address)


def test_a_revision_is_refused_rather_than_passed_over(stranger):
    with pytest.raises(StartError, match="does not take revision; download the model"):
        load_transformers(stranger[0], experts=stranger[1], revision="step1000")


def test_another_model_is_refused(stranger, tmp_path):
    with pytest.raises(StartError, match="holds another model"):
        load_transformers(write_random_checkpoint(tmp_path, "granitemoe"), experts=stranger[1])
