"""Loads a folder's experts as the sidecar does, and judges them against float64."""

from contextlib import closing

import numpy as np
import torch

from kt_service.checkpoint.selection import open_experts
from kt_service.common.settings import Settings
from kt_service.runner.offload.link import attach
from kt_service.sidecar.arena import fill
from kt_service.sidecar.process import start_sidecar
from tests.engine.harness import empty_arena
from tests.support.reference import Encoding, Matrix, random_batch, run_experts


def load_arena(folder, **options):
    experts = open_experts(Settings(model=str(folder), **options), folder)
    arena = empty_arena(experts.layout)
    fill(arena, experts, threads=2)
    return arena


def batch(hidden):
    return random_batch(np.random.default_rng(0), [1, 2, 40, 5, 3, 17, 1], hidden, top_k=5)


def run_sidecar(folder, layer, x, ids, weights, **options):
    """The layer's output, and the path that the sidecar names."""
    with start_sidecar(Settings(model=str(folder), **options), folder) as sidecar:
        sidecar.wait_ready()
        with closing(attach(sidecar.address, torch.device("cpu"), len(x))) as link:
            link.begin_step()
            link.submit(
                layer, torch.from_numpy(x.view(np.int16)).view(torch.bfloat16), *map(torch.tensor, (ids, weights))
            )
            out = link.wait().numpy().copy()
            link.end_step()
            return out, link.name


def exact_output(exact, layer, x, ids, weights, **activation):
    """`exact` holds a model's weights under their unquantised names."""
    prefix = f"model.layers.{layer}."
    tensors = {name.removeprefix(prefix): t.double().numpy() for name, t in exact.items() if name.startswith(prefix)}

    def expert(number):
        biases = [None] * 3
        if "mlp.experts.down_proj" in tensors:
            both, down = (tensors[f"mlp.experts.{part}_proj"][number].T for part in ("gate_up", "down"))
            both_bias, down_bias = (tensors[f"mlp.experts.{part}_proj_bias"][number] for part in ("gate_up", "down"))
            matrices, biases = (both[::2], both[1::2], down), (both_bias[::2], both_bias[1::2], down_bias)
        elif "block_sparse_moe.input_linear.weight" in tensors:
            both, down = (tensors[f"block_sparse_moe.{part}_linear.weight"][number] for part in ("input", "output"))
            matrices = *np.split(both, 2), down
        else:
            matrices = [tensors[f"mlp.experts.{number}.{part}_proj.weight"] for part in ("gate", "up", "down")]
        return [Matrix(Encoding("bf16"), values, bias=bias) for values, bias in zip(matrices, biases, strict=True)]

    return run_experts(list(map(expert, range(7))), x, ids, weights, **activation)
