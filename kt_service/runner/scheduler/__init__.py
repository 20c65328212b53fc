"""Decides which tokens each step computes, and which cache pages and adapter slots they use. It holds no tensors."""

from kt_service.runner.scheduler.adapters import AdapterSource, LoRARegistry
from kt_service.runner.scheduler.groups import FULL, SPARE_PAGE, STATE, CacheGroup, CacheSize, PageCopy
from kt_service.runner.scheduler.lora_slots import LoRASlotPool
from kt_service.runner.scheduler.pace import Pace
from kt_service.runner.scheduler.scheduler import Scheduler
from kt_service.runner.scheduler.sequence import Chunk, Save, Sequence
from kt_service.runner.scheduler.stats import CoreStats

__all__ = [
    "FULL",
    "SPARE_PAGE",
    "STATE",
    "AdapterSource",
    "CacheGroup",
    "CacheSize",
    "Chunk",
    "CoreStats",
    "LoRARegistry",
    "LoRASlotPool",
    "Pace",
    "PageCopy",
    "Save",
    "Scheduler",
    "Sequence",
]
