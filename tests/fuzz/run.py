"""Runs one target's cases in this process, under a memory cap: `python -m tests.fuzz.run TARGET FIRST COUNT`.

A target is a module with a class `Target`. Its `case(rng)` damages an input, feeds it to our code, checks what
comes of it, and names the outcome. A case depends only on its number, which is printed before it runs.
"""

import faulthandler
import importlib
import json
import os
import random
import re
import resource
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

import tests.conftest  # noqa: F401  (chooses the sanitized module, if there is one)

CAP_MIB = 1024
HANG_SECONDS = 120
# The sanitizer reserves terabytes, so it has to enforce the cap itself.
ASAN_CAP = f"hard_rss_limit_mb={CAP_MIB}:max_allocation_size_mb={CAP_MIB}"


def run(name, numbers, folder):
    if "ASAN_OPTIONS" not in os.environ:
        resource.setrlimit(resource.RLIMIT_DATA, (CAP_MIB << 20, CAP_MIB << 20))
    target, outcomes = importlib.import_module(f"tests.fuzz.{name}").Target(folder), Counter()
    for number in numbers:
        print(f"case {number}", flush=True)
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        outcomes[target.case(random.Random(number))] += 1
    peak = int(re.search(r"VmHWM:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) >> 10
    assert peak < CAP_MIB, f"with shared memory, the process reached {peak} MiB"
    print(json.dumps(outcomes), flush=True)


def main():
    name, first, count = sys.argv[1:]
    faulthandler.enable()
    try:
        with tempfile.TemporaryDirectory() as folder:
            run(name, range(int(first), int(first) + int(count)), Path(folder))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)  # a sidecar's threads last as long as its process


if __name__ == "__main__":
    main()
