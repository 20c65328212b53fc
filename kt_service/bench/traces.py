"""A trace is the experts that each token chose in each layer: int32 [tokens, layers, top_k]."""

from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from kt_service.checkpoint.config import ModelConfig
from kt_service.common.errors import StartError

VERSION = 1
UNIFORM_TOKENS = 4099  # a prime, so that no batch size walks in step with it


def save_trace(path: Path, ids: np.ndarray) -> None:
    try:
        with path.open("wb") as file:
            np.savez_compressed(file, version=VERSION, ids=ids.astype(np.int32))
    except OSError as error:
        raise StartError(f"cannot write {path} ({error.strerror}); give another --output") from None


def load_trace(path: Path, config: ModelConfig) -> np.ndarray:
    try:
        with np.load(path, allow_pickle=False) as file:
            version, ids = int(file["version"]), file["ids"].astype(np.int32)
    except (OSError, ValueError, KeyError, TypeError, EOFError, BadZipFile) as error:
        raise StartError(f"cannot read the trace {path} ({error}); record one with kt-bench routing") from None
    if version != VERSION:
        raise StartError(f"{path} is a trace of version {version}; use the release that recorded it")
    layers = len(config.moe_layers)
    fits = ids.ndim == 3 and ids.size and ids.shape[1] >= layers and ids.shape[2] == config.top_k
    if not fits or ids.min() < 0 or ids.max() >= config.num_experts:
        raise StartError(
            f"{path} is not a trace of {layers} layers that choose {config.top_k} of {config.num_experts} experts; "
            "record one from a model of this shape"
        )
    return ids[:, :layers]


def uniform_trace(config: ModelConfig) -> np.ndarray:
    random = np.random.default_rng(0)
    layers = (random.random((UNIFORM_TOKENS, config.num_experts), np.float32) for _ in config.moe_layers)
    return np.stack([ranks.argpartition(config.top_k - 1)[:, : config.top_k].astype(np.int32) for ranks in layers], 1)


def counts_of(trace: np.ndarray, experts: int) -> np.ndarray:
    """[layers, experts]"""
    return np.stack([np.bincount(ids.ravel(), minlength=experts) for ids in trace.swapaxes(0, 1)])
