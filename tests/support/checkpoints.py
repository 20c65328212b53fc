"""Small random checkpoints in the published layouts. Names and shapes are spelled out here, not taken from the code."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL_TOKENS = ["<|end|>", "<|system|>", "<|user|>", "<|assistant|>"]
EOS = 256  # ids below it are bytes; the special tokens follow
CHAT_TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)

# No two sizes are equal, so that a wrong transpose or stride cannot go unseen.
COMMON = {
    "vocab_size": 256 + len(SPECIAL_TOKENS),
    "num_hidden_layers": 3,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 5,
    "max_position_embeddings": 2048,
    "hidden_act": "silu",
    "attention_bias": False,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5000.0,
    "rope_scaling": None,
    "eos_token_id": EOS,
    "bos_token_id": None,
    "torch_dtype": "bfloat16",
}
CONFIGS = {
    "granitemoe": {
        "architectures": ["GraniteMoeForCausalLM"],
        "hidden_size": 128,
        "num_attention_heads": 4,
        "intermediate_size": 96,
        "num_local_experts": 7,
        "attention_multiplier": 0.125,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.6,
        "logits_scaling": 2.5,
        "tie_word_embeddings": True,
    },
    "qwen3_moe": {
        "architectures": ["Qwen3MoeForCausalLM"],
        "hidden_size": 160,
        "num_attention_heads": 6,
        "head_dim": 48,
        "intermediate_size": 224,
        "moe_intermediate_size": 64,
        "num_experts": 7,
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
        "tie_word_embeddings": False,
    },
    "gpt_oss": {
        "architectures": ["GptOssForCausalLM"],
        "hidden_size": 96,
        "num_attention_heads": 6,
        "head_dim": 32,
        "intermediate_size": 160,
        "num_local_experts": 7,
        "attention_bias": True,
        "rope_scaling": {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 1024},
        "swiglu_limit": 1.5,
        "tie_word_embeddings": False,
    },
}
FAMILIES = ["granitemoe", "qwen3_moe"]


class RandomWeights(dict):
    """BF16 tensors by name, scaled so that each block adds about as much to the residual as it already holds."""

    def __init__(self, seed: int = 0) -> None:
        self._generator = torch.Generator().manual_seed(seed)

    def normal(self, name: str, *shape: int, deviation: float = 1.0, dtype=torch.bfloat16) -> None:
        self[name] = (torch.randn(shape, generator=self._generator) * deviation).to(dtype)

    def norm(self, name: str, size: int, end: str = "weight", mean: float = 1.0) -> None:
        self[f"{name}.{end}"] = (mean - 0.5 + torch.rand(size, generator=self._generator)).bfloat16()

    def linear(self, name: str, *shape: int, gain: float = 1.0, bias: bool = False) -> None:
        self.normal(f"{name}.weight", *shape, deviation=gain * shape[-1] ** -0.5)
        if bias:
            self.normal(f"{name}.bias", shape[0], deviation=0.5)

    def mlp(self, name: str, hidden: int, width: int, parts=("gate_proj", "up_proj", "down_proj")) -> None:
        for part, shape in zip(parts, ((width, hidden), (width, hidden), (hidden, width)), strict=True):
            self.linear(f"{name}.{part}", *shape)


def write_random_checkpoint(folder: Path, family: str, seed: int = 0, **config_overrides) -> Path:
    """Writes config, weights and tokenizer. As published, granitemoe is one file and the others are sharded."""
    config = {"model_type": family} | COMMON | CONFIGS[family] | config_overrides
    return write_checkpoint(folder, config, _random_weights(config, seed), shards=1 if family == "granitemoe" else 2)


def write_config(folder: Path, config: dict) -> Path:
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return folder


def change_config(folder: Path, file: str = "config.json", /, **changes) -> Path:
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))
    return folder


def write_checkpoint(folder: Path, config: dict, weights: dict[str, torch.Tensor], shards: int = 2) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    write_config(folder, config)
    _write_weights(folder, weights, shards)
    _write_tokenizer(folder)
    return folder


def read_weights(folder: Path) -> dict[str, torch.Tensor]:
    return {name: t.clone() for path in sorted(folder.glob("*.safetensors")) for name, t in load_file(path).items()}


def replace_weights(folder: Path, weights: dict[str, torch.Tensor | None], shards: int = 2) -> None:
    """Leaves out those that are None."""
    for path in folder.glob("model*.safetensors*"):
        path.unlink()
    _write_weights(folder, {name: t.contiguous().clone() for name, t in weights.items() if t is not None}, shards)


def _random_weights(config: dict, seed: int) -> dict[str, torch.Tensor]:
    """Scaled so that attention and experts each add about as much to the residual as it already holds."""
    generator = torch.Generator().manual_seed(seed)

    def matrix(*shape: int, gain: float = 1.0) -> torch.Tensor:
        return torch.randn(shape, generator=generator) * gain * shape[-1] ** -0.5

    def norm(size: int) -> torch.Tensor:
        return 0.5 + torch.rand(size, generator=generator)

    hidden, heads, kv_heads = config["hidden_size"], config["num_attention_heads"], config["num_key_value_heads"]
    head_dim = config.get("head_dim", hidden // heads)
    weights = {"model.embed_tokens": matrix(config["vocab_size"], hidden, gain=3), "model.norm": norm(hidden)}
    if not config["tie_word_embeddings"]:
        weights["lm_head"] = matrix(config["vocab_size"], hidden, gain=2)
    bare = {}  # tensors whose names do not end in .weight
    for number in range(config["num_hidden_layers"]):
        layer = {
            "input_layernorm": norm(hidden),
            "post_attention_layernorm": norm(hidden),
            "self_attn.q_proj": matrix(heads * head_dim, hidden),
            "self_attn.k_proj": matrix(kv_heads * head_dim, hidden),
            "self_attn.v_proj": matrix(kv_heads * head_dim, hidden),
            "self_attn.o_proj": matrix(hidden, heads * head_dim),
        }
        if config["model_type"] == "granitemoe":
            experts, width = config["num_local_experts"], config["intermediate_size"]
            layer["block_sparse_moe.router.layer"] = matrix(experts, hidden, gain=2)
            layer["block_sparse_moe.input_linear"] = matrix(experts, 2 * width, hidden)
            layer["block_sparse_moe.output_linear"] = matrix(experts, hidden, width, gain=2)
        elif config["model_type"] == "gpt_oss":
            experts, width = config["num_local_experts"], config["intermediate_size"]
            layer["mlp.router"] = matrix(experts, hidden, gain=2)
            others = {
                f"{name}.bias": matrix(len(tensor), 1, gain=0.5)[:, 0]
                for name, tensor in layer.items()
                if tensor.ndim == 2
            }
            others["self_attn.sinks"] = 2 + matrix(heads, gain=4)
            for name, shape in {"gate_up_proj": (2 * width, hidden), "down_proj": (hidden, width)}.items():
                others[f"mlp.experts.{name}"] = matrix(experts, *shape).mT.contiguous()
                others[f"mlp.experts.{name}_bias"] = matrix(experts, shape[0], gain=5)
            bare |= {f"model.layers.{number}.{name}": tensor for name, tensor in others.items()}
        else:
            experts, width = config["num_experts"], config["moe_intermediate_size"]
            layer |= {"self_attn.q_norm": norm(head_dim), "self_attn.k_norm": norm(head_dim)}
            layer["mlp.gate"] = matrix(experts, hidden, gain=2)
            for expert in range(experts):
                layer[f"mlp.experts.{expert}.gate_proj"] = matrix(width, hidden)
                layer[f"mlp.experts.{expert}.up_proj"] = matrix(width, hidden)
                layer[f"mlp.experts.{expert}.down_proj"] = matrix(hidden, width)
        weights |= {f"model.layers.{number}.{name}": tensor for name, tensor in layer.items()}
    named = {f"{name}.weight": tensor for name, tensor in weights.items()} | bare
    return {name: tensor.bfloat16() for name, tensor in named.items()}


def _write_weights(folder: Path, weights: dict[str, torch.Tensor], shards: int) -> None:
    if shards == 1:
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        return
    files = [f"model-{shard + 1:05}-of-{shards:05}.safetensors" for shard in range(shards)]
    weight_map = {name: files[place % shards] for place, name in enumerate(weights)}
    for file in files:
        save_file(
            {name: weights[name] for name in weights if weight_map[name] == file}, folder / file, {"format": "pt"}
        )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def _write_tokenizer(folder: Path) -> None:
    """Byte-level BPE with no merges: a token's id is its byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (letter for letter in alphabet if ord(letter) > 255)  # for the unprintable bytes, in order
    vocabulary = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|end|>", "chat_template": CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
