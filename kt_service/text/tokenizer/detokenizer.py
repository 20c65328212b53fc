"""Turns tokens into text or bytes one at a time, in constant time each, whatever the kind of tokenizer."""

import re
from collections.abc import Sequence
from itertools import accumulate

from transformers.convert_slow_tokenizer import bytes_to_unicode

from kt_service.text.tokenizer.tokenizer import Tokenizer

UNFINISHED = "\ufffd"  # how the bytes of an incomplete character decode
CHARACTER_TOKENS = 4  # a character has at most four bytes
LONGEST_WINDOW = 32
FALLBACK_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")  # SentencePiece's name for one byte
BYTE_OF_LETTER = {letter: byte for byte, letter in bytes_to_unicode().items()}  # how byte-level BPE writes bytes


class Detokenizer:
    """Decodes a short window of recent tokens, because a token's text depends on its neighbours.

    A character may span tokens, and SentencePiece drops the space before the first word that it sees.
    """

    _window: list[int]
    _context_length: int  # leading tokens of the window that are there only as neighbours
    _given: int  # characters of the window's text that are already given out

    def __init__(
        self, tokenizer: Tokenizer, prompt_ids: Sequence[int], skip_special_tokens: bool, shown: Sequence[int] = ()
    ) -> None:
        self._tokenizer = tokenizer
        self._skip_special_tokens, self._shown = skip_special_tokens, shown
        # SentencePiece spoils a whole run of bytes if it begins inside a character.
        endings = (list(prompt_ids[-length:]) for length in range(CHARACTER_TOKENS, 0, -1))
        self._restart(next((ending for ending in endings if not tokenizer.decode(ending).endswith(UNFINISHED)), []))

    def add(self, token_id: int) -> str:
        """The characters that this token completes."""
        if self._tokenizer.is_silent(token_id, self._skip_special_tokens and token_id not in self._shown):
            return ""
        self._window.append(token_id)
        text = self._tokenizer.decode(self._window)
        fresh = text[self._given :]
        if not text.endswith(UNFINISHED):
            self._restart(self._window[self._context_length :])
            return fresh
        if len(self._window) > LONGEST_WINDOW:  # of a run of stray bytes, only the last can still become a character
            self._restart(self._window[-CHARACTER_TOKENS:])
            self._given -= 1
            self._context_length = 0
            return fresh[:-1]
        whole = fresh.rstrip(UNFINISHED)
        self._given += len(whole)
        return whole

    def flush(self) -> str:
        """What is left when no more tokens will come."""
        return self._tokenizer.decode(self._window)[self._given :]

    def _restart(self, context: list[int]) -> None:
        self._window = context
        self._context_length = len(context)
        self._given = len(self._tokenizer.decode(context))


def text_and_offsets(
    tokenizer: Tokenizer, token_ids: Sequence[int], skip_special_tokens: bool
) -> tuple[str, list[int]]:
    """A prompt's text, and how many of its characters come before each token."""
    detokenizer = Detokenizer(tokenizer, [], skip_special_tokens)
    pieces = list(map(detokenizer.add, token_ids))
    return "".join(pieces) + detokenizer.flush(), list(accumulate(map(len, pieces), initial=0))[:-1]


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # Some decoders drop the space that begins a text, so each token is decoded behind another.
        self._before = tokenizer.encode("a", add_special_tokens=False)
        self._skipped = len(tokenizer.decode(self._before))

    def bytes_of(self, token_id: int) -> bytes:
        """The bytes are empty for an id that only pads the model's vocabulary."""
        text = self._tokenizer.decode([*self._before, token_id])[self._skipped :]
        if UNFINISHED not in text or token_id in self._tokenizer.added:
            return text.encode()
        piece = self._tokenizer.piece(token_id) or ""
        if fallback := FALLBACK_PIECE.fullmatch(piece):
            return bytes.fromhex(fallback[1])
        if all(letter in BYTE_OF_LETTER for letter in piece):
            return bytes(BYTE_OF_LETTER[letter] for letter in piece)
        return text.encode()

    def for_grammars(self, size: int) -> list[bytes]:
        """Grammars take a special token only by its id. Others, such as <think>, are text too, to be quoted."""
        tokenizer = self._tokenizer
        special = {token_id: b"\xff" + tokenizer.added[token_id].encode() for token_id in tokenizer.special_ids}
        return [special.get(token_id) or self.bytes_of(token_id) for token_id in range(size)]
