"""Turns what the user typed into a folder or a GGUF, downloading the model, or only its headers, if need be."""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from kt_service.checkpoint.config import reading
from kt_service.checkpoint.families import read_config
from kt_service.checkpoint.gguf.choice import choose_in_folder, gguf_files
from kt_service.checkpoint.gguf.header import GGML_MARKS, whole_parts
from kt_service.checkpoint.gguf.parts import is_gguf
from kt_service.checkpoint.gguf.remote import RemoteFiles, find_gguf, headers_only
from kt_service.checkpoint.tensor_files import INDEX, shard_names, weight_files
from kt_service.common.errors import StartError
from kt_service.common.settings import HUB_NAME, Settings

CONFIG_AND_TOKENIZER = [
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",  # where ModelOpt names the format
    "quantize_config.json",  # and AutoGPTQ
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "tiktoken.model",
    "*.py",  # a tokenizer's code, and what that imports
    "encoding/encoding_dsv4.py",  # DeepSeek-V4's prompt for tools; it is read as data
]
# The last is never read, but shows that the model has only pickled weights.
WEIGHTS = ["model*.safetensors", INDEX, "pytorch_model.bin.index.json"]


def find_model(
    model: str, load_format: str, check_config: Callable[[Path], object] = read_config, needs_weights: bool = True
) -> Path:
    """The model's folder, or its GGUF's first part. A model that is whole in the hub cache needs no network.

    `model` is a path or a hub name. A tag after a colon chooses among the GGUFs of a folder or of a repository.
    """
    needs_weights = needs_weights and load_format != "dummy"
    if path := _find_local(model, load_format):
        if is_gguf(path):
            check_config(path)  # first, or an unknown architecture would be refused for its tokenizer
        return path
    if not (name := HUB_NAME.fullmatch(model)):
        raise StartError(
            f"there is no folder or file {model!r}; give a model's folder, its GGUF, or its hub name as OWNER/NAME"
        )
    repository, tag = name["repository"], None if name["tag"] == "latest" else name["tag"]
    only_gguf = bool(tag) or load_format == "gguf"
    if only_gguf or not _cached(repository, CONFIG_AND_TOKENIZER + WEIGHTS, _has_weights):
        with asking_hub(repository):
            found = find_gguf(repository, tag, only_gguf)
            path = headers_only(found) if isinstance(found, RemoteFiles) else found
        if path:
            check_config(path)  # refuses an unsupported model before its weights are downloaded
            with asking_hub(repository):
                return found.download() if needs_weights and isinstance(found, RemoteFiles) else path
    return _find_safetensors(repository, check_config, needs_weights)


def find_config(settings: Settings, check_config: Callable[[Path], object] = read_config) -> Path:
    """Finds the model without downloading its weights, so only its config and its tokenizer may be read."""
    return find_model(settings.model, settings.load_format, check_config, needs_weights=False)


def _find_local(model: str, load_format: str) -> Path | None:
    place, _, tag = model.rpartition(":")
    with reading(path := Path(os.path.expanduser(model)).absolute()):  # Path's own method raises for an unknown ~user
        if model and path.is_dir():
            _refuse_cache_folder(path)
            if (load_format == "gguf" or not any(path.glob("*.safetensors"))) and gguf_files(path):
                return whole_parts(choose_in_folder(path, None))[0]
            if not (path / "config.json").exists():
                _refuse_piece(str(min(path.glob("*.gguf.part*of*"), default="")))
            if load_format == "gguf":
                raise StartError(f"--load-format is gguf, but {path} holds no GGUF; drop the flag")
            return path
        _refuse_piece(model)
        if path.is_file() and not looks_like_gguf(path):
            raise StartError(
                f"{model} is a file, and no GGUF; give the folder that holds config.json and the safetensors files"
            )
        is_mistyped = model.lower().endswith(".gguf") and not place and (path.parent.is_dir() or not is_hub_name(model))
        if path.is_file() or is_mistyped:
            return whole_parts(path)[0]
        if place and (folder := Path(os.path.expanduser(place)).absolute()).is_dir() and gguf_files(folder):
            return whole_parts(choose_in_folder(folder, tag))[0]
    return None


def _refuse_piece(name: str) -> None:
    """Some releases are cut at any byte."""
    if piece := re.fullmatch(r"(.*\.gguf)\.part\d+of\d+", name):
        raise StartError(f"{name} is a piece of a file; join them all with `cat {piece[1]}.part* > {piece[1]}`")


def looks_like_gguf(path: Path) -> bool:
    """Ollama's files have no suffix."""
    with path.open("rb") as file:
        return path.suffix.lower() == ".gguf" or file.read(4) in (b"GGUF", *GGML_MARKS)


def _find_safetensors(model: str, check_config: Callable[[Path], object], needs_weights: bool) -> Path:
    folder = _snapshot(model, CONFIG_AND_TOKENIZER, cached_if=lambda folder: (folder / "config.json").exists())
    check_config(folder)  # refuses an unsupported model before its weights are downloaded
    if not needs_weights:
        return folder
    folder = _snapshot(model, CONFIG_AND_TOKENIZER + WEIGHTS, cached_if=_has_weights)
    if _has_weights(folder) or not (folder / INDEX).exists():
        return folder
    # The index may name other shards, such as mtp.safetensors. A wider pattern would fetch second copies of the model.
    return _snapshot(model, CONFIG_AND_TOKENIZER + WEIGHTS + shard_names(folder / INDEX), cached_if=_has_weights)


