"""The processes that compile grammars."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

from kt_service.common.errors import RequestError
from kt_service.text.grammar import matchers
from kt_service.text.grammar.lark import pattern
from kt_service.text.grammar.matchers import Checker, WorkerSource
from tests.support.processes import children_by_name, is_gone, wait_until

FINE = "start: /a+/"
ENDLESS = "start: " + pattern(r"(?i:[\x00-\x{10ffff}])" * 20_000)  # minutes of case folding
CHAIN = {str(link): {"allOf": [{"$ref": f"#/$defs/{link + 1}"}, {"type": "object"}]} for link in range(20_000)}
TOO_DEEP = "start: %json " + json.dumps({"$ref": "#/$defs/0", "$defs": CHAIN | {"20000": {}}})


def grammar_process(parent):
    return wait_until(lambda: children_by_name(parent).get("grammar process"))


def worker_of(parent):
    """Once it is at work."""
    process = psutil.Process(grammar_process(parent))
    return wait_until(lambda: [child.pid for child in process.children() if child.cpu_times().user > 0.05])[0]


@pytest.mark.parametrize("grammar", [ENDLESS, TOO_DEEP], ids=["time", "stack"])
def test_a_grammar_that_exhausts_its_worker_is_refused(monkeypatch, grammar):
    monkeypatch.setattr(matchers, "CHECK_SECONDS", 0.3)
    with closing(Checker(300)) as checker:
        with pytest.raises(RequestError, match="regex: cannot be compiled: it takes too much"):
            checker.check("regex", grammar)
        checker.check("regex", FINE)


def test_a_check_that_is_stuck_holds_up_no_other():
    with closing(Checker(300)) as checker, ThreadPoolExecutor() as pool:
        stuck = pool.submit(checker.check, "regex", ENDLESS)
        os.kill(worker := worker_of(os.getpid()), signal.SIGSTOP)
        checker.check("regex", FINE)
        assert not stuck.done()
        os.kill(worker, signal.SIGKILL)
        assert isinstance(stuck.exception(), RequestError)


def test_a_grammar_process_that_died_is_replaced():
    with closing(Checker(300)) as checker:
        checker.check("regex", FINE)
        os.kill(first := grammar_process(os.getpid()), signal.SIGKILL)
        wait_until(lambda: is_gone(first))
        checker.check("regex", "start: /b+/")
    assert "grammar process" not in children_by_name(os.getpid())


def test_a_grammar_is_checked_once(monkeypatch):
    with closing(Checker(300)) as checker:
        for field in ("regex", "tools"):
            checker.check(field, FINE)
            with pytest.raises(RequestError, match=f"{field}: cannot be compiled"):
                checker.check(field, "start: /(/")
            monkeypatch.setattr(WorkerSource, "worker", None)


def test_compiling_ends_when_nobody_waits_for_it():
    with closing(WorkerSource(size=300, seconds=1000)) as source:
        with source.worker(ENDLESS):
            os.kill(worker := worker_of(os.getpid()), signal.SIGSTOP)
        wait_until(lambda: is_gone(worker))


def test_no_process_outlives_a_killed_parent():
    program = """
import sys
from kt_service.text.grammar.matchers import WorkerSource
source = WorkerSource(size=300, seconds=1000)
waiting = source.worker("start: /a+/")
waiting.recv(1000)
compiling = source.worker(sys.stdin.read())
compiling.recv(1000)
"""
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, text=True) as parent:
        try:
            with parent.stdin:
                parent.stdin.write(ENDLESS)
            os.kill(worker_of(parent.pid), signal.SIGSTOP)
            family = [child.pid for child in psutil.Process(parent.pid).children(recursive=True)]
        finally:
            parent.kill()
    assert len(family) == 3
    wait_until(lambda: all(map(is_gone, family)))
