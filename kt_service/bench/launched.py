"""A `kt-serve` that a benchmark starts, asks and watches."""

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

from kt_service.common.errors import ServiceError, StartError
from kt_service.common.settings import Settings


class Launched:
    def __init__(self, process: psutil.Popen) -> None:
        self.process = process

    @cached_property
    def port(self) -> int:
        """Waits until it serves."""
        for line in self.process.stdout:
            if found := re.match(r"Serving .*:(\d+)$", line):
                return int(found[1])
        raise StartError("kt-serve did not start")

    @contextmanager
    def request(self, route: str, body: dict[str, Any] | None = None) -> Iterator[HTTPResponse]:
        """Without a body it is a GET."""
        with closing(HTTPConnection("127.0.0.1", self.port)) as connection:
            method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
            try:
                connection.request(method, route, content, {"Content-Type": "application/json"})
                response = connection.getresponse()
            except ConnectionError:
                raise ServiceError("kt-serve has ended") from None
            yield response

    def post(self, route: str, body: dict[str, Any]) -> bytes:
        with self.request(route, body) as response:
            answer = response.read()
        if response.status != 200:
            raise ServiceError(f"kt-serve refused the request: {answer.decode()}")
        return answer

    def cpu_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in (self.process, *self.process.children(recursive=True)))


def proportional_size(server: psutil.Process) -> int:
    try:
        return sum(process.memory_full_info().pss for process in (server, *server.children(recursive=True)))
    except psutil.Error:  # a process has just ended; the next sample counts
        return 0


@contextmanager
def launched(settings: Settings) -> Iterator[Launched]:
    command = [sys.executable, "-P", "-m", "kt_service.cli.serve", "--port", "0", *settings.as_flags()]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield Launched(server)
        finally:
            with suppress(psutil.NoSuchProcess):
                server.terminate()
