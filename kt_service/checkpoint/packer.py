"""Puts experts into the engine's layout, quantising them on the way if asked to, and reads them back out."""

import numpy as np
from ml_dtypes import bfloat16

from kt_service import _engine
from kt_service.checkpoint.config import ModelConfig
from kt_service.checkpoint.formats import BF16, PANEL_ROWS, QUANTIZER_FORMATS, Encoding, Loss, Matrix, quantize
from kt_service.checkpoint.published import PublishedExperts
from kt_service.checkpoint.random_weights import RandomExperts
from kt_service.common.errors import StartError

PANELS_OF_PART = slice(0, None, 2), slice(1, None, 2), slice(None)  # gate's and up's alternate
DOWN = 2


def layout_of(config: ModelConfig, encoding: Encoding, *, single_expert: bool = False) -> _engine.Layout:
    try:
        return _engine.Layout(
            layers=1 if single_expert else len(config.moe_layers),
            experts=1 if single_expert else config.num_experts,
            hidden=config.hidden_size,
            width=config.expert_width,
            biased=config.expert_bias,
            **encoding._asdict(),
        )
    except ValueError as error:
        raise StartError(f"this model's experts cannot be served: {error}") from None


class Packer:
    def __init__(self, source: PublishedExperts | RandomExperts, format: str) -> None:
        self.quantizes = not source.encoding.satisfies(format)
        if self.quantizes and format not in QUANTIZER_FORMATS:
            raise StartError(
                f"the experts are {source.encoding}, and cannot be quantised to {format}; "
                f"choose one of {', '.join(QUANTIZER_FORMATS)}, or use a release in {format}"
            )
        self.source, self.config = source, source.config
        self.encoding = Encoding(format) if self.quantizes else source.encoding
        self.layout = layout_of(self.config, self.encoding)

    def pack(self, index: int, expert: int, arena: _engine.Arena, slot: tuple[int, int]) -> Loss:
        """Puts an expert of the `index`-th MoE layer at the arena's (layer, expert) `slot`."""
        layer = self.config.moe_layers[index]
        matrices, loss = list(self.source.read(layer, expert)), Loss()
        try:
            if self.quantizes:
                for place, matrix in enumerate(matrices):
                    matrices[place], added = quantize(matrix, self.encoding.format)
                    loss += added
            arena.pack(*slot, *matrices)
        except ValueError as error:
            origin = self.source.origin(layer, expert)
            raise StartError(f"{error} in {origin}; download the file again, or use another release") from None
        return loss


def encoding_of(layout: _engine.Layout) -> Encoding:
    if layout.format == "int4":
        return Encoding("int4", layout.storage.scale_depth, layout.int4_scale)
    return Encoding(layout.format)


def unpack(arena: _engine.Arena, index: int, expert: int, part: int) -> Matrix:
    """A copy of the gate, up or down, by `part`, of an expert of the `index`-th MoE layer."""
    layout, layer = arena.layout, np.asarray(memoryview(arena))[index * arena.layout.layer_bytes :]
    pieces = []
    for cut, (start, _) in zip(layout.slices, _engine.record_spans(layout, expert), strict=True):
        packed, offset = (cut.down, start + cut.gate_up.bytes) if part == DOWN else (cut.gate_up, start)
        panels = layout.hidden // PANEL_ROWS if part == DOWN else None  # the others are padding
        arrays = _by_panel(layer[offset : offset + packed.bytes], packed, layout)
        pieces.append({name: np.concatenate(array[PANELS_OF_PART[part]][:panels]) for name, array in arrays.items()})

    def joined(name: str) -> np.ndarray:
        """Down is cut along its depth, and its first piece has what belongs to whole rows."""
        if part == DOWN and pieces[0][name].ndim == 1:
            return pieces[0][name]
        return np.ascontiguousarray(np.concatenate([piece[name] for piece in pieces], int(part == DOWN)))

    arrays, encoding = {name: joined(name) for name in pieces[0]}, encoding_of(layout)
    return Matrix(encoding, arrays.pop("codes").view(bfloat16 if encoding == BF16 else np.uint8), **arrays)


def _by_panel(data: np.ndarray, packed: _engine.MatrixLayout, layout: _engine.Layout) -> dict[str, np.ndarray]:
    """Each is [panels, rows of a panel, ...]."""
    storage, panels = layout.storage, packed.panels

    def lines(offset: int, panel_bytes: int, dtype: str, lanes: int) -> np.ndarray:
        return data[offset : offset + panels * panel_bytes].view(dtype).reshape(panels, -1, lanes).swapaxes(1, 2)

    arrays = {"codes": lines(0, packed.panel_bytes, "uint32", PANEL_ROWS)}
    if storage.scale_bytes:
        dtype = {"int4": layout.int4_scale, "fp8_block": "float32"}.get(layout.format, "uint8")
        arrays["scales"] = lines(packed.scales_offset, packed.panel_scale_bytes, dtype, storage.scale_lanes)
    if lanes := storage.factor_lanes:
        factors = lines(packed.factors_offset, 4 * lanes, "float32", lanes)[..., 0]
        arrays["factors"] = factors.repeat(PANEL_ROWS // lanes, 1)
    if layout.biased:
        arrays["bias"] = lines(packed.bias_offset, 4 * PANEL_ROWS, "float32", PANEL_ROWS)[..., 0]
    return arrays
