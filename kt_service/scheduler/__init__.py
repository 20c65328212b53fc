"""Decides which tokens each step computes, and which cache pages and adapter slots they use. It holds no tensors."""

from kt_service.scheduler.adapters import AdapterRegistry, AdapterSource
from kt_service.scheduler.groups import FULL, PAGE_TOKENS, SPARE_PAGE, STATE, CacheGroup, CacheSize, PageCopy
from kt_service.scheduler.pace import Pace
from kt_service.scheduler.scheduler import Scheduler
from kt_service.scheduler.seats import Seats
from kt_service.scheduler.sequence import Chunk, Save, Sequence
from kt_service.scheduler.stats import LoopStats

__all__ = [
    "FULL",
    "PAGE_TOKENS",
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
