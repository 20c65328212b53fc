"""A GGUF, or a head's safetensors, on the hub: its files, their copies in the hub's cache, and their headers alone."""

import glob
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from kt_service.checkpoint.gguf.choice import HEAD_NAME, choose, exactly_tagged, gguf_files, models_among, tagged
from kt_service.checkpoint.gguf.header import HeaderReader
from kt_service.checkpoint.gguf.parts import new_named_file, new_part_list, part_names, part_paths
from kt_service.checkpoint.tensor_files import LARGEST_HEADER_BYTES, some
from kt_service.common.errors import StartError
from kt_service.common.memory_file import shared_path

USUAL_TAG = "Q4_K_M"  # what llama.cpp and Ollama take from a repository that is named alone
PATIENCE_SECONDS = 10
CONNECTIONS = 8


class RemoteFiles(NamedTuple):
    repository: str
    revision: str
    sizes: tuple[tuple[str, int], ...]  # of each part, by its name

    def only(self, names: Iterable[str]) -> "RemoteFiles":
        sizes, names = dict(self.sizes), list(names)
        if missing := [name for name in names if name not in sizes]:
            cure = "choose another quantisation, or wait for the upload"
            raise StartError(f"{self.repository} lacks {some(missing)}; {cure}")
        return self._replace(sizes=tuple((name, sizes[name]) for name in names))

    def download(self) -> Path:
        from huggingface_hub import snapshot_download

        names = [name for name, _ in self.sizes]
        return Path(snapshot_download(self.repository, allow_patterns=list(map(glob.escape, names))), names[0])


def find_gguf(repository: str, tag: str | None, only_gguf: bool) -> Path | RemoteFiles | None:
    """A path if the model is whole in the cache. None if safetensors will do, and may be what the repository has.

    It raises the hub client's errors unless the cache can answer.
    """
    cached = _cached_models(repository)
    if tag and len(exact := exactly_tagged(list(cached), tag)) == 1:
        return cached[exact[0]]
    try:
        files = list_files(repository)
    except Exception:  # the hub client passes on its HTTP library's errors, which share no other base
        if tagged(list(cached), tag) if tag else cached:
            return cached[_choose(repository, sorted(cached), tag)]
        if only_gguf:
            raise
        return None
    sizes = dict(files.sizes)
    models = models_among(sizes)
    has_safetensors = any(name.startswith("model") and name.endswith(".safetensors") for name in sizes)
    if not only_gguf and (has_safetensors or not models):
        return None
    if not models:
        cure = f"drop :{tag}" if tag else "drop --load-format"
        raise StartError(f"{repository} has no GGUF files; {cure}, or name a repository that has them")
    if (first := _choose(repository, models, tag)) in cached:
        return cached[first]
    return files.only(part_names(first))


def list_files(repository: str) -> RemoteFiles:
    from huggingface_hub import model_info

    info = model_info(repository, files_metadata=True, timeout=PATIENCE_SECONDS)
    sizes = tuple((file.rfilename, file.size or 0) for file in info.siblings or ())
    return RemoteFiles(repository, info.sha or "main", sizes)


@cache
def headers_only(model: RemoteFiles) -> Path:
    """A copy in this process's memory, in which the parts are holes behind their headers."""
    return shared_path(new_part_list(f"{model.repository}/{model.sizes[0][0]}", headers_of(model)))


def headers_of(files: RemoteFiles) -> list[Path]:
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        return list(pool.map(partial(_copy_header, files), *zip(*files.sizes, strict=True)))


def _choose(repository: str, models: list[str], tag: str | None) -> str:
    return choose(repository, models, tag or (USUAL_TAG if tagged(models, USUAL_TAG) else None))


def cached_revisions(repository: str) -> list[Path]:
    """The newest comes last. Downloading one file may move the cache to a new revision, and leave others behind."""
    from huggingface_hub import snapshot_download

    try:
        newest = Path(snapshot_download(repository, allow_patterns=[], local_files_only=True))
    except (OSError, ValueError):
        return []
    older = sorted(newest.parent.iterdir(), key=os.path.getmtime) if newest.parent.name == "snapshots" else []
    return [*(folder for folder in older if folder != newest), newest]


def _cached_models(repository: str) -> dict[str, Path]:
    """The cache may hold nothing of a repository but a head, which has the tag of a model that is still on the hub."""
    firsts = {name: folder / name for folder in cached_revisions(repository) for name in _whole_in(folder)}
    return {name: path for name, path in firsts.items() if not HEAD_NAME.search(name)}


def _whole_in(folder: Path) -> list[str]:
    return [name for name in models_among(gguf_files(folder)) if all(map(Path.exists, part_paths(folder / name)))]


def _copy_header(model: RemoteFiles, name: str, size: int) -> Path:
    from huggingface_hub import hf_hub_url

    url = hf_hub_url(model.repository, name, revision=model.revision)
    descriptor = new_named_file(f"{model.repository}/{name}")
    os.ftruncate(descriptor, size)

    def read(count: int, offset: int) -> bytes:
        os.pwrite(descriptor, data := _read_range(url, count, offset), offset)
        return data

    if name.endswith(".safetensors"):
        if length := min(int.from_bytes(read(8, 0), "little"), LARGEST_HEADER_BYTES, size - 8):
            read(length, 8)
        return shared_path(descriptor)
    with suppress(StartError):  # whoever reads the copy meets the same fault, if it matters to them
        reader = HeaderReader(Path(name), read, size)
        reader.tensors(Path(name), reader.metadata())
    return shared_path(descriptor)


def _read_range(url: str, count: int, offset: int) -> bytes:
    from huggingface_hub import get_session
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

    headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + count - 1}", "Accept-Encoding": "identity"}
    with get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=PATIENCE_SECONDS) as response:
        hf_raise_for_status(response)
        start, data = 0 if response.status_code == 206 else offset, bytearray()  # a mirror may send the whole file
        for piece in response.iter_bytes():
            data += piece
            if len(data) >= start + count:
                return bytes(data[start : start + count])
    raise ConnectionError(f"{url} ended early")
