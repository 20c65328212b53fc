"""The encoding in which the runner gets each matrix that is no routed expert's."""

from typing import cast

import numpy as np

from kt_service import _engine
from kt_service.checkpoint.formats import BF16, Encoding, Matrix, empty_matrix, expand
from kt_service.checkpoint.release import stays_exact
from kt_service.checkpoint.weights import Checkpoint

# With a scale for each 32 weights, and not for each row, an outlier spoils few others.
INT8 = Encoding("q8_0")


def dense_encodings(checkpoint: Checkpoint, dense_format: str) -> dict[str, Encoding]:
    """By the tensors' names. `int8` leaves alone what is quantised already."""
    family = checkpoint.family
    table = None if family.config.tied_embedding else f"{family.embedding}.weight"  # it takes no room on a GPU
    encodings = {name: weight.encoding for name, weight in checkpoint.weights.items() if len(weight.shape) == 2}
    if dense_format == "bf16":
        return dict.fromkeys(encodings, BF16)
    if dense_format == "int8":
        for name, encoding in encodings.items():
            if encoding == BF16 and name != table and not stays_exact(family, name.removesuffix(".weight")):
                encodings[name] = INT8
    return encodings


def convert(matrix: Matrix, encoding: Encoding) -> Matrix:
    """Changes a matrix to BF16 or INT8. Raises ValueError if a weight is not finite."""
    weights = expand(matrix)[0]
    if encoding == BF16:
        return Matrix(BF16, weights)
    result = empty_matrix(encoding, *weights.shape)
    _engine.quantize_q8_0(weights, result.codes, cast(np.ndarray, result.scales))
    return result
