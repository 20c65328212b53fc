"""The errors and warnings that users see. Each message names the cause and the cure."""

import sys


def warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr, flush=True)


class StartError(RuntimeError):
    """The settings, the checkpoint or the machine do not allow a start."""


class RequestError(ValueError):
    """A request is invalid. `field` names the parameter at fault."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}")
        self.field = field
        self.problem = problem


class ServiceError(RuntimeError):
    """The runner or the sidecar has died or stopped answering."""


class SidecarLostError(ServiceError):
    """The runner is sound, and can go on with another sidecar on the same arena."""


class QueueFullError(ServiceError):
    """Too many requests wait. Nothing is broken, so the caller may try again."""
