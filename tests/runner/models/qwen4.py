"""Random checkpoints in the layout of Qwen3.8-Flash-Next. Their blocks are those of the tests' Qwen3.5."""

from tests.runner.models.ngrams import NGRAM_CONFIG, add_ngrams
from tests.runner.models.test_qwen3_5_moe import (
    HIDDEN,
    ROOT,
    TEXT_CONFIG,
    add_attention,
    add_delta_net,
    add_moe,
)
from tests.support.checkpoints import COMMON, RandomWeights, write_checkpoint

STREAMS, GATE_RANK = 4, 96
INDEX_HEADS, INDEX_DIM = 3, 32
LAYERS = ["linear_attention", "linear_attention", "full_attention"]
QWEN4_CONFIG = TEXT_CONFIG | {
    "model_type": "qwen4_exp_text",
    "layer_types": LAYERS,
    "full_attention_interval": 3,
    "output_gate_type": "sigmoid",
    "hc_count": STREAMS,
    "hc_lowrank": GATE_RANK,
    "indexer_n_heads": INDEX_HEADS,
    "indexer_kv_heads": 1,
    "indexer_head_dim": INDEX_DIM,
    "indexer_budget": 32,  # so that most texts are many times as long
    "indexer_compress_ratio": 4,
    **NGRAM_CONFIG,
}


def published_config(model_type="qwen4_exp", **changes):
    name = {"qwen4_exp": "Qwen4Exp", "qwen4_moe": "Qwen4Moe"}[model_type]
    outer = {"architectures": [f"{name}ForConditionalGeneration"], "model_type": model_type}
    text = QWEN4_CONFIG | {"model_type": f"{model_type}_text"} | changes
    return outer | {"tie_word_embeddings": False, "text_config": text}


def add_gate(weights, name, injects=True):
    weights.norm(f"{name}.hc_norm", STREAMS * HIDDEN, mean=0.5)
    weights.linear(f"{name}.input_mix_weight_down", GATE_RANK, STREAMS * HIDDEN, gain=STREAMS)
    weights.linear(f"{name}.input_mix_weight_up", STREAMS * HIDDEN, GATE_RANK, gain=2)
    if injects:
        weights.linear(f"{name}.block_inject_weight", STREAMS, STREAMS * HIDDEN, gain=STREAMS)


def add_indexer(weights, name):
    weights.linear(f"{name}.index_qk_proj", (INDEX_HEADS + 1) * INDEX_DIM, HIDDEN)
    for part in "qk":
        weights.norm(f"{name}.{part}_layernorm", INDEX_DIM, mean=0)


def random_weights(root=ROOT, fused=True):
    """The same values in every layout."""
    weights = RandomWeights()
    weights.normal(f"{root}.embed_tokens.weight", COMMON["vocab_size"], HIDDEN, deviation=0.5)
    add_gate(weights, f"{root}.hyper_connection_mixer", injects=False)
    weights.linear("lm_head", COMMON["vocab_size"], HIDDEN, gain=2)
    for number, kind in enumerate(LAYERS):
        layer = f"{root}.layers.{number}"
        for block in ("attn", "mlp"):
            add_gate(weights, f"{layer}.{block}_hyper_connection")
        if kind == "linear_attention":
            add_delta_net(weights, f"{layer}.linear_attn")
        else:
            add_attention(weights, f"{layer}.self_attn")
            add_indexer(weights, f"{layer}.self_attn.indexer")
        add_moe(weights, f"{layer}.mlp", fused)
    add_ngrams(weights, f"{root}.layers.1.ple", HIDDEN, STREAMS)
    if root.startswith(ROOT):
        weights.linear("model.visual.merger.linear_fc1", 8, 16, bias=True)
        weights.linear("mtp.fc_hidden", HIDDEN, HIDDEN)
    return weights


def write_qwen4(folder, model_type="qwen4_exp", fused=True, **changes):
    return write_checkpoint(folder, published_config(model_type, **changes), random_weights(fused=fused), shards=3)
