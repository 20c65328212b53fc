"""Loads a running server over HTTP: the time to the first token, the time between tokens, and throughput."""

import json
import random
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np

from kt_service.bench.report import positive, positives, report
from kt_service.common.errors import ServiceError

TOKEN_IDS = range(10, 250)  # in every vocabulary
PERCENTILES = (50, 90, 99)
SILENCE_SECONDS = 600


@dataclass
class TimedStream:
    sent: float
    arrivals: list[float] = field(default_factory=list)  # one for each token
    cached_tokens: int = 0


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("url", nargs="?", default="http://127.0.0.1:30000", help="(default: %(default)s)")
    parser.add_argument("--concurrency", type=positives, default=[1], metavar="C[,C]", help="streams at once")
    parser.add_argument("--requests", type=positive, metavar="N", help="(default: 4 for each stream)")
    parser.add_argument("--prompt-tokens", type=positive, default=512, metavar="N", help="new in each request")
    parser.add_argument("--prefix-tokens", type=positive, default=0, metavar="N", help="before those, shared by all")
    parser.add_argument("--output-tokens", type=positive, default=64, metavar="M")
    parser.add_argument("--model", help="a served name or an adapter's (default: the first listed)")
    parser.add_argument("--api-key")


def run(args: Namespace) -> None:
    try:
        report(_measure(args), args.json)
    except HTTPError as error:
        raise ServiceError(f"{error.url} answered {error.code}: {error.read(500).decode(errors='replace')!r}") from None
    except (OSError, HTTPException, ValueError) as error:
        raise ServiceError(f"no usable answer from {args.url} ({error}); give a running server's URL") from None


class Client:
    def __init__(self, url: str, api_key: str | None, model: str | None) -> None:
        self._url = url.rstrip("/").removesuffix("/v1")
        self._headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {api_key}"} if api_key else {}
        )
        self._opener = build_opener(ProxyHandler({}))  # a proxy would be timed too
        with self._open("/v1/models") as response:
            self._model = model or json.load(response)["data"][0]["id"]

    def stream(self, prompt: list[int], output_tokens: int) -> TimedStream:
        body = {"model": self._model, "prompt": prompt, "max_tokens": output_tokens, "ignore_eos": True, "stream": True}
        # The counts tell tokens from text, which a token need not complete.
        body["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
        stream = TimedStream(time.perf_counter())
        with self._open("/v1/completions", body) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    _note(stream, json.loads(line.removeprefix(b"data: ")))
        if len(stream.arrivals) != output_tokens:
            raise ServiceError(
                f"a stream reported {len(stream.arrivals)} of {output_tokens} tokens; see the server's log"
            )
        return stream

    def _open(self, route: str, body: Any = None) -> Any:
        request = Request(self._url + route, body and json.dumps(body).encode(), self._headers)
        return self._opener.open(request, timeout=SILENCE_SECONDS)


def _note(stream: TimedStream, event: dict[str, Any]) -> None:
    if "error" in event:
        raise ServiceError(f"a stream failed: {event['error']!r}")
    if usage := event.get("usage"):
        stream.arrivals += [time.perf_counter()] * (usage["completion_tokens"] - len(stream.arrivals))
        stream.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0


def _measure(args: Namespace) -> Iterator[dict[str, Any]]:
    client = Client(args.url, args.api_key, args.model)
    prefix = random.choices(TOKEN_IDS, k=args.prefix_tokens)  # unseeded, or the cache would know an earlier run's

    def stream(_: object = None) -> TimedStream:
        return client.stream(prefix + random.choices(TOKEN_IDS, k=args.prompt_tokens), args.output_tokens)

    cold = stream()
    for concurrency in args.concurrency:
        pool = ThreadPoolExecutor(concurrency)
        try:
            streams = list(pool.map(stream, range(args.requests or 4 * concurrency)))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        line: dict[str, Any] = {"concurrency": concurrency, **summarize(streams)}
        yield line | ({"cold_first_token_ms": round(1e3 * (cold.arrivals[0] - cold.sent), 1)} if prefix else {})


def summarize(streams: list[TimedStream]) -> dict[str, Any]:
    ttfts = [stream.arrivals[0] - stream.sent for stream in streams]
    gaps = np.concatenate([np.diff(stream.arrivals) for stream in streams])
    seconds = max(stream.arrivals[-1] for stream in streams) - min(stream.sent for stream in streams)
    return {
        "requests": len(streams),
        **_percentiles("first_token", ttfts),
        **_percentiles("per_token", gaps),
        "output_tok_s": round(sum(len(stream.arrivals) for stream in streams) / seconds, 1),
        "cached_tokens": round(sum(stream.cached_tokens for stream in streams) / len(streams)),
    }


def _percentiles(name: str, seconds: Any) -> dict[str, float | None]:
    return {
        f"{name}_p{rank}_ms": round(1e3 * float(np.percentile(seconds, rank)), 2) if len(seconds) else None
        for rank in PERCENTILES
    }
