"""The layouts that trainers other than PEFT write. Each first gives the factors the sharing that it needs."""

from pathlib import Path

import torch

from tests.support.adapters import PREFIX, Lora, pair_tensors, write_adapter, write_tensors

TINKER_PARTS = {"gate": "w1", "up": "w3", "down": "w2"}


def per_expert(lora: Lora, folder: Path) -> Path:
    return lora.save(folder)


def per_expert_with_rslora(lora: Lora, folder: Path) -> Path:
    options = lora.options | {"use_rslora": True, "lora_alpha": lora.scale * lora.rank**0.5}
    return write_adapter(folder, options, lora.dense_tensors() | lora.expert_tensors())


def ktransformers(lora: Lora, folder: Path) -> Path:
    write_adapter(folder, lora.options, lora.dense_tensors())
    tensors = {
        f"layers.{layer}.experts.{part}_lora_{side}": factor.bfloat16()
        for (layer, part), factors in lora.experts.items()
        for side, factor in zip("ab", factors, strict=True)
    }
    write_tensors(folder / "fused_expert_lora.safetensors", tensors)
    return folder


def ktransformers_converted(lora: Lora, folder: Path) -> Path:
    """Whatever the family, the experts are under model.layers."""
    experts = {name.replace(lora.family.layers, "model.layers"): t for name, t in lora.expert_tensors().items()}
    tensors = {name.removeprefix(PREFIX): t.bfloat16() for name, t in (lora.dense_tensors() | experts).items()}
    return write_adapter(folder, lora.options, tensors)


def shared_outer(lora: Lora, folder: Path) -> Path:
    """In Tinker's names. It trains GatedDeltaNet's q, k and v apart."""
    tensors = {}
    for (layer, part), (a, b) in lora.experts.items():
        a, b = lora.experts[layer, part] = (a, b[:1]) if part == "down" else (a[:1], b)
        tensors |= pair_tensors(f"model.layers.{layer}.mlp.experts.{TINKER_PARTS[part]}", a, b)
    lora.dense.pop(lora.family.embedding, None)
    for name, (a, b) in lora.dense.items():
        theirs = (
            "model.unembed_tokens" if name == lora.family.head else name.replace(lora.family.layers, "model.layers")
        )
        if lora.family.config.model_type == "gpt_oss":
            theirs = theirs.replace(".self_attn.", ".attn.")
        if not name.endswith("in_proj_qkv"):
            tensors |= pair_tensors(theirs, a, b)
            continue
        net = lora.family.config.delta_net
        each_a, each_b = (a, a.flip(1), a.roll(1, 1)), b.split([net.key_heads * net.key_dim] * 2 + [net.value_width])
        lora.dense[name] = torch.cat(each_a), torch.block_diag(*each_b)
        for part, *factors in zip("qkv", each_a, each_b, strict=True):
            tensors |= pair_tensors(theirs.removesuffix("qkv") + part, *factors)
    return write_adapter(folder, lora.options, tensors)


def unsloth_grouped(lora: Lora, folder: Path) -> Path:
    """Fused, with a block of B's columns for each expert."""
    tensors = lora.dense_tensors()
    for layer in lora.family.config.moe_layers:
        module = f"{lora.family.layer(layer)}.mlp.experts"
        for name, (a, b) in {
            f"{module}.base_layer": _gate_up(lora, layer),
            module: lora.experts[layer, "down"],
        }.items():
            tensors |= pair_tensors(name, a.flatten(0, 1), torch.cat(list(b), 1))
    marks = {"auto_mapping": {"unsloth_fixed": True}, "lora_B_layout": "grouped_by_expert"}
    return write_adapter(folder, lora.options | marks, tensors)


def unsloth_gpt_oss(lora: Lora, folder: Path) -> Path:
    tensors = {name.replace(".router.", ".router.linear."): t for name, t in lora.dense_tensors().items()}
    for layer in lora.family.config.moe_layers:
        for name, factors in {"gate_up": _gate_up(lora, layer), "down": lora.experts[layer, "down"]}.items():
            for expert, (a, b) in enumerate(zip(*factors, strict=True)):
                tensors |= pair_tensors(f"model.layers.{layer}.mlp.experts.{name}_projs.{expert}", a, b)
    return write_adapter(folder, lora.options | {"auto_mapping": {"unsloth_fixed": True}}, tensors)


def _gate_up(lora: Lora, layer: int) -> tuple[torch.Tensor, torch.Tensor]:
    (a, gate), (_, up) = lora.experts[layer, "gate"], lora.experts[layer, "up"]
    lora.experts[layer, "up"] = a, up
    return a, torch.stack((gate, up), 2 if lora.family.config.model_type == "gpt_oss" else 1).flatten(1, 2)


LAYOUTS = [per_expert, per_expert_with_rslora, ktransformers, ktransformers_converted, shared_outer, unsloth_grouped]
