"""What each rank does in a weight update. Rank 0 is called between steps, and tells the others."""

import pickle
from collections.abc import Hashable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kt_service import _engine
from kt_service.checkpoint.stored_weight import StoredWeight
from kt_service.common.errors import StartError
from kt_service.common.records import GroupAddress
from kt_service.runner.kernels.lora import LoRASite
from kt_service.runner.kernels.torch_backend import TorchBackend
from kt_service.runner.layers.batch import CausalLM
from kt_service.runner.layers.loader import Loader
from kt_service.runner.models import load_head, load_model
from kt_service.runner.offload.executors import Executors
from kt_service.runner.offload.stream import Stream
from kt_service.runner.worker.head import LoadedHead
from kt_service.runner.worker.ngram_rows import NGramRows
from kt_service.runner.worker.pool import Pool, Use
from kt_service.runner.worker.trainer_group import Payload, TrainerGroup


class RankWeights:
    def __init__(
        self, loader: Loader, model: CausalLM, stream: Stream, executors: Executors, pool: Pool, ngrams: NGramRows
    ) -> None:
        self._loader, self._model, self._stream, self._executors = loader, model, stream, executors
        self._ranks = group = loader.group
        self._pool, self.ngrams = pool, ngrams
        self.checkpoint, self.expands, self.ranks = loader.checkpoint, loader.expands, group.size
        self.head: LoadedHead | None = None  # for multi-token prediction. Only a lone rank has one
        self.trainers: dict[str, TrainerGroup] = {}  # by the group's name
        group.obey("rewrite", self._rewrite)
        group.obey("join", lambda fields: self.join(GroupAddress(*fields)))
        group.obey("leave", self.leave)
        group.obey("listen", lambda name, payloads: self.trainers[name].discard([Payload(*one) for one in payloads]))

    @property
    def gpu_needs(self) -> dict[Hashable, int]:
        """What the trainers' groups take from the pool."""
        sizes = [trainer.gpu_bytes for trainer in self.trainers.values()]
        return {Use.CUDA: sum(own for own, _ in sizes), Use.RECEIVING: sum(sent for _, sent in sizes)}

    def rewrite(self, layer: int | None, weights: dict[str, StoredWeight]) -> None:
        """Replaces some weights of a layer, or with None, of the embedding and the head."""
        described = pickle.dumps(weights)
        self._ranks.tell("rewrite", layer, described)
        if problems := self._rewrite(layer, described):
            raise StartError(f"{next(iter(weights))} could not be replaced ({problems[0]}); check its format")

    def rewrite_head(self, weights: dict[str, StoredWeight]) -> None:
        """Replaces some of the MTP head's weights, in the way of `rewrite`."""
        assert self.head
        self.head.checkpoint.weights.update(weights)
        with torch.inference_mode(), self._stream.current():
            load = self._loader.for_rewrite(self.checkpoint)
            _copy_over(self.head.layers, load_head(load, self._model, self.head.checkpoint, self.head.experts))
        self._stream.synchronize()

    def refresh_experts(self) -> None:
        """Copies the resident experts in again, after the arena has changed."""
        with torch.inference_mode(), self._stream.current():
            self._executors.refresh_experts()

    def join(self, address: GroupAddress) -> Future[None]:
        self._ranks.tell("join", list(address))
        self.trainers[address.group_name] = TrainerGroup(address, self._ranks.rank, self._stream.device)
        return self.trainers[address.group_name].joined

    def leave(self, name: str) -> Future[None]:
        self._ranks.tell("leave", name)
        return self.trainers.pop(name).leave()

    def have_followers_listen(self, name: str, payloads: list[Payload]) -> None:
        """A broadcast needs every member. They drop what they get, and later read their shards from rank 0's copy."""
        self.trainers[name].expect(payloads)
        self._pool.need(self.gpu_needs)
        self._ranks.tell("listen", name, payloads)

    def close(self) -> None:
        while self.trainers:
            self.trainers.popitem()[1].leave()
        del self._loader, self._model, self.head

    def _rewrite(self, layer: int | None, described: bytes) -> list[str]:
        self.checkpoint.weights.update(pickle.loads(described))
        problem = None
        try:
            with torch.inference_mode(), self._stream.current():
                rewrite(self._model, self._loader.for_rewrite(self.checkpoint), layer)
            self._stream.synchronize()
        except Exception as error:  # on a follower it would end the group
            problem = str(error) or type(error).__name__
        return list(filter(None, self._ranks.gather(problem)))


def rewrite(model: CausalLM, load: Loader, layer: int | None) -> None:
    """Gives a layer new weights in place, so that graphs keep their addresses. None means the embedding and the head.

    `load` builds the layer afresh on the host, and each tensor is copied over the served one. So whatever a layer
    derives from its weights, by stacking, sharding or arithmetic, follows them.
    """
    if layer is None:
        load.config = replace(load.config, num_layers=0)
        served: Any = model
        fresh: Any = load_model(load)
        del fresh.layers
    else:
        served, fresh = model.layers[layer], model.load_layer(load, layer)
    _copy_over(served, fresh)


def _copy_over(served: Any, fresh: Any) -> None:
    for target, source in _tensor_pairs(served, fresh, set()):
        if isinstance(source, _engine.DenseMatrix):
            target.copy_from(source)
        elif target.shape == source.shape:
            target.copy_(source)
        else:
            raise ValueError(f"a tensor of shape {list(target.shape)} would become {list(source.shape)}")


def _tensor_pairs(served: Any, fresh: Any, seen: set[int]) -> Iterator[tuple[Any, Any]]:
    """Pairs each served tensor with its fresh one. It walks the fresh object, which has no caches."""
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
            yield from _tensor_pairs(members[key], member, seen)


def _members(value: Any) -> dict[Any, Any]:
    if isinstance(value, partial):
        return dict(enumerate(value.args)) | value.keywords
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return value
    return getattr(value, "__dict__", {}) if type(value).__module__.startswith("kt_service.") else {}
