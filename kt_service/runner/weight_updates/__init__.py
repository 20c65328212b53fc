"""Changes a running model's weights. See docs/updates.md."""

from kt_service.runner.weight_updates.updater import Updater

__all__ = ["Updater"]
