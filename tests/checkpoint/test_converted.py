import errno
import fcntl
import hashlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from kt_service import LLM, SamplingParams
from kt_service.checkpoint.converted import Manifest
from kt_service.checkpoint.converter import Converter
from kt_service.checkpoint.formats import BLOCK_FORMATS, GGUF_TYPES, Encoding, Matrix, from_gguf
from kt_service.checkpoint.identity import Identity
from kt_service.checkpoint.packer import encoding_of
from kt_service.checkpoint.weights import open_checkpoint, open_stored
from kt_service.cli.convert import main
from kt_service.common.errors import StartError
from kt_service.common.settings import Settings
from tests.checkpoint.serving import batch, exact_output, load_arena, run_sidecar
from tests.engine.harness import arena_of
from tests.support import gguf_models
from tests.support.checkpoints import change_config, read_weights, replace_weights, write_random_checkpoint
from tests.support.gguf_models import write_gguf_model
from tests.support.gguf_originals import write_original
from tests.support.reference import assert_close
from tests.support.releases import LAYOUTS, QWEN_SIZES, write_gpt_oss_release, write_release

COMMAND = [sys.executable, "-m", "kt_service.cli.convert"]
LAYER = "experts-001.safetensors"
QUERY = "model.layers.2.self_attn.q_proj.weight"


def convert(source, out, format="auto"):
    Converter(source, out, format).run(2, lambda size: None, lambda name: None)
    return out


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def pristine(original, tmp_path_factory):
    return convert(original, tmp_path_factory.mktemp("converted"), "int8")


@pytest.fixture
def converted(pristine, tmp_path):
    return shutil.copytree(pristine, tmp_path / "a modèl")


@pytest.mark.parametrize("format", ["bf16", "fp8", "int8", "mxfp4", "int4"])
def test_a_converted_folder_fills_the_arena_as_its_source_does(original, tmp_path, format, monkeypatch):
    monkeypatch.setattr("kt_service.checkpoint.converted.CHUNK_BYTES", 1 << 17)
    assert bytes(load_arena(convert(original, tmp_path, format))) == bytes(load_arena(original, expert_format=format))


@pytest.mark.parametrize("layout", ["block fp8, e8m0 scales", "nvfp4", "int4, groups of 64", "gptq"])
def test_a_release_keeps_its_formats(original, tmp_path, layout):
    release = tmp_path / "release"
    write_release(original, release, layout)
    out = convert(release, tmp_path / "out")
    assert bytes(load_arena(out)) == bytes(load_arena(release))
    assert np.array_equal(*(open_checkpoint(folder, "auto").read(QUERY) for folder in (out, release)))


@pytest.mark.parametrize(("layout", "settings"), [("gptq", {}), ("gptq_v2", {"checkpoint_format": "gptq_v2"})])
def test_gptqs_settings_may_have_a_file_of_their_own(original, tmp_path, layout, settings):
    write_release(original, release := tmp_path / "release", layout)
    arena, query = bytes(load_arena(release)), open_checkpoint(release, "auto").read(QUERY)
    shutil.copy(original / "config.json", release)
    (release / "quantize_config.json").write_text(json.dumps({"bits": 4, "desc_act": False} | settings))
    for folder in (release, convert(release, tmp_path / "out")):
        assert bytes(load_arena(folder)) == arena
        assert np.array_equal(open_checkpoint(folder, "auto").read(QUERY), query)


@pytest.mark.parametrize(("name", "format"), [("deepseek_v3", "auto"), ("qwen3_5_moe", "int8")])
def test_a_converted_gguf_stands_alone(tmp_path, name, format):
    def type_of(tensor):
        return "Q6_K" if "down" in tensor and "blk.2" not in tensor else "Q3_K" if "up_exps" in tensor else "Q4_K"

    path, _ = write_gguf_model(tmp_path, name, type_of, wide=True)
    arena = bytes(load_arena(path, expert_format=format))
    dense = {name: weight.read_exact() for name, weight in open_stored(path).dense.items()}
    out = convert(path, tmp_path / "out", format)
    shutil.rmtree(path.parent)
    assert json.loads((out / "converted.json").read_text())["version"] == 2
    assert bytes(load_arena(out)) == arena
    assert all(np.array_equal(open_checkpoint(out, "auto").read_exact(name), dense[name]) for name in dense)


def test_a_tensor_that_holds_several_weights_is_written_once(tmp_path):
    original = write_original(tmp_path / "original", "qwen2_moe")
    path = gguf_models.convert(original, layouts=("attn_qkv",)).write(tmp_path / "model.gguf")
    ours, theirs = (open_stored(model).dense for model in (convert(path, tmp_path / "out"), path))
    assert all(np.array_equal(ours[name].read_exact(), weight.read_exact()) for name, weight in theirs.items())


