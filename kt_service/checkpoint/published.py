"""The routed experts of a checkpoint as it was published."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from kt_service.checkpoint.families.family import Block, Family
from kt_service.checkpoint.formats import BF16, Encoding, Expert, ExpertEncoding, Matrix
from kt_service.checkpoint.identity import Identity, Sample, shape_of
from kt_service.checkpoint.stored_weight import StoredWeight
from kt_service.common.errors import StartError

FindBlocks = Callable[[int, int], tuple[Block, Block, Block]]  # from a layer and an expert


class PublishedExperts:
    def __init__(self, family: Family, weights: dict[str, StoredWeight], blocks: FindBlocks | None = None) -> None:
        """`blocks` says where an expert is among the weights, if not where the family's own releases have it."""
        self.config = family.config
        self._family, self._weights, self._blocks = family, weights, blocks or family.expert_blocks
        # Those of the whole checkpoint, not only the experts'.
        self.tensors = [tensor for weight in weights.values() for tensor in weight.tensors]
        stored = (weights[block.tensor] for layer in self.config.moe_layers for block in self._blocks(layer, 0))
        self.rounded_from = sorted({weight.codes.dtype for weight in stored} & {"F16", "F32"})
        self.encoding = ExpertEncoding(tuple(map(self._encodings_of, self.config.moe_layers)))

    def read(self, layer: int, expert: int) -> Expert:
        """`layer` is one of `config.moe_layers`. Reads may come from several threads."""
        if layer not in self.config.moe_layers or not 0 <= expert < self.config.num_experts:
            raise IndexError(f"the model has no expert {expert} in layer {layer}")
        return Expert(*map(self._read_block, self._blocks(layer, expert)))

    def origin(self, layer: int, expert: int) -> str:
        """Where an expert is stored, for error messages."""
        tensors = (self._weights[block.tensor].codes for block in self._blocks(layer, expert))
        return " or ".join(dict.fromkeys(map(str, tensors)))

    def identity(self) -> Identity:
        layers, weights = self.config.moe_layers, self._weights
        # Where the releases have a layer's experts in one matrix, its corner is the first one's, transposed.
        flat = self._family.flat_experts
        downs = [self._blocks(layer, 0 if flat else layer % self.config.num_experts)[2] for layer in layers]
        routers = Sample.of([(weights[self._family.router_tensor(layer)], 0) for layer in layers])
        experts = Sample.of([(weights[down.tensor], down.place) for down in downs], flat and not downs[0].transposed)
        return Identity(shape_of(self.config), {"routers": routers, "experts": experts})

    def _encodings_of(self, layer: int) -> tuple[Encoding, ...]:
        encodings = []
        for blocks in zip(*(self._blocks(layer, e) for e in range(self.config.num_experts)), strict=True):
            first, *others = (self._weights[block.tensor] for block in blocks)
            if other := next((weight for weight in others if weight.encoding != first.encoding), None):
                raise StartError(
                    f"{other.codes} is {other.encoding}, but {first.codes.name} is {first.encoding}; "
                    "use a release in which the experts of a layer are all alike"
                )
            if first.encoding != BF16 and blocks[0].transposed:
                raise StartError(
                    f"{first.codes} is {first.encoding}, which is not supported for this architecture; "
                    "use the model's BF16 release, which --expert-format can quantise"
                )
            encodings.append(first.encoding)
        return tuple(encodings)

    def _read_block(self, block: Block) -> Matrix:
        matrix = read_block(self._weights[block.tensor], block)
        return replace(matrix, bias=read_bias(self._weights[block.bias], block)) if block.bias else matrix


def read_block(weight: StoredWeight, block: Block) -> Matrix:
    """Reads one of an expert's matrices, without its bias."""
    matrix = weight.read(block.place, block.rows)
    return Matrix(BF16, np.ascontiguousarray(matrix.codes.T)) if block.transposed else matrix


def read_bias(biases: StoredWeight, block: Block) -> np.ndarray:
    rows = biases.shape[-1]
    return biases.codes.read(block.place * rows, rows)[block.rows].astype(np.float32)
