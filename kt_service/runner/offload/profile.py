"""The routing profile: a model's expert popularity, kept for its next start."""

import json
import logging
import os
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile

import numpy as np
from xxhash import xxh3_64_hexdigest

from kt_service.checkpoint.weights import Checkpoint

logger = logging.getLogger(__name__)

VERSION = 1


class Profile:
    """A profile only saves time, so no trouble with it stops a start or a step."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._may_save = True

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Profile":
        """Named by the last router's weights, so that it follows a model to other folders and expert formats."""
        config = checkpoint.config
        router = checkpoint.read(checkpoint.family.router_tensor(config.moe_layers[-1]))
        cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
        return cls(cache / "kt-service" / "routing" / f"{config.model_type}-{xxh3_64_hexdigest(router.tobytes())}.json")

    def load(self, shape: tuple[int, int]) -> np.ndarray | None:
        try:
            fields = json.loads(self.path.read_bytes())
            if fields["version"] > VERSION:
                self._may_save = False
                logger.warning(
                    f"{self.path} is from a later release; it is left alone, and resident experts are learnt afresh"
                )
                return None
            rates = np.array(fields["rates"], np.float64)
            if rates.shape != shape or not (np.isfinite(rates) & (rates >= 0)).all():
                raise ValueError(f"it does not hold {shape[0]} x {shape[1]} rates")
        except FileNotFoundError:
            return None
        except (OSError, ValueError, TypeError, KeyError) as error:
            logger.warning(
                f"cannot use the routing profile {self.path} ({error!r}); resident experts are learnt afresh"
            )
            return None
        return rates

    def save(self, rates: np.ndarray) -> None:
        if not self._may_save:
            return
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            # A name of its own, since several runners may serve one model.
            with NamedTemporaryFile("w", dir=self.path.parent, suffix=".partial", delete=False) as file:
                try:
                    file.write(json.dumps({"version": VERSION, "rates": rates.round(6).tolist()}))
                    file.flush()
                    os.replace(file.name, self.path)
                finally:
                    with suppress(FileNotFoundError):
                        os.unlink(file.name)
        except OSError as error:
            self._may_save = False
            logger.warning(
                f"cannot save the routing profile {self.path} ({error.strerror}); set XDG_CACHE_HOME to keep it"
            )
