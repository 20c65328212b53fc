"""GatedDeltaNet: a mixer that keeps a state of fixed size for each sequence, in place of keys and values."""

import torch
from torch import Tensor

from kt_service.checkpoint.families.qwen3_5_moe import DeltaNetConfig
from kt_service.runner.kernels.delta_net import Decay, convolve, delta_rule, gated_norm
from kt_service.runner.layers.batch import Cache, ForwardBatch, Mixer
from kt_service.runner.layers.loader import Loader
from kt_service.runner.scheduler.groups import STATE


class GatedDeltaNet(Mixer):
    def __init__(self, load: Loader, name: str, config: DeltaNetConfig) -> None:
        self._channels, self._eps = config.channels, load.config.norm_eps
        self._convolve = load.kernels.operation(convolve)
        self._delta_rule = load.kernels.operation(delta_rule)
        self._gated_norm = load.kernels.operation(gated_norm)

        self._qkvz = load.linear(f"{name}.in_proj_qkv", f"{name}.in_proj_z")
        self._ab = load.linear(f"{name}.in_proj_a", f"{name}.in_proj_b")  # apart, since FP8 releases keep them in BF16
        self._taps = load.tensor(f"{name}.conv1d.weight")[:, 0].T.contiguous()
        self._decay = Decay(load.tensor(f"{name}.A_log").exp(), load.tensor(f"{name}.dt_bias"))
        self._norm = load.tensor(f"{name}.norm.weight")  # the one norm that is stored without an offset
        self._out = load.linear(f"{name}.out_proj")

        self._tails = Cache(STATE, config.taps - 1, config.channels, dtype=torch.float32)
        self._states = Cache(STATE, config.value_heads, config.key_dim, config.value_dim, dtype=torch.float32)
        super().__init__(load.kernels.device, self._tails, self._states)
        self.row_bytes = 16 * (config.channels + config.value_width)

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        paged = batch.paged[STATE]
        qkv, z = self._qkvz(x, batch.lora_slots).tensor_split([self._channels], 1)
        qkv = self._convolve(qkv, self._taps, paged, self._tails.pages)
        mixed = self._delta_rule(qkv, self._ab(x, batch.lora_slots), self._decay, paged, self._states.pages)
        return self._out(self._gated_norm(mixed, z, self._norm, self._eps), batch.lora_slots)
