"""The commands."""

from kt_service.cli.low_memory import prepare_for_limit
from kt_service.common.logs import log_to_stderr

log_to_stderr()
prepare_for_limit()  # here, since a command's imports may already run into it
