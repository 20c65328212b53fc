"""Attention whose output passes a sigmoid gate. For each head, q_proj holds the query's rows and then the gate's."""

import numpy as np
from torch import Tensor

from kt_service.checkpoint.formats import PANEL_ROWS, Matrix
from kt_service.runner.kernels.gates import sigmoid_gate
from kt_service.runner.layers.attention import Attention
from kt_service.runner.layers.batch import ForwardBatch
from kt_service.runner.layers.linear import Linear
from kt_service.runner.layers.loader import Loader
from kt_service.runner.lora.targets import Part


class GatedAttention(Attention):
    def __init__(self, load: Loader, layer: int) -> None:
        super().__init__(load, layer)
        self._gate = load.kernels.operation(sigmoid_gate)
        self._gate_width = load.config.num_heads * load.config.head_dim
        self.row_bytes += 12 * self._gate_width

    def __call__(self, x: Tensor, step: ForwardBatch) -> Tensor:
        qkv, gate = self._qkv(x, step.lora_slots).tensor_split([-self._gate_width], 1)
        return self._out(self._gate(self._attend(qkv, step), gate), step.lora_slots)

    def _load_projections(self, load: Loader, name: str) -> tuple[Linear, Linear]:
        """The gates' rows move to the end, so that q, k and v lie as in any attention."""
        q, k, v = (f"{name}.{part}_proj" for part in "qkv")
        both = load.matrix(q)
        q_rows, gate_rows = (
            np.arange(len(both.codes)).reshape(-1, 2, load.config.head_dim).swapaxes(0, 1).reshape(2, -1)
        )
        matrices = _take_panels(both, q_rows), load.matrix(k), load.matrix(v), _take_panels(both, gate_rows)
        parts = Part(q, q_rows), Part(k), Part(v), Part(q, gate_rows)
        return load.stack(matrices, parts), load.linear(f"{name}.o_proj")


def _take_panels(matrix: Matrix, rows: np.ndarray) -> Matrix:
    """`rows` are whole panels of a BF16 or FP8 matrix."""
    scales = None if matrix.scales is None else matrix.scales[rows[::PANEL_ROWS] // PANEL_ROWS]
    factors = None if matrix.factors is None else matrix.factors[rows]
    return Matrix(matrix.encoding, matrix.codes[rows], scales, factors)
