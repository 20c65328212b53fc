"""Tells the control tokens that a chat template writes from the same characters in a caller's text.

Before the template runs, a guard goes into each control token that the caller spelled, so that the template does not
take it for markup. Afterwards the prompt is cut at the guards, and the tokenizer finds no control token across a cut.
"""

import re
import secrets
from collections.abc import Collection, Iterable
from itertools import accumulate, groupby, pairwise

# Digits pass unchanged through JSON, repr and changes of case. A caller who knew them could only make them vanish.
GUARD = f"{secrets.randbelow(10**16):016}"
SLICE_CHARACTERS = 1 << 16  # a search holds the GIL
# Qwen3-Coder's template makes a tag of any key of a schema, which it first respells like this.
KEY_AS_TAG = str.maketrans("- ", "__", "$")


class ControlTokens:
    """Safe to share between threads."""

    def __init__(self, tokens: Collection[str]) -> None:
        tokens = sorted(token for token in tokens if len(token) > 1)
        self._longest = max(map(len, tokens), default=0)
        self._whole = re.compile(_any_of(tokens, ""))
        # The first character of a token, or of a token's beginning that ends the text and that other text may complete.
        firsts = (re.escape(first) + "(?=" + _any_of(rests, r"|\s*\Z") + ")" for first, rests in _by_first(tokens))
        self._first = re.compile("|".join(firsts) or "(?!)")
        # What a template may write around a caller's text, such as `</` and `>`.
        self._brackets = {(t[:n], t[-1]) for t in tokens for n in (1, 2) if not t[n - 1].isalnum()}

    def guard(self, text: str) -> Iterable[str]:
        """The text with its guards, slice by slice."""
        solid = text.lstrip()
        head = solid[: self._longest].rstrip()
        if head and any(self._whole.match(before + head + after) for before, after in self._brackets):
            yield text.removesuffix(solid) + GUARD
            text = solid
        for start in range(0, len(text), SLICE_CHARACTERS):
            yield self._first.sub(rf"\g<0>{GUARD}", text[start : start + SLICE_CHARACTERS])

    def guard_key(self, key: str) -> Iterable[str]:
        if (tag := key.translate(KEY_AS_TAG)) != key and self._whole.search(f"<{tag}>"):
            return (GUARD + character for character in key)
        return self.guard(key)

    def cut(self, prompt: str) -> list[str]:
        """The prompt without guards, cut wherever one lay inside a control token. Most prompts stay in one piece."""
        pieces = prompt.split(GUARD)
        text = "".join(pieces)
        cuts = [place for place in accumulate(map(len, pieces[:-1])) if self._is_inside(text, place)]
        return [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]

    def _is_inside(self, text: str, place: int) -> bool:
        firsts = self._first.finditer(text, max(place - self._longest, 0), place + self._longest)
        tokens = (self._whole.match(text, first.start()) for first in firsts)
        return any(token and token.start() < place < token.end() for token in tokens)


def _by_first(words: Iterable[str]) -> Iterable[tuple[str, list[str]]]:
    """Groups sorted words by their first character, and takes it off."""
    return ((first, [word[1:] for word in group]) for first, group in groupby(words, lambda word: word[:1]))


def _any_of(words: list[str], or_else: str) -> str:
    """A pattern for any of the sorted words, as a trie: a vocabulary may reserve a thousand that begin alike."""
    branches = [re.escape(first) + _any_of(rests, or_else) if first else "" for first, rests in _by_first(words)]
    return f"(?:{'|'.join(reversed(branches))}{or_else})" if branches else "(?!)"
