"""The way of sampling that a model's makers recommend."""

import logging
from pathlib import Path
from typing import Any

from kt_service.checkpoint.config import read_json
from kt_service.common.errors import RequestError
from kt_service.text.params import SHAPE, checked_shape

logger = logging.getLogger(__name__)


def sampling_defaults(folder: Path) -> dict[str, Any]:
    """Fields of SamplingParams from generation_config.json, for requests that leave them out."""
    path = folder / "generation_config.json"
    values = read_json(path) if path.exists() else {}
    defaults = {}
    for name in SHAPE:
        try:
            if (value := values.get(name)) is not None:
                defaults[name] = checked_shape(name, value)
        except RequestError as error:
            logger.warning(f"{path}: {name} {error.problem}; it is ignored")
    if values.get("do_sample") is False:
        defaults["temperature"] = 0.0
    return defaults
