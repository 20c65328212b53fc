"""A model in GGUF on the hub: its files, their copies in the hub's cache, and their headers alone."""

import glob
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from kt_service.checkpoint.gguf.choice import choose, exactly_tagged, gguf_files, models_among, tagged
from kt_service.checkpoint.gguf.header import HeaderReader
from kt_service.checkpoint.gguf.parts import new_named_file, new_part_list, part_names, part_paths
from kt_service.checkpoint.tensor_files import some
from kt_service.common.errors import StartError
from kt_service.common.memory_file import shared_path

USUAL_TAG = "Q4_K_M"  # what llama.cpp and Ollama take from a repository that is named alone
PATIENCE_SECONDS = 10
CONNECTIONS = 8


class RemoteGguf(NamedTuple):
    repository: str
    revision: str
    sizes: tuple[tuple[str, int], ...]  # of each part, by its name

    def download(self) -> Path:
        from huggingface_hub import snapshot_download

        names = [name for name, _ in self.sizes]
        return Path(snapshot_download(self.repository, allow_patterns=list(map(glob.escape, names))), names[0])


def find_gguf(repository: str, tag: str | None, only_gguf: bool) -> Path | RemoteGguf | None:
    """A path if the model is whole in the cache. None if safetensors will do, and may be what the repository has.

    It raises the hub client's errors unless the cache can answer.
    """
    from huggingface_hub import model_info

    cached = _cached_models(repository)
    if tag and len(exact := exactly_tagged(list(cached), tag)) == 1:
        return cached[exact[0]]
    try:
        info = model_info(repository, files_metadata=True, timeout=PATIENCE_SECONDS)
    except Exception:  # the hub client passes on its HTTP library's errors, which share no other base
        if tagged(list(cached), tag) if tag else cached:
            return cached[_choose(repository, sorted(cached), tag)]
        if only_gguf:
            raise
        return None
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
    models = models_among(sizes)
    has_safetensors = any(name.startswith("model") and name.endswith(".safetensors") for name in sizes)
    if not only_gguf and (has_safetensors or not models):
        return None
    if not models:
        cure = f"drop :{tag}" if tag else "drop --load-format"
        raise StartError(f"{repository} has no GGUF files; {cure}, or name a repository that has them")
    if (first := _choose(repository, models, tag)) in cached:
        return cached[first]
    if missing := [name for name in part_names(first) if name not in sizes]:
        raise StartError(f"{repository} lacks {some(missing)}; choose another quantisation, or wait for the upload")
    return RemoteGguf(repository, info.sha or "main", tuple((name, sizes[name]) for name in part_names(first)))


@cache
def headers_only(model: RemoteGguf) -> Path:
    """A copy in this process's memory, in which the parts are holes behind their headers."""
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        parts = list(pool.map(partial(_copy_header, model), *zip(*model.sizes, strict=True)))
    return shared_path(new_part_list(f"{model.repository}/{model.sizes[0][0]}", parts))


def _choose(repository: str, models: list[str], tag: str | None) -> str:
    return choose(repository, models, tag or (USUAL_TAG if tagged(models, USUAL_TAG) else None))


def _cached_models(repository: str) -> dict[str, Path]:
    """Downloading one quantisation may move the cache to a new revision, and leave another behind in the old one."""
    from huggingface_hub import snapshot_download

    try:
        newest = Path(snapshot_download(repository, allow_patterns=[], local_files_only=True))
    except (OSError, ValueError):
        return {}
    older = sorted(newest.parent.iterdir(), key=os.path.getmtime) if newest.parent.name == "snapshots" else []
    firsts = ((name, folder / name) for folder in (*older, newest) for name in models_among(gguf_files(folder)))
    return {name: path for name, path in firsts if all(part.exists() for part in part_paths(path))}


def _copy_header(model: RemoteGguf, name: str, size: int) -> Path:
    from huggingface_hub import hf_hub_url

    url = hf_hub_url(model.repository, name, revision=model.revision)
    descriptor = new_named_file(f"{model.repository}/{name}")
    os.ftruncate(descriptor, size)

    def read(count: int, offset: int) -> bytes:
        os.pwrite(descriptor, data := _read_range(url, count, offset), offset)
        return data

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
