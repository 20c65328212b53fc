"""A model's config, sampling defaults and tokenizer: a folder's small files, or what a GGUF holds in their place."""

import json
import logging
from pathlib import Path
from typing import Any

from kt_service.checkpoint.config import ConfigFile, read_json, shown
from kt_service.checkpoint.gguf.header import Gguf, read_gguf, read_metadata
from kt_service.checkpoint.gguf.parts import is_gguf
from kt_service.checkpoint.gguf.tokenizer import UnknownTokenizerError, tokenizer_files
from kt_service.checkpoint.gguf.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
NOT_MODELS = {  # by general.type
    "mmproj": "a projector for images or sound, not a model; give the model's own GGUF, which needs none for text",
    "adapter": "an adapter in GGUF, not a model; give the base model, and the adapter's PEFT folder to --lora-paths",
    "imatrix": "an importance matrix, not a model; give the model's own GGUF",
}


def config_file(model: Path) -> ConfigFile:
    return ConfigFile(shown(model), config_values(model)) if is_gguf(model) else ConfigFile(model / "config.json")


def config_values(model: Path) -> dict[str, Any]:
    """The contents of config.json."""
    if not is_gguf(model):
        return read_json(model / "config.json")
    from kt_service.checkpoint.gguf.families import config_of  # those build on the families, which import this file

    _refuse_other_kinds(gguf := read_gguf(model))
    ends = Vocabulary(gguf.name, gguf.metadata).end_ids()
    return config_of(gguf.name, gguf.metadata, gguf.tensors) | {"eos_token_id": ends}


def generation_values(model: Path) -> dict[str, Any]:
    """The contents of generation_config.json, if there is one."""
    if not is_gguf(model):
        return read_json(path) if (path := model / "generation_config.json").exists() else {}
    values = {name: read_gguf(model).metadata.get(f"general.sampling.{key}") for name, key in SAMPLING.items()}
    return {name: value for name, value in values.items() if isinstance(value, int | float)}


def vocabulary_of(gguf: Path) -> Vocabulary:
    """It takes a file of any architecture and with any types, as --tokenizer-path may."""
    return Vocabulary(shown(gguf), read_metadata(gguf))


def small_files(gguf: Path) -> dict[str, bytes]:
    """The files with which a folder stands in for a GGUF, apart from the weights."""
    documents = {"config.json": config_values(gguf)}
    if sampling := generation_values(gguf):
        documents["generation_config.json"] = {"do_sample": True, **sampling}
    files = {name: json.dumps(values, indent=2).encode() for name, values in documents.items()}
    try:
        return files | tokenizer_files(vocabulary_of(gguf))
    except UnknownTokenizerError as error:
        logger.warning(f"the folder gets no tokenizer, since {error}")
        return files


def _refuse_other_kinds(gguf: Gguf) -> None:
    architecture = gguf.metadata.get("general.architecture")
    kind = "mmproj" if architecture == "clip" else str(gguf.metadata.get("general.type"))
    if kind in NOT_MODELS:
        raise gguf.error(f"it is {NOT_MODELS[kind]}")
    if not gguf.tensors:
        raise gguf.error("it holds no tensors; give a whole model")
