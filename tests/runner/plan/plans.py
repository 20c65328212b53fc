"""Plans for tests."""

import math
from dataclasses import replace

from kt_service.common.settings import Settings
from kt_service.runner.plan.budget import budget_of, subject_of
from kt_service.runner.plan.meta_model import meta_model
from kt_service.sidecar.preflight import outline_of


def budget(folder, **options):
    """As in `running_loop`, there are no drafts unless they are asked for."""
    with outline_of(Settings(model=str(folder), **{"speculative_algorithm": "none"} | options)) as outline:
        return budget_of(outline, subject_of(outline))


def pretend_ram(monkeypatch, size):
    for module in ("runner.plan.budget", "runner.worker.device", "sidecar.preflight"):
        monkeypatch.setattr(f"kt_service.{module}.free_memory", lambda: int(size))


def pretend_table_in_ram(monkeypatch):
    """A pretended GPU's backend is on the CPU, so the plan would count the embedding table with the other weights."""

    def with_table_in_ram(checkpoint, *arguments):
        meta, table = meta_model(checkpoint, *arguments), checkpoint.weights[f"{checkpoint.family.embedding}.weight"]
        size = int(table.encoding.bits * math.prod(table.shape)) // 8
        return replace(meta, weight_bytes=meta.weight_bytes - size, table_bytes=size)

    monkeypatch.setattr("kt_service.runner.plan.budget.meta_model", with_table_in_ram)