def find_tokenizer(settings: Settings, model_folder: Path) -> Path:
    """The folder or the GGUF that the served tokenizer comes from."""
    if settings.tokenizer_path is None:
        return model_folder
    folder = Path(settings.tokenizer_path).expanduser()
    if folder.is_dir() and (any(folder.glob("tokenizer*")) or not gguf_files(folder)):
        return folder
    return find_model(settings.tokenizer_path, "dummy", lambda _: None)


def is_hub_name(model: str) -> bool:
    return bool(HUB_NAME.fullmatch(model)) and not os.path.exists(model)


def needs_download(model: str, folder: Path) -> bool:
    """Whether a model's weights are still on the hub. `folder` is where `find_model` has put its config."""
    return is_hub_name(model) and (folder.is_relative_to("/proc") if is_gguf(folder) else not _has_weights(folder))


def hub_failure(name: str, error: Exception) -> StartError:
    cause = str(error).strip().partition("\n")[0] or type(error).__name__
    return StartError(
        f"{name} is not a folder, and downloading it from the hub failed ({cause}); "
        "check the name and the network, and run `hf auth login` if the model is private or gated"
    )


@contextmanager
def asking_hub(name: str) -> Iterator[None]:
    try:
        yield
    except StartError:
        raise
    except Exception as error:  # the hub client passes on its HTTP library's errors, which share no other base
        raise hub_failure(name, error) from error


def _refuse_cache_folder(path: Path) -> None:
    revisions = [inner for inner in path.glob("snapshots/*") if (inner / "config.json").exists() or gguf_files(inner)]
    if revisions and not (path / "config.json").exists():
        raise StartError(f"{path} is the hub cache's folder for a model; give one revision, such as {min(revisions)}")


def _cached(name: str, patterns: list[str], is_enough: Callable[[Path], bool]) -> Path | None:
    # Imported here because the sidecar, which never downloads, should stay small.
    from huggingface_hub import snapshot_download

    with suppress(OSError, ValueError):
        folder = Path(snapshot_download(name, allow_patterns=patterns, local_files_only=True))
        return folder if is_enough(folder) else None
    return None


def _snapshot(name: str, patterns: list[str], cached_if: Callable[[Path], bool]) -> Path:
    from huggingface_hub import snapshot_download

    cached = _cached(name, patterns, cached_if)
    # Another program may have cached the weights alone. A model may also have no tokenizer, and must work offline.
    if cached and _has_tokenizer(cached):
        return cached
    try:
        return Path(snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # as in `asking_hub`
        if cached:
            return cached
        raise hub_failure(name, error) from error


def _has_tokenizer(folder: Path) -> bool:
    forms = (["tokenizer.json"], ["tokenizer.model"], ["vocab.json", "merges.txt"], ["tiktoken.model", "tokeniz*.py"])
    return any(all(any(folder.glob(name)) for name in (*form, "tokenizer_config.json")) for form in forms)


def _has_weights(folder: Path) -> bool:
    try:
        return bool(weight_files(folder))
    except StartError:
        return False


@contextmanager
def headers_only_copy(name: str, folder: Path) -> Iterator[Path]:
    """A temporary folder with the small files of `folder`, and weight files that are holes behind their headers."""
    from huggingface_hub import get_safetensors_metadata
    from huggingface_hub.errors import NotASafetensorsRepoError

    if is_gguf(folder):  # its config is in its header, so it is such a copy already
        yield folder
        return
    name = re.sub(HUB_NAME, r"\g<repository>", name)
    try:
        files = get_safetensors_metadata(name).files_metadata
    except NotASafetensorsRepoError:
        files = None
    except Exception as error:  # as in a download
        raise hub_failure(name, error) from error
    if files is None:
        yield find_model(name, "auto", lambda _: None)  # whoever opens it says what it has in their place
        return
    with TemporaryDirectory(prefix=f"{name.replace('/', '--')}-") as temporary:
        copy, shards = Path(temporary), [f"model-{number}.safetensors" for number in range(len(files))]
        try:
            for path in folder.iterdir():
                if ".safetensors" not in path.name:
                    (copy / path.name).symlink_to(path)
            for shard, file in zip(shards, files.values(), strict=True):
                _write_header(copy / shard, file.tensors)
            (copy / INDEX).write_text(json.dumps({"weight_map": dict(enumerate(shards))}))
        except OSError as error:
            raise StartError(f"cannot write to {copy} ({error.strerror}); set TMPDIR to another folder") from None
        yield copy


def _write_header(path: Path, tensors: dict[str, Any]) -> None:
    keys = "dtype", "shape", "data_offsets"
    header = json.dumps({name: {key: getattr(t, key) for key in keys} for name, t in tensors.items()}).encode()
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + max((tensor.data_offsets[1] for tensor in tensors.values()), default=0))
