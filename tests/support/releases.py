"""Quantised releases of a checkpoint, in each published layout. It shares no code with the reader.

A layout takes a matrix, and gives the tensors that hold it, by the end of their names, and the values they stand for.
"""

import json
import shutil
from functools import partial

import torch

from tests.support.checkpoints import read_weights, replace_weights

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
# Both leave a ragged FP8 block, and the width is cut into three slices.
QWEN_SIZES = {"hidden_size": 192, "moe_intermediate_size": 320, "head_dim": 64}
MATRICES = ("_proj.weight", "_linear.weight", ".w1.weight", ".w2.weight", ".w3.weight")  # of experts and attention
BLOCK_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def _spread(scales, rows, depth, like):
    return (
        scales.float().repeat_interleave(rows, -2).repeat_interleave(depth, -1)[..., : like.shape[-2], : like.shape[-1]]
    )


def _scales(weight, rows, depth, largest):
    """Randomly too large, so that neighbours differ and a scale from the wrong place shows."""
    most = torch.nn.functional.max_pool2d(weight.abs()[None], (rows, depth), ceil_mode=True)[0]
    return most / largest * (1 + torch.rand(most.shape) * (3 if largest == 448 else 0.2))


def _exponents(scales):
    return (scales.log2().ceil() + 127).to(torch.uint8)


def _e2m1(scaled):
    codes = (scaled[..., None] - E2M1).abs().argmin(-1)
    return (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8), E2M1[codes]


def block_fp8(weight, name="weight_scale_inv", dtype=torch.float32):
    scales = _scales(weight, 128, 128, 448)
    scales = _exponents(scales).view(dtype) if dtype == torch.float8_e8m0fnu else scales.to(dtype)
    spread = _spread(scales, 128, 128, weight)
    codes = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
    return {"weight": codes, name: scales}, codes.float() * spread


