"""GatedDeltaNet: a mixer that keeps a state of fixed size for each sequence, in place of keys and values."""

import torch
from torch import Tensor

from kt_service.checkpoint.families.qwen3_5_moe import DeltaNetConfig
from kt_service.checkpoint.families.qwen3_next import grouped_rows
from kt_service.runner.kernels.delta_net import UPDATE_TAIL, DeltaNetWeights, gated_delta_net, row_bytes
from kt_service.runner.layers.basic import Linear
from kt_service.runner.layers.batch import BlockInput, Cache, ForwardBatch, Mixer
from kt_service.runner.layers.loader import Loader
from kt_service.runner.lora.targets import Part
from kt_service.runner.scheduler.groups import STATE


class GatedDeltaNet(Mixer):
    def __init__(self, load: Loader, name: str, config: DeltaNetConfig) -> None:
        self._mix = load.kernels.operation(gated_delta_net)
        self._in = self._load_input(load, name, config)
        self._weights = DeltaNetWeights(
            taps=load.tensor(f"{name}.conv1d.weight")[:, 0].T.contiguous(),
            # An update builds the layer on the host, whose FP32 exponential may differ from a GPU's in the last bit.
            rates=load.tensor(f"{name}.A_log").double().exp().float(),
            biases=load.tensor(f"{name}.dt_bias"),
            norm=load.tensor(f"{name}.norm.weight"),  # the one norm that is stored without an offset
            eps=load.config.norm_eps,
            sigmoid_gate=config.sigmoid_gate,
        )
        self._out = load.linear(f"{name}.out_proj")

        ring, state = (config.taps + load.max_drafts, config.channels), (config.key_dim, config.value_dim)
        shapes = [ring, (config.value_heads, *state)]
        if load.max_drafts:
            shapes.append((load.max_drafts, config.value_heads, sum(state) + UPDATE_TAIL))
        self._own_caches = [Cache(STATE, *shape, dtype=torch.float32) for shape in shapes]
        super().__init__(load.kernels.device, *self._own_caches)
        width = config.channels + config.value_width + 2 * config.value_heads
        self.row_bytes = load.kernels.operation(row_bytes)(width) + 4 * load.config.hidden_size

    def __call__(self, x: BlockInput, batch: ForwardBatch) -> Tensor:
        projected = self._in(x, batch.lora_slots)
        mixed = self._mix(projected, self._weights, batch.paged[STATE], *(cache.pages for cache in self._own_caches))
        return self._out(mixed, batch.lora_slots)

    def _load_input(self, load: Loader, name: str, config: DeltaNetConfig) -> Linear:
        return load.linear(*(f"{name}.in_proj_{part}" for part in ("qkv", "z", "a", "b")))


class GroupedDeltaNet(GatedDeltaNet):
    """Its two input matrices hold their rows key head by key head. They are put in the usual order while loading."""

    def _load_input(self, load: Loader, name: str, config: DeltaNetConfig) -> Linear:
        modules = (f"{name}.in_proj_{part}" for part in ("qkvz", "qkvz", "ba", "ba"))
        return load.rearranged(*map(Part, modules, grouped_rows(config)))
