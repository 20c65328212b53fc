"""On Granite as llama.cpp quantises it, we are at least as close to the file's values as llama.cpp is."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from kt_service.checkpoint.gguf.header import read_gguf
from tests.support import llama_reference
from tests.support.llama_reference import token_logprobs, values_of
from tests.support.loops import running_loop
from tests.support.parity import our_logprobs
from tests.support.parity_texts import TEXTS

pytestmark = [pytest.mark.long, pytest.mark.real_model]

STEPS = {"prefill alone": 512, "decode alone": 1}
LAYER = {
    "input_layernorm.weight": "attn_norm",
    "post_attention_layernorm.weight": "ffn_norm",
    "self_attn.v_proj.weight": "attn_v",
    "self_attn.o_proj.weight": "attn_output",
    "block_sparse_moe.router.weight": "ffn_gate_inp",
    "block_sparse_moe.experts.down_proj": "ffn_down_exps",
}


@torch.inference_mode()
def exact_logprobs(folder, path, texts):
    """From transformers in float32, with the values that the gguf package reads."""
    config, tensors = AutoConfig.from_pretrained(folder), read_gguf(path).tensors

    def read(name):
        return torch.from_numpy(values_of(tensors[f"{name}.weight"]))

    weights = {"model.embed_tokens.weight": read("token_embd"), "model.norm.weight": read("output_norm")}
    for number in range(config.num_hidden_layers):
        layer = {ours: read(f"blk.{number}.{theirs}") for ours, theirs in LAYER.items()}
        for part, heads in ("q", config.num_attention_heads), ("k", config.num_key_value_heads):
            pairs = read(f"blk.{number}.attn_{part}").unflatten(0, (heads, -1, 2))
            layer[f"self_attn.{part}_proj.weight"] = pairs.transpose(1, 2).flatten(0, 2)
        both = [read(f"blk.{number}.ffn_{part}_exps") for part in ("gate", "up")]
        layer["block_sparse_moe.experts.gate_up_proj"] = torch.cat(both, 1)
        weights |= {f"model.layers.{number}.{name}": weight for name, weight in layer.items()}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.load_state_dict(weights | {"lm_head.weight": weights["model.embed_tokens.weight"]}, assign=True)
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    return token_logprobs([model.eval()(torch.tensor([text])).logits[0].numpy() for text in texts], texts)


@pytest.fixture(scope="module")
def bf16(real_model, tmp_path_factory):
    llama_reference.library()
    llama_reference.convert_all([(real_model, path := tmp_path_factory.mktemp("granite") / "BF16.gguf", {})])
    yield path
    path.unlink()


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("kind", ["Q4_K_M", "IQ3_M", "Q2_K"])
def test_log_probabilities_are_as_close_as_llama_cpps(real_model, bf16, tmp_path, kind):
    path = llama_reference.quantize(bf16, tmp_path / "model.gguf", kind)
    texts = AutoTokenizer.from_pretrained(real_model)(TEXTS).input_ids
    exact = exact_logprobs(real_model, path, texts)

    def error(logprobs):
        return (logprobs - exact).abs().mean().item()

    theirs = {mode: error(token_logprobs(llama_reference.logits(path, texts, n), texts)) for mode, n in STEPS.items()}
    for isa in ("auto", "avx2"):
        with running_loop(path, isa=isa) as loop:
            ours = {mode: error(our_logprobs(loop, texts, mode)) for mode in STEPS}
            print(f"{kind} on {loop.info.expert_kernels}: ours {ours}, llama.cpp's {theirs}")
        assert all(ours[mode] <= theirs[mode] for mode in STEPS)
