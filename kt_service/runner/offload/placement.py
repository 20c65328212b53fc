"""Chooses the first resident experts: as KTransformers' flags say, or from the routing profile of an earlier start."""

import json
import logging
import os
from contextlib import suppress
from glob import glob
from pathlib import Path
from tempfile import NamedTemporaryFile

import numpy as np
import torch
from xxhash import xxh3_64_hexdigest

from kt_service.checkpoint.config import ModelConfig
from kt_service.checkpoint.weights import Checkpoint
from kt_service.common.errors import StartError
from kt_service.common.settings import Settings

logger = logging.getLogger(__name__)

FAINT = 1e-9  # rates below it put experts in an order, which the first real counts overrule
PROFILE_VERSION = 1


def first_rates(settings: Settings, config: ModelConfig) -> np.ndarray | None:
    """How often each of [MoE layers, experts] is chosen, or None if the flags leave that to the saved profile."""
    strategy, shape = settings.kt_expert_placement_strategy, (len(config.moe_layers), config.num_experts)
    if (path := settings.init_expert_location) not in (None, "trivial"):  # SGLang's word for none
        if strategy in (None, "frequency"):
            counts = _read_counts(str(path), config)
            return config.top_k * counts / np.maximum(counts.sum(1, keepdims=True), FAINT)
        logger.warning(f"--init-expert-location has no effect with --kt-expert-placement-strategy {strategy}")
    match strategy:
        case "uniform":
            return np.zeros(shape)
        case "front-loading":
            return np.linspace(FAINT, 0, shape[0] * shape[1]).reshape(shape)
        case "random":
            return FAINT * np.random.default_rng(0).random(shape)
    return None


def _read_counts(path: str, config: ModelConfig) -> np.ndarray:
    def refusal(problem: str) -> StartError:
        return StartError(f"--init-expert-location {path} {problem}; record it again with this model, or drop the flag")

    try:
        stored = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise refusal(f"cannot be read ({error.strerror})") from None
    except Exception:  # a damaged file can raise almost anything
        raise refusal("is not a .pt file of tensors") from None
    counts = stored.get("logical_count") if isinstance(stored, dict) else stored
    if not isinstance(counts, torch.Tensor):
        raise refusal("has no tensor logical_count")
    shapes = [(layers, config.num_experts) for layers in (config.num_layers, len(config.moe_layers))]
    if counts.shape[1:] not in shapes:
        raise refusal(f"has counts of shape {list(counts.shape)}, not [steps, {shapes[0][0]}, {shapes[0][1]}]")
    if not (counts.isfinite() & (counts >= 0)).all():
        raise refusal("has negative or non-finite counts")
    totals = counts.detach().sum(0, dtype=torch.float64).numpy()
    return totals[list(config.moe_layers)] if len(totals) == config.num_layers else totals


class Profile:
    """A model's expert popularity, kept for its next start. It only saves time, so no trouble with it is fatal."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._may_save = True

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Profile":
        """The file is named by the last router's weights, so it follows a model to other folders and formats."""
        config = checkpoint.config
        router = checkpoint.read(checkpoint.family.router_tensor(config.moe_layers[-1]))
        cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
        folder, ending = cache / "kt-service" / "routing", f"-{xxh3_64_hexdigest(router.tobytes())}.json"
        # A GGUF may give the same model another type's name.
        return cls(folder / min(glob(f"*{ending}", root_dir=folder), default=config.model_type + ending))

    def load(self, shape: tuple[int, int]) -> np.ndarray | None:
        try:
            fields = json.loads(self.path.read_bytes())
            if fields["version"] > PROFILE_VERSION:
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
                    file.write(json.dumps({"version": PROFILE_VERSION, "rates": rates.round(6).tolist()}))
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
