"""Peak memory (proportional set size) of all of kt-serve's processes, from its start through one request."""

import random
import time
from argparse import ArgumentParser, Namespace
from concurrent.futures import ThreadPoolExecutor

from kt_service.bench.launched import launched, proportional_size
from kt_service.bench.report import positive, report
from kt_service.checkpoint.families import read_config
from kt_service.checkpoint.tensor_files import stored_files
from kt_service.common.settings import Settings
from kt_service.sidecar.preflight import find_servable_model

IDLE_SECONDS = 5


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--prompt-tokens", type=positive, default=2048, metavar="N")


def run(args: Namespace) -> None:
    settings: Settings = args.settings
    folder = find_servable_model(settings)
    prompt = random.Random(0).choices(range(read_config(folder).vocab_size), k=args.prompt_tokens)
    body = {"input_ids": prompt, "sampling_params": {"max_new_tokens": 16, "ignore_eos": True}}
    with ThreadPoolExecutor(1) as client, launched(settings) as server:
        peak, answered = 0, client.submit(server.post, "/generate", body)
        while not answered.done():
            peak = max(peak, proportional_size(server.process))
            time.sleep(0.02)
        answered.result()
        before = server.cpu_seconds()
        time.sleep(IDLE_SECONDS)
        idle = (server.cpu_seconds() - before) / IDLE_SECONDS
    result = {
        "prompt_tokens": args.prompt_tokens,
        "checkpoint_mib": sum(path.stat().st_size for path in stored_files(folder)) >> 20,
        "peak_pss_mib": peak >> 20,
        "idle_cpu_percent": round(100 * idle, 2),
    }
    report([result], args.json)