def channel_fp8(weight):
    scales = _scales(weight, 1, weight.shape[-1], 448).bfloat16()
    codes = (weight / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": scales}, codes.float() * scales.float()


def tensor_fp8(weight, shape):
    scale = _scales(weight, *weight.shape, 448).reshape(shape)
    codes = (weight / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": scale, "input_scale": torch.ones(shape)}, codes.float() * scale


def int8(weight):
    scales = _scales(weight, 1, weight.shape[-1], 127).half()
    codes = (weight / scales).round().clamp(-128, 127).to(torch.int8)
    return {"weight": codes, "weight_scale": scales}, codes * scales.float()


def mxfp4(weight):
    exponents = _exponents(_scales(weight, 1, 32, 6))
    spread = _spread(2 ** (exponents - 127.0), 1, 32, weight)
    packed, values = _e2m1(weight / spread)
    return {"weight_packed": packed, "weight_scale": exponents}, values * spread


def mxfp4_deepseek(weight):
    tensors, values = mxfp4(weight)
    packed, exponents = tensors.values()
    return {"weight": packed.view(torch.int8), "scale": exponents.view(torch.float8_e8m0fnu)}, values


def nvfp4(weight, modelopt):
    factor = weight.abs().max() * 1.25 / (448 * 6)
    scales = (_scales(weight, 1, 16, 6) / factor).to(torch.float8_e4m3fn)
    spread = _spread(scales, 1, 16, weight) * factor
    packed, values = _e2m1(weight / spread)
    if modelopt:
        tensors = {"weight": packed, "weight_scale_2": factor, "input_scale": torch.tensor(1.0)}
    else:
        tensors = {
            "weight_packed": packed,
            "weight_global_scale": 1 / factor[None],
            "input_global_scale": torch.ones(1),
        }
    return tensors | {"weight_scale": scales}, values * spread


def int4(weight, group, dtype):
    group = group or weight.shape[-1]
    scales = _scales(weight, 1, group, 7.5).to(dtype)
    spread = _spread(scales, 1, group, weight)
    whole = (weight / spread).round().clamp(-8, 7)
    words = _words(whole + 8)
    return {"weight_packed": words, "weight_scale": scales, "weight_shape": torch.tensor(weight.shape)}, whole * spread


def _words(nibbles, order=range(8)):
    """Packs along the last axis. `order` tells which of 8 neighbours each nibble holds, from the lowest up."""
    return (nibbles.long().unflatten(-1, (-1, 8))[..., list(order)] << 4 * torch.arange(8)).sum(-1).to(torch.int32)


def asymmetric(weight, packing, group, dtype=torch.float16):
    group = group or weight.shape[-1]
    scales = _scales(weight, 1, group, 7.5).to(dtype)
    zeros = torch.randint(6, 10, scales.shape)
    extremes = zeros[16:].view(-1)  # they clip, so they spare the corner by which a model is recognised
    extremes[::13], extremes[5::17] = 0, 15
    spread, points = _spread(scales, 1, group, weight), _spread(zeros, 1, group, weight)
    codes = ((weight / spread).round() + points).clamp(0, 15)
    if packing == "compressed-tensors":
        tensors = {"weight_packed": _words(codes), "weight_scale": scales, "weight_zero_point": _words(zeros.T).T}
        tensors["weight_shape"] = torch.tensor(weight.shape)
    elif packing == "awq":
        order = 0, 2, 4, 6, 1, 3, 5, 7
        tensors = {"qweight": _words(codes.T, order), "scales": scales.T, "qzeros": _words(zeros.T, order)}
    else:
        tensors = {
            "qweight": _words(codes).T,
            "scales": scales.T,
            "g_idx": torch.arange(weight.shape[1]).int() // group,
        }
        tensors["qzeros"] = _words(zeros.T) - 0x11111111 * (packing == "gptq")
    return {name: tensor.contiguous() for name, tensor in tensors.items()}, (codes - points) * spread


LAYOUTS = {  # the engine's format, the config's quant_method, and the layout
    "block fp8": ("fp8_block", "fp8", block_fp8),
    "block fp8, bf16 scales": (
        "fp8_block",
        "compressed-tensors",
        partial(block_fp8, name="weight_scale", dtype=torch.bfloat16),
    ),
    "block fp8, e8m0 scales": ("fp8_block", "fp8", partial(block_fp8, name="scale", dtype=torch.float8_e8m0fnu)),
    "channel fp8": ("fp8", "compressed-tensors", channel_fp8),
    "tensor fp8": ("fp8", "compressed-tensors", partial(tensor_fp8, shape=(1,))),
    "tensor fp8, scalar": ("fp8", "fp8", partial(tensor_fp8, shape=())),
    "int8": ("int8", "compressed-tensors", int8),
    "mxfp4": ("mxfp4", "compressed-tensors", mxfp4),
    "mxfp4, deepseek": ("mxfp4", "fp8", mxfp4_deepseek),
    "nvfp4": ("nvfp4", "compressed-tensors", partial(nvfp4, modelopt=False)),
    "nvfp4, modelopt": ("nvfp4", "modelopt", partial(nvfp4, modelopt=True)),
    "int4": ("int4", "compressed-tensors", partial(int4, group=32, dtype=torch.bfloat16)),
    "int4, groups of 64": ("int4", "compressed-tensors", partial(int4, group=64, dtype=torch.float16)),
    "int4, channel": ("int4", "compressed-tensors", partial(int4, group=None, dtype=torch.float32)),
    "uint4": (
        "uint4",
        "compressed-tensors",
        partial(asymmetric, packing="compressed-tensors", group=32, dtype=torch.bfloat16),
    ),
    "gptq": ("uint4", "gptq", partial(asymmetric, packing="gptq", group=64)),
    "gptq_v2": ("uint4", "gptq", partial(asymmetric, packing="gptq_v2", group=None)),
    "awq": ("uint4", "awq", partial(asymmetric, packing="awq", group=32)),
}


def write_release(original, folder, layout, is_quantised=lambda name: name.endswith(MATRICES), quantization=None):
    """Returns every weight as the values that the release stands for: FP32, but for tables of ids."""
    _, method, quantize = LAYOUTS[layout]
    torch.manual_seed(0)
    stored = read_weights(original)
    exact = {name: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in stored.items()}
    for name in filter(is_quantised, exact):
        tensors, exact[name] = quantize(stored.pop(name).float())
        stored |= {name.removesuffix("weight") + end: tensor for end, tensor in tensors.items()}
    version = {"checkpoint_format": layout} if method == "gptq" else {}
    _write(original, folder, stored, quantization or {"quant_method": method, **version})
    return exact


def write_twin(original, folder, exact):
    """The values of a release, unquantised, for a reference to load: transformers misreads ragged FP8 blocks."""
    replace_weights(shutil.copytree(original, folder), exact)
    return folder


def write_gpt_oss_release(original, folder):
    """Returns every weight in FP32, the experts [in, out] as in the original."""
    torch.manual_seed(0)
    stored = read_weights(original)
    exact = {name: tensor.float() for name, tensor in stored.items()}
    for name in [name for name in stored if name.endswith("_proj")]:
        tensors, values = mxfp4(stored.pop(name).float().mT)
        stored[f"{name}_blocks"] = tensors["weight_packed"].unflatten(-1, (-1, 16))
        stored[f"{name}_scales"], exact[name] = tensors["weight_scale"], values.mT
    _write(original, folder, stored, {"quant_method": "mxfp4"})
    return exact


def _write(original, folder, tensors, quantization):
    replace_weights(shutil.copytree(original, folder), tensors)
    config = json.loads((original / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
