"""Which part of each tensor a rank of a tensor-parallel group holds. Tensors that are not named here it holds whole.

A block's first matrices are cut by rows and its last one by columns, so its output is a sum over the ranks.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kt_service.checkpoint.config import ModelConfig
from kt_service.checkpoint.families.deepseek_v2 import MLAConfig
from kt_service.checkpoint.families.deepseek_v4 import DeepseekV4Config
from kt_service.checkpoint.families.qwen3_5_moe import Qwen35Config, Qwen35Moe
from kt_service.checkpoint.formats import FP8_BLOCK, PANEL_ROWS, Matrix
from kt_service.checkpoint.random_weights import RandomWeight
from kt_service.checkpoint.weights import Checkpoint
from kt_service.common.errors import StartError
from kt_service.common.settings import MAX_RANKS

COLUMN_STEP = 32  # the kernels take matrices whose columns are a multiple of it


@dataclass(frozen=True)
class Cut:
    """Spans of a tensor's rows, end to end, and one of its columns."""

    rows: tuple[slice, ...] = (slice(None),)
    columns: slice | None = None

    def of(self, array: np.ndarray) -> np.ndarray:
        """Of a contiguous array it is a contiguous copy, which lets the whole be freed."""
        if self == WHOLE:
            return array
        spans = [array[rows] if self.columns is None else array[rows, self.columns] for rows in self.rows]
        return np.concatenate(spans) if array.flags.c_contiguous or len(spans) > 1 else spans[0]

    def of_matrix(self, matrix: Matrix) -> Matrix:
        """In BF16 or FP8."""
        if self == WHOLE:
            return matrix
        panels = tuple(_in_units(rows, PANEL_ROWS) for rows in self.rows)
        blocks = Cut(panels, self.columns and _in_units(self.columns, FP8_BLOCK))
        scales = None if matrix.scales is None else blocks.of(matrix.scales)
        factors = None if matrix.factors is None else Cut(self.rows).of(matrix.factors)
        return Matrix(matrix.encoding, self.of(matrix.codes), scales, factors)

    def of_pair(self, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The factors whose product is this cut of `b @ a`."""
        return Cut(columns=self.columns).of(a), Cut(self.rows).of(b)

    def shape(self, rows: int, columns: int) -> tuple[int, int]:
        height = sum(len(range(rows)[span]) for span in self.rows)
        return height, len(range(columns)[self.columns or slice(None)])


WHOLE = Cut()
Cuts = dict[str, Cut]


class Shard:
    def __init__(self, checkpoint: Checkpoint, rank: int = 0, size: int = 1) -> None:
        """Raises StartError, on every rank alike, for a size that cannot work."""
        if obstacle := _obstacle(checkpoint, size):
            sizes = ", ".join(str(n) for n in range(1, MAX_RANKS + 1) if not _obstacle(checkpoint, n))
            raise StartError(f"--tp-size {size} cannot work: {obstacle}; use one of {sizes}")
        self._cuts, self.config = _cuts_and_config(checkpoint, rank, size)  # the config counts this rank's heads

    def cut(self, name: str) -> Cut:
        return self._cuts.get(name, WHOLE)


class _IndivisibleError(Exception):
    pass


def _obstacle(checkpoint: Checkpoint, size: int) -> str | None:
    try:
        for rank in range(size):
            _cuts_and_config(checkpoint, rank, size)
    except _IndivisibleError as error:
        return str(error)
    return None


def _cuts_and_config(checkpoint: Checkpoint, rank: int, size: int) -> tuple[Cuts, ModelConfig]:
    if size == 1:
        return {}, checkpoint.config
    cutter = _Cutter(checkpoint, rank, size)
    return dict(cutter.cuts()), replace(checkpoint.config, **cutter.counts)


class _Cutter:
    def __init__(self, checkpoint: Checkpoint, rank: int, size: int) -> None:
        self._weights, self._family, self._config = checkpoint.weights, checkpoint.family, checkpoint.config
        self._rank, self._size = rank, size
        self._heads = self._share(self._config.num_heads, "attention heads")
        self.counts: dict[str, Any] = {"num_heads": len(self._heads)}

    def cuts(self) -> Iterator[tuple[str, Cut]]:
        config, family = self._config, self._family
        tokens = self._vocabulary()
        yield from ((f"{table}.weight", tokens) for table in (family.embedding, family.head))
        for layer in range(config.num_layers):
            for name, cut in (self._mixer(layer) | self._mlp(layer)).items():
                if name in self._weights:
                    self._check_blocks(name, cut)
                    yield name, cut

    def _vocabulary(self) -> Cut:
        share, tokens = vocabulary_share(self._config, self._size), self._config.vocab_size
        if (self._size - 1) * share >= tokens:
            raise _IndivisibleError(f"the vocabulary of {tokens} tokens is too small for that many ranks")
        return Cut((slice(self._rank * share, (self._rank + 1) * share),))

    def _mixer(self, layer: int) -> Cuts:
        config, family, module = self._config, self._family, self._family.attention
        if isinstance(family, Qwen35Moe) and layer in family.config.recurrent_layers:
            module, cuts = family.delta_net, self._delta_net(family.config)
        elif isinstance(config, DeepseekV4Config):
            cuts = self._pooled_attention(config)
        elif isinstance(config, MLAConfig):
            cuts = self._latent_attention(config)
        else:
            cuts = self._attention()
        return {f"{family.layer(layer)}.{module}.{name}": cut for name, cut in cuts.items()}

    def _attention(self) -> Cuts:
        config, heads, dim = self._config, self._heads, self._config.head_dim
        kv_heads = self._share(config.num_kv_heads, "KV heads", may_repeat=True)
        self.counts["num_kv_heads"] = len(kv_heads)
        q, kv = _rows(heads, dim), _rows(kv_heads, dim)
        parts = {"q_proj": _rows(heads, 2 * dim) if isinstance(config, Qwen35Config) else q, "k_proj": kv, "v_proj": kv}
        cuts = {f"{part}.{kind}": cut for part, cut in parts.items() for kind in ("weight", "bias")}
        stacked = _stacked((config.num_heads, heads, dim), *[(config.num_kv_heads, kv_heads, dim)] * 2)
        cuts |= {"Wqkv.weight": stacked, f"{self._family.out_part}.weight": _columns(heads, dim)}
        norms = {"q_norm.weight": q, "k_norm.weight": kv} if config.qk_norm == "whole" else {}
        return cuts | norms | {"sinks": _rows(heads, 1)}

    def _latent_attention(self, config: MLAConfig) -> Cuts:
        """Every rank makes and caches the latents."""
        queries = _rows(self._heads, config.head_dim)
        return {
            "q_proj.weight": queries,
            "q_b_proj.weight": queries,
            "kv_b_proj.weight": _rows(self._heads, config.head_dim - config.rope.dims + config.value_dim),
            "o_proj.weight": _columns(self._heads, config.value_dim),
        }

    def _pooled_attention(self, config: DeepseekV4Config) -> Cuts:
        """Every rank makes, caches and chooses the entries."""
        groups = self._share(config.out_groups, "groups of heads")
        self.counts["out_groups"] = len(groups)
        return {
            "wq_b.weight": _rows(self._heads, config.head_dim),
            "attn_sink": _rows(self._heads, 1),
            "wo_a.weight": _rows(groups, config.out_rank),
            "wo_b.weight": _columns(groups, config.out_rank),
        }

    def _delta_net(self, config: Qwen35Config) -> Cuts:
        net = config.delta_net
        values = self._share(net.value_heads, "GatedDeltaNet value heads")
        keys = self._share(net.key_heads, "GatedDeltaNet key heads", may_repeat=True)
        self.counts["delta_net"] = replace(net, key_heads=len(keys), value_heads=len(values))
        channels = _stacked(*[(net.key_heads, keys, net.key_dim)] * 2, (net.value_heads, values, net.value_dim))
        return dict.fromkeys(("in_proj_a.weight", "in_proj_b.weight", "A_log", "dt_bias"), _rows(values, 1)) | {
            "in_proj_qkv.weight": channels,
            "conv1d.weight": channels,
            "in_proj_z.weight": _rows(values, net.value_dim),
            "out_proj.weight": _columns(values, net.value_dim),
        }

    def _mlp(self, layer: int) -> Cuts:
        """In whole blocks, of which the first ranks may get one more."""
        config, family = self._config, self._family
        is_dense = layer not in config.moe_layers
        module, width = ("mlp", config.dense_width) if is_dense else (family.shared_expert, config.shared_width)
        if not width:
            return {}
        gate, up, down = (f"{family.layer(layer)}.{module}.{part}.weight" for part in family.mlp_parts)
        step = self._column_step(down)
        each, extra = divmod(-(-width // step), self._size)
        if not each:
            raise _IndivisibleError(f"{down} has {width} columns, and each rank needs a block of {step}")
        blocks = range(*(rank * each + min(rank, extra) for rank in (self._rank, self._rank + 1)))
        return {gate: _rows(blocks, step), up: _rows(blocks, step), down: _columns(blocks, step)}

    def _share(self, count: int, what: str, may_repeat: bool = False) -> range:
        if count % self._size and not (may_repeat and self._size % count == 0):
            raise _IndivisibleError(f"the {count} {what} do not divide among {self._size} ranks")
        first = self._rank * count // self._size
        return range(first, first + max(1, count // self._size))

    def _check_blocks(self, name: str, cut: Cut) -> None:
        step = self._column_step(name)
        if cut.columns and cut.columns.start % step:
            raise _IndivisibleError(f"{name} would be cut at column {cut.columns.start}, inside a block of {step}")
        for rows in cut.rows:
            if step == FP8_BLOCK and (row := rows.start or 0) % PANEL_ROWS:
                raise _IndivisibleError(f"{name} would be cut at row {row}, inside a block of scales")

    def _column_step(self, name: str) -> int:
        weight = self._weights[name]
        format = weight.format if isinstance(weight, RandomWeight) else weight.encoding.format
        return FP8_BLOCK if format == "fp8_block" else COLUMN_STEP


def vocabulary_share(config: ModelConfig, size: int) -> int:
    """The tokens of each rank. The last one may have fewer."""
    return -(-config.vocab_size // (size * PANEL_ROWS)) * PANEL_ROWS


def _rows(items: range, width: int) -> Cut:
    return _stacked((0, items, width))


def _columns(items: range, width: int) -> Cut:
    return Cut(columns=slice(items.start * width, items.stop * width))


def _stacked(*parts: tuple[int, range, int]) -> Cut:
    """Of parts that lie one above the other. Each is its count of heads, those that the rank takes, and their rows."""
    spans, first = [], 0
    for count, items, width in parts:
        spans.append(slice(first + items.start * width, first + items.stop * width))
        first += count * width
    return Cut(tuple(spans))


def _in_units(span: slice, unit: int) -> slice:
    return span if span.stop is None else slice(span.start // unit, -(-span.stop // unit))
