"""Stands in for the hub client, over a local folder."""

import json
import shutil
from contextlib import contextmanager
from fnmatch import fnmatch
from types import SimpleNamespace
from urllib.parse import unquote

import huggingface_hub
from huggingface_hub.errors import NotASafetensorsRepoError
from huggingface_hub.utils import TensorInfo


class FakeHub:
    def __init__(self, repository, cache):
        self.repository, self.cache, self.online = repository, cache, True
        self.fetched_bytes = 0  # by ranges

    def install(self, put=setattr):
        for name in ("snapshot_download", "get_safetensors_metadata", "model_info", "get_session"):
            put(huggingface_hub, name, getattr(self, name))
        return self

    def model_info(self, name, files_metadata, timeout):
        self._connect()
        files = [SimpleNamespace(rfilename=name, size=path.stat().st_size) for name, path in self._files().items()]
        versions = [(str(path), path.stat().st_mtime_ns) for path in self._files().values()]
        return SimpleNamespace(siblings=files, sha=f"{hash(tuple(versions)) % 2**64:040x}")

    def get_session(self):
        return self

    @contextmanager
    def stream(self, method, url, headers, **options):
        self._connect()
        first, last = map(int, headers["Range"].removeprefix("bytes=").split("-"))
        with (self.repository / unquote(url.partition("/resolve/")[2].partition("/")[2])).open("rb") as file:
            file.seek(first)
            data = file.read(last + 1 - first)
        self.fetched_bytes += len(data)
        yield SimpleNamespace(status_code=206, iter_bytes=lambda: [data], raise_for_status=lambda: None, headers={})

    def get_safetensors_metadata(self, name):
        self._connect()
        files = {}
        for path in self.repository.glob("*.safetensors"):
            data = path.read_bytes()
            header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
            header.pop("__metadata__", None)
            files[path.name] = SimpleNamespace(tensors={name: TensorInfo(**entry) for name, entry in header.items()})
        if not files:
            raise NotASafetensorsRepoError(name)
        return SimpleNamespace(files_metadata=files)

    def snapshot_download(self, name, allow_patterns, local_files_only=False):
        if local_files_only:
            if not self.cache.exists():
                raise FileNotFoundError(name)
        else:
            self._connect()
            self.cache.mkdir(exist_ok=True)
            for name, path in self._files().items():
                if any(fnmatch(name, pattern) for pattern in allow_patterns):
                    (self.cache / name).parent.mkdir(exist_ok=True)
                    shutil.copy(path, self.cache / name)
        return str(self.cache)

    def _connect(self):
        if not self.online:
            raise ConnectionError("no route\nand a long explanation")

    def _files(self):
        return {str(path.relative_to(self.repository)): path for path in self.repository.rglob("*") if path.is_file()}
