"""Ties a child's life to its parent's, through a pipe whose writing end only the parent holds."""

import fcntl
import os
import signal


def tie(lifeline: int, pid: int) -> None:
    """Has the kernel send SIGKILL to `pid` when the writing end closes. `lifeline` is the reading end.

    This needs no thread and no GIL, so it works on a child that is stopped or deep in a native call.
    PR_SET_PDEATHSIG would fire as soon as the thread that started the child ended.
    """
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, pid)
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)


def is_cut(lifeline: int) -> bool:
    try:
        return not os.read(lifeline, 1)
    except BlockingIOError:
        return False
