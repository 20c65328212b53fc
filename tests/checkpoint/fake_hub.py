"""Stands in for the hub client, over a local folder."""

import json
import shutil
from fnmatch import fnmatch
from types import SimpleNamespace

import huggingface_hub
from huggingface_hub.errors import NotASafetensorsRepoError
from huggingface_hub.utils import TensorInfo


class FakeHub:
    def __init__(self, repository, cache):
        self.repository, self.cache, self.online = repository, cache, True

    def install(self, put=setattr):
        for name in ("snapshot_download", "get_safetensors_metadata"):
            put(huggingface_hub, name, getattr(self, name))
        return self

    def get_safetensors_metadata(self, name):
        if not self.online:
            raise ConnectionError("no route")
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
        elif not self.online:
            raise ConnectionError("no route\nand a long explanation")
        else:
            self.cache.mkdir(exist_ok=True)
            for path in self.repository.iterdir():
                if any(fnmatch(path.name, pattern) for pattern in allow_patterns):
                    shutil.copy(path, self.cache)
        return str(self.cache)
