"""Small valid inputs, made without torch so that the sanitizers see only our code."""

import fcntl
import json
import os
from contextlib import contextmanager

import numpy as np
from safetensors.numpy import save_file

from kt_service.checkpoint.weights import open_checkpoint
from kt_service.sidecar.adapters import packed_file
from tests.support.reference import RoutedAdapter, random_factors

CONFIG = {
    "model_type": "granitemoe",
    "vocab_size": 40,
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "intermediate_size": 32,
    "num_local_experts": 3,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 64,
    "tie_word_embeddings": True,
}


def write_model(folder):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    family, rng = open_checkpoint(folder, "dummy").family, np.random.default_rng(0)
    shapes = family.dense_shapes() | family.expert_shapes(0) | family.expert_shapes(1)
    weights = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors")
    return folder


def packed_adapter(layout, rank):
    rng = np.random.default_rng(rank)
    factors = [random_factors(rng, layout.experts, layout.hidden, layout.width, rank) for _ in range(layout.layers)]
    with packed_file(RoutedAdapter(*factors), layout) as memfd:
        return contents(memfd)


def contents(descriptor):
    return os.pread(descriptor, os.fstat(descriptor).st_size, 0)


@contextmanager
def memory_file(data=b"", is_sealed=False):
    with os.fdopen(os.memfd_create("test", os.MFD_ALLOW_SEALING), "wb", buffering=0) as file:
        file.write(data)
        if is_sealed:
            fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
        yield file.fileno()


def resized(rng, data):
    """Mostly as it is."""
    pages = 4096 * rng.randint(1, 8)
    return rng.choice([data] * 12 + [data[: rng.randrange(64)], data[:-pages], data + bytes(pages), data[:-1]])
