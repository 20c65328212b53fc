"""Opens the MTP head that a start is to use: a named one, the model's own, or one from beside it."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kt_service.checkpoint.config import shown
from kt_service.checkpoint.converted import ASKED_FORMAT, HEAD_FILE, Manifest, is_converted
from kt_service.checkpoint.families.family import Family
from kt_service.checkpoint.formats import BF16, QUANTIZER_FORMATS, ExpertEncoding
from kt_service.checkpoint.gguf.families import ARCHITECTURE_OF_TYPE
from kt_service.checkpoint.gguf.header import Gguf, read_gguf
from kt_service.checkpoint.gguf.parts import is_gguf
from kt_service.checkpoint.gguf.tensors import EMBEDDING, GgufTensors
from kt_service.checkpoint.head_files import STATE_NORM, HeadFile, HeadFiles, heads_beside
from kt_service.checkpoint.heads import Head, random_head, stored_head
from kt_service.checkpoint.layouts import FLOATS
from kt_service.checkpoint.packer import Packer
from kt_service.checkpoint.release import Release
from kt_service.checkpoint.stored_weight import StoredWeight
from kt_service.checkpoint.tensor_files import Tensors, files_stamp, read_headers
from kt_service.checkpoint.weights import Checkpoint
from kt_service.common.errors import StartError
from kt_service.common.settings import Settings

SAMPLED_TOKENS = 16
MIN_LIKENESS = 0.3  # a cosine. Unrelated embeddings have about 0, and quantised or fine-tuned ones nearly 1


class ServedHead(NamedTuple):
    checkpoint: Checkpoint
    packer: Packer  # of its routed experts


def open_head(
    settings: Settings, model: Checkpoint, files: HeadFiles, release: Release | None, encoding: ExpertEncoding
) -> ServedHead | None:
    """Reads no more than a sample. Raises StartError if the model's own head, or a named one, cannot be used.

    `release` is given for random weights, whose head takes the last of the experts' `encoding`.
    """
    format = settings.expert_format
    if release:
        head, format = random_head(model.family, release, ExpertEncoding(encoding.layers[-1:])), "auto"
    elif settings.speculative_draft_model_path:
        head = _first_of(files, model)
    elif head := _own_head(model.family, model.folder):
        if format == "auto" and is_converted(model.folder):
            format = _converted_tensors(model.family, model.folder)[1]
    else:
        head = _head_beside(files.candidates, model)
    if not head:
        return None
    checkpoint = replace(head.checkpoint, stamp="" if release else files_stamp(head.checkpoint.folder))
    return ServedHead(checkpoint, Packer(head.experts, format if format in QUANTIZER_FORMATS else "auto"))


def head_of(model: Checkpoint) -> Head | None:
    """The head in the model's files, or beside them."""
    return _own_head(model.family, model.folder) or _head_beside(tuple(heads_beside(model.folder)), model)


def _own_head(family: Family, model: Path) -> Head | None:
    """The head in a model's own GGUF, published folder or converted one."""
    if not family.head_family():
        return None
    if is_gguf(model):
        return _head_among(family, model, read_gguf(model).tensors)
    if is_converted(model):
        return _head_among(family, model, _converted_tensors(family, model)[0])
    return stored_head(family, model)


def _head_beside(candidates: tuple[HeadFile, ...], model: Checkpoint) -> Head | None:
    """A folder may hold many models, so a file that is not this one's head is no fault."""
    try:
        return _first_of(HeadFiles(candidates), model) if candidates else None
    except StartError:
        return None


def _first_of(files: HeadFiles, model: Checkpoint) -> Head:
    problems = []
    for file in files.candidates:
        try:
            return _separate_head(file, model)
        except StartError as error:
            problems.append(str(error))
    raise StartError(files.problem or problems[0])


