"""Files as Windows editors save them, in folders with spaces and accents, load like clean ones."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from tokenizers import pre_tokenizers

from kt_service import LLM, SamplingParams, StartError, load_transformers
from kt_service.checkpoint.config import read_text
from kt_service.checkpoint.families import read_config
from kt_service.checkpoint.release import read_release
from kt_service.text.tokenizer.files import open_tokenizer
from kt_service.text.tokenizer.tokenizer import load_tokenizer
from tests.server.serving import Server
from tests.sidecar.running import Experts
from tests.support.adapters import write_random_adapter
from tests.support.checkpoints import CHAT_TEMPLATE, change_config, write_random_checkpoint

AWKWARD = "mes modèles [été] 模型"
HELLO = [{"role": "user", "content": "Hello"}]


def saved_on_windows(folder, encoding):
    for path in folder.iterdir():
        if path.suffix in (".json", ".jinja", ".txt"):
            text = read_text(path)
            text = json.dumps(json.loads(text), indent=2) + "\n" if path.suffix == ".json" else text
            path.write_bytes(("\ufeff" + text.replace("\r\n", "\n").replace("\n", "\r\n")).encode(encoding))
    return folder


def awkward_copy(folder, name, encoding):
    return saved_on_windows(shutil.copytree(folder, folder.parent / AWKWARD / encoding / name), encoding)


@pytest.fixture(scope="module", params=["utf-8", "utf-16-le"])
def encoding(request):
    """Those of Notepad's "UTF-8 with BOM", and of `>` in Windows PowerShell."""
    return request.param


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    """With every small file that a model may bring, each saying something that shows."""
    folder = write_random_checkpoint(tmp_path_factory.mktemp("models") / "clean", "qwen3_moe")
    (folder / "chat_template.jinja").write_text("{# é #}\nfirst\nline\n" + CHAT_TEMPLATE + "\n", "utf-8")
    (folder / "generation_config.json").write_text('{"do_sample": false, "eos_token_id": [256, 257]}')
    (folder / "special_tokens_map.json").write_text('{"pad_token": "<|system|>"}')
    (folder / "added_tokens.json").write_text('{"<|end|>": 256}')
    assert (folder / "model.safetensors.index.json").exists()
    return folder


@pytest.fixture(scope="module")
def awkward(clean, encoding):
    return awkward_copy(clean, "modèle de base", encoding)


@pytest.mark.long
def test_a_converted_model_and_its_adapters_answer_like_clean_ones(clean, awkward, encoding):
    adapter = write_random_adapter(clean.parent / f"adapter in {encoding}", clean)
    with LLM(clean, device="cpu", lora_paths={"a": str(adapter)}) as llm:
        params = SamplingParams(max_tokens=8, temperature=0, logprobs=True, ignore_eos=True)
        base, adapted = (llm.chat(HELLO, params, lora_path=name).logprobs for name in (None, "a"))
    assert base != pytest.approx(adapted, abs=0.01)

    converted, adapter = awkward.parent / "converti à l'avance", awkward_copy(adapter, "mon adaptateur é", encoding)
    subprocess.run([sys.executable, "-m", "kt_service.cli.convert", awkward, converted], check=True)
    flags = "--device", "cpu", "--tokenizer-path", awkward, "--kt-weight-path", awkward, "--lora-paths", adapter
    with Server(saved_on_windows(converted, encoding), *flags) as server:
        assert server.ready().post("/load_lora_adapter", {"lora_name": "b", "lora_path": str(adapter)}).is_success
        for model, expected in (("default", base), (adapter.name, adapted), ("b", adapted)):
            options = {"max_tokens": 8, "logprobs": True, "extra_body": {"ignore_eos": True}}
            [choice] = server.openai.chat.completions.create(model=model, messages=HELLO, **options).choices
            assert [token.logprob for token in choice.logprobs.content] == pytest.approx(expected, abs=1e-4)


def test_transformers_reads_them_too(clean, awkward):
    with Experts(awkward) as experts:
        ours, theirs = (load_transformers(folder, experts=experts.ready().address) for folder in (awkward, clean))
        ids = torch.arange(12)[None]
        assert torch.equal(ours(ids).logits, theirs(ids).logits)
    assert ours.generation_config.eos_token_id == [256, 257] and ours.name_or_path == str(awkward)


def test_the_chat_template_gives_the_same_prompt(clean, awkward):
    prompts = {load_tokenizer(folder).render_chat(HELLO) for folder in (clean, awkward)}
    assert prompts == {"first\nline\n<|user|>Hello<|end|><|assistant|>"}


def test_a_vocabulary_with_merges(tmp_path, encoding):
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab", "abc"]
    (folder := tmp_path / AWKWARD).mkdir()
    (folder / "vocab.json").write_text(json.dumps({token: id for id, token in enumerate(tokens)}))
    (folder / "merges.txt").write_text("#version: 0.2\na b\nab c\n")
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "Qwen2Tokenizer"}')
    assert load_tokenizer(saved_on_windows(folder, encoding)).encode("abcab", add_special_tokens=False) == [257, 256]


def test_modelopts_config(clean, tmp_path, encoding):
    shutil.copy(clean / "config.json", tmp_path)
    (tmp_path / "hf_quant_config.json").write_text("{}")
    change_config(tmp_path, "hf_quant_config.json", quantization={"quant_algo": "NVFP4"})
    assert read_release(saved_on_windows(tmp_path, encoding)).expert_format == "nvfp4"


@pytest.mark.parametrize("encoding", ["utf-16-be", "utf-32"])
def test_a_config_in_any_encoding_that_json_has(clean, tmp_path, encoding):
    for name in ("config.json", "generation_config.json"):
        (tmp_path / name).write_text((clean / name).read_text(), encoding)
    assert read_config(tmp_path) == read_config(clean)


def test_a_named_template_is_read_too(clean, tmp_path, encoding):
    folder = shutil.copytree(clean, tmp_path / "model")
    (named := folder / "additional_chat_templates").mkdir()
    (named / "tool_use.jinja").write_text("outils é", "utf-8")
    saved_on_windows(named, encoding)
    assert open_tokenizer(folder, trust_code=False).chat_template["tool_use"] == "outils é"


@pytest.mark.parametrize(
    "name", ["chat_template.jinja", "additional_chat_templates/tool_use.jinja", "tokenizer_config.json"]
)
def test_a_file_that_cannot_be_decoded_is_named(clean, tmp_path, name):
    path = shutil.copytree(clean, tmp_path / "model") / name
    path.parent.mkdir(exist_ok=True)
    path.write_text('{"chat_template": "café"}', "cp1252")
    with pytest.raises(StartError, match=f"{path} .*can't decode.* save it as UTF-8"):
        load_tokenizer(tmp_path / "model")