@pytest.mark.parametrize("pools", [1, 2])
def test_one_file_loads_on_any_number_of_pools(tmp_path, pools):
    exact = write_gpt_oss_release(write_random_checkpoint(tmp_path / "original", "gpt_oss"), tmp_path / "release")
    folder = convert(tmp_path / "release", tmp_path / "out")
    out, path = run_sidecar(folder, 1, *batch(96), kt_threadpool_count=pools, kt_cpuinfer=2)
    assert path.startswith("mxfp4, ") and path.count("+") == pools - 1
    assert_close(out, exact_output(exact, 1, *batch(96), activation="gpt_oss", limit=1.5))


def test_the_command_writes_a_folder_that_serves_alone(original, tmp_path):
    source = shutil.copytree(original, tmp_path / "source")
    done = subprocess.run([*COMMAND, source, tmp_path / "out", "--format", "fp8"], capture_output=True, text=True)
    assert "bf16 to fp8" in done.stdout and "error added: 2." in done.stdout and LAYER in done.stderr
    shutil.rmtree(source)

    def answer(model, **options):
        with LLM(model, device="cpu", **options) as llm:
            assert llm.info.expert_kernels.startswith("fp8, ")
            return llm.chat([{"role": "user", "content": "Hi"}], SamplingParams(max_tokens=8, seed=0, logprobs=True))

    expected = answer(original, expert_format="fp8")
    assert answer(tmp_path / "out") == expected
    assert answer(original, kt_weight_path=tmp_path / "out") == expected


def test_the_command_reports_a_refusal_in_one_line(original):
    done = subprocess.run([*COMMAND, original, original], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (
        1,
        f"kt-convert: {original} is not empty; give an empty or a new folder\n",
    )


def test_a_killed_conversion_is_not_served_and_resumes(original, pristine, tmp_path):
    kill_in_layer_1 = (
        "import os, sys; from kt_service.checkpoint.packer import Packer; "
        "from kt_service.cli.convert import main\n"
        "pack = Packer.pack\n"
        "Packer.pack = lambda self, *a: os.kill(os.getpid(), 9) if a[:2] == (1, 4) else pack(self, *a)\n"
        "main()"
    )
    done = subprocess.run([sys.executable, "-c", kill_in_layer_1, original, tmp_path, "--format", "int8"])
    assert done.returncode == -signal.SIGKILL and (tmp_path / f"{LAYER}.partial").exists()
    with pytest.raises(StartError, match=f"lacks {LAYER}.*kt-convert command again"):
        open_stored(tmp_path)
    written = []
    losses = Converter(original, tmp_path, "int8").run(1, lambda size: None, written.append)
    assert written == [LAYER, "experts-002.safetensors"]
    assert all(0.005 < loss.relative < 0.01 for loss in losses) and len(losses) == 3
    assert contents(tmp_path) == contents(pristine)


@pytest.mark.parametrize("seed", range(6))
def test_a_disk_that_fills_up_anywhere_leaves_only_whole_files(original, pristine, tmp_path, monkeypatch, seed):
    def write_until_full(descriptor, data, offset, write=os.pwrite):
        if sum(written) > room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        written.append(done := write(descriptor, data[:50_000], offset))
        return done

    written, room = [], random.Random(seed).uniform(0, 0.9) * sum(map(len, contents(pristine).values()))
    with monkeypatch.context() as patch, pytest.raises(StartError, match=r"No space left.*make room.*resumes"):
        patch.setattr(os, "pwrite", write_until_full)
        convert(original, tmp_path, "int8")
    assert contents(tmp_path).items() < contents(pristine).items()
    assert contents(convert(original, tmp_path, "int8")) == contents(pristine)


def test_too_small_a_disk_is_refused_before_anything_is_written(original, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1_000_000))
    with pytest.raises(StartError, match=r"needs 0\.01 GB more"):
        convert(original, tmp_path)
    assert not contents(tmp_path)


