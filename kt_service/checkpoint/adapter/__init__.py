"""Reads LoRA adapters, in every layout that docs/lora.md lists, into one form."""

from kt_service.checkpoint.adapter.adapter import PARTS, Adapter, ExpertPairs, Pair, dense_targets, expert_targets
from kt_service.checkpoint.adapter.random_adapter import random_adapter
from kt_service.checkpoint.adapter.stored import open_adapter

__all__ = [
    "PARTS",
    "Adapter",
    "ExpertPairs",
    "Pair",
    "dense_targets",
    "expert_targets",
    "open_adapter",
    "random_adapter",
]
