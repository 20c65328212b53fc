"""Plans for tests."""

from kt_service.common.settings import Settings
from kt_service.runner.plan.budget import budget_of, subject_of
from kt_service.sidecar.preflight import outline_of


def budget(folder, **options):
    with outline_of(Settings(model=str(folder), **options)) as outline:
        return budget_of(outline, subject_of(outline))


def pretend_ram(monkeypatch, size):
    for module in ("runner.plan.budget", "runner.worker.device", "sidecar.preflight"):
        monkeypatch.setattr(f"kt_service.{module}.free_memory", lambda: int(size))
