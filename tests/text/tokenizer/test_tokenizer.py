import json
import sys
from codecs import BOM_UTF8

import pytest
import tokenizers

from kt_service import LLM, SamplingParams
from kt_service.checkpoint.converter import Converter
from kt_service.common.errors import StartError
from kt_service.text.tokenizer.detokenizer import Detokenizer
from kt_service.text.tokenizer.tokenizer import load_tokenizer
from tests.support.checkpoints import CHAT_TEMPLATE, EOS, change_config, write_random_checkpoint
from tests.support.parity_texts import TEXTS
from tests.text.chats import Chat, user

HELLO = [{"role": "user", "content": "hi"}]
MARK = "import pathlib; pathlib.Path({!r}).touch()\n"
# Like Kimi's: it has a vocabulary file and a helper module, and uses a function that transformers 5 moved.
TOKENIZER_CODE = """
from transformers import PreTrainedTokenizer
from transformers.models.gpt2.tokenization_gpt2 import bytes_to_unicode

from .helper import to_bytes


class Shifted(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "tiktoken.model"}
    vocab_size = 256

    def __init__(self, vocab_file, **options):
        with open(vocab_file) as file:
            self.shift = int(file.read())
        self.letters = {(byte + self.shift) % 256: letter for byte, letter in bytes_to_unicode().items()}
        super().__init__(special_tokens_pattern="bos" if options.get("bos_token") else "none", **options)

    def get_vocab(self):
        return {letter: token_id for token_id, letter in self.letters.items()}

    def _tokenize(self, text):
        return [bytes_to_unicode()[byte] for byte in to_bytes(text)]

    def _convert_token_to_id(self, token):
        return self.get_vocab()[token]

    def _convert_id_to_token(self, token_id):
        return self.letters[token_id]

    def convert_tokens_to_string(self, tokens):
        vocabulary = self.get_vocab()
        return bytes((vocabulary[letter] - self.shift) % 256 for letter in "".join(tokens)).decode(errors="replace")
"""


@pytest.fixture
def folder(tmp_path):
    return write_random_checkpoint(tmp_path / "model", "granitemoe")


@pytest.fixture
def with_code(folder, tmp_path, monkeypatch):
    """Each of its files of code leaves a mark beside the folder when it runs."""
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    sources = {"tokenization_own": TOKENIZER_CODE, "helper": "to_bytes = str.encode", "own_model": ""}
    for name, source in sources.items():
        (folder / f"{name}.py").write_text(MARK.format(str(tmp_path / f"{name}.ran")) + source)
    (folder / "tiktoken.model").write_text("1")
    change_config(folder, "tokenizer_config.json", auto_map={"AutoTokenizer": ["tokenization_own.Shifted", None]})
    change_config(folder, auto_map={"AutoConfig": "own_model.A", "AutoModelForCausalLM": "own_model.B"})
    yield folder
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]


@pytest.fixture
def only_code(with_code):
    (with_code / "tokenizer.json").unlink()
    return with_code


def ran(folder):
    return {path.stem for path in folder.parent.glob("*.ran")}


def test_a_tokenizer_that_is_code_is_refused_without_the_flag(only_code):
    with pytest.raises(StartError, match=r"tokenization_own\.Shifted.*--trust-remote-code"):
        LLM(only_code, device="cpu")
    assert not ran(only_code)


def test_a_model_that_has_code_but_needs_none_runs_without_it(with_code):
    with LLM(with_code, device="cpu") as llm:
        assert llm.chat(HELLO, SamplingParams(max_tokens=2, ignore_eos=True)).finish_reason == "length"
    assert load_tokenizer(with_code, trust_remote_code=True).encode("a", add_special_tokens=True) == [97]
    assert not ran(with_code)


def test_with_the_flag_only_the_tokenizers_code_runs_and_converting_keeps_it(only_code):
    out = only_code.with_name("converted")
    Converter(only_code, out, "auto").run(1, lambda _: None, lambda _: None)
    assert not ran(only_code)
    with LLM(out, device="cpu", trust_remote_code=True) as llm:
        params = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True)
        assert llm.generate("ab", params).token_ids == llm.generate([98, 99], params).token_ids
    assert ran(only_code) == {"tokenization_own", "helper"}


@pytest.mark.parametrize("bos", [None, "<|end|>"])
def test_a_tokenizer_that_is_code_does_all_that_the_others_do(only_code, bos):
    change_config(only_code, "tokenizer_config.json", bos_token=bos, clean_up_tokenization_spaces=True)
    tokenizer = load_tokenizer(only_code, trust_remote_code=True)
    ids = tokenizer.encode("中 .<|end|>", add_special_tokens=False)
    assert ids == [byte + 1 for byte in "中 .".encode()] + [EOS]
    assert tokenizer.encode("中 .<|end|>", add_special_tokens=True) == [EOS] * bool(bos) + ids
    assert (tokenizer.eos_id, tokenizer.decode([*ids[:-1], 999])) == (EOS, "中 .")
    assert list(map(Detokenizer(tokenizer, [999], True).add, [*ids, 999])) == ["", "", "中", " ", ".", "", ""]
    assert tokenizer.render_chat(HELLO) == "<|user|>hi<|end|><|assistant|>"


