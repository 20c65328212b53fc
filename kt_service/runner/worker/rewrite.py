"""Gives a loaded model other weights in place, so that the addresses in captured graphs stay right.

A layer is built afresh on the host, by the code that built the served one. Then each of its tensors is copied over its
twin. So whatever a layer derives from its weights, by stacking, sharding or arithmetic, follows them.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from kt_service import _engine
from kt_service.runner.kernels.lora import LoRASite
from kt_service.runner.kernels.torch_backend import TorchBackend
from kt_service.runner.layers.batch import CausalLM
from kt_service.runner.layers.loader import Loader
from kt_service.runner.models import load_model


def rewrite(model: CausalLM, load: Loader, layer: int | None) -> None:
    """`load` builds on the host. No layer means the embedding and the head."""
    if layer is None:
        load.config = replace(load.config, num_layers=0)
        served: Any = model
        fresh: Any = load_model(load)
        del fresh.layers
    else:
        served, fresh = model.layers[layer], model.load_layer(load, layer)
    for target, source in _twins(served, fresh, set()):
        if isinstance(source, _engine.DenseMatrix):
            target.copy_from(source)
        elif target.shape == source.shape:
            target.copy_(source)
        else:
            raise ValueError(f"a tensor of shape {list(target.shape)} would become {list(source.shape)}")


def _twins(served: Any, fresh: Any, seen: set[int]) -> Iterator[tuple[Any, Any]]:
    """It follows the fresh object, which has no caches."""
    if fresh is None or fresh is served or id(fresh) in seen or isinstance(fresh, TorchBackend | LoRASite):
        return
    if type(served) is not type(fresh):
        raise ValueError(f"a {type(served).__name__} would become a {type(fresh).__name__}")
    seen.add(id(fresh))
    if isinstance(fresh, Tensor | _engine.DenseMatrix):
        yield served, fresh
    else:
        members = _members(served)
        for key, member in _members(fresh).items():
            yield from _twins(members[key], member, seen)


def _members(value: Any) -> dict[Any, Any]:
    if isinstance(value, partial):
        return dict(enumerate(value.args)) | value.keywords
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return value
    return getattr(value, "__dict__", {}) if type(value).__module__.startswith("kt_service.") else {}
