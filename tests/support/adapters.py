"""Random LoRA adapters for a test's model, and the model that results from merging one in float64.

lora = random_lora(model, rank=8, seed=1, targets="q_proj|experts.down")
lora.save(tmp_path / "adapter")  # what the server loads
lora.save_merged(tmp_path / "merged")  # what transformers loads, as the reference
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from kt_service.checkpoint.families.family import Family
from kt_service.checkpoint.weights import open_checkpoint
from tests.support.checkpoints import read_weights, write_checkpoint

PARTS = ("gate", "up", "down")
PREFIX = "base_model.model."


@dataclass
class Lora:
    """A matrix gains `scale * b @ a`. The values are FP32, and exact in BF16."""

    model: Path
    family: Family
    rank: int
    scale: float
    dense: dict[str, tuple[Tensor, Tensor]]  # by the checkpoint's name: a [rank, in], b [out, rank]
    experts: dict[tuple[int, str], tuple[Tensor, Tensor]]  # by layer and part: a [E, rank, in], b [E, out, rank]

    @property
    def options(self) -> dict:
        return {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": self.rank, "lora_alpha": self.scale * self.rank}

    def dense_tensors(self) -> dict[str, Tensor]:
        tensors = {}
        for name, (a, b) in self.dense.items():
            if name == self.family.embedding:
                tensors |= {f"{PREFIX}{name}.lora_embedding_A": b.T, f"{PREFIX}{name}.lora_embedding_B": a.T}
            else:
                tensors |= pair_tensors(name, a, b)
        return tensors

    def expert_tensors(self) -> dict[str, Tensor]:
        """A pair for each expert, as PEFT writes them for a model whose experts are modules."""
        tensors = {}
        for (layer, part), factors in self.experts.items():
            for expert, (a, b) in enumerate(zip(*factors, strict=True)):
                tensors |= pair_tensors(f"{self.family.layer(layer)}.mlp.experts.{expert}.{part}_proj", a, b)
        return tensors

    def save(self, folder: Path) -> Path:
        return write_adapter(folder, self.options, self.dense_tensors() | self.expert_tensors())

    def save_merged(self, folder: Path, unquantised: Path | None = None) -> Path:
        """A checkpoint in FP32, with an untied head. A quantised model needs its values as a plain checkpoint."""
        source, family = unquantised or self.model, self.family
        weights = {name: t.double() if t.is_floating_point() else t for name, t in read_weights(source).items()}
        weights.setdefault(f"{family.head}.weight", weights[f"{family.embedding}.weight"].clone())
        for name, factors in self.dense.items():
            weights[f"{name}.weight"] += self.delta(*factors)
        for (layer, part), factors in self.experts.items():
            for expert, delta in enumerate(self.delta(*factors)):
                block = family.expert_blocks(layer, expert)[PARTS.index(part)]
                stored = weights[block.tensor]
                matrix = stored[block.place] if stored.ndim == 3 else stored
                rows = (matrix.T if family.transposed_experts else matrix)[block.rows]
                rows += delta.T if block.transposed else delta
        config = json.loads((source / "config.json").read_text()) | {"tie_word_embeddings": False}
        return write_checkpoint(
            folder, config, {n: t.float() if t.is_floating_point() else t for n, t in weights.items()}
        )

    def delta(self, a: Tensor, b: Tensor) -> Tensor:
        return self.scale * b.double() @ a.double()


def random_lora(model: Path, rank: int = 8, seed: int = 0, targets: str = "", gain: float = 0.5) -> Lora:
    """`targets` is searched for in each module's name; routed experts are `<layer>.experts.gate`, `.up` and `.down`.

    A delta is about `gain` times the size of a matrix that keeps its input's size.
    """
    family, generator, scale = open_checkpoint(model, "auto").family, torch.Generator().manual_seed(seed), 1.5
    config = family.config

    def factors(*shape: int) -> tuple[Tensor, Tensor]:
        *stack, rows, depth = shape
        a = torch.randn(*stack, rank, depth, generator=generator) * depth**-0.5
        b = torch.randn(*stack, rows, rank, generator=generator) * gain / scale * rank**-0.5
        return a.bfloat16().float(), b.bfloat16().float()

    shapes = family.dense_shapes() | {f"{family.head}.weight": (config.vocab_size, config.hidden_size)}
    modules = {
        n.removesuffix(".weight"): shape for n, shape in shapes.items() if n.endswith(".weight") and len(shape) == 2
    }
    dense = {name: factors(*shape) for name, shape in modules.items() if re.search(targets, name)}
    sizes = config.expert_width, config.hidden_size
    experts = {
        (layer, part): factors(config.num_experts, *(sizes[::-1] if part == "down" else sizes))
        for layer in config.moe_layers
        for part in PARTS
        if re.search(targets, f"{family.layer(layer)}.experts.{part}")
    }
    assert dense or experts, f"no module matches {targets}"
    return Lora(model, family, rank, scale, dense, experts)


def write_random_adapter(folder: Path, model: Path, rank: int = 8, seed: int = 0, **options) -> Path:
    return random_lora(model, rank, seed, **options).save(folder)


def pair_tensors(module: str, a: Tensor, b: Tensor) -> dict[str, Tensor]:
    return {f"{PREFIX}{module}.lora_A.weight": a, f"{PREFIX}{module}.lora_B.weight": b}


def write_adapter(folder: Path, options: dict, tensors: dict[str, Tensor]) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(options))
    write_tensors(folder / "adapter_model.safetensors", tensors)
    return folder


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, path, {"format": "pt"})
