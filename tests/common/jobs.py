"""What the children of these tests run."""

import ctypes
import os
import signal
import sys
import threading

import kt_service
from kt_service.common.errors import ServiceError, StartError
from kt_service.common.processes.child import Child


def describe_self(on_ready, **arguments):
    on_ready({"arguments": arguments, "package": list(kt_service.__path__), "torch": "torch" in sys.modules})
    signal.pause()


def refuse(on_ready, message):
    raise StartError(message)


def crash(on_ready):
    raise KeyError("gate_proj")


def get_killed(on_ready):
    os.kill(os.getpid(), signal.SIGKILL)


def fail_later(on_ready):
    on_ready()
    raise ServiceError("the mailbox is gone")


def hold_the_gil(on_ready):
    on_ready()
    ctypes.PyDLL(None).sleep(1000)


def parent(on_ready, wait, fork):
    child = Child("child", hold_the_gil, {})
    if wait:
        child.wait_ready()
    forked = os.fork() if fork else None
    if forked != 0:
        on_ready([child.pid, forked])
    threading.Event().wait()


def take_long(on_ready, how):
    if how == "waiting for a compiler":
        compiler = Child("compiler", take_long, {"how": "computing under the GIL"})
        compiler.wait_ready()
    on_ready()
    if how == "computing under the GIL":
        sum(range(10**12))
    while how == "waiting for the sidecar":
        threading.Event().wait(0.01)
    compiler.wait_failure()