def test_a_folder_in_use_is_left_alone(original, pristine, converted, tmp_path):
    with pytest.raises(StartError, match="another model or format"):
        convert(original, converted, "fp8")
    with pytest.raises(StartError, match="another model or format"):
        convert(write_random_checkpoint(tmp_path / "other", "qwen3_moe", seed=1, **QWEN_SIZES), converted, "int8")
    with pytest.raises(StartError, match="already converted"):
        convert(converted, tmp_path / "again")
    descriptor = os.open(converted, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    with pytest.raises(StartError, match="another kt-convert"):
        convert(original, converted, "int8")
    os.close(descriptor)
    assert contents(converted) == contents(pristine)


def test_converting_holds_a_few_experts_not_a_layer(tmp_path):
    source = write_random_checkpoint(
        tmp_path / "source", "granitemoe", num_hidden_layers=1, num_local_experts=64, intermediate_size=512
    )
    tracemalloc.start()
    convert(source, tmp_path / "out", "int8")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < (source / "model.safetensors").stat().st_size / 8


def flip_last_bit(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def edit(path, old, new):
    path.write_bytes(path.read_bytes().replace(old, new, 1))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: flip_last_bit(f / LAYER), f"{LAYER} does not match its checksum; delete"),
        (lambda f: flip_last_bit(f / "dense.safetensors"), "dense.safetensors does not match its checksum"),
        (lambda f: os.truncate(f / LAYER, 10_000), f"{LAYER} is truncated.*kt-convert"),
        (lambda f: os.truncate(f / LAYER, 100), f"{LAYER} is truncated.*kt-convert"),
        (lambda f: shutil.copy(f / "experts-000.safetensors", f / LAYER), "does not hold MoE layer 1"),
        (lambda f: edit(f / LAYER, b"xxh3:", b"xxh4:"), "lacks a checksum"),
        (lambda f: edit(f / "converted.json", b'"int8"', b'"fp8"'), "not from the conversion"),
        (lambda f: edit(f / "converted.json", b'"version": 1', b'"version": 3'), "version 3.*reads versions 1 and 2"),
        (lambda f: edit(f / "converted.json", b'"version": 1', b'"version": 2'), "is damaged"),
        (lambda f: edit(f / "converted.json", b'"samples"', b'"other"'), "converted.json is damaged"),
        (lambda f: edit(f / "config.json", b'"num_experts": 7', b'"num_experts": 6'), "not that of the converted"),
    ],
)
def test_damage_is_found_and_named(converted, damage, message):
    damage(converted)
    with pytest.raises(StartError, match=message):
        load_arena(converted)
        for weight in open_stored(converted).dense.values():
            weight.read_bf16()


def test_a_file_system_without_direct_reads_gives_the_same_bytes(pristine, monkeypatch):
    def open_without_direct(path, flags, real_open=os.open):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        return real_open(path, flags)

    expected = bytes(load_arena(pristine))
    monkeypatch.setattr(os, "open", open_without_direct)
    assert bytes(load_arena(pristine)) == expected


def test_the_files_are_plain_safetensors(original, pristine):
    assert torch.equal(load_file(pristine / "dense.safetensors")[QUERY], read_weights(original)[QUERY])
    [chunk] = load_file(pristine / "experts-000.safetensors").values()
    assert bytes(load_arena(pristine)).startswith(chunk.numpy().tobytes())


def test_converted_experts_are_not_quantised_again(pristine):
    with pytest.raises(StartError, match="--expert-format is mxfp4, but these experts were converted to int8"):
        load_arena(pristine, expert_format="mxfp4")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_weight_path_accepts_a_quantised_release_of_the_same_model(original, pristine, tmp_path, layout):
    release = tmp_path / "release"
    write_release(original, release, layout)
    assert bytes(load_arena(original, kt_weight_path=release)) == bytes(load_arena(release))
    assert bytes(load_arena(release, kt_weight_path=pristine)) == bytes(load_arena(pristine))


@pytest.mark.parametrize(
    ("part", "noise", "format", "message"),
    [
        ("mlp.gate.", 0.01, "mxfp4", "routers differ"),
        ("mlp.experts.", 0.01, "mxfp4", "experts differ"),
        ("mlp.experts.", 1, None, "experts differ"),
    ],
)
def test_weight_path_refuses_a_fine_tune(original, tmp_path, part, noise, format, message):
    tuned = shutil.copytree(original, tmp_path / "tuned")
    weights = read_weights(tuned)
    torch.manual_seed(0)
    replace_weights(
        tuned, weights | {n: t + noise * t.std() * torch.randn_like(t) for n, t in weights.items() if part in n}
    )
    if format:
        convert(tuned, tmp_path / "experts", format)
    else:
        write_release(tuned, tmp_path / "experts", "int4")
    with pytest.raises(StartError, match=f"holds another model.*its {message}"):
        load_arena(original, kt_weight_path=tmp_path / "experts")


