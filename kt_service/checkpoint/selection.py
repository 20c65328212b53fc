"""Decides from the settings where the routed experts come from, and in which format they are served."""

import os
import shlex
from pathlib import Path

from kt_service.checkpoint.config import reading
from kt_service.checkpoint.converted import ConvertedExperts, is_converted
from kt_service.checkpoint.declared import check_declared_formats
from kt_service.checkpoint.families import read_config
from kt_service.checkpoint.formats import Encoding
from kt_service.checkpoint.hub import find_model
from kt_service.checkpoint.packer import Packer
from kt_service.checkpoint.published import PublishedExperts
from kt_service.checkpoint.random_experts import RandomExperts
from kt_service.checkpoint.release import read_release
from kt_service.checkpoint.tensor_files import read_header
from kt_service.checkpoint.weights import open_stored
from kt_service.common.errors import StartError
from kt_service.common.settings import Settings


def open_experts(settings: Settings, folder: Path) -> Packer | ConvertedExperts:
    experts = _choose(settings, folder)
    check_declared_formats(settings, folder, experts.encoding)
    return experts


def _choose(settings: Settings, folder: Path) -> Packer | ConvertedExperts:
    wanted = settings.expert_format
    if settings.load_format == "dummy":
        config, published = read_config(folder), Encoding(read_release(folder).expert_format)
        return Packer(RandomExperts(config, published.format if published.satisfies(wanted) else wanted), wanted)
    experts = open_stored(folder).experts
    if settings.kt_weight_path is not None:
        experts = _replacement(experts, settings.kt_weight_path, settings.model)
    if isinstance(experts, PublishedExperts):
        return Packer(experts, wanted)
    if not experts.encoding.satisfies(wanted):
        raise StartError(
            f"--expert-format is {wanted}, but these experts were converted to {experts.encoding}; "
            "drop the flag, or give the published model"
        )
    return experts


def _replacement(
    own: PublishedExperts | ConvertedExperts, path: str, model: str
) -> PublishedExperts | ConvertedExperts:
    published = model if isinstance(own, PublishedExperts) else "PUBLISHED_MODEL"
    refuse_foreign(path, published)
    experts = open_stored(find_model(path, "auto")).experts
    if difference := experts.identity().difference_from(own.identity()):
        cure = _conversion(published)
        raise StartError(f"--kt-weight-path: {path} holds another model than {model}: {difference}; {cure}")
    experts.config = own.config  # routing and the activation are the served model's
    return experts


def refuse_foreign(path: str, published: str) -> None:
    """`path` is a --kt-weight-path, and `published` the model that could be converted in its place."""
    with reading(place := Path(os.path.expanduser(path))):
        kind = _foreign_kind(place)
    if kind:
        cure = _conversion(published)
        raise StartError(f"--kt-weight-path: {path} holds {kind}, which kt-service does not read; {cure}")


def _conversion(published: str) -> str:
    return f"run `kt-convert {shlex.quote(published)} OUT --format int8` (or bf16, fp8, mxfp4) and give OUT"


def _foreign_kind(path: Path) -> str | None:
    if is_converted(path):
        return None
    files = sorted(path.glob("*.safetensors"))
    if path.suffix == ".gguf" or (not files and any([*path.glob("*.gguf"), *path.glob("*/*.gguf")])):
        return "GGUF weights"
    merged = any(name.startswith("blk.") and ".numa." in name for file in files for name in read_header(file)[0])
    if merged or (not files and any(path.glob("_layer_*/_numa_*/*.kt"))):
        return "weights converted for KTransformers"
    return None
