"""An adapter that cannot be served as it was trained is refused, with the cause."""

import json
import os
import shutil

import pytest
import torch

from kt_service.checkpoint.adapter.stored import open_adapter
from kt_service.checkpoint.weights import open_checkpoint
from kt_service.common.errors import RequestError
from tests.support import adapter_layouts
from tests.support.adapters import PREFIX, pair_tensors, random_lora, write_adapter, write_tensors
from tests.support.checkpoints import change_config, read_weights, write_random_checkpoint

CONFIG, WEIGHTS, SECOND = "adapter_config.json", "adapter_model.safetensors", "fused_expert_lora.safetensors"
QUERY, EXPERTS = "model.layers.1.self_attn.q_proj", "model.layers.1.mlp.experts"
QUERY_A, DOWN_B = f"{PREFIX}{QUERY}.lora_A.weight", f"{PREFIX}{EXPERTS}.3.down_proj.lora_B.weight"
HEAD = f"{PREFIX}lm_head.base_layer.weight"


@pytest.fixture(scope="module")
def lora(original):
    return random_lora(original, rank=2, targets=r"1\.self_attn\.q_proj|1\.experts\.|lm_head")


@pytest.fixture
def folder(lora, tmp_path):
    return lora.save(tmp_path / "an adaptér")


@pytest.fixture(scope="module")
def load(original):
    checkpoint = open_checkpoint(original, "auto")

    def read_all(folder):
        adapter = open_adapter(folder, checkpoint)
        return [adapter.read_dense(name) for name in adapter.dense], adapter.read_experts(1)

    return read_all


@pytest.fixture(scope="module")
def refusal(load):
    def message(folder):
        with pytest.raises(RequestError) as caught:
            load(folder)
        assert caught.value.field == "lora_path" and caught.value.problem.isprintable()
        assert len(caught.value.problem) < 2100
        return caught.value.problem

    return message


def changed(lora, folder, changes, **options):
    """Leaves out the tensors that are None."""
    tensors = lora.dense_tensors() | lora.expert_tensors() | changes
    return write_adapter(folder, lora.options | options, {name: t for name, t in tensors.items() if t is not None})


def ones(module, rows, depth):
    return pair_tensors(module, torch.ones(2, depth), torch.ones(rows, 2))


