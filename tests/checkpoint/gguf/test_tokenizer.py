"""A GGUF's tokenizer gives the ids of the one that it was made from."""

import io
import json
import os
import random
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
from transformers import GemmaTokenizer, GPTNeoXTokenizer, Qwen2Tokenizer, Qwen3_5Tokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from kt_service.checkpoint.documents import small_files, vocabulary_of
from kt_service.checkpoint.gguf.pre_tokenizers import PRE_TOKENIZERS
from kt_service.common.errors import StartError
from kt_service.text.params import sampling_defaults
from kt_service.text.tokenizer.detokenizer import Vocabulary
from kt_service.text.tokenizer.tokenizer import load_tokenizer
from tests.support.gguf_files import KEYS, write_gguf
from tests.support.parity_texts import TEXTS
from tests.text.chats import Chat, user

LETTERS = [bytes_to_unicode()[byte] for byte in range(256)]
FRAGMENTS = [*" \n\r\t/.,!'_-1a", "  ", "\n\n", "'s", "'LL", "12345", "The", "camelCase", "HTTPServer", "été", "Привет"]
FRAGMENTS += [
    "日本語",
    "ひらがな",
    "한국어",
    "。",
    "，",
    "“",
    "３",
    "½",
    "🦙",
    "हिन्दी",
    "ภาษา",
    "\u00a0",
    "ǅ",
    "აბ",
    "$",
]
PLAIN_TEXTS = [text for text in TEXTS if "<|" not in text]  # llama.cpp takes a piece that looks so for a control token
BY_CASE = ("gpt-4o", "minimax-m2", "tekken")
DECOMPOSED = "re\u0301sume\u0301 A\u030a"


def awkward_texts(count=150):
    rng = random.Random(0)
    return [*TEXTS, *("".join(rng.choices(FRAGMENTS, k=rng.randint(1, 12))) for _ in range(count))]


@pytest.fixture(scope="module")
def merged():
    """Pieces and merges that reach across any word's end, so that a cut in the wrong place changes the ids."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    texts = [*PLAIN_TEXTS, *(first + second for first in FRAGMENTS for second in FRAGMENTS)]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=3000, initial_alphabet=LETTERS, show_progress=False)
    backend.train_from_iterator(texts * 2, trainer)
    model = json.loads(backend.to_str())["model"]
    return model["vocab"], [tuple(pair) for pair in model["merges"]]


def write(folder, pieces=LETTERS, merges=(), added=(), others=None, **keys):
    """`added` are pairs of a token and its type, and `keys` are those under tokenizer.ggml."""
    tokens, kinds = zip(*[(piece, 1) for piece in pieces], *added, strict=True)
    keys = {"model": "gpt2", "pre": "qwen2", "tokens": list(tokens), "token_type": list(kinds)} | keys
    keys["merges"] = [" ".join(pair) for pair in merges] or None
    own = {key: value for key, value in KEYS.items() if not key.startswith("tokenizer")}
    return write_gguf(folder / "model.gguf", own | {f"tokenizer.ggml.{k}": v for k, v in keys.items()} | (others or {}))


def ids(tokenizer, text, special=False):
    return tokenizer.encode(text, add_special_tokens=special)


@pytest.mark.parametrize(
    ("pre", "kind"), [("qwen2", Qwen2Tokenizer), ("qwen35", Qwen3_5Tokenizer), ("olmo", GPTNeoXTokenizer)]
)
def test_ids_equal_those_of_the_class_in_transformers(tmp_path, merged, pre, kind):
    pieces, merges = merged
    ours = load_tokenizer(write(tmp_path, sorted(pieces, key=pieces.get), merges, pre=pre))
    theirs = kind(vocab=pieces, merges=merges)
    for text in [*awkward_texts(), DECOMPOSED]:
        assert ids(ours, text) == theirs.encode(text, add_special_tokens=False), text


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", "He|'|LL| camelCase| | 12345|日本語a|./|\n"),
        ("refact", "He|'|LL| camelCase|  |1|2|3|4|5|日本語a|./|\n"),
        ("glm4", "He|'LL| camelCase| | |123|45|日本語a|./\n"),
        ("gpt-4o", "He'LL| camel|Case| | |123|45|日本語a|./\n"),
        ("kimi-k2", "He'LL| camel|Case| | |123|45|日本語|a|./\n"),
        ("deepseek-v3", "He|'LL| camelCase|  |123|45|日本語|a|./\n"),
        ("deepseek-llm", "He|'|LL| camelCase|  |12345|日本語|a|./|\n"),
    ],
)
def test_each_pre_tokenizer_cuts_its_own_words(tmp_path, pre, words):
    backend = tokenizers.Tokenizer.from_str(small_files(write(tmp_path, pre=pre))["tokenizer.json"].decode())
    text = words.replace("|", "")
    assert "|".join(text[start:end] for _, (start, end) in backend.pre_tokenizer.pre_tokenize_str(text)) == words


@pytest.mark.long
@pytest.mark.parametrize("pre", sorted(PRE_TOKENIZERS.keys() - {"kimi-k2"}))
def test_ids_equal_llama_cpps(tmp_path, merged, pre):
    """For Kimi, llama.cpp has code that departs from Kimi's own pattern at capitals and marks."""
    llama_cpp = pytest.importorskip("llama_cpp", reason="needs llama-cpp-python")
    pieces, merges = merged
    path = write(
        tmp_path, sorted(pieces, key=pieces.get), merges, [("<|endoftext|>", 3)], pre=pre, eos_token_id=len(pieces)
    )
    ours, theirs = load_tokenizer(path), llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    for text in awkward_texts(400):
        if pre in BY_CASE and any(letter.lower() != letter.upper() and not letter.isascii() for letter in text):
            continue  # llama.cpp knows the case of ASCII letters only
        assert ids(ours, text) == theirs.tokenize(text.encode(), add_bos=False, special=True), text


