"""The runner's side of LoRA: which modules take adapters, and loading and seating both halves of one."""

from kt_service.runner.lora.adapters import TRIAL_SLOT, Adapters, LoadedAdapter
from kt_service.runner.lora.targets import Part, Targets

__all__ = ["TRIAL_SLOT", "Adapters", "LoadedAdapter", "Part", "Targets"]
