"""PEFT saves the whole embedding and head beside their factors. They are not served, so they must be the model's."""

import numpy as np

from kt_service.checkpoint.adapter.folder import read_floats, require_floats
from kt_service.checkpoint.adapter.options import MERGE
from kt_service.checkpoint.formats import FP8_BLOCK
from kt_service.checkpoint.identity import TOLERANCE
from kt_service.checkpoint.stored_weight import StoredWeight
from kt_service.checkpoint.tensor_files import StoredTensor
from kt_service.checkpoint.weights import Checkpoint
from kt_service.common.errors import StartError

BF16_ROUNDING = 2.0**-8
FP16_SPACING = 2.0**-24  # of its smallest values


def check_copy(copy: StoredTensor, table: str, checkpoint: Checkpoint, saved_by: str) -> None:
    """It may lack the last rows: trainers often cut the tables to the tokenizer's size."""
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
    for first in range(0, copy.shape[0], FP8_BLOCK):
        rows = range(first, min(first + FP8_BLOCK, copy.shape[0]))
        ours = base.read_rows_bf16(0, slice(rows.start, rows.stop)).astype(np.float32)
        bounds = (TOLERANCE[base.encoding.format] + BF16_ROUNDING) * _lengths(ours)
        # Row by row, since training may have changed only a few tokens.
        differs = _lengths(read_floats(copy, rows) - ours) > bounds + FP16_SPACING * config.hidden_size**0.5
        if differs.any():
            cause = f"{saved_by} is not supported" if saved_by else "it was trained too, or is another model's"
            raise StartError(
                f"{copy} differs from the model's own weights, first at token {first + differs.argmax()}: {cause}; "
                f"serve the model that the adapter was trained on, or {MERGE}"
            )


def _lengths(rows: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->i", rows, rows))
