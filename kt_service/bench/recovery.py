"""Seconds from the death of kt-serve's sidecar, or of its runner, until it has answered a request again."""

import json
import os
import signal
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from itertools import product
from typing import Any

from kt_service.bench.launched import Launched, launched
from kt_service.bench.report import positive, report
from kt_service.bench.shaped import add_shape_arguments, shaped
from kt_service.checkpoint.selection import open_experts
from kt_service.common.errors import StartError
from kt_service.common.settings import Settings
from kt_service.sidecar.preflight import find_servable_model

POLL_SECONDS = 0.02
PROBE_TOKENS = 4


def add_arguments(parser: ArgumentParser) -> None:
    add_shape_arguments(parser)
    parser.add_argument("--rounds", type=positive, default=1)
    parser.add_argument("--stop", action="store_true", help="also send SIGSTOP, which takes longer to notice")


def run(args: Namespace) -> None:
    if args.settings.experts is not None:
        raise StartError("this kills the sidecar, which others may be using; drop --experts")
    with shaped(args.settings, args.shape, args.layers) as settings:
        report(_measure(args, settings), args.json)


def _measure(args: Namespace, settings: Settings) -> Iterator[dict[str, Any]]:
    layout = open_experts(settings, find_servable_model(settings)).layout
    signals, began = [signal.SIGKILL, *[signal.SIGSTOP] * args.stop], time.monotonic()
    with launched(settings) as server:
        expected = _probe(server)
        shared = {"first_start_s": round(time.monotonic() - began, 1), "device": _info(server)["device"]}
        shared["experts_gb"] = round(layout.bytes / 1e9, 2)
        for _, number, victim in product(range(args.rounds), signals, ("sidecar", "runner")):
            before = _info(server)["pids"]
            struck, told = _strike_in_decode(server, before[victim], number)
            _await_health(server)
            tokens, resumed = _probe(server), time.monotonic()
            after = _info(server)["pids"]
            yield {
                "victim": victim,
                "signal": number.name,
                "error_s": round(told - struck, 2),
                "resumed_s": round(resumed - struck, 2),
                "restarted": " and ".join(name for name in before if before[name] != after[name]),
                "same_tokens": tokens == expected,
                **shared,
            }


def _info(server: Launched) -> dict[str, Any]:
    with server.request("/server_info") as response:
        return json.load(response)


def _request(tokens: int | None) -> dict[str, Any]:
    return {"input_ids": [1, 2, 3], "sampling_params": {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True}}


def _probe(server: Launched) -> list[int]:
    return json.loads(server.post("/generate", _request(PROBE_TOKENS)))["output_ids"]


def _strike_in_decode(server: Launched, pid: int, number: signal.Signals) -> tuple[float, float]:
    """When the signal was sent, and when the open stream had its error."""
    with server.request("/generate", _request(None) | {"stream": True}) as response:
        events = (line for line in response if line.startswith(b"data: "))
        next(events, None)
        struck = time.monotonic()
        os.kill(pid, number)
        if not any(event.startswith(b'data: {"error"') for event in events):
            raise StartError("the stream ended before the fault; raise --context-length")
        return struck, time.monotonic()


def _await_health(server: Launched) -> None:
    while True:
        with server.request("/health") as response:
            if response.status == 200:
                return
        time.sleep(POLL_SECONDS)
