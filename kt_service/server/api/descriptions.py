"""What the server says about itself, over HTTP or gRPC."""

from contextlib import suppress
from dataclasses import asdict
from functools import cache
from importlib import metadata
from typing import Any

from kt_service.server.backend import Backend


def describe_model(backend: Backend) -> dict[str, Any]:
    model, settings = backend.model(), backend.settings
    return {
        "model_path": model.link.stats.model_path or settings.model,
        "tokenizer_path": settings.tokenizer_path or settings.model,
        "served_model_name": model.name,
        "served_model_names": list(model.names),
        "default_adapter": model.default_adapter,
        "model_type": model.config.get("model_type"),
        "architectures": model.config.get("architectures"),
        "is_generation": True,
        "has_image_understanding": False,
        "has_audio_understanding": False,
        "preferred_sampling_params": None,
        "weight_version": model.link.stats.weight_version,
    }


def describe_server(backend: Backend) -> dict[str, Any]:
    """The flags, and over them what was chosen at the start."""
    model = backend.model()
    flags = asdict(backend.settings) | asdict(backend.server_settings)
    return {
        **{name: value for name, value in flags.items() if not name.endswith("_key")},
        **describe_model(backend),
        **asdict(model.info),
        "tool_call_parser": model.chat_format.tool_parser,
        "reasoning_parser": model.chat_format.reasoning_parser,
        "dp_size": 1,
        "disaggregation_mode": "null",
        "max_running_requests": model.link.stats.most_running,
        "max_total_num_tokens": model.info.cache_tokens,
        "max_req_input_len": model.info.context_length - 1,
        "loaded_adapters": model.link.adapters,
        "pids": backend.pids,
        "internal_states": [asdict(model.link.stats)],
        "version": version(),
    }


def describe_load(backend: Backend) -> dict[str, int]:
    """Counts what is on its way to the runner too, or a balancer would send a burst to one server."""
    link = backend.model().link
    stats, unconfirmed = link.stats, link.unconfirmed
    waiting = stats.waiting + sum(len(group.states) for group in unconfirmed)
    tokens = stats.running_tokens + stats.waiting_tokens + sum(group.prompt_tokens for group in unconfirmed)
    return {"dp_rank": 0, "num_reqs": stats.running + waiting, "num_waiting_reqs": waiting, "num_tokens": tokens}


@cache
def version() -> str | None:
    with suppress(metadata.PackageNotFoundError):  # run from a source folder
        return metadata.version("kt-service")
    return None
