"""An MTP head in a model's GGUF or in a file of its own reads as the head that it was converted from."""

import json
import shutil

import numpy as np
import pytest
from safetensors.torch import save_file

from kt_service.checkpoint.converter import Converter
from kt_service.checkpoint.formats import exact_values
from kt_service.checkpoint.head_files import find_heads, head_on_hub
from kt_service.checkpoint.head_source import open_head
from kt_service.checkpoint.hub import find_model
from kt_service.checkpoint.kept_model import keep_model
from kt_service.checkpoint.weights import open_checkpoint
from kt_service.common.errors import StartError
from kt_service.common.settings import Settings
from kt_service.sidecar.preflight import find_servable_model, outline_of
from tests.checkpoint.fake_hub import FakeHub
from tests.support.checkpoints import read_weights, replace_weights
from tests.support.gguf_models import convert, mixed
from tests.support.gguf_originals import WITH_HEAD, write_original
from tests.support.releases import write_twin

QWEN = "qwen3_5_moe"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")
    return lambda name: root / name if (root / name).exists() else write_original(root / name, name, **WITH_HEAD[name])


@pytest.fixture(scope="module")
def files(originals, tmp_path_factory):
    """Qwen3.5 without its head, the head in two types, and the head of a model with other weights."""
    root, other = (
        tmp_path_factory.mktemp("files"),
        write_original(tmp_path_factory.mktemp("other"), QWEN, seed=1, **WITH_HEAD[QWEN]),
    )
    made = {"model": convert(originals(QWEN), "Q8_0", ("no head",)), "other": convert(other, "Q8_0", ("head",))}
    made |= {kind: convert(originals(QWEN), kind, ("head",)) for kind in ("Q8_0", "Q4_0")}
    paths = {name: conversion.write(root / f"{name}.gguf") for name, conversion in made.items()}

    def place(folder, **names):
        for name, path in names.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(paths[name], folder / path)
        return folder / names.get("model", "")

    return place


def head_for(model, named=None, remote=None, **options):
    settings = Settings(model=str(model), speculative_draft_model_path=named and str(named), **options)
    return open_head(settings, open_checkpoint(model, "auto"), find_heads(settings, model, remote), None, None)


def format_of(head):
    return head and head.packer.encoding.format


def values_of(head):
    """Whether the embedding and the state have one projection or two."""
    weights = {name: weight.read_exact() for name, weight in head.checkpoint.weights.items()}
    joined = np.hstack([weights.pop(f"{name}.weight") for name in head.checkpoint.family.mtp.projections])
    experts = (head.packer.source.read(0, expert) for expert in (0, head.packer.config.num_experts - 1))
    return [joined, *weights.values()], [exact_values(matrix) for expert in experts for matrix in expert]


def assert_same_head(ours, theirs):
    (dense, experts), (their_dense, their_experts) = values_of(ours), values_of(theirs)
    for one, other in zip(dense, their_dense, strict=True):
        np.testing.assert_allclose(one, other, 0, 1e-6)
    for one, other in zip(experts, their_experts, strict=True):
        np.testing.assert_allclose(one, other, 2**-8)  # the twin's experts are read as BF16


@pytest.mark.parametrize("name", WITH_HEAD)
def test_every_head_reads_as_its_original(tmp_path, originals, name):
    original = originals(name)
    whole, alone = convert(original, mixed), convert(original, mixed, ("head",))
    model, head = whole.write(tmp_path / "model.gguf"), alone.write(tmp_path / "head.gguf")
    twin = head_for(write_twin(original, tmp_path / "twin", alone.exact))
    assert_same_head(head_for(model, head), twin)
    assert_same_head(head_for(original, head), twin)
    assert_same_head(head_for(model, original), head_for(original))
    if name == "deepseek_v4":  # llama.cpp writes its head only apart
        assert head_for(model) is None
    else:
        assert_same_head(head_for(model), twin)


