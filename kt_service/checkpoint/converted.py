"""The folder that kt-convert writes: what it holds, and how it is checked and read. See docs/models.md."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from xxhash import xxh3_64

from kt_service.checkpoint.config import ModelConfig, read_json
from kt_service.checkpoint.formats import Encoding, ExpertEncoding
from kt_service.checkpoint.identity import Identity, shape_of
from kt_service.checkpoint.packer import layout_of
from kt_service.checkpoint.tensor_files import StoredTensor, Tensors, read_header, some
from kt_service.common.errors import StartError

# A change to these files or to the packed layout needs a new version, and a way to read the old. Version 1 has one
# encoding for all experts, and only these formats. A folder takes the lowest version that holds it.
VERSIONS = (1, 2)
FORMATS_OF_VERSION_1 = {"bf16", "fp8", "fp8_block", "int8", "mxfp4", "nvfp4", "int4"}
MANIFEST = "converted.json"
DENSE_FILE = "dense.safetensors"
EXPERT_FILE = "experts-{:03}.safetensors"
HEAD_FILE = "head.safetensors"  # an MTP head as it was published. A folder of any version may have or lack it
ASKED_FORMAT = "expert_format"  # in that file's metadata: what its experts become at a start
CHUNK_BYTES = 4 << 20
REWRITE = "delete that file and run kt-convert again"


def is_converted(folder: Path) -> bool:
    return (folder / MANIFEST).exists()


def chunk_sizes(index: int, layer_bytes: int) -> dict[str, int]:
    """The tensors into which the `index`-th MoE layer's bytes are cut, so that threads can read and check them."""
    starts = range(0, layer_bytes, CHUNK_BYTES)
    return {f"layer.{index}.chunk.{n}": min(CHUNK_BYTES, layer_bytes - start) for n, start in enumerate(starts)}


@dataclass(frozen=True)
class Manifest:
    version: int
    encoding: ExpertEncoding
    identity: Identity  # of the checkpoint that was converted
    source: str  # its fingerprint, so that only the same checkpoint resumes a conversion

    @classmethod
    def read(cls, folder: Path, layers: int) -> Self:
        path = folder / MANIFEST
        cure = "convert the model again into an empty folder"
        fields = read_json(path, cure)
        if (version := fields.get("version")) not in VERSIONS:
            raise StartError(f"{path} is of version {version}, and this release reads versions 1 and 2; {cure}")
        try:
            if version == 1:
                encoding = ExpertEncoding.uniform(Encoding(**fields["encoding"]), layers)
            else:
                encoding = ExpertEncoding.of(fields["encoding"])
            if {len(layer) for layer in encoding.layers} != {3} or not all(it.storage for it in encoding.distinct):
                raise ValueError("a layer lacks an encoding")
            return cls(version, encoding, Identity.from_json(fields["identity"]), fields["source"])
        except (KeyError, TypeError, ValueError, AttributeError):
            raise StartError(f"{path} is damaged; {cure}") from None

    @cached_property
    def text(self) -> str:
        fields = {
            "version": self.version,
            "encoding": self.encoding.distinct[0]._asdict() if self.version == 1 else self.encoding.layers,
            "identity": self.identity.to_json(),
            "source": self.source,
        }
        return json.dumps(fields, indent=2) + "\n"

    @cached_property
    def stamp(self) -> dict[str, str]:
        """Each file's metadata holds this, which ties it to one model and format."""
        return {"version": str(self.version), "manifest": xxh3_64(self.text.encode()).hexdigest()}

    def open_file(self, path: Path) -> tuple[Tensors, dict[str, str]]:
        tensors, metadata = read_header(path, REWRITE)
        if not self.stamp.items() <= metadata.items():
            raise StartError(f"{path} is not from the conversion that {MANIFEST} describes; {REWRITE}")
        if not all(tensor.checksum for tensor in tensors.values()):
            raise StartError(f"{path} lacks a checksum; {REWRITE}")
        return tensors, metadata


class ConvertedExperts:
    """The experts of a converted folder. Opening checks every header. `chunks`, end to end, are the arena's bytes."""

    def __init__(self, folder: Path, config: ModelConfig) -> None:
        self.config, self.manifest = config, Manifest.read(folder, len(config.moe_layers))
        files = [EXPERT_FILE.format(index) for index in range(len(config.moe_layers))]
        if self.manifest.identity.shape != shape_of(config) or len(self.manifest.encoding.layers) != len(files):
            raise StartError(f"{folder / 'config.json'} is not that of the converted model; {REWRITE}")
        if missing := [name for name in (DENSE_FILE, *files) if not (folder / name).exists()]:
            raise StartError(f"{folder} lacks {some(missing)}; run the same kt-convert command again to finish it")
        layers = [self.manifest.open_file(folder / name)[0] for name in files]
        self.encoding = self.manifest.encoding
        self.layout = layout_of(config, self.encoding)
        self.chunks: list[StoredTensor] = []
        for index, tensors in enumerate(layers):
            expected = chunk_sizes(index, self.layout.layer(index).bytes)
            if {name: tensor.size for name, tensor in tensors.items()} != expected:
                raise StartError(f"{folder / files[index]} does not hold MoE layer {index} of this model; {REWRITE}")
            self.chunks += [tensors[name] for name in expected]

    def identity(self) -> Identity:
        return self.manifest.identity
