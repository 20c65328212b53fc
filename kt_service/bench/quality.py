"""What quantising the experts, the other weights or the KV cache costs on a real model, in perplexity and KL."""

import math
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kt_service.bench.inputs import read_tokens
from kt_service.bench.report import positive, report
from kt_service.bench.trials import checked_step, trial_core
from kt_service.checkpoint.formats import QUANTIZER_FORMATS
from kt_service.common.errors import StartError
from kt_service.common.records import Request, SamplingParams
from kt_service.common.settings import SMALL_GPU_OPTIONS, Settings, flag_of
from kt_service.sidecar.preflight import find_servable_model

if TYPE_CHECKING:
    from torch import Tensor

    from kt_service.runner.core.engine_core import EngineCore

WINDOW_TOKENS = 1024  # the text is scored in independent windows
DECODE_PROMPT_TOKENS = 32
DECODE_ROUNDS = 3

Trial = dict[str, Any]  # the settings that differ from the exact model's
EXACT: Trial = {"expert_format": "bf16", "kt_weight_path": None, "dense_format": "auto", "kv_cache_dtype": "auto"}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--text", type=Path, metavar="FILE", help="UTF-8 text (default: from the Python manual)")
    parser.add_argument("--tokens", type=positive, default=4096, metavar="N", help="most tokens of the text to score")
    parser.add_argument("--output-tokens", type=positive, default=64, metavar="M", help="decode steps to time")


def run(args: Namespace) -> None:
    settings: Settings = args.settings
    exact = replace(settings, **EXACT)
    folder = find_servable_model(exact)
    trials = list(_trials(settings))
    for trial in trials:  # so that none is refused after minutes of the others
        find_servable_model(replace(exact, **trial))
    token_ids = read_tokens(folder, args.text, args.tokens, settings.trust_remote_code)
    report(_measure(exact, trials, folder, token_ids, args.output_tokens), args.json)


def _trials(settings: Settings) -> Iterator[Trial]:
    """Each of the options that were given, or else each that there is, alone. Then the two for a small GPU at once."""
    given = {name: value for name in EXACT if (value := getattr(settings, name)) not in (None, "auto", "bf16")}
    if not given:
        yield from ({"expert_format": format} for format in QUANTIZER_FORMATS if format != "bf16")
        given = SMALL_GPU_OPTIONS
    for name, value in given.items():
        yield {name: value} | ({"expert_format": "auto"} if name == "kt_weight_path" else {})
    if given.keys() >= SMALL_GPU_OPTIONS.keys():
        yield {name: given[name] for name in SMALL_GPU_OPTIONS}


def _measure(
    exact: Settings, trials: list[Trial], folder: Path, token_ids: list[int], output_tokens: int
) -> Iterator[dict[str, Any]]:
    import torch

    from kt_service.bench.hooks import distributions

    baseline: list[Tensor] = []  # the exact model comes first, and fills it
    for trial in ({}, *trials):
        settings, scores = replace(exact, **trial), []
        with trial_core(settings, folder) as core:
            for number, (logprobs, following) in enumerate(distributions(core.runner, token_ids, WINDOW_TOKENS)):
                if not trial:
                    baseline.append(logprobs)
                chosen, wanted = (range(len(following)), following), baseline[number]
                divergences = (wanted.exp() * (wanted - logprobs)).sum(1)
                scores.append(torch.stack((-logprobs[chosen], wanted[chosen] - logprobs[chosen], divergences)))
            prompt = token_ids[:DECODE_PROMPT_TOKENS]
            rate = max(_decode_rate(core, prompt, output_tokens, seed) for seed in range(DECODE_ROUNDS))
        surprises, rises, divergences = torch.cat(scores, 1).double()
        perplexity = math.exp(surprises.mean())
        yield {
            "options": " ".join(f"{flag_of(name)} {value}" for name, value in trial.items() if value != "auto"),
            "format": settings.expert_format,
            "tokens": len(surprises),
            "perplexity": round(perplexity, 4),
            # The standard error of its difference from the exact model's, which is paired token by token.
            "perplexity_error": round(perplexity * rises.std(correction=0).item() / math.sqrt(len(rises)), 4),
            "kl_from_bf16": round(divergences.mean().item(), 6),
            "decode_tok_s": round(rate, 1),
            "expert_kernels": core.info.expert_kernels,
        }


def _decode_rate(core: "EngineCore", prompt: list[int], steps: int, seed: int) -> float:
    core.add(Request("decode", prompt, SamplingParams(max_tokens=steps + 1, ignore_eos=True, seed=seed)))
    times = []
    while not core.idle:
        times += [time.perf_counter() for _ in checked_step(core)]
    if len(times) <= steps:
        raise StartError("the context is too short for --output-tokens; raise --context-length")
    return steps / (times[-1] - times[0])
