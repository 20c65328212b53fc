"""Makes layers from a checkpoint's tensors."""

from collections.abc import Sequence
from copy import copy
from functools import cache
from typing import cast

import numpy as np
import torch
from torch import Tensor

from kt_service.checkpoint.config import RopeConfig
from kt_service.checkpoint.cuts import rows_of, take_rows
from kt_service.checkpoint.dense_format import convert, dense_encodings
from kt_service.checkpoint.formats import Encoding, Matrix
from kt_service.checkpoint.gguf.split_weights import SplitRows
from kt_service.checkpoint.shards import Shard, vocabulary_share
from kt_service.checkpoint.weights import Checkpoint
from kt_service.common.errors import StartError
from kt_service.runner.distributed.group import Group
from kt_service.runner.kernels.fp8_cache import FP8_PAIRS
from kt_service.runner.kernels.latent_up import Halves
from kt_service.runner.kernels.torch_backend import TorchBackend
from kt_service.runner.layers.basic import AddCentredNorm, AddNorm, Embedding, Linear, SharedEmbedding, SharedHead
from kt_service.runner.layers.rope import Rope
from kt_service.runner.lora.targets import Part, Targets


class Loader:
    """Reads tensors by their modules' names, without `.weight`; only `tensor` takes a whole name.

    It gives this rank's part of each, and its config counts this rank's heads.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        kernels: TorchBackend,
        group: Group | None = None,
        fp8_cache: bool = False,
        dense_format: str = "auto",
        max_drafts: int = 0,
    ) -> None:
        self.max_drafts = max_drafts  # the positions that a recurrent state must be able to take back
        self.cache_dtype = FP8_PAIRS if fp8_cache else torch.bfloat16  # of GQA and MLA
        self._dense_format, self.expands = dense_format, dense_format == "bf16"
        self.group = group or Group()
        self.kernels = kernels
        self.table_bytes = 0  # of an embedding table that stays in RAM beside a GPU
        self._ropes: dict[RopeConfig, Rope] = {}
        self._open(checkpoint)

    def _open(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.shard = Shard(checkpoint, self.group.rank, self.group.size)
        self.config = self.shard.config
        self.family = checkpoint.family
        self.targets = Targets(self.family, self.kernels, self.shard)
        # An update must fit the served tensors, so these two stay as they were at the start.
        self._encodings = dense_encodings(checkpoint, self._dense_format)
        self._halved = {name for name in checkpoint.weights if checkpoint.halves_of(name) and not self.expands}

    def for_head(self, checkpoint: Checkpoint) -> "Loader":
        """Makes an MTP head's layers. No adapter reaches them, and they take no room in a LoRA slot."""
        other = copy(self)
        other._open(checkpoint)
        return other

    def for_rewrite(self, checkpoint: Checkpoint) -> "Loader":
        """Makes the same layers from other values, on the host."""
        other, kernels = copy(self), copy(self.kernels)
        kernels.device = torch.device("cpu")
        other.checkpoint, other.kernels, other._ropes = checkpoint, kernels, {}
        other.targets = Targets(self.family, kernels, self.shard)
        return other

    def linear(self, *names: str, bias: bool = False) -> Linear:
        """Several matrices with the same input are stacked into one."""
        if self.shard.cut(f"{names[0]}.weight").columns and not self.group.leads:
            bias = False  # the ranks' outputs are summed
        biases = torch.cat([self.tensor(f"{name}.bias") for name in names]) if bias else None
        return self.stack([self.matrix(name) for name in names], [Part(name) for name in names], biases)

    def rearranged(self, *parts: Part) -> Linear:
        """Stacks chosen rows of several matrices with the same input."""
        whole, halves = cache(self.matrix), cache(self.checkpoint.read_halves)

        def rows_of_part(module: str, rows: np.ndarray | None) -> Matrix:
            if rows is None:
                return whole(module)
            if (name := f"{module}.weight") not in self._halved:
                return take_rows(whole(module), rows)
            weight = cast(SplitRows, self.checkpoint.weights[name])
            half, places = weight.locate(self.shard.cut(name).of(np.arange(weight.shape[0]))[rows])
            return take_rows(halves(name)[half], places)

        return self.stack([rows_of_part(*part) for part in parts], parts)

    def stack(self, matrices: Sequence[Matrix], parts: Sequence[Part], bias: Tensor | None = None) -> Linear:
        name = f"{parts[0].module}.weight"
        margins = self.shard.cut(name).margins(matrices[0].encoding, self.checkpoint.weights[name].shape[1])
        return Linear(self.kernels, self.kernels.load_matrix(matrices), self.targets.add(*parts), bias, margins)

    def embedding_and_head(self) -> tuple[Embedding | SharedEmbedding, Linear | SharedHead]:
        """Builds both. Where they are one matrix, an adapter still has a pair for each."""
        family, group = self.family, self.group
        matrix = self.matrix(family.embedding)
        table = self.kernels.load_matrix([matrix]) if self.config.tied_embedding else self.kernels.load_table(matrix)
        if not self.config.tied_embedding and self.kernels.device.type != "cpu":
            self.table_bytes = self.kernels.matrix_bytes(matrix)
        del matrix
        embedding = Embedding(self.kernels, table, self.targets.add(Part(family.embedding), by_rows=False))
        if self.config.tied_embedding:
            head = Linear(self.kernels, table, self.targets.add(Part(family.head)))
        else:
            head = self.linear(family.head)
        if group.is_alone:
            return embedding, head
        size, share = self.config.vocab_size, vocabulary_share(self.config, group.size)
        tokens = range(size)[group.rank * share :][:share]
        return SharedEmbedding(embedding, tokens, group), SharedHead(head, share, size, group)

    def matrix(self, name: str) -> Matrix:
        name = f"{name}.weight"
        matrix, encoding = self.checkpoint.read_matrix(name), self._encodings[name]
        try:
            matrix = matrix if matrix.encoding == encoding else self._convert(matrix, encoding)
        except ValueError as error:
            raise StartError(f"{name} cannot be quantised, since {error}; drop --dense-format") from None
        return self.shard.cut(name).of_matrix(matrix)

    def latent_up(self, name: str) -> Matrix | Halves:
        """MLA's `up`. A GGUF may have it in two quantised halves, which cannot be joined."""
        if f"{name}.weight" not in self._halved:
            return self.matrix(name)
        halves, own = self.checkpoint.read_halves(f"{name}.weight"), range(self.group.rank, self.group.rank + 1)
        return Halves(*(rows_of(own, len(half.codes) // self.group.size).of_matrix(half) for half in halves))

    def tensor(self, name: str) -> Tensor:
        """Reads a tensor onto the device without rounding: FP32, or int32 for a table of ids."""
        return torch.from_numpy(self.shard.cut(name).of(self.checkpoint.read_exact(name))).to(self.kernels.device)

    def norm_weight(self, name: str) -> Tensor:
        return self.tensor(self.family.norm_tensor(name)) + self.config.norm_offset

    def add_norm(self, name: str, output_scale: float = 1.0) -> AddNorm:
        weight = self.norm_weight(name) * output_scale
        kind = AddCentredNorm if self.config.centred_norms else AddNorm
        return kind(self.kernels, weight, self.config.residual_scale, self.config.norm_eps)

    def rope(self, config: RopeConfig) -> Rope:
        """Layers with the same settings get the same one, and so share a batch's angles."""
        if config not in self._ropes:
            self._ropes[config] = Rope(config, self.kernels.device)
        return self._ropes[config]

    def _convert(self, matrix: Matrix, encoding: Encoding) -> Matrix:
        return convert(matrix, encoding)
