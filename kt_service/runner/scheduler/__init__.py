"""Decides which tokens each step computes, and which cache pages and adapter slots they use. It holds no tensors."""

from kt_service.runner.scheduler.adapters import AdapterRegistry, AdapterSource
from kt_service.runner.scheduler.groups import FULL, SPARE_PAGE, STATE, CacheGroup, CacheSize, PageCopy
from kt_service.runner.scheduler.lora_slots import Seats
from kt_service.runner.scheduler.pace import Pace
from kt_service.runner.scheduler.scheduler import Scheduler
from kt_service.runner.scheduler.sequence import Chunk, Save, Sequence
from kt_service.runner.scheduler.stats import LoopStats

__all__ = [
    "FULL",
    "SPARE_PAGE",
    "STATE",
    "AdapterRegistry",
    "AdapterSource",
    "CacheGroup",
    "CacheSize",
    "Chunk",
    "LoopStats",
    "Pace",
    "PageCopy",
    "Save",
    "Scheduler",
    "Seats",
    "Sequence",
]
