"""Routing in which each expert has a scale of its own."""

from torch import Tensor


def scaled_route(logits: Tensor, top_k: int, scales: Tensor) -> tuple[Tensor, Tensor]:
    """As `TorchBackend.route` with a softmax over the chosen experts, whose weights are then multiplied by `scales`."""
    best, ids = logits.topk(top_k)
    return ids.int(), best.softmax(-1).mul_(scales[ids])
