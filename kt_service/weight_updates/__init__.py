"""Changes a running model's weights. See docs/updates.md."""

from kt_service.weight_updates.updater import Updater

__all__ = ["Updater"]
