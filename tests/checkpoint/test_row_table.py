"""Tables that stay in their files: each stored form against its decoding in numpy, and files that fail."""

import json
import os
import re

import gguf
import ml_dtypes
import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16
from safetensors.torch import save_file

from kt_service.checkpoint.formats import Encoding
from kt_service.checkpoint.random_matrices import random_blocks
from kt_service.checkpoint.row_table import RowTable
from kt_service.checkpoint.stored_weight import StoredWeight
from kt_service.checkpoint.tensor_files import StoredTensor, read_headers
from kt_service.common.errors import StartError

WIDTH, SHARDS = 160, 12  # more than ten, so that their names do not sort as their numbers
HEIGHTS = [37 + shard for shard in range(SHARDS)]
SCALE = 0.000199


def read(reader, rows, width=WIDTH):
    reader.read(np.array(rows, np.int64), out := np.full((len(rows), width), np.nan, bfloat16))
    return out.astype(np.float32)


def assert_holds(table, values):
    """So many rows take several threads."""
    rows = np.random.default_rng(0).permutation(3 * len(values)) % len(values)
    assert table.rows == len(values)
    assert np.array_equal(read(table.open(), rows), values.astype(bfloat16).astype(np.float32)[rows])


def stored(folder, tensors):
    """Neighbours lie in different files."""
    paths = [folder / f"{number}.safetensors" for number in range(min(5, len(tensors)))]
    for number, path in enumerate(paths):
        save_file({name: tensors[name].clone() for name in list(tensors)[number :: len(paths)]}, path)
    return read_headers(paths)


def shards(values, end="weight"):
    return {f"table.shard_{number}.{end}": part for number, part in enumerate(values.split(HEIGHTS))}


def random_rows():
    return torch.randn(sum(HEIGHTS), WIDTH, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("is_sharded", [True, False])
def test_floats(tmp_path, dtype, is_sharded):
    values = random_rows().to(dtype)
    tensors = stored(tmp_path, shards(values) if is_sharded else {"table.weight": values})
    assert_holds(RowTable.find("table", WIDTH, tensors), values.float().numpy())


@pytest.mark.parametrize("scale", [torch.tensor([SCALE]).bfloat16(), torch.tensor(SCALE)])
def test_fp8_with_one_scale(tmp_path, scale):
    codes = (100 * random_rows()).clamp(-448, 448).to(torch.float8_e4m3fn)
    tensors = stored(tmp_path, shards(codes) | {"table.weight_scale": scale})
    assert_holds(RowTable.find("table", WIDTH, tensors), (codes.float() * scale.float()).numpy())


def test_nvfp4_whose_scales_lie_in_other_files(tmp_path):
    nibbles = np.random.default_rng(0).integers(0, 16, (sum(HEIGHTS), WIDTH), np.uint8)
    scales = (random_rows()[:, ::16].abs() + 1).to(torch.float8_e4m3fn)
    tensors = shards(torch.from_numpy(nibbles[:, ::2] | nibbles[:, 1::2] << 4)) | shards(scales, "weight_scale")
    tensors = stored(tmp_path, tensors | {"table.weight_scale_2": torch.tensor([SCALE])})
    whole_scales = (scales.float() * SCALE).numpy().repeat(16, 1)
    assert_holds(RowTable.find("table", WIDTH, tensors), nibbles.view(ml_dtypes.float4_e2m1fn) * whole_scales)


@pytest.mark.parametrize("name", ["IQ4_NL", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "MXFP4"])
def test_ggufs_types_of_32(tmp_path, name):
    kind, shape = gguf.GGMLQuantizationType[name], (sum(HEIGHTS), WIDTH)
    if name == "MXFP4":
        blocks = gguf.quantize(random_rows().numpy(), kind)
    else:
        blocks = random_blocks(np.random.default_rng(0), name.lower(), *shape, 1.0)
    (path := tmp_path / "part.gguf").write_bytes(bytes(96) + blocks.tobytes())
    tensor = StoredTensor("table", path, name, shape, 96, 96 + blocks.nbytes)
    assert_holds(RowTable((StoredWeight(shape, Encoding(name.lower()), tensor),)), gguf.dequantize(blocks, kind))


def test_a_scale_that_is_not_finite_names_its_file(tmp_path):
    (path := tmp_path / "part.gguf").write_bytes(bytes(170) + b"\xff" * 170)
    tensor = StoredTensor("table", path, "Q8_0", (2, WIDTH), 0, 340)
    reader = RowTable((StoredWeight(tensor.shape, Encoding("q8_0"), tensor),)).open()
    with pytest.raises(RuntimeError, match=re.escape(f"in row 1 of the table in {path}, a scale is NaN or infinite")):
        read(reader, [0, 1])


def test_offsets_beyond_32_bits(tmp_path):
    """The file has the size of the published table in BF16, and is a hole but for a few rows."""
    height, row_bytes = 160_000_768, 2 * WIDTH
    shard, size = {"dtype": "BF16", "shape": [height, WIDTH]}, height * row_bytes
    header = {f"table.shard_{n}.weight": shard | {"data_offsets": [n * size, (n + 1) * size]} for n in range(2)}
    text, path = json.dumps(header).encode(), tmp_path / "table.safetensors"
    rows = [0, 2**31 // row_bytes, 2**32 // row_bytes, 2**32 // row_bytes + 1, height - 1, height, 2 * height - 1]
    values = random_rows()[: len(rows)].numpy().astype(bfloat16)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for row, value in zip(rows, values, strict=True):
            file.seek(8 + len(text) + row * row_bytes)
            file.write(value.tobytes())
    reader = RowTable.find("table", WIDTH, read_headers([path])).open()
    assert np.array_equal(read(reader, rows), values.astype(np.float32))
    assert not read(reader, [1, height + 1]).any()
    with pytest.raises(ValueError, match=f"the table has no row {2 * height}"):
        read(reader, [2 * height])
    path.unlink()


@pytest.fixture
def opened(tmp_path):
    """A reader, its one file, and its values."""
    values = random_rows().bfloat16()
    reader = RowTable.find("table", WIDTH, stored(tmp_path, {"table.weight": values})).open()
    return reader, tmp_path / "0.safetensors", values.float().numpy()


def test_rows_that_the_page_cache_lacks_and_a_file_that_was_deleted(opened):
    reader, path, values = opened
    path.unlink()
    reader.evict()
    assert np.array_equal(read(reader, range(len(values))), values)


@pytest.mark.parametrize("count", [16, 5000])
def test_a_truncated_file_is_an_error(opened, count):
    reader, path, values = opened
    os.truncate(path, path.stat().st_size - 1)
    with pytest.raises(RuntimeError, match=re.escape(f"{path} was truncated while it was being served")):
        read(reader, [len(values) - 1] * count)


def test_a_file_that_was_written_over_gives_no_rows(opened):
    reader, path, _ = opened
    before = path.stat()
    with path.open("r+b") as file:
        file.write(bytes(before.st_size))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + 10**9))  # the clock may not have ticked yet
    with pytest.raises(RuntimeError, match=re.escape(f"{path} has changed while its table was being served")):
        read(reader, [3])


