"""References for the families that transformers lacks: the first DeepSeek-MoE, XVERSE-MoE and Grok-1.

They are written from the models' definitions, and share no code with the product.
"""

import json
from functools import partial

import torch
from torch.nn.functional import gelu, silu

from tests.support.checkpoints import read_weights


def load_plain(folder, dtype):
    config = json.loads((folder / "config.json").read_text())
    model = _Model(config, {name: tensor.to(dtype) for name, tensor in read_weights(folder).items()})
    return model.grok if config["model_type"] == "grok-1" else model.llama_with_shared_experts


class _Model:
    def __init__(self, config, weights):
        self.config, self.weights = config, weights

    def llama_with_shared_experts(self, ids):
        config, x = self.config, self.weights["model.embed_tokens.weight"][ids]
        is_xverse = config["model_type"] == "xverse"
        mlp = partial(self.mlp, parts=("gate_proj", "up_proj", "down_proj"), activation=silu)
        for number in range(config["num_hidden_layers"]):
            layer = f"model.layers.{number}"
            y = self.norm(x, f"{layer}.input_layernorm.weight")
            x = x + self.attention(y, f"{layer}.self_attn", config["rope_theta"])
            y = self.norm(x, f"{layer}.post_attention_layernorm.weight")
            if number < config.get("first_k_dense_replace", 0):
                x = x + mlp(y, f"{layer}.mlp")
                continue
            shares = self.linear(y, f"{layer}.mlp.{'router' if is_xverse else 'gate'}").float().softmax(-1)
            shares, chosen = shares.topk(config["moe_top_k" if is_xverse else "num_experts_per_tok"])
            if is_xverse or config["norm_topk_prob"]:
                shares = shares / shares.sum(-1, keepdim=True)
            x = x + (self.experts(y, f"{layer}.mlp", shares, chosen, mlp) + mlp(y, f"{layer}.mlp.shared_experts"))
        return self.linear(self.norm(x, "model.norm.weight"), "lm_head")

    def grok(self, ids):
        config = self.config
        x = self.weights["model.embed_tokens.weight"][ids] * config["embedding_multiplier_scale"]
        mlp = partial(self.mlp, parts=("linear", "linear_v", "linear_1"), activation=partial(gelu, approximate="tanh"))
        for number in range(config["num_hidden_layers"]):
            layer = f"model.layers.{number}"
            y = self.norm(x, f"{layer}.pre_attn_norm.scale")
            y = self.attention(y, f"{layer}.attn", 1e4, config["attn_output_multiplier"], config["max_attn_value"])
            x = x + self.norm(y, f"{layer}.post_attn_norm.scale")
            y = self.norm(x, f"{layer}.pre_moe_norm.scale")
            shares = self.linear(y, f"{layer}.moe_block.gate").float().softmax(-1)
            y = self.experts(y, f"{layer}.moe_block", *shares.topk(config["num_experts_per_tok"]), mlp)
            x = x + self.norm(y, f"{layer}.post_moe_norm.scale")
        return self.linear(self.norm(x, "model.norm.scale"), "model.embed_tokens") * config["output_multiplier_scale"]

    def linear(self, x, name):
        return x @ self.weights[f"{name}.weight"].T

    def norm(self, x, name):
        size = (x.float().square().mean(-1, keepdim=True) + self.config["rms_norm_eps"]).sqrt()
        return (x / size).to(x.dtype) * self.weights[name]

    def mlp(self, x, name, parts, activation):
        gate, up, down = (f"{name}.{part}" for part in parts)
        return self.linear(activation(self.linear(x, gate)) * self.linear(x, up), down)

    def experts(self, x, name, shares, chosen, mlp):
        out = torch.zeros_like(x)
        for expert in chosen.unique().tolist():
            share = (shares * (chosen == expert)).sum(-1, keepdim=True).to(x.dtype)
            out += share * mlp(x, f"{name}.experts.{expert}")
        return out

    def attention(self, x, name, theta, scale=None, cap=None):
        heads = self.config["num_attention_heads"]
        dim, places = x.shape[1] // heads, torch.arange(len(x))
        q, k, v = (self.linear(x, f"{name}.{part}_proj").view(len(x), -1, dim).transpose(0, 1) for part in "qkv")
        turns = torch.polar(torch.ones(1), places[:, None] * theta ** (-torch.arange(0, dim, 2) / dim))

        def rotated(rows):
            turned = torch.complex(*rows.float().chunk(2, -1)) * turns
            return torch.cat((turned.real, turned.imag), -1).to(x.dtype)

        k, v = (rows.repeat_interleave(heads // len(rows), 0) for rows in (k, v))
        scores = (rotated(q) @ rotated(k).mT).float() * (scale or dim**-0.5)
        if cap:
            scores = cap * torch.tanh(scores / cap)
        shares = scores.masked_fill(places[:, None] < places, -torch.inf).softmax(-1).to(x.dtype)
        return self.linear((shares @ v).transpose(0, 1).flatten(1), f"{name}.o_proj")
