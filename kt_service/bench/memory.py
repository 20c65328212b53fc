"""Peak memory (proportional set size) of all of kt-serve's processes, from its start through one request."""

import json
import random
import re
import subprocess
import sys
import time
from argparse import ArgumentParser, Namespace
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPConnection

import psutil

from kt_service.bench.report import positive, report
from kt_service.checkpoint import read_config
from kt_service.config import Settings
from kt_service.errors import StartError
from kt_service.supervisor.preflight import find_servable_model

IDLE_SECONDS = 5


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--prompt-tokens", type=positive, default=2048, metavar="N")


def run(args: Namespace) -> None:
    settings: Settings = args.settings
    folder = find_servable_model(settings)
    prompt = random.Random(0).choices(range(read_config(folder).vocab_size), k=args.prompt_tokens)
    command = [sys.executable, "-P", "-m", "kt_service.cli.serve", "--port", "0", *settings.as_flags()]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as server, ThreadPoolExecutor(1) as client:
        try:
            peak, answered = 0, client.submit(_ask, server, prompt)
            while not answered.done():
                peak = max(peak, proportional_size(server))
                time.sleep(0.02)
            answered.result()
            before = _cpu_seconds(server)
            time.sleep(IDLE_SECONDS)
            idle = (_cpu_seconds(server) - before) / IDLE_SECONDS
        finally:
            with suppress(psutil.NoSuchProcess):
                server.terminate()
    result = {
        "prompt_tokens": args.prompt_tokens,
        "checkpoint_mib": sum(path.stat().st_size for path in folder.glob("*.safetensors")) >> 20,
        "peak_pss_mib": peak >> 20,
        "idle_cpu_percent": round(100 * idle, 2),
    }
    report([result], args.json)


def _ask(server: psutil.Popen, prompt: list[int]) -> None:
    port = next((found[1] for line in server.stdout if (found := re.match(r"Serving .*:(\d+)$", line))), None)
    if port is None:
        raise StartError("kt-serve did not start")
    connection = HTTPConnection("127.0.0.1", int(port))
    body = {"input_ids": prompt, "sampling_params": {"max_new_tokens": 16, "ignore_eos": True}}
    connection.request("POST", "/generate", json.dumps(body), {"Content-Type": "application/json"})
    if (response := connection.getresponse()).status != 200:
        raise StartError(f"kt-serve refused the request: {response.read().decode()}")


def proportional_size(server: psutil.Process) -> int:
    try:
        return sum(process.memory_full_info().pss for process in (server, *server.children(recursive=True)))
    except psutil.Error:  # a process has just ended; the next sample counts
        return 0


def _cpu_seconds(server: psutil.Process) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in (server, *server.children(recursive=True)))
