"""Puts experts into the engine's layout, and quantises them on the way if asked to."""

from kt_service import _engine
from kt_service.checkpoint.config import ModelConfig
from kt_service.checkpoint.formats import QUANTIZER_FORMATS, Encoding, Loss, quantize
from kt_service.checkpoint.published import PublishedExperts
from kt_service.checkpoint.random_experts import RandomExperts
from kt_service.common.errors import StartError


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
