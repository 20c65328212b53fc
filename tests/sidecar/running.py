"""Runs `kt-experts` as a user does."""

import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.processes import children_by_name, is_gone, wait_until

ROOT = Path(__file__).parents[2]
PAUSED_BEFORE_LOADING = """if True:
    from kt_service.cli import experts
    from kt_service.sidecar import process as sidecar
    sidecar._serve.__module__, sidecar._serve.__name__ = "tests.sidecar.running", "serve_after_a_signal"
    experts.main()
"""


def serve_after_a_signal(on_ready, **arguments):
    from kt_service.sidecar import process as sidecar

    def load_later(*arguments, load=sidecar.load):
        print("paused", flush=True)
        wait_until(lambda: signals)
        return load(*arguments)

    signals, sidecar.load = [], load_later
    signal.signal(signal.SIGUSR1, lambda number, _: signals.append(number))
    sidecar._serve(on_ready, **arguments)


class Experts:
    def __init__(self, model, *flags, address=None, launcher=("-m", "kt_service.cli.experts")):
        self._folder = tempfile.TemporaryDirectory()  # pytest's own folders can be too deep for a socket
        self.address = str(address or Path(self._folder.name) / "experts.sock")
        self._log = Path(self._folder.name) / "log"
        command = [sys.executable, *launcher, str(model), "--address", self.address, *map(str, flags)]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, cwd=ROOT)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._folder.cleanup()

    @property
    def output(self):
        return self._log.read_text()

    @property
    def pid(self):
        """Of the process that computes. `process` only holds its sockets and its arena."""
        return children_by_name(self.process.pid)["sidecar"]

    def ready(self):
        return self.once_it_says("Serving the experts")

    def once_it_says(self, words):
        wait_until(lambda: words in self.output or self.process.poll() is not None)
        assert self.process.poll() is None, self.output
        return self

    def kill(self):
        children = children_by_name(self.process.pid) if self.process.poll() is None else {}
        self.process.kill()
        self.process.communicate()
        wait_until(lambda: all(map(is_gone, children.values())))


def refusal(model, *flags, address=None):
    with Experts(model, *flags, address=address) as experts:
        assert experts.process.wait(120) != 0
        assert "Traceback" not in experts.output
        return experts.output