def test_one_row_written_through_a_mapping_is_noticed_but_a_new_mode_is_no_change(opened):
    reader, path, values = opened
    path.chmod(0o600)
    assert np.array_equal(read(reader, [3]), values[[3]])
    np.memmap(path, mode="r+")[-1] ^= 1
    os.utime(path, (1, 1))  # the clock may not have ticked yet
    with pytest.raises(RuntimeError, match="has changed while its table was being served"):
        read(reader, [3])


def test_a_read_that_fails_names_the_file(tmp_path):
    table = RowTable.repeating(StoredTensor("table", tmp_path, "BF16", (4, WIDTH), 0, 8 * WIDTH), 4)
    with pytest.raises(RuntimeError, match=re.escape(f"cannot read {tmp_path} (Is a directory)")):
        read(table.open(), [1])
    tmp_path.rmdir()
    with pytest.raises(StartError, match=re.escape(f"cannot read {tmp_path} (No such file or directory)")):
        table.open()


FP8 = shards(random_rows().to(torch.float8_e4m3fn))
DAMAGES = {
    "table.shard_3.weight is missing": shards(random_rows()) | {"table.shard_3.weight": None},
    r"shard_0.weight in .* has shape \[37, 128\] where \[37, 160\]": shards(random_rows()[:, :128]),
    "is F8_E4M3, but there is no table.shard_0.weight_scale": FP8,
    "is fp8 with many scales": FP8 | shards(torch.ones(sum(HEIGHTS), 1), "weight_scale"),
    "gives a NaN or infinite scale": FP8 | {"table.weight_scale": torch.tensor(torch.inf)},
    "is F16, but the first shard is F32": shards(random_rows()) | {"table.shard_5.weight": random_rows().half()},
}


@pytest.mark.parametrize("message", DAMAGES)
def test_damaged_tables_are_refused(tmp_path, message):
    tensors = stored(tmp_path, {name: tensor for name, tensor in DAMAGES[message].items() if tensor is not None})
    with pytest.raises(StartError, match=message):
        RowTable.find("table", WIDTH, tensors).open()
