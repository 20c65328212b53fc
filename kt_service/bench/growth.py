"""How kt-serve's CPU time and memory grow with the prompt, the streams and the adapters, on a small random model."""

import json
import random
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from kt_service.bench.launched import Launched, launched, proportional_size
from kt_service.bench.report import positive, report
from kt_service.checkpoint.adapter.adapter import dense_targets
from kt_service.checkpoint.converter import TensorSpec, tensor_file
from kt_service.checkpoint.weights import open_checkpoint
from kt_service.common.errors import ServiceError
from kt_service.common.settings import Settings

# Small, so that a cost of ours that grows too fast cannot hide behind the arithmetic.
LAYERS, HIDDEN, HEADS, KV_HEADS, HEAD_SIZE, EXPERTS, TOP_K, WIDTH, VOCABULARY = 4, 256, 4, 2, 32, 16, 4, 256, 4096
CONFIG = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": LAYERS,
    "hidden_size": HIDDEN,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD_SIZE,
    "num_experts": EXPERTS,
    "num_experts_per_tok": TOP_K,
    "moe_intermediate_size": WIDTH,
    "intermediate_size": WIDTH,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 1 << 20,
}
RANK = 16
SAMPLE_SECONDS = 0.05


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int = 64
    output_tokens: int = 64
    streams: int = 1
    adapters: int = 0  # each is loaded, serves one of the streams, and is unloaded

    @property
    def products(self) -> float:
        """The base model's multiplications. Attention's grow with the square of the length."""
        tokens = self.prompt_tokens + self.output_tokens
        weights = HIDDEN * (2 * (HEADS + KV_HEADS) * HEAD_SIZE + EXPERTS + 3 * TOP_K * WIDTH)
        layer = tokens * weights + tokens**2 * HEADS * HEAD_SIZE
        return self.streams * (LAYERS * layer + self.output_tokens * VOCABULARY * HIDDEN)


# What grows: its usual size, and the workload of a size.
AXES: dict[str, tuple[int, Callable[[int], Workload]]] = {
    "prompt": (2048, lambda size: Workload(prompt_tokens=size, output_tokens=1)),
    "output": (512, lambda size: Workload(output_tokens=size)),
    "streams": (16, lambda size: Workload(streams=size)),
    "adapters": (8, lambda size: Workload(streams=size, adapters=size, output_tokens=16)),
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--only", choices=AXES, help="(default: each in turn)")
    parser.add_argument("--factor", type=positive, default=10, help="times the usual size (default: %(default)s)")
    parser.add_argument("--rounds", type=positive, default=3, help="the quickest counts (default: %(default)s)")
    parser.add_argument("--tokenizer-path", help="a model's folder or hub name, to turn the tokens into text too")


def run(args: Namespace) -> None:
    with TemporaryDirectory(prefix="growth-") as folder:
        (Path(folder) / "config.json").write_text(json.dumps(CONFIG))
        # With one thread, none spins while it waits for another, and CPU time is work.
        settings = Settings(
            model=folder, load_format="dummy", device="cpu", kt_cpuinfer=1, tokenizer_path=args.tokenizer_path
        )
        _write_adapter(Path(folder))
        report(_rows(settings, args), args.json)


def _rows(settings: Settings, args: Namespace) -> Iterator[dict[str, Any]]:
    for axis in [args.only] if args.only else AXES:
        usual, workload_of = AXES[axis]
        small, large = workload_of(usual), workload_of(args.factor * usual)
        (seconds, size), (more_seconds, more_size) = (
            _cost(settings, workload, args.rounds) for workload in (small, large)
        )
        yield {
            "grows": axis,
            "sizes": [usual, args.factor * usual],
            "arithmetic_ratio": round(large.products / small.products, 1),
            "cpu_seconds": [round(seconds, 2), round(more_seconds, 2)],
            "time_ratio": round(more_seconds / seconds, 1) if seconds else None,
            "added_mib": [round(size / 2**20, 1), round(more_size / 2**20, 1)],
            "memory_ratio": round(more_size / size, 1) if size else None,
        }


def _cost(settings: Settings, workload: Workload, rounds: int) -> tuple[float, int]:
    """Gives the CPU seconds of a new server's processes, and the most memory that the first round added to them."""
    with launched(replace(settings, max_running_requests=workload.streams)) as server, ThreadPoolExecutor(1) as client:
        _do(server, Workload(adapters=min(1, workload.adapters)), settings.model, seed=-1)
        peak = idle = proportional_size(server.process)
        seconds = []
        for seed in range(rounds):
            server.post("/flush_cache", {})
            before, done = server.cpu_seconds(), client.submit(_do, server, workload, settings.model, seed)
            while wait([done], SAMPLE_SECONDS).not_done:
                peak = max(peak, proportional_size(server.process)) if seed == 0 else peak
            done.result()
            seconds.append(server.cpu_seconds() - before)
        return min(seconds), peak - idle


def _do(server: Launched, workload: Workload, adapter_folder: str, seed: int) -> None:
    names = [f"adapter {number}" for number in range(workload.adapters)]

    def stream(number: int) -> None:
        prompt = random.Random(f"{seed} {number}").choices(range(VOCABULARY), k=workload.prompt_tokens)
        body = {"model": names[number] if names else "default", "prompt": prompt, "max_tokens": workload.output_tokens}
        body |= {"seed": number, "ignore_eos": True, "stream": True}
        if b'"finish_reason":"length"' not in (events := server.post("/v1/completions", body)):
            raise ServiceError(f"a stream ended early: {events[-300:]!r}")

    for name in names:
        server.post("/load_lora_adapter", {"lora_name": name, "lora_path": adapter_folder})
    with ThreadPoolExecutor(workload.streams) as clients:
        list(clients.map(stream, range(workload.streams)))
    for name in names:
        server.post("/unload_lora_adapter", {"lora_name": name})


def _write_adapter(folder: Path) -> None:
    """Writes an adapter on every module, beside the model's config."""
    family, rng = open_checkpoint(folder, "dummy").family, np.random.default_rng(0)
    experts = {name: shape for layer in range(LAYERS) for name, shape in family.expert_shapes(layer).items()}
    entries = {
        f"base_model.model.{name.removesuffix('.weight')}.lora_{factor}.weight": TensorSpec(
            "F32", shape, 4 * RANK * side
        )
        for name, (rows, depth) in (dense_targets(family) | experts).items()
        for factor, side, shape in (("A", depth, (RANK, depth)), ("B", rows, (rows, RANK)))
    }
    with tensor_file(folder / "adapter_model.safetensors", entries, {}) as write:
        values = 0.02 * rng.standard_normal(sum(entry.size for entry in entries.values()) // 4, np.float32)
        write(values.view(np.uint8).data, 0)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}))
