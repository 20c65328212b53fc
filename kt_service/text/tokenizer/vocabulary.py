"""The bytes that each token stands for, whatever the kind of tokenizer."""

import re

from kt_service.text.tokenizer.detokenizer import UNFINISHED
from kt_service.text.tokenizer.tokenizer import Tokenizer

FALLBACK_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")  # SentencePiece's name for one byte
# Byte-level BPE writes a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = sorted(set(range(0x100)) - set(_PRINTABLE))
BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE} | {chr(0x100 + n): byte for n, byte in enumerate(_OTHERS)}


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
