"""The names under which a model's tensors may come, and the parts of the model that each stands for."""

from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from kt_service.checkpoint.families.family import FUSED_PARAMETERS, Block, Family, Shapes, under
from kt_service.checkpoint.layouts import match_weights
from kt_service.checkpoint.ngram_tables import EMBEDDING
from kt_service.checkpoint.stored_weight import StoredWeight
from kt_service.checkpoint.tensor_files import Tensors
from kt_service.common.errors import StartError

Blocks = list[tuple[Block, Block, Block]]  # of each expert


class ExpertPart(NamedTuple):
    layer: int  # among the MoE layers
    expert: int
    matrix: int  # gate, up or down
    is_bias: bool


WeightPart = str | ExpertPart  # any other weight goes by its name


@dataclass
class ExpertTensor:
    shape: tuple[int, ...]
    blocks: dict[ExpertPart, Block] = field(default_factory=dict)
    is_bias: bool = False


class WeightNames:
    """The served checkpoint's names. Experts may come stacked where it has them one by one, and the reverse."""

    def __init__(self, family: Family) -> None:
        self.family, self.dense = family, family.dense_shapes()
        self.experts: dict[str, ExpertTensor] = {}
        for index, layer in enumerate(family.config.moe_layers):
            for spelling in _spellings(family):
                if (shapes := spelling.expert_shapes(layer)).keys().isdisjoint(self.experts):
                    blocks = [spelling.expert_blocks(layer, expert) for expert in range(family.config.num_experts)]
                    self._add(index, shapes, blocks)

    def stored_name(self, name: str) -> str:
        """Transformers holds some modules under other names than it saves."""
        number, _, rest = name.removeprefix(f"{self.family.layers}.").partition(".")
        module, _, end = rest.rpartition(".")
        stored = self.family.trained_modules.get(module)
        return f"{self.family.layers}.{number}.{stored}.{end}" if stored and name not in self.dense else name

    def parts(self, names: Iterable[str]) -> set[WeightPart]:
        """The parts of the model whose codes the tensors of these names hold."""
        parts: set[WeightPart] = set()
        for name in map(_weight_name, names):
            parts.update(self.experts[name].blocks if name in self.experts else {name} & self.dense.keys())
        return parts

    def match(self, tensors: Tensors) -> dict[str, StoredWeight]:
        """Groups the tensors into weights, and checks their names, shapes and types."""
        if packed := next((name for name in tensors if name.endswith(".qweight")), None):
            raise StartError(f"{packed} does not show which packing of GPTQ or AWQ it has; update from disk instead")
        if table := next((name for name in tensors if f".{EMBEDDING}." in name), None):
            cure = "leave it out, or update from disk"
            raise StartError(f"{table} belongs to the n-gram table, which stays in its files; {cure}")
        names = list(map(_weight_name, tensors))
        experts = {name: self.experts[name] for name in names if name in self.experts}
        expected = {name: self.dense[name] for name in names if name in self.dense}
        expected |= {name: tensor.shape for name, tensor in experts.items()}
        transposed = {name for name, tensor in experts.items() if self.family.transposed_experts and not tensor.is_bias}
        try:
            return match_weights(Path("the update"), tensors, expected, self.family.skips, transposed)
        except StartError as error:
            cure = "send the served checkpoint's names and shapes, and a quantised weight in one call with its scales"
            raise StartError(f"{str(error).rpartition('; ')[0]}; {cure}") from None

    def _add(self, index: int, shapes: Shapes, blocks: Blocks) -> None:
        self.experts |= {name: ExpertTensor(shape) for name, shape in shapes.items()}
        for expert, three in enumerate(blocks):
            for matrix, block in enumerate(three):
                self.experts[block.tensor].blocks[ExpertPart(index, expert, matrix, False)] = block
                if block.bias:
                    biases = self.experts.setdefault(block.bias, ExpertTensor(shapes[block.tensor][:-1], is_bias=True))
                    biases.blocks[ExpertPart(index, expert, matrix, True)] = block


def _spellings(family: Family) -> Iterator[Family]:
    """The family as its files have the experts, and as a trainer may hold them: one by one, or stacked."""
    yield family
    if family.flat_experts or family.interleaved_experts:
        return
    fused = (module for module, parameters in family.fused_experts.items() if parameters == FUSED_PARAMETERS)
    for stacks in ((), *(tuple(under(module, FUSED_PARAMETERS)) for module in fused)):
        other = copy(family)
        other.expert_stacks = stacks
        yield other


def _weight_name(tensor: str) -> str:
    return tensor.removesuffix("_packed").removesuffix("_blocks")
