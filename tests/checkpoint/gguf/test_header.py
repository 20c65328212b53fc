import os
import re
import struct

import gguf
import numpy as np
import pytest

from kt_service.checkpoint.gguf.header import TYPES, as_bytes, read_gguf
from kt_service.checkpoint.hub import find_model
from kt_service.common.errors import StartError
from tests.support.gguf_files import KEYS, TENSORS, header_and_size, write_gguf, write_split

Q = "blk.0.attn_q.weight"


def refusal(path):
    with pytest.raises(StartError) as caught:
        find_model(str(path), "auto")
    return str(caught.value)


def test_the_types_have_the_gguf_packages_ids_and_sizes():
    theirs = {kind.name: (kind.value, *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items()}
    assert TYPES.items() <= (theirs | {"Q2_0": (42, 64, 18)}).items()


@pytest.mark.parametrize("options", [{}, {"split_max_tensors": 2, "small_first_shard": True}], ids=["one", "split"])
def test_it_reads_what_the_gguf_package_writes(tmp_path, options):
    writer, random = gguf.GGUFWriter(tmp_path / "model.gguf", "any", **options), np.random.default_rng(0)
    values = {"uint8": 200, "int8": -3, "uint16": 60000, "int16": -9, "uint32": 2**31, "int32": -5, "float32": 1e-6}
    values |= {"uint64": 2**63, "int64": -(2**40), "float64": 0.1, "bool": True, "string": "é\n"}
    for kind, value in values.items():
        getattr(writer, f"add_{kind}")(kind, value)
    arrays = {"words": ["", "日本", "x" * 1_500_000, "last"], "ids": [3, -1], "scores": [0.5, -2.0]}
    for key, value in arrays.items():
        writer.add_array(key, value)
    blocks = {name: random.integers(256, size=(3, 5, 2 * TYPES[name].bytes), dtype="u1") for name in ("Q4_K", "Q5_1")}
    for name, data in blocks.items():
        writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[name])
    writer.add_tensor("norm", norm := random.random(7, dtype="f4"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    for part in tmp_path.iterdir():
        model = read_gguf(part)
        assert model.metadata.items() >= values.items()
        assert {key: list(model.metadata[key]) for key in arrays} == arrays
        assert np.array_equal(model.tensors["norm"].read(), norm)
        for name, data in blocks.items():
            assert (model.tensors[name].dtype, model.tensors[name].shape) == (name, (3, 5, 2 * TYPES[name].weights))
            assert as_bytes(model.tensors[name]).read().tobytes() == data.tobytes()


def test_a_file_that_is_cut_anywhere_is_called_truncated(tmp_path):
    path = write_gguf(tmp_path / "model.gguf")
    for size in [path.stat().st_size - 1, *range(len(header_and_size()[0]), 3, -7), 3, 0]:
        os.truncate(path, size)
        assert refusal(path).startswith(f"{path} is truncated")


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<!DOCTYPE html>", "not a GGUF file"),
        (b"tjgg", "GGML, the format before"),
        (b"GGUF" + struct.pack(">I", 3), "big-endian"),
        (b"GGUF" + struct.pack("<I", 1), "version 1 of GGUF"),
        (b"GGUF" + struct.pack("<I", 4), "version 4 of GGUF"),
        (b"GGUF" + struct.pack("<IQ", 3, 2**60), "claims 1,152,921,504,606,846,976 tensors"),
        (b"GGUF" + struct.pack("<IQQ", 3, 1, 2**40), "1,099,511,627,776 keys"),
        (b"GGUF" + struct.pack("<IQQQ", 3, 1, 1, 2**33), "a name of 8,589,934,592 bytes"),
    ],
)
def test_other_beginnings_are_named(tmp_path, start, cause):
    with (path := write_gguf(tmp_path / "model.gguf")).open("r+b") as file:
        file.write(start)
    assert re.match(f"{path} .*{cause}", refusal(path))


