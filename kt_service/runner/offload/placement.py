"""KTransformers' ways to choose the resident experts. Here they choose only the first set."""

import logging

import numpy as np
import torch

from kt_service.checkpoint.config import ModelConfig
from kt_service.common.errors import StartError
from kt_service.common.settings import Settings

logger = logging.getLogger(__name__)

FAINT = 1e-9  # rates below it put experts in an order, which the first real counts overrule


def first_rates(settings: Settings, config: ModelConfig) -> np.ndarray | None:
    """[MoE layers, experts], or None if the flags leave it to the saved profile."""
    strategy, shape = settings.kt_expert_placement_strategy, (len(config.moe_layers), config.num_experts)
    if (path := settings.init_expert_location) not in (None, "trivial"):  # SGLang's word for none
        if strategy in (None, "frequency"):
            counts = _read_counts(str(path), config)
            return config.top_k * counts / np.maximum(counts.sum(1, keepdims=True), FAINT)
        logger.warning(f"--init-expert-location has no effect with --kt-expert-placement-strategy {strategy}")
    match strategy:
        case "uniform":
            return np.zeros(shape)
        case "front-loading":
            return np.linspace(FAINT, 0, shape[0] * shape[1]).reshape(shape)
        case "random":
            return FAINT * np.random.default_rng(0).random(shape)
    return None


def _read_counts(path: str, config: ModelConfig) -> np.ndarray:
    def refusal(problem: str) -> StartError:
        return StartError(f"--init-expert-location {path} {problem}; record it again with this model, or drop the flag")

    try:
        stored = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise refusal(f"cannot be read ({error.strerror})") from None
    except Exception:  # a damaged file can raise almost anything
        raise refusal("is not a .pt file of tensors") from None
    counts = stored.get("logical_count") if isinstance(stored, dict) else stored
    if not isinstance(counts, torch.Tensor):
        raise refusal("has no tensor logical_count")
    shapes = [(layers, config.num_experts) for layers in (config.num_layers, len(config.moe_layers))]
    if counts.shape[1:] not in shapes:
        raise refusal(f"has counts of shape {list(counts.shape)}, not [steps, {shapes[0][0]}, {shapes[0][1]}]")
    if not (counts.isfinite() & (counts >= 0)).all():
        raise refusal("has negative or non-finite counts")
    totals = counts.detach().sum(0, dtype=torch.float64).numpy()
    return totals[list(config.moe_layers)] if len(totals) == config.num_layers else totals
