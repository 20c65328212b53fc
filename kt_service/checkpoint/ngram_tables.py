"""Finds the tables of an n-gram embedding, with the constants of their hash, among a checkpoint's tensors."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from kt_service import _engine
from kt_service.checkpoint.families.family import Family
from kt_service.checkpoint.families.ngrams import MODULE, HashConstants, NGramConfig
from kt_service.checkpoint.families.qwen4 import Qwen4
from kt_service.checkpoint.formats import BF16
from kt_service.checkpoint.gguf.tensors import GgufTensors
from kt_service.checkpoint.layouts import WRONG_CONFIG
from kt_service.checkpoint.row_table import RowTable, random_table
from kt_service.checkpoint.stored_weight import StoredWeight
from kt_service.checkpoint.tensor_files import StoredTensor, Tensors
from kt_service.common.errors import StartError

EMBEDDING = f"{MODULE}.ple_embedding"  # within a layer
CONSTANTS = {"multipliers": "layer_multipliers", "sizes": "ngram_heads_vocab_sizes", "offsets": "ngram_heads_offsets"}
GGUF_TABLE = "per_layer_token_embd.weight"


@dataclass(frozen=True)
class NGramTable:
    config: NGramConfig
    layer: int
    table: RowTable | None = None  # None for random weights
    stored: Mapping[str, StoredTensor] = field(default_factory=dict)  # those of the CONSTANTS that the files have

    def __post_init__(self) -> None:
        if self.table and not self.stored:  # stored ones wait for `open`, since a plan may have only the headers
            self._check(self.constants(), self.table)

    @property
    def weights(self) -> list[StoredWeight]:
        constants = (StoredWeight(tensor.shape, BF16, tensor) for tensor in self.stored.values())
        return [*(self.table.parts if self.table else ()), *constants]

    def constants(self) -> HashConstants:
        stored = {key: tuple(tensor.read().tolist()) for key, tensor in self.stored.items()}
        return self.config.constants[self.config.layers.index(self.layer)]._replace(**stored)

    def open(self) -> _engine.NGramReader:
        constants, width = self.constants(), self.config.row_width
        with nullcontext(self.table) if self.table else random_table(rows_of(constants), width) as table:
            self._check(constants, table)
            return _engine.NGramReader(table.open(), *constants, self.config.end_token)

    def _check(self, constants: HashConstants, table: RowTable) -> None:
        config, (multipliers, sizes, offsets), first = self.config, constants, table.parts[0].codes
        counts_fit = (len(multipliers), len(sizes), len(offsets)) == (config.size, config.heads, config.heads)
        if not counts_fit or min(sizes) < 1 or min(offsets) < 0 or not any(multipliers) or max(multipliers) >> 63 > 0:
            raise StartError(f"the constants of the hash for {first} are damaged; download the model again")
        if rows_of(constants) > table.rows:
            raise StartError(
                f"the table that starts with {first} has {table.rows:,} rows, but its hash reaches "
                f"{rows_of(constants):,}; finish the download, and {WRONG_CONFIG}"
            )


NGramTables = dict[int, NGramTable]  # by layer


def rows_of(constants: HashConstants) -> int:
    """The rows that a table needs."""
    return max(map(sum, zip(constants.offsets, constants.sizes, strict=False)))


def random_tables(family: Family) -> NGramTables:
    return {layer: NGramTable(config, layer) for config, layer in _layers_of(family)}


def stored_tables(folder: Path, family: Family, tensors: Tensors) -> NGramTables:
    tables = {}
    for config, layer in _layers_of(family):
        module = f"{family.layer(layer)}.{EMBEDDING}"
        if not (table := RowTable.find(f"{module}.ngram_embedding", config.row_width, tensors)):
            raise StartError(f"{folder} lacks {module}.ngram_embedding.shard_0.weight; {WRONG_CONFIG}")
        stored = {key: tensors[name] for key, end in CONSTANTS.items() if (name := f"{module}.{end}") in tensors}
        for key, tensor in stored.items():
            count = config.size if key == "multipliers" else config.heads
            if tensor.dtype != "I64" or tensor.shape != (count,):
                raise StartError(f"{tensor} must hold {count} numbers in I64; {WRONG_CONFIG}")
        tables[layer] = NGramTable(config, layer, table, stored)
    return tables


def gguf_tables(family: Family, found: GgufTensors) -> NGramTables:
    """A GGUF has one table at most, and its constants are in the config."""
    return {
        layer: NGramTable(config, layer, RowTable((found.table(GGUF_TABLE, config.row_width),)))
        for config, layer in _layers_of(family)
    }


def weights_of(tables: NGramTables) -> dict[str, StoredWeight]:
    return {weight.codes.name: weight for table in tables.values() for weight in table.weights}


def _layers_of(family: Family) -> list[tuple[NGramConfig, int]]:
    config = family.config.ngrams if isinstance(family, Qwen4) else None
    return [(config, layer) for layer in config.layers] if config else []
