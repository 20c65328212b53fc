"""Random stacked matrices whose parts differ in encoding."""

import numpy as np
import torch

from kt_service.checkpoint import formats
from tests.support.reference import BLOCK_ENCODINGS, ENCODINGS, OTHER_INT4, UINT4, Encoding, random_matrix

QUANTISED = [it for it in (*ENCODINGS, *OTHER_INT4, *UINT4, *BLOCK_ENCODINGS) if "fp8" not in it.format][1:]
STACKS = {  # the depth, then each part's encoding and rows
    "attention": (512, [("q4_k", 128), ("q4_k", 16), ("q6_k", 16)]),
    "ragged": (288, [("q8_0", 23), ("bf16", 5), ("bf16", 6), ("fp8_block", 19), ("fp8_block", 7)]),
    "factors": (96, [("nvfp4", 21), ("nvfp4", 16), ("nvfp4", 9), ("int8", 3), ("int8", 18)]),
}


def random_stack(depth, kinds):
    """Gives the parts as the loader would, and all their values."""
    rng = np.random.default_rng(0)
    parts = [random_matrix(rng, Encoding(kind) if isinstance(kind, str) else kind, rows, depth) for kind, rows in kinds]
    return list(map(_as_read, parts)), torch.from_numpy(np.concatenate([part.values() for part in parts]))


def _as_read(part):
    codes = part.codes if part.encoding.format == "bf16" else part.codes.view(np.uint8)
    return formats.Matrix(formats.Encoding(*part.encoding), codes, part.scales, part.factors)
