"""What each expert format costs and gains on a real model: perplexity, KL divergence from BF16, and decode rate."""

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
from kt_service.common.settings import Settings
from kt_service.sidecar.preflight import find_servable_model

if TYPE_CHECKING:
    from torch import Tensor

    from kt_service.runner.core.engine_core import EngineCore

WINDOW_TOKENS = 1024  # the text is scored in independent windows
DECODE_PROMPT_TOKENS = 32
DECODE_ROUNDS = 3


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--text", type=Path, metavar="FILE", help="UTF-8 text (default: from the Python manual)")
    parser.add_argument("--tokens", type=positive, default=4096, metavar="N", help="most tokens of the text to score")
    parser.add_argument("--output-tokens", type=positive, default=64, metavar="M", help="decode steps to time")


def run(args: Namespace) -> None:
    settings: Settings = args.settings
    if settings.expert_format != "auto":
        raise StartError("this benchmark tries every format; drop --expert-format")
    folder = find_servable_model(replace(settings, expert_format="bf16"))
    token_ids = read_tokens(folder, args.text, args.tokens, settings.trust_remote_code)
    report(_measure(settings, folder, token_ids, args.output_tokens), args.json)


def _measure(settings: Settings, folder: Path, token_ids: list[int], output_tokens: int) -> Iterator[dict[str, Any]]:
    from kt_service.bench.hooks import distributions

    baseline: list[Tensor] = []  # BF16 comes first, and fills it
    for format in QUANTIZER_FORMATS:
        current = replace(settings, expert_format=format)
        surprise = divergence = 0.0
        count = 0
        with trial_core(current, folder) as core:
            for number, (logprobs, following) in enumerate(distributions(core.runner, token_ids, WINDOW_TOKENS)):
                if format == "bf16":
                    baseline.append(logprobs)
                surprise -= logprobs[range(len(following)), following].sum().item()
                divergence += (baseline[number].exp() * (baseline[number] - logprobs)).sum().item()
                count += len(following)
            prompt = token_ids[:DECODE_PROMPT_TOKENS]
            rate = max(_decode_rate(core, prompt, output_tokens, seed) for seed in range(DECODE_ROUNDS))
        yield {
            "format": format,
            "tokens": count,
            "perplexity": round(math.exp(surprise / count), 4),
            "kl_from_bf16": round(divergence / count, 6),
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
