"""Makes a command that runs into `ulimit -v` end with one message, in whichever thread and at whichever stage."""

import logging
import os
import sys
import threading
from pathlib import Path
from typing import Any, NoReturn

from kt_service.common.errors import address_space_limit, limit_advice, shortage

logger = logging.getLogger(__name__)

# With less, native code may end the process without an exception: numpy's as it is imported, and a large tokenizer's.
MIN_BYTES = 256 << 20
MIN_SERVING_BYTES = 768 << 20  # the runner of the smallest model takes 1,150 MiB


def prepare_for_limit() -> None:
    if address_space_limit() is None:
        return
    require_address_space(MIN_BYTES)
    # numpy's BLAS, which does none of our heavy work, reserves memory for each core, and exits if it cannot.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    sys.excepthook = _on_error
    threading.excepthook = lambda failure: _on_error(*failure[:3])


def require_address_space(size: int) -> None:
    if (address_space_limit() or size) < size:
        _exit(limit_advice())


def _on_error(kind: Any, error: Any, traceback: Any) -> None:
    if message := shortage(error):
        _exit(message)
    sys.__excepthook__(kind, error, traceback)


def _exit(message: str | None) -> NoReturn:
    command = Path(sys.argv[0]).name
    logger.error(f"{command if command.startswith('kt-') else 'kt-service'}: {message}")
    os._exit(1)
