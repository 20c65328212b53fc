"""Writes the files of the tokenizer that a GGUF was made from, so that it is then loaded as any other."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from kt_service.checkpoint.gguf.header import Strings
from kt_service.checkpoint.gguf.pre_tokenizers import PRE_TOKENIZERS, SAME_AS
from kt_service.checkpoint.gguf.vocabulary import NORMAL, USER_DEFINED, Vocabulary
from kt_service.common.errors import StartError

Json = dict[str, Any]

TEMPLATE = "tokenizer.chat_template"
ROLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
# The converter takes these for control tokens by their looks. Their makers let them show in a reply.
VISIBLE = re.compile(r"</?think>|<｜tool▁\S+｜>|<\|tool_call\w*_(begin|end)\|>|<\|(fim_\w+|repo_name|file_sep)\|>")
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
SPACE = "▁"  # as SentencePiece writes it


class UnknownTokenizerError(StartError):
    """The model is fine, and runs with a tokenizer from elsewhere."""


def tokenizer_files(vocabulary: Vocabulary) -> dict[str, bytes]:
    """There are none for a file without a tokenizer."""
    if not vocabulary.tokens:
        return {}
    files = {"tokenizer.json": _pipeline(vocabulary), "tokenizer_config.json": _settings(vocabulary)}
    return {name: json.dumps(content, ensure_ascii=False).encode() for name, content in files.items()}


def _pipeline(vocabulary: Vocabulary) -> Json:
    if vocabulary.model not in ("gpt2", "llama", "gemma4"):
        raise _unknown(vocabulary, f"a tokenizer of the kind {vocabulary.model!r}")
    pieces = _pieces(vocabulary)
    steps = (_byte_level if vocabulary.model == "gpt2" else _sentencepiece)(vocabulary, pieces)
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": i, "content": text, "special": vocabulary.kinds[i] != USER_DEFINED and not VISIBLE.fullmatch(text)}
        for text, i in vocabulary.added.items()
    ]
    return {"version": "1.0", "added_tokens": [token | flags for token in added]} | steps


def _pieces(vocabulary: Vocabulary) -> dict[str, int]:
    """The BPE model's own tokens. As in the originals, the added ones at the end stay out, so that no word is one."""
    pieces = {text: i for i, text in enumerate(vocabulary.tokens) if i not in vocabulary.padding}
    if len(pieces) == max(pieces.values(), default=0) + 1:  # across a gap, the library would number them wrongly
        while pieces and next(reversed(pieces)) in vocabulary.added:
            pieces.popitem()
    return pieces


def _byte_level(vocabulary: Vocabulary, pieces: dict[str, int]) -> Json:
    if (name := vocabulary.get("pre", str)) not in PRE_TOKENIZERS:
        raise _unknown(vocabulary, f"the pre-tokenizer {name!r}" if name else "a tokenizer without tokenizer.ggml.pre")
    rule = PRE_TOKENIZERS[SAME_AS.get((str(vocabulary.metadata.get("general.architecture")), name), name)]
    split = {"type": "Split", "behavior": "Isolated", "invert": False}
    splits = [split | {"pattern": {"Regex": pattern}} for pattern in rule.patterns]
    merges: list[Any] = list(vocabulary.get("merges", Strings, ()))
    if not merges and name == "kimi-k2":  # tiktoken has none: the token with the lowest id is made first
        merges = _merges(pieces, range(len(vocabulary.tokens), 0, -1))
    return {
        "normalizer": {"type": "NFC"} if vocabulary.get("normalizer.nfc", bool, rule.nfc) else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, BYTE_LEVEL]},
        "model": {"type": "BPE", "vocab": pieces, "merges": merges, "ignore_merges": rule.whole_words},
        "post_processor": _frame(vocabulary, rule.adds_bos),
        "decoder": BYTE_LEVEL,
    }


