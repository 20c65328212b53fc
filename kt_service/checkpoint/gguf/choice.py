"""Chooses one model among the GGUF files of a folder or of a repository, by a tag such as Q4_K_M."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from kt_service.checkpoint.gguf.header import read_gguf
from kt_service.checkpoint.gguf.parts import SPLIT_NAME, part_names
from kt_service.common.errors import StartError

QUANTISATION = re.compile(r"(?<![^-./_ ])(UD-)?([IT]?Q\d|BF16|FP?16|FP?32|MXFP4|NVFP4)(_[A-Z0-9]+)*(?![^-./ ])", re.I)
# Image projectors, importance matrices and draft heads are published beside their model.
COMPANION = re.compile(r"mmproj|(^|/)(imatrix|mtp|dflash|dspark|eagle3)[-_./]|^(?!.*Q\d).*imatrix\.gguf$", re.I)
HEAD_NAME = re.compile(r"(^|/)mtp[-_./]", re.I)  # llama.cpp writes mtp-NAME.gguf, and some releases have a folder MTP


def gguf_files(folder: Path) -> list[str]:
    """A large model's quantisations each have a folder of their own."""
    paths = (path for pattern in ("*.[gG][gG][uU][fF]", "*/*.[gG][gG][uU][fF]") for path in folder.glob(pattern))
    names = (path.relative_to(folder) for path in paths if not path.is_dir())
    return [str(name) for name in names if not any(part.startswith(".") for part in name.parts)]


def first_parts(files: Iterable[str]) -> list[str]:
    """The name of each GGUF's first part, whether or not that part is there."""
    return sorted({part_names(name)[0] for name in files if name.lower().endswith(".gguf")})


def models_among(files: Iterable[str]) -> list[str]:
    firsts = first_parts(files)
    return [name for name in firsts if not COMPANION.search(name)] or firsts


def tag_of(name: str) -> str:
    """The last name of a quantisation in a file's path, or else the file's own name."""
    found = list(QUANTISATION.finditer(name))
    return found[-1][0] if found else PurePosixPath(name).name


def tagged(models: list[str], tag: str) -> list[str]:
    """The models that a tag names. As in llama.cpp, Q4_K_XL finds UD-Q4_K_XL if there is nothing closer."""
    word = re.compile(rf"(?<![^-./_ ]){re.escape(tag)}(?![^-./ ])", re.IGNORECASE)
    return exactly_tagged(models, tag) or [name for name in models if word.search(name)]


def exactly_tagged(models: list[str], tag: str) -> list[str]:
    return [name for name in models if tag.lower() in map(str.lower, (tag_of(name), name, _stem(name)))]


def choose(source: str, models: list[str], tag: str | None) -> str:
    """`source` is the folder or the repository, as the user would type it."""
    found = tagged(models, tag) if tag else models
    if len(found) == 1:
        return found[0]
    listed = found or models
    tags = [tag_of(name) if tagged(models, tag_of(name)) == [name] else name for name in listed]
    problem = f"{len(found)} models in GGUF" if found else "no GGUF"
    raise StartError(
        f"{source} has {problem}{f' for {tag}' if tag else ''}; "
        f"choose one as in {source}:{tags[0]}, from {', '.join(tags)}"
    )


def choose_in_folder(folder: Path, tag: str | None) -> Path:
    models = models_among(gguf_files(folder))
    if len(rivals := tagged(models, tag) if tag else models) > 1:
        companions = {name for name in rivals if _has_no_first_layer(folder / name)}
        models = [name for name in models if name not in companions or len(companions) == len(rivals)]
    return folder / choose(str(folder), models, tag)


def _has_no_first_layer(path: Path) -> bool:
    """That tells an adapter or a draft head from a model, whatever it is called."""
    try:
        return "blk.0.attn_norm.weight" not in read_gguf(path).tensors
    except StartError:  # it may be the model, and its fault is reported once it is chosen
        return False


def _stem(name: str) -> str:
    file = PurePosixPath(name).name
    return split["stem"] if (split := SPLIT_NAME.fullmatch(file)) else file[: -len(".gguf")]
