"""Random adapters in benchmarks: their flags, and what loading one costs the running streams."""

import time
from argparse import ArgumentParser, Namespace
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kt_service.bench.report import positive
from kt_service.bench.stream import Stream
from kt_service.checkpoint.adapter.adapter import Adapter
from kt_service.common.errors import RequestError, StartError

if TYPE_CHECKING:
    from kt_service.runner.core.engine_core import EngineCore

LORA_RANK = 16


@dataclass(frozen=True)
class Load:
    seconds: float
    stall_seconds: float  # the stream's longest wait for a token, beyond its usual one


def add_adapter_arguments(parser: ArgumentParser, purpose: str) -> None:
    parser.add_argument("--adapters", type=positive, metavar="N", help=purpose)
    parser.add_argument("--lora-rank", type=positive, metavar="R", help=f"their rank (default: {LORA_RANK})")


def lora_rank(args: Namespace) -> int:
    if args.lora_rank and not args.adapters:
        raise StartError("--lora-rank is that of --adapters; add --adapters N, or drop it")
    return args.lora_rank or LORA_RANK


def time_load(core: "EngineCore", name: str, adapter: Adapter) -> Load:
    """The stall covers the adapter's first token too, for which it is seated."""
    stream, start = Stream(core), time.perf_counter()
    try:
        loading = core.load_adapter(name, adapter)
        stream.decode_until(loading.done)
        loading.result()
    except RequestError as error:
        raise StartError(f"--adapters: {error.problem}") from None
    seconds = time.perf_counter() - start
    stream.time_first_token([0], name)
    return Load(seconds, max(0.0, stream.stop() - stream.usual_gap))
