"""Puts experts into the engine's layout, quantising them on the way if asked to, and reads them back out."""

from typing import Protocol

from kt_service import _engine
from kt_service.checkpoint.config import ModelConfig
from kt_service.checkpoint.formats import (
    FORMATS,
    QUANTIZER_FORMATS,
    Encoding,
    ExpertEncoding,
    Loss,
    Matrix,
    empty_matrix,
    quantize,
    quantized_encoding,
)
from kt_service.checkpoint.published import PublishedExperts
from kt_service.checkpoint.random_weights import RandomExperts
from kt_service.common.errors import StartError
from kt_service.common.memory_file import new_memory_file

DOWN = 2


class PackedExperts(Protocol):
    """An arena, or what holds an MTP head's experts."""

    def pack(self, layer: int, expert: int, gate: Matrix | None, up: Matrix | None, down: Matrix | None) -> None:
        """A matrix that is None stays as it is."""


def layout_of(config: ModelConfig, encoding: ExpertEncoding, experts: int | None = None) -> _engine.Layout:
    try:
        return _engine.Layout(
            layers=len(encoding.layers),
            experts=experts or config.num_experts,
            hidden=config.hidden_size,
            width=config.expert_width,
            biased=config.expert_bias,
            encodings=encoding.layers,
        )
    except ValueError as error:
        raise StartError(f"this model's experts cannot be served: {error}") from None


def room_for_one(config: ModelConfig, encoding: ExpertEncoding, index: int) -> _engine.Arena:
    """An arena for one expert of the `index`-th MoE layer."""
    layout = layout_of(config, ExpertEncoding(encoding.layers[index : index + 1]), experts=1)
    with open(new_memory_file("kt-expert"), "rb") as memory:
        return _engine.Arena.create(memory.fileno(), layout)


def quantized(config: ModelConfig, encoding: ExpertEncoding, format: str) -> ExpertEncoding:
    """What `--expert-format` makes of it."""
    made = [
        quantized_encoding(format, depth) for depth in (config.hidden_size, config.hidden_size, config.expert_width)
    ]
    return ExpertEncoding.of(
        [old if old.satisfies(format) else new for old, new in zip(layer, made, strict=True)]
        for layer in encoding.layers
    )


class Packer:
    def __init__(self, source: PublishedExperts | RandomExperts, format: str) -> None:
        self.quantizes = not source.encoding.satisfies(format)
        if self.quantizes and format not in QUANTIZER_FORMATS:
            other_cure = f", or use a release in {format}" if format in FORMATS else ""
            raise StartError(
                f"the experts are {source.encoding}, and cannot be quantised to {format}; "
                f"choose one of {', '.join(QUANTIZER_FORMATS)}{other_cure}"
            )
        self.source, self.config, self.format = source, source.config, format
        self.encoding = quantized(self.config, source.encoding, format)
        self.layout = layout_of(self.config, self.encoding)

    def pack(self, index: int, expert: int, arena: PackedExperts, slot: tuple[int, int]) -> Loss:
        """Puts an expert of the `index`-th MoE layer at the arena's (layer, expert) `slot`."""
        layer = self.config.moe_layers[index]
        matrices, loss = list(self.source.read(layer, expert)), Loss()
        try:
            for place, matrix in enumerate(matrices):
                if not matrix.encoding.satisfies(self.format):
                    matrices[place], added = quantize(matrix, self.format)
                    loss += added
            arena.pack(*slot, *matrices)
        except ValueError as error:
            origin = self.source.origin(layer, expert)
            raise StartError(f"{error} in {origin}; download the file again, or use another release") from None
        return loss


def encoding_of(layout: _engine.Layout) -> ExpertEncoding:
    return ExpertEncoding.of(layout.layer(index).encodings for index in range(layout.layers))


def unpack(arena: _engine.Arena, index: int, expert: int, part: int) -> Matrix:
    """A copy of the gate, up or down, by `part`, of an expert of the `index`-th MoE layer."""
    layer = arena.layout.layer(index)
    shape = (layer.hidden, layer.width) if part == DOWN else (layer.width, layer.hidden)
    matrix = empty_matrix(Encoding(*layer.encodings[part]), *shape, layer.biased)
    arena.unpack(index, expert, part, matrix)
    return matrix
