"""The benchmarks' inputs: a text, or a trace of the experts that each token chose, int32 [tokens, layers, top_k]."""

from pathlib import Path
from pydoc_data.topics import topics
from zipfile import BadZipFile

import numpy as np

from kt_service.checkpoint.config import ModelConfig
from kt_service.common.errors import StartError

VERSION = 1
UNIFORM_TOKENS = 4099  # a prime, so that no batch size walks in step with it
DEFAULT_TOPICS = ("execmodel", "objects", "exceptions", "compound")  # of the Python reference manual


def save_trace(path: Path, ids: np.ndarray, experts: int) -> None:
    try:
        with path.open("wb") as file:
            np.savez_compressed(file, version=VERSION, ids=ids.astype(np.int32), experts=experts)
    except OSError as error:
        raise StartError(f"cannot write {path} ({error.strerror}); give another --output") from None


def read_trace(path: Path) -> tuple[np.ndarray, int]:
    """Gives the ids, and the number of experts in a layer."""
    try:
        with np.load(path, allow_pickle=False) as file:
            version, ids = int(file["version"]), file["ids"].astype(np.int32)
            experts = int(file["experts"] if "experts" in file else ids.max() + 1)
    except (OSError, ValueError, KeyError, TypeError, EOFError, BadZipFile) as error:
        raise StartError(f"cannot read the trace {path} ({error}); record one with kt-bench routing") from None
    if version != VERSION:
        raise StartError(f"{path} is a trace of version {version}; use the release that recorded it")
    if ids.ndim != 3 or len(ids) < 2 or not ids.size or ids.min() < 0 or ids.max() >= experts:
        raise StartError(f"{path} does not hold the choices of 2 tokens or more; record a trace with kt-bench routing")
    return ids, experts


def load_trace(path: Path, config: ModelConfig) -> np.ndarray:
    """A trace with fewer layers than the model repeats them."""
    ids, _ = read_trace(path)
    if ids.shape[2] != config.top_k or ids.max() >= config.num_experts:
        raise StartError(
            f"{path} is not a trace of layers that choose {config.top_k} of {config.num_experts} experts; "
            "record one from a model of this shape"
        )
    return ids.take(np.arange(len(config.moe_layers)) % ids.shape[1], 1)


def uniform_trace(config: ModelConfig) -> np.ndarray:
    random = np.random.default_rng(0)
    layers = (random.random((UNIFORM_TOKENS, config.num_experts), np.float32) for _ in config.moe_layers)
    return np.stack([ranks.argpartition(config.top_k - 1)[:, : config.top_k].astype(np.int32) for ranks in layers], 1)


def rates_of(trace: np.ndarray, experts: int) -> np.ndarray:
    """How often a token chooses each of [layers, experts]."""
    return np.stack([np.bincount(ids.ravel(), minlength=experts) for ids in trace.swapaxes(0, 1)]) / len(trace)


def read_tokens(folder: Path, path: Path | None, most: int, trust_remote_code: bool) -> list[int]:
    from kt_service.text.tokenizer.tokenizer import load_tokenizer  # slow to import

    try:
        text = path.read_text(encoding="utf-8-sig") if path else "\n".join(topics[name] for name in DEFAULT_TOPICS)
    except (OSError, UnicodeError) as error:
        raise StartError(f"cannot read --text {path} ({error}); give a UTF-8 text file") from None
    if (tokenizer := load_tokenizer(folder, trust_remote_code)) is None:
        raise StartError(f"{folder} has no tokenizer; give a model that has one")
    token_ids = tokenizer.encode(text, add_special_tokens=False)[:most]
    if len(token_ids) < 2:
        raise StartError("the text must have at least 2 tokens; give a longer --text or more --tokens")
    return token_ids