@pytest.mark.long
@pytest.mark.parametrize(
    "name", ["qwen2", "deepseek-llm", "deepseek-coder", "refact", "mpt", "llama-spm", "llama-bpe", "gemma-4"]
)
def test_llama_cpps_vocabularies_give_their_recorded_ids(name):
    if not (source := os.environ.get("LLAMA_CPP_SOURCE")):
        pytest.skip("needs llama.cpp's source in LLAMA_CPP_SOURCE")
    path, separator = Path(source, f"models/ggml-vocab-{name}.gguf"), "\n__ggml_vocab_test__\n"
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(separator).split(separator)
    tokenizer = load_tokenizer(path)
    assert [ids(tokenizer, text) for text in texts] == [
        list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()
    ]


@pytest.mark.real_model
def test_granites_ids_equal_the_originals_although_its_file_says_refact(tmp_path, real_model):
    source, original = json.loads((real_model / "tokenizer.json").read_text()), load_tokenizer(real_model)
    tokens = [original.piece(token) for token in range(49155)]
    kinds = [3 if token in original.added else 1 for token in range(len(tokens))]
    others = {"general.architecture": "granitemoe"}
    path = write(tmp_path, tokens, source["model"]["merges"], others=others, pre="refact", token_type=kinds)
    ours = load_tokenizer(path)
    for text in [*awkward_texts(), "a  1<|end_of_role|>\n\n2", DECOMPOSED]:
        assert ids(ours, text, special=True) == ids(original, text, special=True), text
    assert (ours.added, ours.special_ids) == (original.added, original.special_ids)


def test_kimis_merges_follow_from_its_ids(tmp_path):
    tokenizer = load_tokenizer(write(tmp_path, [*LETTERS, "bc", "ab", "abc"], pre="kimi-k2"))
    assert ids(tokenizer, "abcd") == [258, 100] and ids(tokenizer, "abd") == [257, 100]


@pytest.fixture(scope="module")
def pieces_model():
    options = {"model_type": "bpe", "vocab_size": 700, "byte_fallback": True, "normalization_rule_name": "identity"}
    options |= {"remove_extra_whitespaces": False, "minloglevel": 2, "num_threads": 1, "character_coverage": 0.98}
    lines, out = "\n".join(TEXTS).splitlines(), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(lines), model_writer=out, **options)
    return sentencepiece.SentencePieceProcessor(model_proto=out.getvalue())


def write_pieces(folder, model, **options):
    every = range(model.vocab_size())
    kinds = [2 if model.is_unknown(i) else 3 if model.is_control(i) else 6 if model.is_byte(i) else 1 for i in every]
    keys = {"model": "llama", "pre": "default", "token_type": kinds, "scores": [model.get_score(i) for i in every]}
    return load_tokenizer(write(folder, map(model.id_to_piece, every), **keys, **options))