def _sentencepiece(vocabulary: Vocabulary, pieces: dict[str, int]) -> Json:
    if vocabulary.model == "gemma4":  # its scores are all alike
        merges: list[Any] = list(vocabulary.get("merges", Strings, ()))
        if not merges:
            raise vocabulary.damage("its tokenizer has no merges")
    else:
        words = {text: i for text, i in pieces.items() if vocabulary.kinds[i] == NORMAL}
        merges = _merges(words, vocabulary.of_each_token("scores", 0.0))
    unknown = vocabulary.id_of("unknown")
    model: Json = {"type": "BPE", "vocab": pieces, "merges": merges, "byte_fallback": True, "fuse_unk": True}
    model["unk_token"] = None if unknown is None else vocabulary.tokens[unknown]
    steps: Json = {"model": model, "post_processor": _frame(vocabulary, adds_bos=True)}
    scheme = _prepend_scheme(vocabulary)
    if scheme is None:
        prepend = {"type": "Prepend", "prepend": SPACE}
        steps["normalizer"] = {"type": "Sequence", "normalizers": [prepend, _replace(" ", SPACE)]}
    else:
        steps["pre_tokenizer"] = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": False}
    strip = [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * (scheme != "never")
    decoders = [_replace(SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}, *strip]
    return steps | {"decoder": {"type": "Sequence", "decoders": decoders}}


def _prepend_scheme(vocabulary: Vocabulary) -> str | None:
    """None is SentencePiece's own way, with a space before the text and after each added token."""
    if scheme := vocabulary.get("metaspace.prepend_scheme", str):
        return str(scheme)
    if not vocabulary.get("add_space_prefix", bool, vocabulary.model != "gemma4"):
        return "never"
    # Mistral's later templates write those spaces themselves.
    writes_spaces = "[INST]" in vocabulary.added or re.search(r"['\"] \[INST\]", str(vocabulary.metadata.get(TEMPLATE)))
    return "first" if writes_spaces else None


def _merges(pieces: Mapping[str, int], scores: Sequence[float]) -> list[tuple[str, str]]:
    """Every way to join two pieces into a third, those with the best result first."""
    found = [
        (-scores[i], i, pieces[text[:cut]], text[:cut], text[cut:])
        for text, i in pieces.items()
        for cut in range(1, len(text))
        if text[:cut] in pieces and text[cut:] in pieces
    ]
    return [(left, right) for *_, left, right in sorted(found)]


def _frame(vocabulary: Vocabulary, adds_bos: bool) -> Json | None:
    """Puts the tokens that the file asks for around a plain prompt."""
    roles = [
        role for role, usual in (("bos", adds_bos), ("eos", False)) if vocabulary.get(f"add_{role}_token", bool, usual)
    ]
    ids = {role: token_id for role in roles if (token_id := vocabulary.id_of(role)) is not None}
    if not ids:
        return None
    before, after = ([{"SpecialToken": {"id": role, "type_id": 0}}] * (role in ids) for role in ("bos", "eos"))
    first, second = ([*before, {"Sequence": {"id": name, "type_id": 0}}, *after] for name in "AB")
    tokens = {role: {"id": role, "ids": [i], "tokens": [vocabulary.tokens[i]]} for role, i in ids.items()}
    return {"type": "TemplateProcessing", "single": first, "pair": first + second, "special_tokens": tokens}


def _settings(vocabulary: Vocabulary) -> Json:
    settings: Json = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    for role, key in ROLES.items():
        # Naming a plain token would make it special. Qwen's files name a comma as BOS, which is llama.cpp's default.
        is_added = (token_id := vocabulary.id_of(role)) in vocabulary.added.values()
        if token_id is not None and is_added and (role in ("bos", "eos") or vocabulary.kinds[token_id] != USER_DEFINED):
            settings[key] = vocabulary.tokens[token_id]
    templates = [
        {"name": key.removeprefix(TEMPLATE).removeprefix(".") or "default", "template": source}
        for key, source in vocabulary.metadata.items()
        if f"{key}.".startswith(f"{TEMPLATE}.") and isinstance(source, str)
    ]
    if templates:
        settings["chat_template"] = templates if len(templates) > 1 else templates[0]["template"]
    return settings


def _replace(old: str, new: str) -> Json:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _unknown(vocabulary: Vocabulary, what: str) -> StartError:
    return UnknownTokenizerError(
        f"{vocabulary.name} has {what}, which is not supported; "
        "give --tokenizer-path the folder or the hub name of the model that the file was made from"
    )
