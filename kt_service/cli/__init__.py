"""The commands."""

from kt_service.cli.low_memory import prepare_for_limit

prepare_for_limit()  # here, since a command's imports may already run into it
