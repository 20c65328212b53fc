"""Where every child process begins: ties itself to its parent, runs its job and reports how that went."""

import importlib
import json
import os
import signal
import sys
import traceback
from typing import Any

from kt_service.common.errors import ServiceError, StartError, shortage
from kt_service.common.logs import log_to_stderr
from kt_service.common.processes.parent_death import is_cut, tie


def run(name: str, job: dict[str, Any]) -> int:
    for number in (signal.SIGINT, signal.SIGTERM):  # systemd signals every process; the parent decides when we end
        signal.signal(number, signal.SIG_IGN)
    tie(job["death_pipe"], os.getpid())  # the parent does this too, unless it is killed first
    if is_cut(job["death_pipe"]):
        return 1
    log_to_stderr()
    os.set_inheritable(job["reports"], False)  # the parent takes the end of this pipe for our death
    reports = os.fdopen(job["reports"], "w", closefd=False)

    def report(**news: Any) -> None:
        print(json.dumps(news), file=reports, flush=True)

    try:
        main = getattr(importlib.import_module(job["module"]), job["function"])
        main(lambda value=None: report(ready=value), **job["arguments"])
    except Exception as error:
        if cause := shortage(error):
            report(error=f"the {name} failed: {cause}")
        elif isinstance(error, StartError | ServiceError):
            report(error=str(error))
        else:
            traceback.print_exc()
            report(error=f"the {name} failed with {type(error).__name__}: {error}")
        return 1
    return 0


if __name__ == "__main__":
    os._exit(run(sys.argv[1], json.loads(sys.argv[2])))  # a normal exit would wait for threads and sockets