def _separate_head(file: HeadFile, model: Checkpoint) -> Head:
    family, path = model.family, file.paths[0]
    gguf = read_gguf(path) if file.is_gguf else None
    tensors = gguf.tensors if gguf else read_headers(file.paths)
    if not any(map(STATE_NORM.fullmatch, tensors)):
        raise StartError(f"{file.name} holds no MTP head; name a file that has one")
    try:
        if not family.head_family():
            raise StartError(f"{family.config.model_type} models have none")
        if gguf:
            _require_same_sizes(gguf, family)
        if not (head := _head_among(family, path if gguf else Path(file.name), tensors)):
            raise StartError("its tensors have another family's names, or follow another number of layers")
        _require_same_embedding(tensors, model)
    except StartError as error:
        cause = str(error).rpartition("; ")[0] or error
        raise StartError(f"{file.name} is not this model's MTP head: {cause}; name the model's own") from None
    return head


def _head_among(model: Family, place: Path, tensors: Tensors) -> Head | None:
    layer, family = model.config.num_layers, model.head_family()
    if not (family and family.mtp and f"blk.{layer}.nextn.hnorm.weight" in tensors):
        return stored_head(model, place, _renumbered(tensors, model))
    if len(family.mtp.projections) > 1:  # the conversion has joined them
        family.mtp = family.mtp._replace(projections=(f"{family.mtp.layer}.eh_proj",))
    found = GgufTensors(shown(place), family, tensors, first_layer=layer)
    dense = found.dense()
    return Head(Checkpoint(family, dict(dense), place), found.experts(dense))


def _converted_tensors(family: Family, folder: Path) -> tuple[Tensors, str]:
    """The head's tensors as they were published, and the format that was asked of the conversion."""
    if not (folder / HEAD_FILE).exists():
        return {}, "auto"
    tensors, metadata = Manifest.read(folder, len(family.config.moe_layers)).open_file(folder / HEAD_FILE)
    return tensors, metadata.get(ASKED_FORMAT, "auto")


def _renumbered(tensors: Tensors, model: Family) -> Tensors:
    """SGLang's exports of DeepSeek's head make it layer 0."""
    first = f"{model.layer(0)}."
    if f"{first}hnorm.weight" not in tensors:
        return tensors
    own = f"{model.layer(model.config.num_layers)}."
    return {name.replace(first, own, 1): tensor for name, tensor in tensors.items()}


def _require_same_sizes(gguf: Gguf, family: Family) -> None:
    config, name = family.config, ARCHITECTURE_OF_TYPE[family.config.model_type].name
    expected = {
        "general.architecture": name,
        f"{name}.embedding_length": config.hidden_size,
        f"{name}.expert_count": config.num_experts,
    }
    for key, value in expected.items():
        if gguf.metadata.get(key) != value:
            raise StartError(f"its {key} is {gguf.metadata.get(key)}, not {value}")


def _require_same_embedding(tensors: Tensors, model: Checkpoint) -> None:
    """A head's file often repeats its model's embedding, which tells apart models of one size."""
    own = model.weights[f"{model.family.embedding}.weight"]
    assert isinstance(own, StoredWeight)
    if EMBEDDING in tensors:
        other = GgufTensors(shown(tensors[EMBEDDING].path), model.family, tensors).table(EMBEDDING, own.shape[1])
    else:
        copies = (it for name, it in tensors.items() if name.endswith(("embed_tokens.weight", "embed.weight")))
        if not (copy := next((it for it in copies if it.dtype in FLOATS), None)):
            return
        other = StoredWeight(copy.shape, BF16, copy)
    if other.shape != own.shape:
        raise StartError(f"its embedding has shape {list(other.shape)}, not {list(own.shape)}")
    rows = slice(first := own.shape[0] // 4, first + SAMPLED_TOKENS)
    ours, theirs = (weight.read_rows_bf16(0, rows).astype(np.float64).ravel() for weight in (own, other))
    if ours @ theirs < MIN_LIKENESS * np.linalg.norm(ours) * np.linalg.norm(theirs):  # never where one is a hole
        raise StartError("its embedding is another model's")
