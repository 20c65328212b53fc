"""A program that finds the first of PEFT's patterns to match each name. It reads and writes JSON.

A regular expression can take any time, and holds the GIL meanwhile. So it gets a process of its own, which can die.
"""

import json
import re
import resource
import sys


def first_matches(patterns: list[str], names: list[str]) -> list[int | None]:
    """A pattern matches a whole name, or what follows one of its dots."""
    endings = {name: endings_of(name) for name in names}
    known = {ending for of_name in endings.values() for ending in of_name}
    # Some trainers list every module, too many to try one by one.
    spelled = {pattern: place for place, pattern in enumerate(patterns) if pattern in known}
    others = {place: _compile(pattern) for place, pattern in enumerate(patterns) if pattern not in known}

    def first(name: str) -> int | None:
        places = [spelled[ending] for ending in endings[name] if ending in spelled]
        return min(places + [place for place, regex in others.items() if regex.match(name)], default=None)

    return [first(name) for name in names]


def endings_of(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[first:]) for first in range(len(parts))]


def _compile(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(rf"(.*\.)?({pattern})$")
    except (re.error, RecursionError, OverflowError) as error:
        sys.exit(f"has {pattern!a}, which is not a regular expression ({getattr(error, 'msg', error)})")


if __name__ == "__main__":
    seconds = int(sys.argv[1])
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))  # then SIGKILL, even if the server is gone
    print(json.dumps(first_matches(*json.load(sys.stdin))))
