"""Files as Windows editors save them, in folders with spaces and accents, load like clean ones."""

import json
import shutil
import subprocess
import sys
from codecs import BOM_UTF8

import pytest
import torch
from tokenizers import pre_tokenizers

from kt_service import LLM, SamplingParams, load_transformers
from kt_service.checkpoint.release import read_release
from kt_service.text.tokenizer import load_tokenizer
from tests.adapters import write_random_adapter
from tests.checkpoints import CHAT_TEMPLATE, change_config, write_random_checkpoint
from tests.server.serving import Server
from tests.sidecar.running import Experts

AWKWARD = "mes modèles [été] 模型"
HELLO = [{"role": "user", "content": "Hello"}]


def saved_on_windows(folder):
    for path in folder.iterdir():
        if path.suffix in (".json", ".jinja", ".txt"):
            text = path.read_text("utf-8-sig")
            text = json.dumps(json.loads(text), indent=2) + "\n" if path.suffix == ".json" else text
            path.write_bytes(BOM_UTF8 + text.replace("\n", "\r\n").encode())
    return folder


def awkward_copy(folder, name):
    return saved_on_windows(shutil.copytree(folder, folder.parent / AWKWARD / name))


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
def awkward(clean):
    return awkward_copy(clean, "modèle de base")


@pytest.mark.long
def test_a_converted_model_and_its_adapters_answer_like_clean_ones(clean, awkward):
    adapter = write_random_adapter(clean.parent / "adapter", clean)
    with LLM(clean, device="cpu", lora_paths={"a": str(adapter)}) as llm:
        params = SamplingParams(max_tokens=8, temperature=0, logprobs=True, ignore_eos=True)
        base, adapted = (llm.chat(HELLO, params, lora_path=name).logprobs for name in (None, "a"))
    assert base != pytest.approx(adapted, abs=0.01)

    converted, adapter = awkward.parent / "converti à l'avance", awkward_copy(adapter, "mon adaptateur é")
    subprocess.run([sys.executable, "-m", "kt_service.cli.convert", awkward, converted], check=True)
    flags = "--device", "cpu", "--tokenizer-path", awkward, "--kt-weight-path", awkward, "--lora-paths", adapter
    with Server(saved_on_windows(converted), *flags) as server:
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


def test_a_vocabulary_with_merges(tmp_path):
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab", "abc"]
    (folder := tmp_path / AWKWARD).mkdir()
    (folder / "vocab.json").write_text(json.dumps({token: id for id, token in enumerate(tokens)}))
    (folder / "merges.txt").write_text("#version: 0.2\na b\nab c\n")
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "Qwen2Tokenizer"}')
    assert load_tokenizer(saved_on_windows(folder)).encode("abcab", add_special_tokens=False) == [257, 256]


def test_modelopts_config(clean, tmp_path):
    shutil.copy(clean / "config.json", tmp_path)
    (tmp_path / "hf_quant_config.json").write_text("{}")
    change_config(tmp_path, "hf_quant_config.json", quantization={"quant_algo": "NVFP4"})
    assert read_release(saved_on_windows(tmp_path)).expert_format == "nvfp4"
