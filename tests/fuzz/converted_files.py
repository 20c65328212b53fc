"""A damaged converted folder is refused with a StartError, or gives exactly the weights that were written."""

import json

from kt_service.checkpoint.converter import Converter
from kt_service.checkpoint.weights import open_stored
from kt_service.common.errors import StartError
from kt_service.sidecar.arena import fill
from tests.engine.harness import empty_arena
from tests.fuzz.mutations import damaged_bytes, damaged_tree
from tests.fuzz.samples import write_model


class Target:
    def __init__(self, folder):
        model = write_model(folder / "model")
        self._versions = [Sample(model, folder / format, format) for format in ("int8", "int4")]  # 1 and 2

    def case(self, rng):
        return rng.choice(self._versions).case(rng)


class Sample:
    def __init__(self, model, folder, format):
        self._folder = folder
        Converter(model, folder, format).run(1, lambda size: None, lambda name: None)
        self._files = {path: path.read_bytes() for path in sorted(self._folder.iterdir())}
        self._weights = self._load()

    def case(self, rng):
        path, data = rng.choice(list(self._files.items()))
        path.write_bytes(damaged_tensors(rng, data) if path.suffix == ".safetensors" else damaged_json(rng, data))
        try:
            weights = self._load()
        except StartError:
            return "refused"
        finally:
            path.write_bytes(data)
        assert weights.keys() == self._weights.keys() or path.name == "config.json"
        assert all(values == self._weights[name] for name, values in weights.items())
        return "loaded"

    def _load(self):
        model = open_stored(self._folder)
        fill(arena := empty_arena(model.experts.layout), model.experts, threads=1)
        return {"experts": bytes(arena)} | {name: weight.read_bf16().tobytes() for name, weight in model.dense.items()}


def damaged_json(rng, text):
    if rng.random() < 0.2:
        return damaged_bytes(rng, text)
    return json.dumps(damaged_tree(rng, json.loads(text)), separators=(",", ":")).encode()


def damaged_tensors(rng, data):
    size = int.from_bytes(data[:8], "little")
    header, body = data[8 : 8 + size], data[8 + size :]
    match rng.randrange(8):
        case 0:
            return damaged_bytes(rng, data[:8]) + header + body
        case 1:
            return data[:8] + header + damaged_bytes(rng, body)
    header = damaged_json(rng, header).ljust(rng.choice([0, size]))
    return len(header).to_bytes(8, "little") + header + body
