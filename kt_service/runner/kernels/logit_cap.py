"""The soft cap on a model's logits."""

from torch import Tensor


def cap_logits(logits: Tensor, cap: float) -> Tensor:
    """Turns FP32 [tokens, vocabulary] into cap * tanh(logits / cap), in place."""
    return logits.div_(cap).tanh_().mul_(cap)