@pytest.mark.parametrize("part", [QUERY, "model.layers.1.mlp.experts.3.up_proj.weight"])
def test_a_fine_tune_of_one_matrix_cannot_resume_its_bases_conversion(original, converted, tmp_path, part):
    tuned = shutil.copytree(original, tmp_path / "tuned")
    weights = read_weights(tuned)
    replace_weights(tuned, weights | {part: weights[part] * 1.02})
    (converted / LAYER).unlink()
    with pytest.raises(StartError, match="a conversion of another model"):
        convert(tuned, converted, "int8")


def test_running_again_keeps_the_users_edits_and_verifies_the_weights(original, converted):
    (converted / "tokenizer_config.json").write_text("{}")
    convert(original, converted, "int8")
    assert (converted / "tokenizer_config.json").read_text() == "{}"
    flip_last_bit(converted / LAYER)
    with pytest.raises(StartError, match=f"{LAYER} does not match its checksum"):
        convert(original, converted, "int8")


def test_the_cure_for_a_changed_config_works(original, pristine, converted):
    change_config(converted, num_experts=6)
    with pytest.raises(StartError, match=r"config\.json is not that of the converted model; delete that file and run"):
        open_stored(converted)
    (converted / "config.json").unlink()
    assert contents(convert(original, converted, "int8")) == contents(pristine)


