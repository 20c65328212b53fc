"""What a step loop tells its operator."""

from dataclasses import dataclass

from kt_service.common.records import FIRST_WEIGHT_VERSION


@dataclass(frozen=True, kw_only=True)
class CoreStats:
    running: int = 0  # requests
    waiting: int = 0
    most_running: int = 0  # --max-running-requests, or fewer if memory allows no more
    running_tokens: int = 0  # their prompts and their output so far
    waiting_tokens: int = 0
    cache_tokens: int = 0  # what the KV cache can hold
    used_tokens: int = 0  # of those, in pages of running requests
    retained_tokens: int = 0  # and in pages that only the prefix cache keeps
    weight_version: str = FIRST_WEIGHT_VERSION
    model_path: str = ""  # of the last update from disk
    is_paused: bool = False
    weights_fault: str = ""  # why the weights are not one model's, if they are not
    # The rest count from the start.
    prompt_tokens: int = 0  # of the requests that have begun
    cached_tokens: int = 0  # of those, taken from the prefix cache
    preemptions: int = 0
    expert_choices: int = 0  # counted only where some experts are resident
    resident_hits: int = 0  # of those, the ones that were on the GPU
    engine_bytes: int = 0  # of weights that the sidecar has read, for all its clients
    engine_seconds: float = 0.0
    prefilled_tokens: int = 0  # computed in prefills
    # Of the decode steps that came between two others.
    timed_steps: int = 0
    timed_tokens: int = 0
    timed_seconds: float = 0.0
    timed_engine_seconds: float = 0.0
    timed_handoff_seconds: float = 0.0
    timed_engine_bytes: int = 0
