"""DeepSeek-V2 and its successors up to V3.1 and Kimi-K2.5: the common decoder, with MLA."""

from kt_service.runner.layers.batch import Layer
from kt_service.runner.layers.loader import Loader
from kt_service.runner.layers.mla import MLA
from kt_service.runner.models.decoder import Decoder, DecoderLayer


class MLADecoder(Decoder):
    def load_layer(self, load: Loader, number: int) -> Layer:
        return DecoderLayer(load, number, MLA(load, number))
