"""Writes GGUF files byte by byte, so that a test may put anything in one. It needs no torch."""

import math
import struct

import gguf

from kt_service.checkpoint.gguf.header import TYPE_NAMES, TYPES

SCALARS = {bool: (7, "?"), int: (4, "I"), float: (6, "f")}
KEYS = {
    "general.architecture": "qwen3moe",
    "qwen3moe.block_count": 1,
    "qwen3moe.context_length": 64,
    "qwen3moe.embedding_length": 32,
    "qwen3moe.attention.head_count": 2,
    "qwen3moe.attention.head_count_kv": 1,
    "qwen3moe.attention.key_length": 16,
    "qwen3moe.attention.layer_norm_rms_epsilon": 1e-6,
    "qwen3moe.rope.freq_base": 1e6,
    "qwen3moe.expert_count": 3,
    "qwen3moe.expert_used_count": 2,
    "qwen3moe.expert_feed_forward_length": 64,
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "qwen2",
    "tokenizer.ggml.tokens": ["a", "b", "ab", "<|im_end|>", "[PAD4]"],
    "tokenizer.ggml.token_type": [1, 1, 1, 3, 5],
    "tokenizer.ggml.merges": ["a b"],
    "tokenizer.ggml.eos_token_id": 3,
}
TENSORS = {  # each with its type and its shape in torch's order
    "token_embd.weight": ("BF16", (5, 32)),
    "output_norm.weight": ("F32", (32,)),
    **{f"blk.0.{name}_norm.weight": ("F32", (32,)) for name in ("attn", "ffn")},
    **{f"blk.0.attn_{name}_norm.weight": ("F32", (16,)) for name in "qk"},
    **{f"blk.0.attn_{name}.weight": ("Q8_0", (32, 32)) for name in ("q", "output")},
    **{f"blk.0.attn_{name}.weight": ("F16", (16, 32)) for name in "kv"},
    "blk.0.ffn_gate_inp.weight": ("F32", (3, 32)),
    **{f"blk.0.ffn_{name}_exps.weight": ("Q4_0", (3, 64, 32)) for name in ("gate", "up")},
    "blk.0.ffn_down_exps.weight": ("Q2_0", (3, 32, 64)),
}


def text(value):
    return struct.pack("<Q", len(data := value.encode())) + data


def encoded(value):
    """A value's type and its bytes. Bytes stand for an entry's type and value as they are."""
    if isinstance(value, bytes):
        return value[:4], value[4:]
    if isinstance(value, str):
        return struct.pack("<I", 8), text(value)
    if isinstance(value, list) and value and type(value[0]) is int:
        return struct.pack("<I", 9), struct.pack(f"<IQ{len(value)}i", 5, len(value), *value)
    if isinstance(value, list):
        kind = encoded(value[0] if value else "")[0]
        return struct.pack("<I", 9), kind + struct.pack("<Q", len(value)) + b"".join(encoded(v)[1] for v in value)
    kind, layout = SCALARS[type(value)]
    return struct.pack("<I", kind), struct.pack(f"<{layout}", value)


def header_and_size(keys=KEYS, tensors=TENSORS):
    """A key of None is left out. A type may be a number, and a third item of a tensor moves its offset."""
    keys = {key: value for key, value in keys.items() if value is not None}
    data = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys))
    data += b"".join(text(key) + b"".join(encoded(value)) for key, value in keys.items())
    size = 0
    for name, (kind, shape, *shift) in tensors.items():
        kind = TYPES[kind].id if isinstance(kind, str) else kind
        data += text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], kind, size + sum(shift))
        weights, block = gguf.GGML_QUANT_SIZES.get(kind) or TYPES[TYPE_NAMES.get(kind, "F32")][1:]
        size += -(-math.prod(shape) // weights * block // 32) * 32
    return data + bytes(-len(data) % 32), size


def write_gguf(path, keys=KEYS, tensors=TENSORS):
    """The tensors are holes, so they read as zeros."""
    header, size = header_and_size(keys, tensors)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(header)
        file.truncate(len(header) + min(size, 1 << 34))
    return path


def write_split(stem, keys=KEYS, tensors=TENSORS):
    """Three parts, of which the first holds only the metadata."""
    items = list(tensors.items())
    return [
        write_gguf(
            stem.with_name(f"{stem.name}-{number + 1:05}-of-00003.gguf"),
            ({} if number else keys) | {"split.no": number, "split.count": 3, "split.tensors.count": len(items)},
            dict(part),
        )
        for number, part in enumerate(([], items[:-1], items[-1:]))
    ]
