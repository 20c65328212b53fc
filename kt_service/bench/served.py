"""A kt-serve of the benchmark's own, and requests to it."""

import json
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from http.client import HTTPConnection, HTTPResponse
from typing import Any

import psutil

from kt_service.config import Settings
from kt_service.errors import StartError


class Served:
    def __init__(self, process: psutil.Popen) -> None:
        self.process = process

    @cached_property
    def port(self) -> int:
        """Waits for the start."""
        for line in self.process.stdout:
            if found := re.match(r"Serving .* at http://.*:(\d+)$", line):
                return int(found[1])
        raise StartError("kt-serve did not start")

    @contextmanager
    def request(self, route: str, body: dict[str, Any] | None = None) -> Iterator[HTTPResponse]:
        with closing(HTTPConnection("127.0.0.1", self.port)) as connection:
            try:
                connection.request("POST" if body else "GET", route, body and json.dumps(body))
                response = connection.getresponse()
            except ConnectionError:
                raise StartError("kt-serve has ended") from None
            yield response

    def ask(self, route: str, body: dict[str, Any] | None = None) -> Any:
        with self.request(route, body) as response:
            if response.status != 200:
                raise StartError(f"kt-serve refused the request: {response.read().decode()}")
            return json.load(response)


@contextmanager
def served(settings: Settings) -> Iterator[Served]:
    """Does not wait for the start."""
    command = [sys.executable, "-P", "-m", "kt_service.cli.serve", "--port", "0", *settings.as_flags()]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield Served(process)
        finally:
            with suppress(psutil.NoSuchProcess):
                process.terminate()
