"""A damaged GGUF is refused with a StartError that names it, or describes only bytes that it has."""

from contextlib import suppress
from itertools import pairwise

from kt_service.checkpoint.documents import small_files, vocabulary_of
from kt_service.checkpoint.families import read_config
from kt_service.checkpoint.gguf.header import as_bytes, read_gguf
from kt_service.checkpoint.weights import open_stored
from kt_service.common.errors import StartError
from tests.fuzz.mutations import EDGES, a_few, damaged_bytes
from tests.support.gguf_files import KEYS, TENSORS, header_and_size, write_split

VALUES = [None, True, "", "llama", "kimi-k2", "clip", 0.5, float("nan"), [], [0], [1.5] * 5, ["a"] * 5, [""], *EDGES]
OTHER_KEYS = [
    *("general.alignment", "general.type", "general.sampling.temp", "split.no", "split.count", "split.tensors.count"),
    *(f"tokenizer.ggml.{key}" for key in ("scores", "bos_token_id", "unknown_token_id", "add_bos_token")),
    "tokenizer.chat_template",
]
SENTENCEPIECE = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.scores": [0.0] * 5}


class Target:
    def __init__(self, folder):
        self._folder, self._cases = folder, 0

    def case(self, rng):
        self._cases += 1
        stem, keys = self._folder / f"model{self._cases}", KEYS | rng.choice([{}, SENTENCEPIECE])
        paths = write_split(stem, keys) if rng.random() < 0.2 else [stem.with_suffix(".gguf")]
        rng.choice(paths).write_bytes(damaged_file(rng, keys))
        try:
            check(paths[0])
        except StartError as error:
            assert str(stem) in str(error), error
            return "refused"
        finally:
            for path in paths:
                path.unlink()
        return "opened"


def check(path):
    with suppress(StartError):
        vocabulary_of(path).digest()
    tensors = sorted(read_gguf(path).tensors.values(), key=lambda tensor: (tensor.path, tensor.start))
    assert all(before.end <= after.start or before.path != after.path for before, after in pairwise(tensors))
    assert all(as_bytes(tensor).read().size == tensor.size for tensor in tensors)
    config = read_config(path)
    small_files(path)
    open_stored(path, config)


def damaged_file(rng, keys):
    keys, tensors, way = dict(keys), dict(TENSORS), rng.randrange(5)
    for _ in a_few(rng):
        if way in (0, 1):
            keys[rng.choice([*keys, *OTHER_KEYS])] = rng.choice(VALUES)
        elif way == 2:
            kind, shape = tensors.pop(name := rng.choice(list(tensors)))
            shapes = [shape, shape[1:], (1, *shape), (rng.choice(EDGES[:16]), *shape[1:])]
            if rng.random() < 0.8:
                tensors[name] = rng.choice([kind, rng.randrange(45)]), rng.choice(shapes)
    header, size = header_and_size(keys, tensors)
    if way == 3:
        header = damaged_bytes(rng, header)
    elif way == 4:
        place, width = rng.randrange(len(header)), rng.choice([1, 4, 8])
        number = rng.choice([*EDGES, 2**63, 2**64 - 1]) % 256**width
        header = header[:place] + number.to_bytes(width, "little") + header[place + width :]
    return header + bytes(size)
