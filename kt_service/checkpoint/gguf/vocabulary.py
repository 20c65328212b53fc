"""A GGUF's tokens, with the roles that its metadata gives them."""

import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from xxhash import xxh3_64

from kt_service.checkpoint.gguf.header import AGAIN, Metadata, Strings
from kt_service.common.errors import StartError

PREFIX = "tokenizer.ggml."
NORMAL, UNKNOWN, CONTROL, USER_DEFINED = 1, 2, 3, 4
PADDING = re.compile(r"\[PAD\d+\]|<dummy\d+>")  # the converter's names for ids that the tokenizer lacks
# A GGUF has room for few of the end tokens in generation_config.json, so the others are known by their text.
ENDS = {
    *("</s>", "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
    *("<|return|>", "<|call|>", "<｜end▁of▁sentence｜>", "[EOS]", "[EOT]", "[e~["),
}
GEMMA_ENDS = ("<turn|>", "<|tool_response>")  # the latter follows its calls
GEMMA_CONTROL = re.compile(r'<(pad|eos|bos|unk|mask|\|[a-z_"]+\|?|[a-z_]+\|)>')


class Vocabulary:
    """It is empty if the file has no tokenizer. `name` is the file's, for messages."""

    def __init__(self, name: Path, metadata: Metadata) -> None:
        self.name, self.metadata = name, metadata
        self.model: str = self.get("model", str, "none")
        self.tokens: Sequence[str] = () if self.model in ("none", "no_vocab") else self.get("tokens", Strings, ())

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        if (value := self.metadata.get(PREFIX + key)) is not None and type(value) is not kind:
            raise self.damage(f"{PREFIX}{key} has the wrong type")
        return default if value is None else value

    def of_each_token(self, key: str, default: float) -> list[Any]:
        if len(values := self.get(key, list, [default] * len(self.tokens))) < len(self.tokens):
            raise self.damage(f"it has {len(self.tokens):,} tokens, and {len(values):,} entries in {PREFIX}{key}")
        return values[: len(self.tokens)]

    @cached_property
    def kinds(self) -> list[int]:
        kinds = self.of_each_token("token_type", NORMAL)
        if self.model != "gemma4":
            return kinds
        # These are all special in the original. The converter gives some another type, so that llama.cpp prints them.
        return [
            CONTROL if GEMMA_CONTROL.fullmatch(text) else kind for text, kind in zip(self.tokens, kinds, strict=True)
        ]

    @cached_property
    def padding(self) -> set[int]:
        return {i for i, kind in enumerate(self.kinds) if kind != NORMAL and PADDING.fullmatch(self.tokens[i])}

    @cached_property
    def added(self) -> dict[str, int]:
        """The tokens that are found in a text before it is cut into words."""
        ids = (i for i, kind in enumerate(self.kinds) if kind in (UNKNOWN, CONTROL, USER_DEFINED))
        return {self.tokens[i]: i for i in ids if i not in self.padding and self.tokens[i]}

    def id_of(self, role: str) -> int | None:
        """As in llama.cpp, an id beyond the vocabulary means none: converters have written -1 without its sign."""
        usual = {"unknown": 0, "bos": 1, "eos": 2}.get(role) if self.model == "llama" else None
        token_id = self.get(f"{role}_token_id", int, usual)
        is_known = token_id is not None and token_id >= 0 and (token_id < len(self.tokens) or not self.tokens)
        return token_id if is_known and token_id not in self.padding else None

    def end_ids(self) -> list[int]:
        texts = set(ENDS)
        if "<|observation|>" in self.added:  # GLM ends its turn by beginning another's
            texts |= {"<|user|>", "<|observation|>"}
        if "<turn|>" in self.added:
            texts |= {"<eos>", *GEMMA_ENDS}
        ids = {*map(self.id_of, ("eos", "eot", "eom")), *map(self.added.get, texts)}
        if "<|return|>" in self.added:  # gpt-oss goes on to its next message
            ids.discard(self.added.get("<|end|>"))
        return sorted(token_id for token_id in ids if token_id is not None)

    def digest(self) -> str:
        """Hashes all that decides the token ids."""
        digest = xxh3_64()
        for key, value in sorted(self.metadata.items()):
            if key.startswith(PREFIX):
                digest.update(key.encode() + (value.data if isinstance(value, Strings) else repr(value).encode()))
        return digest.hexdigest()

    def damage(self, problem: str) -> StartError:
        return StartError(f"{self.name} is damaged: {problem}; {AGAIN}")
