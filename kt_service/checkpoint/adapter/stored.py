"""Opens an adapter's folder, and reads its pairs when they are asked for."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from kt_service.checkpoint.adapter.adapter import PARTS, Adapter, ExpertPairs, Pair, dense_targets
from kt_service.checkpoint.adapter.contents import Contents
from kt_service.checkpoint.adapter.folder import AdapterFolder, GilSharer, read_floats, require_floats
from kt_service.checkpoint.adapter.options import MERGE
from kt_service.checkpoint.adapter.pairs import StoredPair, shape_of
from kt_service.checkpoint.families.family import Family
from kt_service.checkpoint.formats import BLOCK_FORMATS, FP8_BLOCK
from kt_service.checkpoint.identity import tolerance_of
from kt_service.checkpoint.stored_weight import StoredWeight
from kt_service.checkpoint.tensor_files import StoredTensor
from kt_service.checkpoint.weights import Checkpoint
from kt_service.common.errors import RequestError, StartError

LONGEST_MESSAGE = 2000
BF16_ROUNDING = 2.0**-8
FP16_SPACING = 2.0**-24  # of its smallest values
LARGEST_MULTIPLE = 2**12  # of a block's FP16 scale, in Q6_K. An unused token's row is too small for such a scale


class StoredAdapter(Adapter):
    def __init__(self, folder: AdapterFolder, contents: Contents, family: Family) -> None:
        self._folder, self._family, self._shapes = folder, family, dense_targets(family)
        self._dense, self._experts = dict(contents.dense), dict(contents.experts)
        ranks = {name: sum(pair.rank for pair in slices.values()) for name, slices in self._dense.items()}
        routed = (pairs for layer in self._experts.values() for pairs in layer.values())
        expert_rank = max((pair.rank for pairs in routed for pair in pairs.values()), default=0)
        super().__init__(ranks, expert_rank, contents.skipped)

    def read_dense(self, name: str) -> Pair:
        """Pairs for different rows of a matrix become one, whose rank is the sum of theirs."""
        slices, (height, depth), rank = self._dense[name], self._shapes[name], self.dense[name]
        scale = max((pair.scale for pair in slices.values()), key=abs)
        a, b, first = np.empty((rank, depth), np.float32), np.zeros((height, rank), np.float32), 0
        with _as_request_error(), self._folder.unchanged():
            for rows, pair in slices.items():
                columns = slice(first, first + pair.rank)
                a[columns], b[rows.start : rows.stop, columns] = pair.read()
                if pair.scale != scale:
                    b[:, columns] *= pair.scale / scale
                first += pair.rank
        return Pair(a, b, scale)

    def read_experts(self, moe_index: int) -> dict[str, ExpertPairs]:
        found = {}
        with _as_request_error(), self._folder.unchanged():
            for parts, pairs in self._experts.get(self._family.config.moe_layers[moe_index], {}).items():
                a, b, scales = self._read_all(pairs[None]) if None in pairs else self._read_each(parts, pairs)
                for part, rows in zip(parts, self._split(b, len(parts)), strict=True):
                    found[part] = ExpertPairs(a, np.ascontiguousarray(rows), scales)
        return {part: found[part] for part in PARTS if part in found}

    def _split(self, b: np.ndarray, count: int) -> list[np.ndarray]:
        if self._family.interleaved_experts:
            return [b[:, first::count] for first in range(count)]
        return np.split(b, count, 1)

    def _read_all(self, pair: StoredPair) -> ExpertPairs:
        a, b = pair.read()
        return ExpertPairs(np.ascontiguousarray(a), b, np.full(self._family.config.num_experts, pair.scale, np.float32))

    def _read_each(self, parts: tuple[str, ...], pairs: dict[int | None, StoredPair]) -> ExpertPairs:
        """An expert without a pair keeps zeros."""
        config = self._family.config
        experts, rank = config.num_experts, max(pair.rank for pair in pairs.values())
        rows, depth = shape_of(config, parts)
        a, b = np.zeros((experts, rank, depth), np.float32), np.zeros((experts, rows, rank), np.float32)
        scales = np.zeros(experts, np.float32)
        for expert, pair in pairs.items():
            a[expert, : pair.rank], b[expert, :, : pair.rank] = pair.read()
            scales[expert] = pair.scale
        return ExpertPairs(a, b, scales)


def open_adapter(folder: Path, checkpoint: Checkpoint) -> Adapter:
    """Checks the config and the headers, and that any saved copy of the model's own weights is one."""
    with _as_request_error():
        share_gil = GilSharer()
        files = AdapterFolder(folder, share_gil)
        with files.unchanged():
            contents = Contents(files, checkpoint.family, share_gil)
            for table, copy in contents.copies:
                check_copy(copy, table, checkpoint, files.options.whole_weights)
        return StoredAdapter(files, contents, checkpoint.family)


@contextmanager
def _as_request_error() -> Iterator[None]:
    """The message quotes the adapter's files, and is bound for logs and clients."""
    try:
        yield
    except (StartError, OSError) as error:
        message = str(error)
        if isinstance(error, OSError):
            message = f"cannot read {error.filename} ({error.strerror}); check the path and its permissions"
        if len(message) > LONGEST_MESSAGE:
            message = f"{message[: LONGEST_MESSAGE // 2]} ... {message[-LONGEST_MESSAGE // 2 :]}"
        raise RequestError("lora_path", "".join(c if c.isprintable() else ascii(c)[1:-1] for c in message)) from None


def check_copy(copy: StoredTensor, table: str, checkpoint: Checkpoint, saved_by: str) -> None:
    """PEFT saves the whole embedding and head beside their factors. They are not served, so they must be the model's.

    A copy may lack the last rows: trainers often cut the tables to the tokenizer's size.
    """
    config = checkpoint.config
    require_floats(copy)
    if len(copy.shape) != 2 or copy.shape[1] != config.hidden_size or not 0 < copy.shape[0] <= config.vocab_size:
        raise StartError(
            f"{copy} has shape {list(copy.shape)} where the model has {[config.vocab_size, config.hidden_size]}; "
            f"if the training added tokens, {MERGE}"
        )
    name = f"{checkpoint.family.embedding if config.tied_embedding else table}.weight"
    if not isinstance(base := checkpoint.weights[name], StoredWeight):  # random weights stand for any
        return
    checkpoint.require_unchanged([name])
    spacing = FP16_SPACING * (LARGEST_MULTIPLE if base.format in BLOCK_FORMATS else 1)
    for first in range(0, copy.shape[0], FP8_BLOCK):
        rows = range(first, min(first + FP8_BLOCK, copy.shape[0]))
        ours = base.read_rows_bf16(0, slice(rows.start, rows.stop)).astype(np.float32)
        bounds = (tolerance_of(base) + BF16_ROUNDING) * _lengths(ours)
        # Row by row, since training may have changed only a few tokens.
        differs = _lengths(read_floats(copy, rows) - ours) > bounds + spacing * config.hidden_size**0.5
        if differs.any():
            cause = f"{saved_by} is not supported" if saved_by else "it was trained too, or is another model's"
            raise StartError(
                f"{copy} differs from the model's own weights, first at token {first + differs.argmax()}: {cause}; "
                f"serve the model that the adapter was trained on, or {MERGE}"
            )


def _lengths(rows: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->i", rows, rows))
