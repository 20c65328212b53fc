"""Models whose layers have experts of different sizes, and a check of what the cache holds."""

import numpy as np
import torch

from tests.support.checkpoints import change_config, read_weights, replace_weights, write_random_checkpoint
from tests.support.releases import LAYOUTS, write_twin

LAYERS = ("int8", "int4", "mxfp4")


def write_mixed(root, **sizes):
    """Gives a release with three sizes of expert, and a twin that has its values unquantised."""
    release = write_random_checkpoint(root / "release", "qwen3_moe", **sizes)
    stored, exact = read_weights(release), read_weights(release)
    torch.manual_seed(0)
    for layer, layout in enumerate(LAYERS):
        for name in [name for name in exact if f"layers.{layer}.mlp.experts." in name]:
            tensors, exact[name] = LAYOUTS[layout][2](stored.pop(name).float())
            stored |= {name.removesuffix("weight") + end: tensor for end, tensor in tensors.items()}
    twin = write_twin(release, root / "twin", exact)
    replace_weights(release, stored)
    return change_config(release, quantization_config={"quant_method": "compressed-tensors"}), twin


def records_of(arena, layer, expert):
    stored = np.asarray(memoryview(arena))[arena.layout.layer_offsets[layer] :]
    return np.concatenate([stored[at : at + size] for at, size in arena.layout.layer(layer).record_spans(expert)])


def assert_holds_its_experts(resident, arena):
    """The tables agree with each other, and each of this rank's slots lies in its memory and holds its expert."""
    tables, slot_of = resident.tables, resident.slot_of.cpu().numpy()
    owners = tables.owners.cpu().numpy().reshape(-1, tables.max_slots)
    layers, experts = np.nonzero(slot_of >= 0)
    assert (
        owners[resident.classes.class_of[layers], slot_of[layers, experts]] == layers * tables.experts + experts
    ).all()
    assert (owners >= 0).sum() == len(layers)
    for layer, expert in (resident.own_slot_of >= 0).nonzero().tolist():
        slot, expected = int(resident.own_slot_of[layer, expert]), records_of(arena, layer, expert)
        assert (slot + 1) * len(expected) <= resident.capacity
        assert np.array_equal(resident.banks[layer][slot].cpu(), expected)