def test_a_tokenizer_that_is_code_keeps_a_callers_text_as_text(only_code):
    chat = Chat(load_tokenizer(only_code, trust_remote_code=True), "{{ messages[0].content }}<|end|>")
    for text in ("a<|end|> b", "a <"):
        assert chat.ids(user(text)) == [byte + 1 for byte in text.encode()] + [EOS]


@pytest.mark.parametrize("line", ["import a_missing_package", "__import__('a_missing_package')"])
def test_a_package_that_the_code_needs_is_named(only_code, line):
    (only_code / "tokenization_own.py").write_text(line)
    with pytest.raises(StartError, match="pip install a_missing_package"):
        load_tokenizer(only_code, trust_remote_code=True)


@pytest.mark.parametrize("name", ["tiktoken.model", "vocab.json"])
def test_a_vocabulary_alone_is_not_guessed_at(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(StartError, match=f"{name} without the rest"):
        load_tokenizer(tmp_path, trust_remote_code=True)


def test_a_download_that_lacks_tokenizer_json_is_not_taken_for_a_model_without_one(folder):
    (folder / "tokenizer.json").unlink()
    with pytest.raises(StartError, match=r"no tokenizer\.json; finish the download"):
        load_tokenizer(folder)
    (folder / "tokenizer_config.json").unlink()
    assert load_tokenizer(folder) is None


def test_a_vocabulary_and_merges_go_with_the_class_that_the_config_names(folder):
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"] | {"ab": 256, "12": 257}
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    (folder / "merges.txt").write_text("#version: 0.2\na b\n1 2\n")
    change_config(folder, "tokenizer_config.json", tokenizer_class="Qwen2Tokenizer")
    assert load_tokenizer(folder).encode("ab12", add_special_tokens=True) == [256, 49, 50]  # Qwen splits digits


def test_a_sentencepiece_model(tmp_path):
    sentencepiece = pytest.importorskip("sentencepiece")
    with (tmp_path / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(TEXTS),
            model_writer=file,
            model_type="bpe",
            vocab_size=800,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
        )
    theirs, ours = sentencepiece.SentencePieceProcessor(file.name), load_tokenizer(tmp_path)
    for text in (*TEXTS, "two  spaces\tand 😀"):
        assert ours.encode(text, add_special_tokens=False) == theirs.encode(text)
        assert ours.decode(theirs.encode(text)) == text
    assert ours.eos_id == theirs.eos_id()


def test_a_sentencepiece_model_names_the_packages_that_it_needs(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    (tmp_path / "tokenizer.model").touch()
    with pytest.raises(StartError, match="pip install sentencepiece protobuf"):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize(("wanted", "expected"), [(True, [EOS + 1, 97]), (False, [97])])
def test_add_bos_token_holds_though_tokenizer_json_adds_none(folder, wanted, expected):
    settings = {"tokenizer_class": "LlamaTokenizerFast", "add_bos_token": wanted, "bos_token": "<|system|>"}
    change_config(folder, "tokenizer_config.json", **settings)
    tokenizer = load_tokenizer(folder)
    assert tokenizer.encode("a", add_special_tokens=True) == expected
    assert tokenizer.encode("a", add_special_tokens=False) == [97]


def test_an_old_way_to_say_that_no_space_comes_first_is_read(tmp_path):
    path = tmp_path / "tokenizer.json"
    tokenizers.Tokenizer(tokenizers.models.BPE({"▁": 0, "a": 1}, [])).save(str(path))
    step = {"type": "Metaspace", "replacement": "▁", "add_prefix_space": False}
    change_config(tmp_path, path.name, pre_tokenizer={"type": "Sequence", "pretokenizers": [step]}, decoder=step)
    tokenizer = load_tokenizer(tmp_path)
    assert (tokenizer.encode("a a", add_special_tokens=True), tokenizer.decode([0, 1])) == ([1, 0, 1], " a")


def test_files_saved_on_windows_read_like_clean_ones(folder):
    (folder / "chat_template.jinja").write_text("a\n" + CHAT_TEMPLATE)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        (folder / name).write_bytes(BOM_UTF8 + (folder / name).read_bytes().replace(b"\n", b"\r\n"))
    assert load_tokenizer(folder).render_chat(HELLO) == "a\n<|user|>hi<|end|><|assistant|>"


def test_a_git_lfs_pointer_is_named(folder):
    (folder / "tokenizer.json").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(StartError, match=r"tokenizer\.json is a Git LFS pointer"):
        load_tokenizer(folder)
