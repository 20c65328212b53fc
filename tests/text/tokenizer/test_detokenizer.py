import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models, pre_tokenizers, trainers

from kt_service.text.tokenizer.detokenizer import LONGEST_WINDOW, Detokenizer, Vocabulary, text_and_offsets
from kt_service.text.tokenizer.tokenizer import load_tokenizer
from tests.support.checkpoints import EOS


def loaded(backend, folder):
    backend.save(str(folder / "tokenizer.json"))
    return load_tokenizer(folder)


@pytest.fixture(scope="module")
def straddling(tmp_path_factory):
    """Byte-level BPE, many of whose tokens begin or end inside a character."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.train_from_iterator(
        ["中文字符串😀🙂 naïve 中中中😀é"], trainers.BpeTrainer(vocab_size=48, show_progress=False)
    )
    return loaded(backend, tmp_path_factory.mktemp("straddling"))


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁one": 256, "▁two": 257, "▁": 258}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    backend.decoder = decoders.Sequence(steps)
    return loaded(backend, tmp_path_factory.mktemp("sentencepiece"))


def pieces_of(tokenizer, token_ids, prompt_ids=(), skip_special_tokens=True):
    detokenizer = Detokenizer(tokenizer, prompt_ids, skip_special_tokens)
    return [*map(detokenizer.add, token_ids), detokenizer.flush()]


def test_a_character_comes_out_with_its_last_byte(byte_tokenizer):
    assert pieces_of(byte_tokenizer, "a中😀".encode()) == ["a", "", "", "中", "", "", "", "😀", ""]


@settings(deadline=None)
@given(st.lists(st.sampled_from([0x41, 0x80, 0x9F, 0xBD, 0xBF, 0xE4, 0xEF, 0xF0]), min_size=80, max_size=200))
def test_any_bytes_give_what_decoding_them_at_once_does(byte_tokenizer, token_ids):
    assert "".join(pieces_of(byte_tokenizer, token_ids)) == bytes(token_ids).decode(errors="replace")


@settings(deadline=None)
@given(st.lists(st.tuples(st.integers(0, 55), st.sampled_from([1, 1, 1, 40])), max_size=30))
def test_tokens_that_straddle_characters(straddling, runs):
    token_ids = [token_id for token_id, count in runs for _ in range(count)]
    assert "".join(pieces_of(straddling, token_ids)) == straddling.decode(token_ids)


@pytest.mark.parametrize("strays", range(LONGEST_WINDOW - 4, LONGEST_WINDOW + 2))
def test_a_character_survives_the_trimming_of_the_window(byte_tokenizer, strays):
    assert "".join(pieces_of(byte_tokenizer, b"\x80" * strays + "😀".encode())) == "\ufffd" * strays + "😀"


def test_sentencepiece_keeps_its_spaces_and_fallback_bytes(sentencepiece):
    token_ids = [257, 258, *"中文".encode(), 999, 256]
    assert "".join(pieces_of(sentencepiece, token_ids, prompt_ids=[256])) == " two 中文 one"


def test_sentencepiece_keeps_the_space_after_a_prompt_of_fallback_bytes(sentencepiece):
    assert "".join(pieces_of(sentencepiece, [257], prompt_ids=list("中文".encode()))) == " two"


def test_each_token_has_its_exact_bytes(byte_tokenizer, sentencepiece, straddling):
    every_byte = [bytes([byte]) for byte in range(256)]
    assert list(map(Vocabulary(byte_tokenizer).bytes_of, [*range(256), EOS, 999])) == [*every_byte, b"<|end|>", b""]
    assert list(map(Vocabulary(sentencepiece).bytes_of, range(259))) == [*every_byte, b" one", b" two", b" "]
    token_ids = straddling.encode(text := "中文😀 naïve🙂", add_special_tokens=False)
    assert b"".join(map(Vocabulary(straddling).bytes_of, token_ids)) == text.encode()


def test_offsets_count_the_whole_characters_before_each_token(byte_tokenizer):
    assert text_and_offsets(byte_tokenizer, [*"a中".encode(), EOS, 98], False) == ("a中<|end|>b", [0, 1, 1, 1, 2, 9])


def test_special_tokens_are_skipped_on_request(byte_tokenizer):
    assert "".join(pieces_of(byte_tokenizer, [65, EOS, 66])) == "AB"
    assert "".join(pieces_of(byte_tokenizer, [65, EOS, 66], skip_special_tokens=False)) == "A<|end|>B"


@pytest.mark.parametrize("token_id", [65, 0x80, 0xE4, EOS, 9999])
def test_work_is_linear(byte_tokenizer, monkeypatch, token_id):
    decode, lengths = byte_tokenizer.decode, []
    monkeypatch.setattr(byte_tokenizer, "decode", lambda ids: lengths.append(len(ids)) or decode(ids))
    pieces_of(byte_tokenizer, [token_id] * 1000)
    assert max(lengths) <= LONGEST_WINDOW + 1