@pytest.mark.parametrize(
    ("names", "format"),
    [
        ({"model": "M-Q8_0.gguf"}, None),
        ({"model": "M-Q8_0.gguf", "Q4_0": "mtp-M-Q4_0.gguf", "Q8_0": "mtp-M-Q8_0.gguf"}, "q8_0"),
        ({"model": "M-UD-Q3_K_XL.gguf", "Q4_0": "mtp-M-Q4_0.gguf", "Q8_0": "mtp-M-Q8_0.gguf"}, "q4_0"),
        ({"model": "Q8_0/M-Q8_0.gguf", "Q4_0": "MTP/M-Q4_0-MTP.gguf"}, "q4_0"),
        ({"model": "M-Q8_0.gguf", "Q4_0": "M-MTP-Q4_0.gguf"}, "q4_0"),
        ({"model": "M-Q8_0.gguf", "other": "mtp-A-Q8_0.gguf", "Q4_0": "mtp-M-Q4_0.gguf"}, "q4_0"),
        ({"model": "M-Q8_0.gguf", "other": "mtp-A-Q8_0.gguf"}, None),
        ({"model": "one/M-Q8_0.gguf", "Q8_0": "mtp-M-Q8_0.gguf"}, None),
    ],
)
def test_a_head_beside_its_model_is_found_and_never_taken_for_it(tmp_path, files, names, format):
    model = files(tmp_path, **names)
    assert find_model(str(tmp_path), "auto") == model == find_model(f"{tmp_path}:{model.stem[2:]}", "auto")
    assert format_of(head_for(model)) == format


def test_a_head_is_no_model(tmp_path, files):
    with pytest.raises(StartError, match="holds only a model's MTP layers; give the file of the model"):
        find_model(str(files(tmp_path, Q8_0="mtp-M-Q8_0.gguf")), "auto")


def test_another_models_head_is_refused_by_name(tmp_path, files, originals):
    model = files(tmp_path, model="model.gguf", other="other.gguf")
    deeper = write_original(tmp_path / "deeper", "glm4_moe", num_hidden_layers=4)
    causes = {
        (model, tmp_path / "other.gguf"): "its embedding is another model's",
        (model, originals("glm4_moe")): "its tensors have another family's names",
        (model, write_original(tmp_path / "fewer", QWEN, num_experts=6, **WITH_HEAD[QWEN])): r"has shape \[6, ",
        (originals("glm4_moe"), tmp_path / "other.gguf"): "its general.architecture is qwen35moe, not glm4moe",
        (deeper, originals("glm4_moe")): "follow another number of layers",
        (write_original(tmp_path / "olmoe", "olmoe"), originals(QWEN)): "olmoe models have none",
    }
    for (served, named), cause in causes.items():
        with pytest.raises(
            StartError, match=f"^{named} is not this model's MTP head: .*{cause}.*; name the model's own"
        ):
            head_for(served, named)
    for named in (model, tmp_path / "absent.gguf", tmp_path / "olmoe"):
        with pytest.raises(StartError, match=f"^{named} holds no MTP head"):
            head_for(model, named)


def test_a_head_in_safetensors_may_lie_apart_even_as_layer_0(tmp_path, originals):
    model, weights = shutil.copytree(originals("glm4_moe"), tmp_path / "model"), read_weights(originals("glm4_moe"))
    head = {name: weights.pop(name) for name in list(weights) if ".layers.3." in name}
    replace_weights(model, weights)
    assert head_for(model) is None
    (apart := tmp_path / "nextn").mkdir()
    save_file({name.replace(".3.", ".0.", 1): it for name, it in head.items()}, apart / "nextn_layer.safetensors")
    save_file(head, model / "mtp.safetensors")
    for named in (None, apart, apart / "nextn_layer.safetensors"):
        assert_same_head(head_for(model, named), head_for(originals("glm4_moe")))


def test_a_kept_head_outlives_its_file(tmp_path, files):
    model = files(tmp_path, model="M-Q8_0.gguf", Q4_0="mtp-M-Q4_0.gguf")
    expected, settings = values_of(head_for(model))[1], Settings(model=str(model))
    with keep_model(settings, model) as kept:
        (tmp_path / "mtp-M-Q4_0.gguf").unlink()
        np.testing.assert_equal(values_of(open_head(settings, kept.open(), kept.heads, None, None))[1], expected)


