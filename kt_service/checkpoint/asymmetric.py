"""Four-bit integers with zero points, as GPTQ, AWQ and compressed-tensors store them. All become `uint4`."""

import math
from dataclasses import dataclass

import numpy as np

from kt_service.checkpoint.formats import Matrix
from kt_service.checkpoint.stored_weight import StoredWeight, finite_floats
from kt_service.checkpoint.tensor_files import StoredTensor
from kt_service.common.errors import StartError

AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # of a word, for each of its 8 rows
REORDERED = "has reordered groups (desc_act, or actorder: group), which are not supported; use a release without them"


@dataclass(frozen=True, kw_only=True)
class AsymmetricWeight(StoredWeight):
    """A single matrix. All three pack the zero points of 8 rows into a word."""

    packing: str  # gptq, gptq_v2, awq or compressed-tensors
    scales: StoredTensor
    zeros: StoredTensor
    group_of_column: StoredTensor | None = None
    spare_bias: StoredTensor | None = None  # AutoGPTQ saves zeros for a layer that has none

    @property
    def tensors(self) -> list[StoredTensor]:
        return [it for it in (self.codes, self.scales, self.zeros, self.group_of_column, self.spare_bias) if it]

    def read(self, place: int, rows: slice) -> Matrix:
        self._check_extras()
        words, scales, zeros = (it.read().reshape(it.shape) for it in (self.codes, self.scales, self.zeros))
        words, zeros = words.view(np.uint32), zeros.view(np.uint32)
        finite_floats(scales, self.scales)
        if self.packing != "compressed-tensors":
            words, scales, zeros = _by_row(words) if self.packing == "awq" else words.T, scales.T, zeros.T
        if self.packing == "gptq":
            zeros = zeros + np.uint32(0x11111111)  # they were lowered word by word, so a zero has borrowed
        nibbles = np.array(AWQ_NIBBLES if self.packing == "awq" else range(8), np.uint32)
        points = (zeros[:, None] >> 4 * nibbles[:, None] & 15).reshape(-1, scales.shape[1], 1)[: len(scales)]
        records = np.concatenate((np.ascontiguousarray(scales)[..., None].view(np.uint8), points.astype(np.uint8)), 2)
        records = records[rows].repeat(math.ceil(self.shape[1] / self.encoding.int4_group) // scales.shape[1], 1)
        return Matrix(
            self.encoding, np.ascontiguousarray(words[rows]).view(np.uint8), records.reshape(len(records), -1)
        )

    def _check_extras(self) -> None:
        depth, groups = self.shape[1], math.prod(self.scales.shape) // self.shape[0]
        if (order := self.group_of_column) and (order.read() != np.arange(depth) // (depth // groups)).any():
            raise StartError(f"{self.codes} {REORDERED}")
        if self.spare_bias and self.spare_bias.read().any():
            raise StartError(
                f"{self.spare_bias} is not zero, but this architecture has no such bias; use another release"
            )


def _by_row(words: np.ndarray) -> np.ndarray:
    """AWQ's words hold 8 rows of a column. Three rounds of swaps transpose each 8 by 8 nibbles."""
    tiles = np.ascontiguousarray(words.reshape(-1, 8, words.shape[1]).swapaxes(0, 1))
    for span, mask in ((1, 0x0F0F0F0F), (2, 0x00FF00FF), (4, 0x0000FFFF)):
        early, late = tiles.reshape(-1, 2, span * tiles[0].size).swapaxes(0, 1)
        differing = (early >> 4 * span ^ late) & mask
        late ^= differing
        early ^= differing << 4 * span
    return tiles[AWQ_NIBBLES].transpose(2, 0, 1).reshape(8 * words.shape[1], -1)
