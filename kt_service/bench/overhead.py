"""The share of the embedded decode rate that is left through HTTP. The two take turns on one sidecar."""

import random
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from statistics import fmean, median
from typing import Any

from kt_service.bench.launched import launched
from kt_service.bench.report import positive, positives, report
from kt_service.bench.serve import TOKEN_IDS, Client, TimedStream
from kt_service.bench.shaped import add_shape_arguments, shaped
from kt_service.bench.trials import check_room, time_round, trial_core
from kt_service.common.errors import StartError
from kt_service.common.settings import Settings
from kt_service.sidecar.address import listening, private_address
from kt_service.sidecar.preflight import find_servable_model
from kt_service.sidecar.process import Public, SidecarProcess
from kt_service.sidecar.running import SIDECAR_SETTINGS

PROMPT_TOKENS = 16
SPARE_TOKENS = 64  # for each request: its last page, and the steps in which others still have their prompts read


def add_arguments(parser: ArgumentParser) -> None:
    add_shape_arguments(parser)
    parser.add_argument("--batch", type=positives, default=[1], metavar="B[,B]", help="requests at once")
    parser.add_argument("--output-tokens", type=positive, default=32, metavar="M")
    parser.add_argument("--rounds", type=positive, default=9, help="the median counts (default: %(default)s)")


def run(args: Namespace) -> None:
    if max(args.batch) > args.settings.max_running_requests:
        raise StartError(f"--batch {max(args.batch)} needs --max-running-requests {max(args.batch)}")
    with shaped(args.settings, args.shape, args.layers) as settings:
        report(_measure(args, settings), args.json)


def _measure(args: Namespace, settings: Settings) -> Iterator[dict[str, Any]]:
    folder = find_servable_model(settings)
    # Two runners share the device, so neither may take what is free.
    settings = replace(
        settings,
        max_total_tokens=settings.max_total_tokens
        or max(args.batch) * (PROMPT_TOKENS + args.output_tokens + SPARE_TOKENS),
        kt_num_gpu_experts=settings.kt_num_gpu_experts or 0,
    )
    with _sharing_a_sidecar(settings) as settings, trial_core(settings, folder) as core:
        check_room(core.info, max(args.batch), PROMPT_TOKENS, args.output_tokens)
        with launched(settings) as server:
            client = Client(f"http://127.0.0.1:{server.port}", None, None)  # waits, or its start would slow a round
            for batch in args.batch:
                embedded, served, front_end = [], [], []
                for seed in range(args.rounds):
                    embedded.append(time_round(core, batch, PROMPT_TOKENS, args.output_tokens, seed).step_seconds)
                    before = sum(server.process.cpu_times()[:2])
                    served.append(step_seconds(_streams(client, batch, args.output_tokens)))
                    front_end.append(sum(server.process.cpu_times()[:2]) - before)
                shares = [ours / theirs for ours, theirs in zip(embedded, served, strict=True)]
                yield {
                    "device": core.info.device,
                    "batch": batch,
                    "embedded_tok_s": round(batch / median(embedded), 1),
                    "http_tok_s": round(batch / median(served), 1),
                    "share": round(median(shares), 3),
                    "least_share": round(min(shares), 3),
                    "most_share": round(max(shares), 3),
                    "front_end_us_per_token": round(1e6 * fmean(front_end) / (batch * args.output_tokens)),
                }


@contextmanager
def _sharing_a_sidecar(settings: Settings) -> Iterator[Settings]:
    """Starts a sidecar unless the settings name one, and gives settings that attach to it."""
    if settings.experts is not None:
        yield settings
        return
    address, defaults = private_address(), Settings(model=settings.model)
    with listening(address) as listeners, closing(SidecarProcess(settings, Public(address, listeners))) as sidecar:
        sidecar.wait_ready()
        yield replace(settings, experts=address, **{name: getattr(defaults, name) for name in SIDECAR_SETTINGS})


def _streams(client: Client, count: int, output_tokens: int) -> list[TimedStream]:
    prompts = [random.choices(TOKEN_IDS, k=PROMPT_TOKENS) for _ in range(count)]
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(partial(client.stream, output_tokens=output_tokens), prompts))


def step_seconds(streams: list[TimedStream]) -> float:
    """The mean time between tokens while every stream decodes."""
    start, end = max(s.arrivals[0] for s in streams), min(s.arrivals[-1] for s in streams)
    windows = [[moment for moment in stream.arrivals if start <= moment <= end] for stream in streams]
    if start >= end or min(map(len, windows)) < 2:
        raise StartError("the requests did not all decode together; raise --output-tokens")
    return fmean((window[-1] - window[0]) / (len(window) - 1) for window in windows)
