"""Qwen3.5-MoE and Qwen3-Next: the shared decoder, with a GatedDeltaNet or gated attention in each layer."""

from kt_service.checkpoint.families import qwen3_5_moe
from kt_service.runner.layers.attention import GatedAttention
from kt_service.runner.layers.batch import Layer
from kt_service.runner.layers.delta_net import GatedDeltaNet, GroupedDeltaNet
from kt_service.runner.layers.loader import Loader
from kt_service.runner.models.decoder import Decoder, DecoderLayer


class Qwen35Moe(Decoder):
    delta_net = GatedDeltaNet

    def load_layer(self, load: Loader, number: int) -> Layer:
        family, config = load.family, load.config
        assert isinstance(family, qwen3_5_moe.Qwen35Moe) and isinstance(config, qwen3_5_moe.Qwen35Config)
        if number not in config.recurrent_layers:
            return DecoderLayer(load, number, GatedAttention(load, number))
        name = f"{family.layer(number)}.{family.delta_net}"
        return DecoderLayer(load, number, self.delta_net(load, name, config.delta_net))


class Qwen3Next(Qwen35Moe):
    delta_net = GroupedDeltaNet
