"""Hit rates of resident experts on recorded routing, for a set that is fixed and one that adapts.

With --decode, it also decodes through the traces, and gives the rate with the swaps' time counted.
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from kt_service.bench.inputs import counts_of, load_trace
from kt_service.bench.report import positives, report
from kt_service.bench.trials import check_room, time_round, trial_core
from kt_service.checkpoint.families import read_config
from kt_service.checkpoint.hub import find_model
from kt_service.common.errors import StartError
from kt_service.common.settings import Settings
from kt_service.runner.offload.popularity import REVIEW_STEPS, Popularity
from kt_service.sidecar.preflight import find_servable_model

SWAP_DELAY_STEPS = 4  # from a review until its swaps count: the download and the copies are each polled between steps


def add_arguments(parser: ArgumentParser) -> None:
    traces: dict[str, Any] = {"type": Path, "nargs": "+", "required": True, "metavar": "TRACE"}
    parser.add_argument("--learn", **traces, help="both sets start as the best for these")
    parser.add_argument("--replay", **traces, help="scored, one after another")
    parser.add_argument("--percent", type=positives, default=[10, 25, 50], metavar="P[,P]", help="of the experts")
    parser.add_argument("--decode", action="store_true", help="also decode through the traces, on a GPU")


def run(args: Namespace) -> None:
    if max(args.percent) > 100:
        raise StartError("--percent must be at most 100")
    report(_measure(args, replace(args.settings, load_format="dummy", kt_gpu_prefill_token_threshold=0)), args.json)


def _measure(args: Namespace, settings: Settings) -> Iterator[dict[str, Any]]:
    config = read_config(find_model(settings.model, "dummy"))
    learnt, trace = (
        np.concatenate([load_trace(path, config) for path in paths]) for paths in (args.learn, args.replay)
    )
    rates = counts_of(learnt, config.num_experts) / len(learnt)
    for percent in args.percent:
        slots = max(1, round(percent / 100 * rates.size))
        timed = _decode(replace(settings, kt_gpu_experts_ratio=slots / rates.size), trace, rates) if args.decode else {}
        for adapts in (False, True):
            hits, swaps = simulate(trace, rates, slots, adapts)
            line = {
                "percent": percent,
                "set": "adaptive" if adapts else "fixed",
                "hit_rate": round(hits / trace.size, 4),
            }
            # A swap reads one expert from DRAM, as a miss does.
            line |= {"swaps": swaps, "hit_rate_less_swaps": round((hits - swaps) / trace.size, 4)}
            yield line | timed.get(adapts, {})


def simulate(trace: np.ndarray, rates: np.ndarray, slots: int, adapts: bool) -> tuple[int, int]:
    """The hits and swaps of one request that decodes the trace."""
    popularity, resident = Popularity(rates, trace.shape[2]), np.zeros(rates.shape, bool)
    resident.flat[popularity.best(slots)] = True
    hits = swaps = 0
    incoming = np.zeros(0, int)
    for first in range(0, len(trace), period := SWAP_DELAY_STEPS + REVIEW_STEPS):
        early, late = (counts_of(part, rates.shape[1]) for part in np.split(trace[first:][:period], [SWAP_DELAY_STEPS]))
        hits += early[resident].sum()
        resident.flat[incoming] = True
        hits += late[resident].sum()
        if adapts:
            incoming, outgoing = popularity.review(early + late, resident)
            resident.flat[outgoing] = False
            swaps += len(incoming)
    return int(hits), swaps


def _decode(settings: Settings, trace: np.ndarray, rates: np.ndarray) -> dict[bool, dict[str, Any]]:
    """Gives the decode figures, by whether the resident set adapts."""
    import torch

    from kt_service.bench.hooks import Replay
    from kt_service.runner.worker.device import choose_device

    folder, replay = find_servable_model(settings), Replay(trace, choose_device(settings.device))
    with trial_core(settings, folder, replay) as core:
        check_room(core.info, 1, 1, len(trace))
        if not (resident := core.runner.executors.resident):
            raise StartError("--decode needs a GPU; drop it")
        lines = {}
        for adapts in (False, True):
            with torch.inference_mode():
                resident.reset(rates, adapts)
                replay.rewind()
            timed = time_round(core, 1, 1, len(trace), seed=0)
            rate, reads = round(1 / timed.step_seconds, 1), round(timed.expert_reads, 1)
            lines[adapts] = {"decode_tok_s": rate, "cpu_experts_per_token": reads}
    return lines