@pytest.mark.parametrize("source", ["safetensors", "beside a GGUF"])
def test_a_converted_folder_keeps_the_head_and_an_older_one_gains_it(tmp_path, files, originals, source):
    model = originals("glm4_moe") if source == "safetensors" else files(tmp_path, model="M.gguf", Q8_0="mtp-M.gguf")

    def run():
        written = []
        Converter(model, tmp_path / "out", "int8").run(1, lambda size: None, written.append)
        return written

    assert "head.safetensors" in run() and format_of(head_for(tmp_path / "out")) == "int8"
    assert_same_head(head_for(tmp_path / "out"), head_for(model))
    (tmp_path / "out/head.safetensors").unlink()
    assert head_for(tmp_path / "out") is None and run() == ["head.safetensors"]


@pytest.fixture
def hub(tmp_path, files, monkeypatch):
    files(tmp_path / "hub", model="M-Q8_0.gguf", Q4_0="mtp-M-Q4_0.gguf", Q8_0="mtp-M-Q8_0.gguf")
    return FakeHub(tmp_path / "hub", tmp_path / "cache").install(monkeypatch.setattr)


def cached(hub):
    return sorted(path.name for path in hub.cache.glob("*"))


def test_a_head_comes_with_its_model_from_the_hub_and_a_plan_reads_only_its_header(hub):
    settings = Settings(model="owner/name:Q8_0", device="cpu")
    with outline_of(settings) as outline:
        head = head_for(outline.folder, remote=head_on_hub(settings, outline.folder))
    assert format_of(head) == "q8_0" and not cached(hub)
    model = find_servable_model(settings)
    hub.online = False
    assert cached(hub) == ["M-Q8_0.gguf", "mtp-M-Q8_0.gguf"] and find_servable_model(settings) == model
    assert format_of(head_for(model)) == "q8_0"


def test_no_head_is_downloaded_unwanted(hub):
    find_servable_model(Settings(model="owner/name", device="cpu", speculative_algorithm="NGRAM"))
    assert cached(hub) == ["M-Q8_0.gguf"]


def test_no_head_is_downloaded_for_a_family_that_has_none(hub, tmp_path):
    convert(write_original(tmp_path / "olmoe", "olmoe"), "Q8_0").write(tmp_path / "hub/M-Q8_0.gguf")
    find_servable_model(Settings(model="owner/name", device="cpu"))
    assert cached(hub) == ["M-Q8_0.gguf"]


def test_a_hub_name_gives_only_the_head_which_is_then_not_taken_for_the_model(hub, tmp_path, files, caplog):
    model = files(tmp_path / "own", model="M.gguf")
    settings = Settings(model=str(model), device="cpu", speculative_draft_model_path="owner/name:Q8_0")
    hub.online = False
    assert find_servable_model(settings) == model and "no MTP head is downloaded" in caplog.text
    hub.online = True
    find_servable_model(settings)
    assert cached(hub) == ["mtp-M-Q8_0.gguf"] and format_of(head_for(model, "owner/name:Q8_0")) == "q8_0"
    assert find_model("owner/name:Q8_0", "auto").name == "M-Q8_0.gguf"


def test_of_a_whole_model_on_the_hub_only_the_heads_shards_are_fetched(tmp_path, files, originals, monkeypatch):
    whole, model = shutil.copytree(originals(QWEN), tmp_path / "hub"), files(tmp_path / "own", model="M.gguf")
    weights = read_weights(whole)
    (whole / "model.safetensors").unlink()
    files_of = {name: "head.safetensors" if name.startswith("mtp.") else "rest.safetensors" for name in weights}
    for file in set(files_of.values()):
        save_file({name: it for name, it in weights.items() if files_of[name] == file}, whole / file)
    (whole / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files_of}))
    hub = FakeHub(whole, tmp_path / "cache").install(monkeypatch.setattr)
    settings = Settings(model=str(model), device="cpu", speculative_draft_model_path="owner/name")
    assert format_of(head_for(model, "owner/name", head_on_hub(settings, model))) == "bf16"
    assert cached(hub) == ["model.safetensors.index.json"]
    find_servable_model(settings)
    assert cached(hub) == ["head.safetensors", "model.safetensors.index.json"]
    assert_same_head(head_for(model, "owner/name"), head_for(originals(QWEN)))
