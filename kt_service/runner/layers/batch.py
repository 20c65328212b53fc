"""What the layers know of the batch that they compute, and what the runner asks of a model."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from kt_service.runner.kernels.lora import LoRASlots
from kt_service.runner.kernels.side_stream import IN_ORDER, SideStream
from kt_service.runner.kernels.torch_backend import PagedBatch, ResidualNorm, TorchBackend
from kt_service.runner.layers.rope import Rope
from kt_service.runner.scheduler.groups import CacheGroup

Caches = list[tuple[CacheGroup, Tensor]]  # the first dim of each tensor counts its group's pages
NewPages = Callable[[CacheGroup, tuple[int, ...], torch.dtype], Tensor]


class Experts(Protocol):
    """The routed experts, wherever they run. Work queued between `submit` and `wait` overlaps theirs."""

    def submit(self, layer: int, x: Tensor, ids: Tensor, weights: Tensor) -> None:
        """`layer` counts MoE layers. x is BF16 [tokens, hidden]; ids (int32) and weights (FP32) are [tokens, top_k]."""

    def wait(self) -> Tensor:
        """FP32 [tokens, hidden], which the caller may change. It is valid until the next `submit`."""


class Embeds(NamedTuple):
    """The tokens whose request gave their embeddings."""

    rows: Tensor  # int64: their places in the batch
    values: Tensor  # FP32 [tokens, hidden]


class NGramIds(NamedTuple):
    """The ids before each token, the nearest first, with -1 before a sequence's start. The host always knows those."""

    earlier: Tensor  # int32 [tokens, size - 1]
    on_host: np.ndarray  # int32 [tokens, size]: first the token's own id, which is negative while it is being sampled


@dataclass(frozen=True)
class ForwardBatch:
    """The tokens of one forward pass, end to end.

    A CUDA graph replays it with other values in these tensors, so layers never bring one to the host.
    """

    token_ids: Tensor  # int32 [tokens]
    positions: Tensor  # int32 [tokens]
    paged: Mapping[CacheGroup, PagedBatch]
    experts: Experts
    lora_slots: LoRASlots | None = None  # None: no token has an adapter
    embeds: Embeds | None = None
    side_stream: SideStream = IN_ORDER
    ngram_ids: NGramIds | None = None
    # By layer, what waits for its rows of an n-gram table and gives them as BF16 [tokens, width]. It is called once.
    ngram_rows: dict[int, Callable[[], Tensor]] = field(default_factory=dict)
    reads_last: bool = False  # only each sequence's last token needs a mixer's output. The others need only be cached
    _angles: dict[Rope, Tensor] = field(default_factory=dict, init=False)

    def angles(self, rope: Rope) -> Tensor:
        """RoPE's cosines and sines, computed once for all the layers that share `rope`."""
        if rope not in self._angles:
            self._angles[rope] = rope(self.positions)
        return self._angles[rope]

    def with_embeds(self, looked_up: Tensor) -> Tensor:
        """The token ids' embeddings, with those that requests gave written over them."""
        return looked_up.index_copy_(0, *self.embeds) if self.embeds else looked_up


@dataclass
class PendingNorm:
    """A block's input, before the residual's add and norm that make it. The first product to read it does those too."""

    kernels: TorchBackend
    norm: ResidualNorm
    result: Tensor | None = None


BlockInput = Tensor | PendingNorm  # BF16 [tokens, hidden]


def materialized(x: BlockInput) -> Tensor:
    if isinstance(x, Tensor):
        return x
    if x.result is None:
        x.result = x.kernels.add_norm(*x.norm)
    return x.result


class Cache:
    """One tensor of a mixer's cache."""

    pages: Tensor  # [pages, *page_shape], once the mixer has allocated it

    def __init__(self, group: CacheGroup, *page_shape: int, dtype: torch.dtype = torch.bfloat16) -> None:
        self.group, self.page_shape, self.dtype = group, page_shape, dtype


class Mixer(ABC):
    """The part of a layer that looks at earlier positions, with the caches that it keeps of them."""

    row_bytes: int  # a generous bound on its temporaries, for each token of a batch
    max_keys = 0  # that a token attends to, where an indexer chooses them

    def __init__(self, device: torch.device, *caches: Cache) -> None:
        self._device = device
        self.caches: list[Cache] = []
        self.page_bytes: Counter[CacheGroup] = Counter()
        self.add_caches(*caches)

    def add_caches(self, *caches: Cache) -> None:
        """A mixer also lists the caches of the other parts of its layer."""
        self.caches += caches
        for cache in caches:
            self.page_bytes[cache.group] += math.prod(cache.page_shape) * cache.dtype.itemsize

    def allocate(self, pages: Mapping[CacheGroup, int], new: NewPages | None = None) -> Caches:
        """Leaves the caches unwritten. Only the pages in use have memory, so a kernel may touch no others."""
        for cache in self.caches:
            shape, kind = (pages[cache.group], *cache.page_shape), cache.dtype
            cache.pages = new(cache.group, shape, kind) if new else torch.empty(shape, dtype=kind, device=self._device)
        return [(cache.group, cache.pages) for cache in self.caches]

    @abstractmethod
    def __call__(self, x: BlockInput, batch: ForwardBatch) -> Tensor:
        """BF16 [tokens, hidden] to FP32 [tokens, hidden], which the layer sums over the ranks."""


class Layer(Protocol):
    """Each half adds `delta`, the half before's output, to the residual in place, and returns its own output.

    Both are FP32 with a token for each token. In a long prefill, `mix` gets the tokens piece by piece, and then `feed`
    gets all of them at once, in a batch whose `paged` is empty.
    """

    @property
    def mixer(self) -> Mixer: ...

    def mix(self, residual: Tensor, delta: Tensor | None, batch: ForwardBatch) -> Tensor: ...

    def feed(self, residual: Tensor, delta: Tensor, batch: ForwardBatch) -> Tensor: ...


class CausalLM(Protocol):
    takes_embeds: bool  # nothing but the embedding reads the token ids

    @property
    def layers(self) -> Sequence[Layer]: ...

    def embed(self, batch: ForwardBatch) -> Tensor:
        """Gives the residual that enters the first layer."""

    def head(self, residual: Tensor, delta: Tensor, lora_slots: LoRASlots | None) -> Tensor:
        """Returns FP32 logits [tokens, vocabulary]."""

    def load_layer(self, load: Any, number: int) -> Layer:
        """Builds one layer. `load` is a Loader, which this module cannot import."""


class DraftHead(Protocol):
    """A layer for multi-token prediction (MTP). From a position's state and the next token, it guesses the one after.

    Its batches hold each position's next token as their ids, and no adapters. What it caches at a position needs only
    `layer.mix`, so `layer.feed` runs on one token for each sequence.
    """

    tokens: Tensor  # int32: those that it may draft, which are the vocabulary's most frequent, or all

    @property
    def layer(self) -> Layer: ...

    @property
    def experts(self) -> Experts:
        """Its own routed experts."""

    def state_of(self, residual: Tensor, delta: Tensor) -> Tensor:
        """What it reads of the model's last residual and delta, which it may change."""

    def embed(self, state: Tensor, batch: ForwardBatch) -> Tensor:
        """Gives the residual that enters its layer."""

    def head(self, residual: Tensor, delta: Tensor) -> tuple[Tensor, Tensor]:
        """Gives the state for a further draft, and FP32 logits with a column for each of `tokens`."""
