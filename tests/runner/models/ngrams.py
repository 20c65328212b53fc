"""The n-gram embedding of the tests' Qwen4: its config, and its tensors as they are published."""

import numpy as np
import torch

ROW_WIDTH, SHARDS, TAPS = 32, 4, 4
HEADS, PRIMES = 6, [211, 223, 227, 229, 233, 239, 241, 251]  # from the base on
NGRAM_CONFIG = {
    "ple_layer_ids": [2],
    "ple_embed_dim": ROW_WIDTH * HEADS,
    "ple_conv_kernel_size": TAPS,
    "ngram_size": 3,
    "heads_per_ngram": 3,
    "ngram_vocab_size_base": 200,
    "make_ngram_vocab_size_divisible_by": 16,
    "split_ngram_parts": SHARDS,
}
MULTIPLIERS = [23703573157769, 20109073645365, 8052911324071]  # not those that this config would derive


def add_ngrams(weights, name, hidden, streams):
    for part in ("key", "query", "conv"):
        weights.norm(f"{name}.norm_{part}", streams * hidden, mean=0.25)
    weights.linear(f"{name}.key_proj", streams * hidden, NGRAM_CONFIG["ple_embed_dim"])
    weights.linear(f"{name}.value_proj", hidden, NGRAM_CONFIG["ple_embed_dim"])
    weights.normal(f"{name}.conv1d.weight", streams * hidden, 1, TAPS, deviation=0.4)
    add_table(weights, name)


def add_table(weights, name, heads=HEADS):
    sizes = torch.tensor(PRIMES[:heads])
    rows = -(-int(sizes.sum()) // 16) * 16
    for shard in range(SHARDS):
        weights.normal(f"{name}.ple_embedding.ngram_embedding.shard_{shard}.weight", rows // SHARDS, ROW_WIDTH)
    weights[f"{name}.ple_embedding.layer_multipliers"] = torch.tensor(MULTIPLIERS)
    weights[f"{name}.ple_embedding.ngram_heads_vocab_sizes"] = sizes
    weights[f"{name}.ple_embedding.ngram_heads_offsets"] = sizes.cumsum(0) - sizes


def rows_for(reader, text):
    """What a reader gives for a whole text."""
    ids = [[text[at - age] if age <= at else -1 for age in range(reader.size)] for at in range(len(text))]
    rows = torch.full((len(text), reader.width), torch.nan, dtype=torch.bfloat16)
    reader.read(np.array(ids, np.int32), rows.view(torch.int16).numpy())
    return rows


def is_table(name):
    """The table and its hash, which come only from disk."""
    return ".ple_embedding." in name


def without_table(weights):
    return {name: tensor for name, tensor in weights.items() if not is_table(name)}