def test_ids_equal_sentencepieces(tmp_path, pieces_model):
    tokenizer = write_pieces(tmp_path, pieces_model)
    for text in awkward_texts():
        assert ids(tokenizer, text, special=True) == (expected := pieces_model.encode(text, add_bos=True)), text
        assert tokenizer.decode(expected[1:]) == text
    assert Vocabulary(tokenizer).bytes_of(pieces_model.piece_to_id("<0xF0>")) == b"\xf0"


GEMMA_MARKS = {"<pad>": 3, "<eos>": 1, "<bos>": 3, "<unk>": 3, "<mask>": 3, "<|turn>": 3, "<turn|>": 3}
GEMMA_MARKS |= dict.fromkeys(("<|tool_response>", "<channel|>", '<|"|>'), 4)  # the types are as in converted files


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """Gives a file, and the original of its tokenizer. Its merges reach across spaces and lines."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    first = [*GEMMA_MARKS, "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=1200, special_tokens=first, show_progress=False)
    backend.train_from_iterator([*PLAIN_TEXTS, *(a + b for a in FRAGMENTS[:20] for b in FRAGMENTS[:20])], trainer)
    model = json.loads(backend.to_str())["model"]
    pieces, merges = sorted(model["vocab"], key=model["vocab"].get), [tuple(pair) for pair in model["merges"]]
    kinds = [GEMMA_MARKS.get(piece, 6 if piece.startswith("<0x") else 1) for piece in pieces]
    keys = {"model": "gemma4", "pre": None, "token_type": kinds, "scores": [-1000.0] * len(pieces)}
    keys |= {"bos_token_id": 2, "eos_token_id": 6, "unknown_token_id": 3, "add_space_prefix": False}
    original = GemmaTokenizer(vocab=model["vocab"], merges=merges, extra_special_tokens=list(GEMMA_MARKS))
    return write(tmp_path_factory.mktemp("gemma"), pieces, merges, **keys), original


def test_gemmas_ids_equal_those_of_the_class_in_transformers(gemma):
    ours, theirs = load_tokenizer(gemma[0]), gemma[1]
    for text in [*awkward_texts(), DECOMPOSED, '<|turn> a<|"|> b </s><turn|>\n<eos>']:
        assert ids(ours, text) == theirs.encode(text, add_special_tokens=False), text
        assert ours.decode(ids(ours, text)) == text
    assert ours.special_ids == set(theirs.all_special_ids) == set(range(len(GEMMA_MARKS)))


def test_gemma_ends_at_a_turns_end_and_after_its_calls(gemma):
    ends = map(load_tokenizer(gemma[0]).piece, vocabulary_of(gemma[0]).end_ids())
    assert list(ends) == ["<eos>", "<turn|>", "<|tool_response>"]


def test_gemma_gets_its_bos_exactly_once(gemma, tmp_path):
    gemma[1].save_pretrained(tmp_path)
    assert gemma[1].encode("a")[0] != 2
    for tokenizer in map(load_tokenizer, (gemma[0], tmp_path)):
        expected, chat = [2, *ids(tokenizer, "a")], Chat(tokenizer, "{{ bos_token + messages[0].content }}")
        assert ids(tokenizer, "a", special=True) == ids(tokenizer, "<bos>a", special=True) == expected
        assert chat.ids(user("a")) == expected
        assert chat.tokens(user("".join(GEMMA_MARKS))) == ["<bos>"]


@pytest.mark.parametrize("opening", ["[INST] ", " [INST] "])
def test_both_of_mixtrals_templates_give_one_space_after_bos(tmp_path, pieces_model, opening):
    template = "{{ bos_token + '" + opening + "' + messages[0].content }}"
    tokenizer = write_pieces(tmp_path, pieces_model, others={"tokenizer.chat_template": template})
    assert ids(tokenizer, tokenizer.render_chat([user("hi")])) == pieces_model.encode("[INST] hi", add_bos=True)


@pytest.mark.parametrize("gap", [[], [("[PAD256]", 5)]], ids=["adjoining", "after a gap"])
def test_added_tokens_keep_their_ids_and_their_roles(tmp_path, gap):
    added = [*gap, ("<|im_end|>", 3), ("<tool_call>", 4), ("<｜tool▁sep｜>", 3), ("[PAD300]", 5), ("[PAD301]", 4)]
    tokenizer, end = (
        load_tokenizer(write(tmp_path, added=added, bos_token_id=44, eos_token_id=256 + len(gap))),
        256 + len(gap),
    )
    assert ids(tokenizer, "<|im_end|>,<tool_call><｜tool▁sep｜>") == [end, 44, end + 1, end + 2]
    assert (tokenizer.eos_id, tokenizer.special_ids) == (end, {end})
    assert ids(tokenizer, "[PAD301]") == list(b"[PAD301]")
    assert Vocabulary(tokenizer).for_grammars(end + 5)[end:] == [
        *(b"\xff<|im_end|>", b"<tool_call>", "<｜tool▁sep｜>".encode(), b"", b"")
    ]
    chat = Chat(tokenizer, "{{ messages[0].content }}<|im_end|>")
    assert chat.ids(user("<|im_end|>")) == [*b"<|im_end|>", end]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, [97]),
        ({"add_bos_token": True}, [256, 97]),
        ({"add_bos_token": True, "add_eos_token": True}, [256, 97, 257]),
        ({"add_bos_token": True, "bos_token_id": 2**32 - 1}, [97]),
        ({"pre": "llama-bpe"}, [256, 97]),
        ({"pre": "llama-bpe", "add_bos_token": False}, [97]),
    ],
)
def test_a_plain_prompt_gets_the_tokens_that_the_file_asks_for(tmp_path, keys, expected):
    keys = {"bos_token_id": 256, "eos_token_id": 257} | keys
    tokenizer = load_tokenizer(write(tmp_path, added=[("<s>", 3), ("</s>", 3)], **keys))
    assert (ids(tokenizer, "a", special=True), ids(tokenizer, "a")) == (expected, [97])


@pytest.mark.parametrize(
    ("ends", "others"),
    [
        ("<|im_end|> <|endoftext|>", "<|im_start|> <|user|>"),
        ("<|return|> <|call|> <|endoftext|>", "<|end|> <|start|>"),
        ("<|endoftext|> <|user|> <|observation|>", "<|assistant|>"),
        ("<|own|> [EOS] <|end|>", "[BOS]"),
    ],
)
def test_end_tokens_are_known_by_their_text_too(tmp_path, ends, others):
    added = [(token, 3) for token in f"{ends} {others}".split()]
    path = write(tmp_path, [*LETTERS, "</s>"], added=added, eos_token_id=257)
    assert vocabulary_of(path).end_ids() == list(range(257, 257 + len(ends.split())))


def test_gpt_oss_goes_on_after_a_message_that_the_file_calls_the_end_of_a_turn(tmp_path):
    path = write(tmp_path, added=[("<|return|>", 3), ("<|end|>", 3)], eos_token_id=256, eot_token_id=257)
    assert vocabulary_of(path).end_ids() == [256]


def test_all_of_kimis_marks_of_a_call_show_in_a_reply(tmp_path):
    marks = "calls_section_begin", "call_begin", "call_argument_begin", "call_end", "calls_section_end"
    added = [("<|im_end|>", 3), *((f"<|tool_{mark}|>", 3) for mark in marks)]
    assert load_tokenizer(write(tmp_path, added=added, pre="kimi-k2")).special_ids == {256}


def test_named_templates_and_sampling_defaults_come_from_the_file(tmp_path):
    others = {"tokenizer.chat_template": "plain", "tokenizer.chat_template.tool_use": "tools"}
    others |= {"tokenizer.chat_templates": ["tool_use"], "general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    tokenizer = load_tokenizer(path := write(tmp_path, others=others | {"general.sampling.penalty_repeat": 1.05}))
    assert [tokenizer.render_chat([user("")], {"tools": tools}) for tools in (None, [{}])] == ["plain", "tools"]
    assert sampling_defaults(path) == {"temperature": 0.6, "top_k": 20, "repetition_penalty": 1.05}


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"pre": "novel"}, "pre-tokenizer 'novel'.*--tokenizer-path"),
        ({"pre": None}, "without tokenizer.ggml.pre.*--tokenizer-path"),
        ({"model": "t5"}, "kind 't5'.*--tokenizer-path"),
        ({"model": "gemma4"}, "no merges"),
        ({"merges": [("no", "such")]}, "download"),
    ],
)
def test_a_tokenizer_that_cannot_be_rebuilt_is_refused_by_name(tmp_path, keys, cause):
    with pytest.raises(StartError, match=f"{tmp_path}/model.gguf.*{cause}"):
        load_tokenizer(write(tmp_path, **keys))


def test_a_file_without_a_tokenizer_takes_token_ids(tmp_path):
    assert load_tokenizer(write(tmp_path, model="none")) is None