@pytest.mark.parametrize(
    ("keys", "tensors", "cause"),
    [
        ({"x": struct.pack("<IQ", 8, 2**32)}, {}, "header claims 4,29"),
        ({"x": struct.pack("<IIQ", 9, 8, 2**29)}, {}, "header claims 4,29"),
        ({"x": struct.pack("<IIQ", 9, 6, 2**63)}, {}, "header claims"),
        ({"x": struct.pack("<II", 77, 0)}, {}, "x has values of the unknown type 77"),
        ({"general.alignment": 0}, {}, "not a power of two"),
        ({"general.alignment": 48}, {}, "not a power of two"),
        ({}, {Q: ("Q8_0", (32, 32), 8)}, f"{Q} does not begin at a multiple of 32"),
        ({}, {Q: ("Q8_0", (32, 32), -32)}, f"overlaps {Q}"),
        ({}, {Q: ("Q8_0", (32, 32), 2**50)}, "do not fill its bytes"),
        ({}, {Q: ("Q4_K", (32, 32))}, "not whole blocks of Q4_K"),
        ({}, {Q: ("F32", (0, 32))}, r"claims the shape \[0, 32\]"),
        ({}, {Q: ("F32", (2**30, 2**30))}, "claims the shape"),
        ({}, {Q: ("F32", (1,) * 5)}, "5 dimensions"),
        ({}, {Q: (19, (32, 256))}, f"{Q} has the type IQ1_S, which is not supported; use another"),
        ({}, {Q: (29, (32, 256))}, "the type IQ1_M"),
        ({}, {Q: (139, (32, 256))}, "type 139, one of ik_llama.cpp's"),
        ({}, {Q: (99, (32, 256))}, "unknown type 99"),
        ({"general.architecture": "jamba"}, {}, "architecture jamba is not supported"),
        ({"general.architecture": "clip"}, {}, "a projector"),
        ({"general.type": "adapter"}, {}, "an adapter in GGUF.*--lora-paths"),
        ({"general.type": "imatrix"}, {}, "an importance matrix"),
        ({"tokenizer.ggml.token_type": [1]}, {}, "5 tokens, and 1 entries"),
        ({"tokenizer.ggml.tokens": 5}, {}, "tokens has the wrong type"),
    ],
)
def test_what_cannot_be_served_is_named_without_reading_on(tmp_path, keys, tensors, cause):
    huge = {"output.weight": ("F32", (2**16, 2**15))}  # so that no lie is caught by the file's end alone
    path = write_gguf(tmp_path / "model.gguf", KEYS | keys, TENSORS | tensors | huge)
    assert re.match(f"{path}\\W.*{cause}", refusal(path))


@pytest.mark.parametrize("lost", range(3))
def test_a_missing_part_is_named(tmp_path, lost):
    parts = write_split(tmp_path / "model")
    parts[lost].unlink()
    for given in (*parts, tmp_path):
        assert f"{tmp_path} lacks {parts[lost].name}" in refusal(given)


def test_parts_that_do_not_belong_together_are_named(tmp_path):
    first, second, third = write_split(tmp_path / "model")
    write_split(tmp_path / "other", tensors=TENSORS | {"output.weight": ("F32", (5, 32))})[2].replace(third)
    assert refusal(first).startswith(f"{third} belongs to another model")
    second.replace(third)
    second.write_bytes(third.read_bytes())
    assert refusal(first).startswith(f"{third} is really part 2 of 3")
    numbers = {"split.no": 2, "split.count": 3, "split.tensors.count": len(TENSORS)}
    write_gguf(third, numbers, {Q: TENSORS[Q]})
    assert refusal(first).startswith(f"{Q} in {second} is also in {third}")
    write_gguf(third, numbers, {})
    assert "announces 14 tensors, and its parts hold 13" in refusal(first)
    assert "is part 2 of 3, and its name does not lead to the others" in refusal(second.rename(tmp_path / "x.gguf"))


def test_a_merged_file_keeps_the_keys_of_its_first_part(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", KEYS | {"split.no": 0, "split.count": 0, "split.tensors.count": 14})
    assert read_gguf(path).tensors.keys() == TENSORS.keys()
