"""Serves mixture-of-experts models with the routed experts in a sidecar process."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kt_service.common.errors import RequestError, ServiceError, StartError
from kt_service.common.logs import log_by_default
from kt_service.common.records import SamplingParams

if TYPE_CHECKING:
    from kt_service.client.expert_client import ExpertClient
    from kt_service.client.llm import LLM
    from kt_service.client.transformers_model import load_transformers
    from kt_service.text.output.completion import Completion

__all__ = [
    "LLM",
    "Completion",
    "ExpertClient",
    "RequestError",
    "SamplingParams",
    "ServiceError",
    "StartError",
    "load_transformers",
]

# The sidecar imports this package too, and must not pay for torch or transformers.
_LAZY_MODULES = {
    "LLM": "kt_service.client.llm",
    "Completion": "kt_service.text.output.completion",
    "ExpertClient": "kt_service.client.expert_client",
    "load_transformers": "kt_service.client.transformers_model",
}

log_by_default()


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY_MODULES[name]), name)