@pytest.mark.parametrize(
    ("option", "value"),
    [
        *[("peft_type", "ADALORA"), ("task_type", "SEQ_CLS"), ("use_dora", True), ("lora_bias", True)],
        *[("init_lora_weights", name) for name in ("pissa", "pissa_niter_4", "OLoRA", "corda", "loftq", "lora_ga")],
        *[("alora_invocation_tokens", [1]), ("use_qalora", True), ("layer_replication", [[0, 2]])],
        *[
            ("trainable_token_indices", [3]),
            ("arrow_config", {"top_k": 2}),
            ("kasa_config", {}),
            ("not_yet_invented", 1),
        ],
        *[("r", value) for value in (None, 0, 2.5, "2", True, 10**400)],
        *[("lora_alpha", value) for value in (None, "3", float("nan"), 1e300, 10**400)],
        *[("use_rslora", "false"), ("rank_pattern", ["q_proj"]), ("rank_pattern", {"q_proj": 0})],
        *[("alpha_pattern", {"q_proj": None}), ("alpha_pattern", {"(": 1}), ("target_parameters", "down_proj")],
        *[("rank_pattern", {"a{99999999999999999999}": 2}), ("rank_pattern", {"(" * 5000 + ")" * 5000: 2})],
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_option_is_refused_by_name(folder, refusal, option, value):
    assert f"{CONFIG}: {option} " in refusal(change_config(folder, CONFIG, **{option: value}))


def test_every_option_of_peft_is_accepted_at_its_default(folder, load):
    from peft import LoraConfig

    LoraConfig(r=2, lora_alpha=3, lora_dropout=0.1, target_modules="all-linear", bias="lora_only").save_pretrained(
        folder
    )
    assert load(folder)[0][0].scale == 1.5


def test_a_trainers_notes_need_no_new_training(folder, load, refusal):
    assert load(change_config(folder, CONFIG, unsloth_training_method="qlora", unsloth_load_in_4bit=True))[0]
    assert "remove it from the config" in refusal(change_config(folder, CONFIG, trained_by="me"))
    assert "train without it" in refusal(change_config(folder, CONFIG, trained_by=None, use_dora=True))


def test_a_pattern_that_never_finishes(folder, refusal, monkeypatch):
    monkeypatch.setattr("kt_service.checkpoint.adapter.options.MATCH_SECONDS", 1)
    assert "alpha_pattern takes over 1 s" in refusal(change_config(folder, CONFIG, alpha_pattern={"((.*)*)*!": 1}))


def test_a_config_as_an_editor_saves_it(folder, load, monkeypatch):
    text = json.dumps({"peft_type": "lora", "r": 2, "lora_alpha": 5.0, "rank_pattern": None}, indent=1)
    (folder / CONFIG).write_text(text, encoding="utf-8-sig", newline="\r\n")
    monkeypatch.setenv("HOME", str(folder.parent))
    assert load(f"~/{folder.name}")[0][0].scale == 2.5


@pytest.mark.parametrize(
    "tensors",
    [
        ones("model.layers.3.self_attn.q_proj", 384, 192),
        ones("model.layers.01.self_attn.k_proj", 128, 192),
        ones("model.language_model.layers.1.self_attn.k_proj", 128, 192),
        ones("other.model.layers.1.self_attn.k_proj", 128, 192),
        ones("model.layers.1.cross.self_attn.k_proj", 128, 192),
        ones("model.layers.1.mlp.shared_experts.up_proj", 320, 192),
        ones("model.layers.1.mlp.up_proj", 320, 192),
        ones("model.layers.1.input_layernorm", 192, 192),
        ones(f"{EXPERTS}.7.up_proj", 320, 192),
        ones(f"{EXPERTS}.{{}}.up_proj", 320, 192),
        {f"{QUERY}.lora_magnitude_vector": torch.ones(384)},
        {f"{QUERY}.lora_B.bias": torch.ones(384)},
        {f"{QUERY}.lora_embedding_A": torch.ones(2, 192)},
        {"model.layers.1.mlp.gate.weight": torch.ones(7, 192)},
        {"model.layers.1.mlp.lora_experts.0.le_gate.weight": torch.ones(8, 192)},
    ],
    ids=lambda tensors: next(iter(tensors)).removeprefix(PREFIX),
)
def test_a_tensor_without_a_place_is_named(lora, tmp_path, refusal, tensors):
    message = refusal(changed(lora, tmp_path, tensors))
    assert all(name in message for name in tensors)


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        ({QUERY_A: None}, {}, "q_proj.lora_B.weight in .* lacks the other factor"),
        ({QUERY_A: torch.ones(192, 2)}, {}, r"has shape \[192, 2\] where \[2, 192\] is expected"),
        ({DOWN_B: torch.ones(0)}, {}, r"3.down_proj.lora_B.weight in .* has shape \[0\] where \[192, 2\]"),
        ({}, {"r": 4}, "is expected at rank 4"),
        ({QUERY_A: torch.ones(2, 192, dtype=torch.int8)}, {}, "is I8, which is not supported"),
        ({QUERY_A: torch.ones(2, 192).index_fill(1, torch.tensor(9), torch.nan)}, {}, "q_proj.lora_A.* a NaN"),
        ({DOWN_B: torch.full((192, 2), -torch.inf).bfloat16()}, {}, "3.down_proj.lora_B.* infinite"),
        ({DOWN_B: torch.full((192, 2), 3.4e38)}, {}, "3.down_proj.lora_B.* infinite"),
        ({f"{QUERY}.lora_A.weight": torch.ones(2, 192)}, {}, "are for the same matrix"),
        (ones("model.unembed_tokens", 260, 192), {}, "are for the same matrix"),
        (ones(f"{EXPERTS}.3.w2", 192, 320), {}, "are for the same matrix"),
        (pair_tensors(f"{EXPERTS}.w2", torch.ones(7, 2, 320), torch.ones(1, 192, 2)), {}, "are for the same matrix"),
        (
            pair_tensors(EXPERTS, torch.ones(14, 192), torch.ones(640, 14)),
            {"target_parameters": ["gate_up_proj"]},
            "same matrix",
        ),
        (ones("model.layers.0.mlp.experts", 1, 1), {}, "target_parameters must say which"),
        (ones("model.layers.0.mlp.experts.base_layer", 1, 1), {"target_parameters": ["down_proj"]}, "a pair for each"),
        ({f"{PREFIX}model.norm.weight": torch.ones(192)}, {"modules_to_save": ["norm"]}, "modules_to_save = .* is not"),
        ({f"{PREFIX}{QUERY}.base_layer.bias": torch.ones(384)}, {"bias": "all"}, 'bias = "all" is not supported'),
        ({HEAD: torch.ones(261, 192)}, {}, "if the training added tokens"),
        (
            {f"{PREFIX}lm_head.weight": torch.ones(260, 192)},
            {"modules_to_save": ["lm_head"]},
            "differs.*modules_to_save",
        ),
        ({"\n\x1b[2J" + "x" * 10**5: torch.ones(1)}, {}, r"holds \\n\\x1b\[2Jxxx"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_tensor(lora, tmp_path, load, changes, options, cause):
    with pytest.raises(RequestError, match=cause):
        load(changed(lora, tmp_path, changes, **options))


def test_a_saved_head_in_which_one_token_was_trained(lora, tmp_path, refusal):
    head = read_weights(lora.model)["lm_head.weight"].float()
    head[257] *= 1.01
    assert "differs from the model's own weights, first at token 257" in refusal(changed(lora, tmp_path, {HEAD: head}))


def test_an_adapter_of_another_model(tmp_path, refusal):
    other = random_lora(write_random_checkpoint(tmp_path, "qwen3_moe")).save(tmp_path / "a")
    message = refusal(change_config(other, CONFIG, base_model_name_or_path="Qwen/Other"))
    assert "trained on this model (its config names Qwen/Other)" in message


def test_unsloths_fused_experts_must_say_their_order(original, tmp_path, refusal):
    folder = adapter_layouts.unsloth_grouped(random_lora(original, rank=2), tmp_path)
    assert 'add "lora_B_layout"' in refusal(change_config(folder, CONFIG, lora_B_layout=None))
    assert "lora_B_layout must be" in refusal(change_config(folder, CONFIG, lora_B_layout="grouped"))


def header(text):
    return len(text).to_bytes(8, "little") + text


@pytest.mark.parametrize("file", [CONFIG, WEIGHTS])
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path, data: None, "has no adapter_config.json|lacks adapter_model.safetensors"),
        (lambda path, data: path.write_bytes(b""), "not valid JSON|truncated"),
        (lambda path, data: path.write_bytes(data[:-1]), "not valid JSON|truncated: it has"),
        (lambda path, data: path.write_bytes(b"[" * 10**5), "not valid JSON|not a safetensors file"),
        (lambda path, data: path.write_bytes(header(b"[" * 10**5)), "not valid JSON|not a safetensors file"),
        (lambda path, data: path.write_bytes(header(b"{}")), "not valid JSON|holds no LoRA tensors"),
        (lambda path, data: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda path, data: (path.touch(), os.truncate(path, 1 << 36)), "too large|not a safetensors file"),
        (lambda path, data: os.mkfifo(path), "not a regular file"),
        (lambda path, data: path.mkdir(), "not a regular file"),
        (lambda path, data: path.symlink_to("/dev/zero"), "not a regular file"),
        (lambda path, data: path.symlink_to("../blobs/0"), "is a link to ../blobs/0"),
        (lambda path, data: path.symlink_to(path), "is a link to"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_odd_file(folder, load, file, make, cause):
    data = (folder / file).read_bytes()
    (folder / file).unlink()
    make(folder / file, data)
    with pytest.raises(RequestError, match=cause):
        load(folder)


def test_an_odd_path(folder, refusal):
    assert "there is no folder owner/name" in refusal("owner/name")
    assert "is not a folder" in refusal(folder / WEIGHTS)
    assert "not a valid path" in refusal("a\0b") and "not a valid path" in refusal("\ud800")
    assert "name too long" in refusal("x" * 10**5)
    for step in (500, 1000):
        shutil.copytree(folder, folder.parent / "run" / f"checkpoint-{step}")
    assert refusal(folder.parent / "run").endswith("checkpoint-1000")


def test_ktransformers_files_are_never_half_read(lora, tmp_path, refusal):
    folder = adapter_layouts.ktransformers(lora, tmp_path)
    (folder / "kt_full_experts.index.json").touch()
    assert "fully trained experts" in refusal(folder)
    (folder / "kt_full_experts.index.json").rename(folder / "kt_adapter_manifest.json")
    write_tensors(folder / SECOND, {"layers.1.experts.gate_lora_c": torch.ones(1)})
    assert "holds layers.1.experts.gate_lora_c" in refusal(folder)
    (folder / SECOND).rename(folder / "elsewhere")
    assert f"lacks {SECOND}" in refusal(folder)
    (folder / "elsewhere").rename(folder / SECOND)
    (folder / WEIGHTS).rename(folder / "adapter_model.bin")
    assert "is a pickle" in refusal(folder)


def test_a_file_that_is_saved_over_while_it_is_read(original, folder):
    adapter = open_adapter(folder, open_checkpoint(original, "auto"))
    shutil.copy(folder / WEIGHTS, folder / "next").replace(folder / WEIGHTS)
    for read in (lambda: adapter.read_dense(QUERY), lambda: adapter.read_experts(1)):
        with pytest.raises(RequestError, match="changed while it was being read"):
            read()
    (folder / WEIGHTS).unlink()
    with pytest.raises(RequestError, match="cannot read"):
        adapter.read_dense(QUERY)
