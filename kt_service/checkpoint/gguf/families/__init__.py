"""Shows a GGUF as the model that it was converted from. A class here that sets `name` adds that architecture."""

from collections.abc import Iterator, Mapping
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from typing import Any

from kt_service.checkpoint.gguf.families.architecture import Architecture
from kt_service.checkpoint.gguf.families.metadata import Metadata
from kt_service.checkpoint.tensor_files import Tensors
from kt_service.common.errors import StartError


def _find_architectures() -> Iterator[type[Architecture]]:
    for module in iter_modules(__path__):
        for value in vars(import_module(f"{__name__}.{module.name}")).values():
            if isinstance(value, type) and issubclass(value, Architecture) and "name" in vars(value):
                yield value


ARCHITECTURES = {architecture.name: architecture for architecture in _find_architectures()}
ARCHITECTURE_OF_TYPE = {name: one for one in ARCHITECTURES.values() for name in one.model_types}


def config_of(path: Path, metadata: Mapping[str, Any], tensors: Tensors) -> dict[str, Any]:
    """The contents of config.json, but for the end tokens. It needs only the headers, and `path` only for errors."""
    name = str(metadata.get("general.architecture"))
    keys = Metadata(path, name, metadata, tensors)
    if f"{name}.block_count" in metadata and not metadata.get(f"{name}.expert_count"):
        raise StartError(f"{path} holds a dense model (architecture {name}); use a mixture-of-experts model")
    if name not in ARCHITECTURES:
        raise keys.error(f"the architecture {name} is not supported; use one of {', '.join(sorted(ARCHITECTURES))}")
    if not keys.has_layer(0) and any(".nextn." in tensor for tensor in tensors):
        raise StartError(f"{path} holds only a model's MTP layers; give the file of the model itself")
    config = ARCHITECTURES[name].read_config(keys)
    return {key: value for key, value in config.items() if value is not None}
