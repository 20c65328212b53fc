"""Which part of each tensor a rank of a tensor-parallel group holds. A tensor without a cut it holds whole.

The vocabulary and the MLPs are cut here, and each mixer by its family's `mixer_cuts`.
"""

from dataclasses import replace
from typing import Any

from kt_service.checkpoint.config import ModelConfig
from kt_service.checkpoint.cuts import (
    COLUMN_STEP,
    WHOLE,
    Cut,
    Cuts,
    IndivisibleError,
    Rank,
    column_step,
    columns_of,
    rows_of,
)
from kt_service.checkpoint.families.family import under
from kt_service.checkpoint.formats import PANEL_ROWS, Encoding
from kt_service.checkpoint.weights import Checkpoint
from kt_service.common.errors import StartError
from kt_service.common.settings import MAX_RANKS


class Shard:
    def __init__(self, checkpoint: Checkpoint, rank: int = 0, size: int = 1) -> None:
        """Raises StartError, on every rank alike, for a size that cannot work."""
        if obstacle := _obstacle(checkpoint, size):
            sizes = ", ".join(str(n) for n in range(1, MAX_RANKS + 1) if not _obstacle(checkpoint, n))
            raise StartError(f"--tp-size {size} cannot work: {obstacle}; use one of {sizes}")
        self._cuts, self.config = _cuts_and_config(checkpoint, rank, size)  # the config counts this rank's heads

    def cut(self, name: str) -> Cut:
        return self._cuts.get(name, WHOLE)


def vocabulary_share(config: ModelConfig, size: int) -> int:
    """How many tokens of the vocabulary each rank holds. The last one may have fewer."""
    return -(-config.vocab_size // (size * PANEL_ROWS)) * PANEL_ROWS


def _obstacle(checkpoint: Checkpoint, size: int) -> str | None:
    try:
        for rank in range(size):
            _cuts_and_config(checkpoint, rank, size)
    except IndivisibleError as error:
        return str(error)
    return None


def _cuts_and_config(checkpoint: Checkpoint, number: int, size: int) -> tuple[Cuts, ModelConfig]:
    config, family = checkpoint.config, checkpoint.family
    if size == 1:
        return {}, config
    rank = Rank(number, size, config.num_heads)
    counts: dict[str, Any] = {"num_heads": len(rank.heads)}
    cuts = dict.fromkeys((f"{family.embedding}.weight", f"{family.head}.weight"), _vocabulary_cut(config, rank))
    for layer in range(config.num_layers):
        mixer, mixer_counts = family.mixer_cuts(layer, rank)
        counts |= mixer_counts
        for name, cut in (under(family.layer(layer), mixer) | _mlp_cuts(checkpoint, layer, rank)).items():
            if name in checkpoint.weights:
                _check_panels(name, cut, checkpoint.weights[name].encoding)
                cuts[name] = cut
    return cuts, replace(config, **counts)


def _vocabulary_cut(config: ModelConfig, rank: Rank) -> Cut:
    share = vocabulary_share(config, rank.size)
    if (rank.size - 1) * share >= config.vocab_size:
        raise IndivisibleError(f"the vocabulary of {config.vocab_size} tokens is too small for that many ranks")
    return Cut((slice(rank.number * share, (rank.number + 1) * share),))


def _mlp_cuts(checkpoint: Checkpoint, layer: int, rank: Rank) -> Cuts:
    """A dense MLP or a shared expert is cut in blocks, of which the first ranks may get one more.

    They are whole groups if there are enough of those.
    """
    config, family = checkpoint.config, checkpoint.family
    is_dense = layer not in config.moe_layers
    module, width = ("mlp", config.dense_width) if is_dense else (family.shared_expert, config.shared_width)
    if not width:
        return {}
    gate, up, down = (f"{family.layer(layer)}.{module}.{part}.weight" for part in family.mlp_parts)
    step = column_step(checkpoint.weights[down].encoding)
    if -(-width // step) < rank.size:
        step = COLUMN_STEP
    each, extra = divmod(-(-width // step), rank.size)
    if not each:
        raise IndivisibleError(f"{down} has {width} columns, and each rank needs a block of {step}")
    blocks = range(*(number * each + min(number, extra) for number in (rank.number, rank.number + 1)))
    return {gate: rows_of(blocks, step), up: rows_of(blocks, step), down: columns_of(blocks, step)}


def _check_panels(name: str, cut: Cut, encoding: Encoding) -> None:
    for rows in cut.rows if encoding.storage.scale_lanes == 1 else ():
        if (row := rows.start or 0) % PANEL_ROWS:
            raise IndivisibleError(f"{name} would be cut at row {row}, inside a block of scales")
