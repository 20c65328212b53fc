"""Ties a child's life to its parent's, through a pipe whose writing end only the parent holds."""

import fcntl
import os
import signal


def tie(death_pipe: int, pid: int) -> None:
    """Has the kernel send SIGKILL to `pid` when the writing end closes. `death_pipe` is the reading end.

    This needs no thread and no GIL, so it works on a child that is stopped or deep in a native call.
    PR_SET_PDEATHSIG would fire as soon as the thread that started the child ended.
    """
    fcntl.fcntl(death_pipe, fcntl.F_SETOWN, pid)
    fcntl.fcntl(death_pipe, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(death_pipe, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)


def is_cut(death_pipe: int) -> bool:
    try:
        return not os.read(death_pipe, 1)
    except BlockingIOError:
        return False