@pytest.mark.parametrize("name", ["tokenizer.json", "merges.txt"])
def test_a_tokenizer_that_is_not_really_there_is_refused_before_anything_is_written(original, tmp_path, name):
    tokenizer = shutil.copytree(original, tmp_path / "source") / name
    tokenizer.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(StartError, match=f"{tokenizer} is a Git LFS pointer"):
        convert(tokenizer.parent, tmp_path / "out")
    tokenizer.unlink()
    tokenizer.symlink_to("../blobs/1")
    with pytest.raises(StartError, match=f"{tokenizer} is a link"):
        convert(tokenizer.parent, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_modelopts_config_is_copied(original, tmp_path):
    write_release(original, tmp_path / "release", "nvfp4, modelopt")
    (tmp_path / "release/hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    assert load_arena(convert(tmp_path / "release", tmp_path / "out"), quantization="modelopt_fp4")


def run_command(monkeypatch, *words):
    monkeypatch.setattr(sys, "argv", ["kt-convert", *map(str, words)])
    main()


def test_a_path_that_cannot_be_looked_at_is_named(original, tmp_path, monkeypatch):
    too_long = tmp_path / ("x" * 300)  # fails where a path without permission does, but for root too
    with pytest.raises(SystemExit, match=r"cannot write to .*\(File name too long\)"):
        run_command(monkeypatch, original, too_long)
    with pytest.raises(SystemExit, match=r"cannot read .*\(File name too long\)"):
        run_command(monkeypatch, too_long, tmp_path)
    with pytest.raises(StartError, match=r"cannot read .*\(File name too long\)"):
        load_arena(original, kt_weight_path=too_long)


def test_the_command_says_that_it_rounds_and_that_it_verifies(original, tmp_path, monkeypatch, capsys):
    source = shutil.copytree(original, tmp_path / "source")
    replace_weights(source, {name: tensor.half() for name, tensor in read_weights(source).items()})
    for resumes in (False, True):
        run_command(monkeypatch, source, tmp_path / "out")
        said = capsys.readouterr()
        assert "Experts: F16 rounded to bf16" in said.out and ("Verifying" in said.err) == resumes


def test_fp16_and_bf16_roundings_of_one_model_are_the_same_model(original, tmp_path):
    torch.manual_seed(0)
    master = {name: t.float() * (1 + 0.01 * torch.randn(t.shape)) for name, t in read_weights(original).items()}
    folders = [shutil.copytree(original, tmp_path / name) for name in ("bf16", "fp16")]
    for folder, dtype in zip(folders, (torch.bfloat16, torch.float16), strict=True):
        replace_weights(folder, {name: tensor.to(dtype) for name, tensor in master.items()})
    assert bytes(load_arena(folders[0], kt_weight_path=folders[1])) == bytes(load_arena(folders[1]))


def test_weight_path_refuses_another_shape_and_dummy_weights(pristine, tmp_path):
    with pytest.raises(StartError, match="its hidden_size is 192, not 160"):
        LLM(write_random_checkpoint(tmp_path, "qwen3_moe"), kt_weight_path=pristine)
    with pytest.raises(StartError, match="drop one"):
        Settings(model="model", kt_weight_path="experts", load_format="dummy")


def test_weight_path_refuses_the_files_of_other_engines(original, tmp_path):
    save_file({"blk.0.ffn_up_exps.0.numa.0.weight": torch.ones(4).char()}, tmp_path / "model-00001.safetensors")
    with pytest.raises(StartError, match=f"converted for KTransformers.*`kt-convert {original} OUT"):
        load_arena(original, kt_weight_path=tmp_path)


def test_weight_path_knows_those_files_in_subfolders(original, tmp_path):
    file, kind = "_layer_3/_numa_0/INT4_down_0_quant_.kt", "converted for KTransformers"
    shutil.copy(original / "config.json", tmp_path)
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).touch()
    with pytest.raises(StartError, match=f"{kind}.*`kt-convert {original} OUT"):
        load_arena(original, kt_weight_path=tmp_path)


def test_weight_path_refuses_a_model_with_fewer_moe_layers(original, tmp_path):
    other = change_config(shutil.copytree(original, tmp_path / "other"), mlp_only_layers=[0], intermediate_size=320)
    weights = {name.replace(".0.mlp.experts.0.", ".0.mlp."): t for name, t in read_weights(other).items()}
    replace_weights(other, {n: t for n, t in weights.items() if ".0.mlp.experts." not in n and ".0.mlp.gate." not in n})
    with pytest.raises(StartError, match=r"holds another model.*number of MoE layers"):
        load_arena(original, kt_weight_path=other)


# If one of these changes, users' converted folders would be misread: add a version, and keep reading the old ones.
VERSION_1 = {
    "block fp8": "63d71a7263d85269",
    "channel fp8": "124f59deea4ae1d9",
    "int8": "32f3d3f0e4daf976",
    "mxfp4": "55a77718d12de047",
    "nvfp4": "fd29f5da29550952",
    "int4": "924b15d0c42a27c9",
    "gpt_oss": "3add0fa5fc95a3eb",
}


@pytest.mark.parametrize("layout", VERSION_1)
def test_the_bytes_of_version_1_do_not_change(original, tmp_path, layout):
    source = tmp_path / "source"
    if layout == "gpt_oss":
        write_random_checkpoint(source, "gpt_oss")
    else:
        write_release(original, source, layout)

    def patterned(name, tensor):
        """Bytes that no library's random numbers decide, and that are finite in every type."""
        data = np.frombuffer(hashlib.shake_128(name.encode()).digest(tensor.nbytes), np.uint8) % 32 + 32
        return torch.from_numpy(data).view(tensor.dtype).reshape(tensor.shape)

    replace_weights(source, {name: patterned(name, tensor) for name, tensor in read_weights(source).items()})
    files = contents(convert(source, tmp_path / "out"))
    assert json.loads(files["converted.json"])["version"] == 1
    # Dense tensors are found by name, so their order is no part of the format. The metadata has their checksums.
    with safe_open(tmp_path / "out/dense.safetensors", "pt") as file:
        parts = {name: file.get_slice(name) for name in file.offset_keys()}
        dense = [file.metadata(), {name: [part.get_dtype(), part.get_shape()] for name, part in parts.items()}]
    stored = files["converted.json"] + json.dumps(dense, sort_keys=True).encode() + files[LAYER]
    assert hashlib.sha256(stored).hexdigest()[:16] == VERSION_1[layout]


VERSION_2 = "51e96f4dc356244e"


def test_the_bytes_of_version_2_do_not_change():
    """It adds formats, and layers that mix them. The manifest names them, and an expert file holds a layer's bytes."""

    def patterned(encoding, rows, depth):
        def data(rows, size):
            return np.frombuffer(hashlib.shake_128(str(encoding).encode()).digest(rows * size), np.uint8).reshape(
                rows, -1
            )

        if encoding.format == "uint4":
            return Matrix(encoding, data(rows, depth // 2), data(rows, depth // 32 * 3) % 16)
        weights, size, first, halves = GGUF_TYPES[encoding.format]
        blocks = data(rows * depth // weights, size).copy()
        blocks[:, first : first + 2 * halves] %= 64
        return from_gguf(encoding.format, blocks.reshape(rows, -1))

    formats = [Encoding(name) for name in ("uint4", *sorted(BLOCK_FORMATS))]
    mixes = [(one, other, one) for one, other in zip(formats, formats[1:] + formats[:1], strict=True)]
    mixes += [(one, one, one) for one in formats]
    arena = arena_of(*([[patterned(one, 256, 256) for one in mix]] * 2 for mix in mixes))
    manifest = Manifest(2, encoding_of(arena.layout), Identity({}, {}), "")
    assert hashlib.sha256(manifest.text.encode() + bytes(arena)).hexdigest()[:16] == VERSION_2
