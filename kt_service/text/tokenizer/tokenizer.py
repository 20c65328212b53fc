"""A model folder's tokenizer and chat template."""

import copy
import inspect
import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import tokenizers
from tokenizers import AddedToken, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerBase, TokenizersBackend

from kt_service.checkpoint.config import read_json, shown
from kt_service.checkpoint.hub import find_tokenizer
from kt_service.common.errors import RequestError, StartError
from kt_service.common.settings import Settings
from kt_service.text.templates import deepseek_v4
from kt_service.text.templates.sources import read_template, repaired
from kt_service.text.tokenizer.files import open_tokenizer
from kt_service.text.validation import wrong

UNSHIPPED_TEMPLATES = {"deepseek_v4": deepseek_v4.chat_template}  # by model type
# These would steer transformers, not the template; one of them would replace the template.
NOT_VARIABLES = {
    "messages",
    "conversations",
    *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters,
}
NOT_VARIABLES -= {"tools", "documents", "add_generation_prompt", "continue_final_message"}
LONGEST_QUOTED_REFUSAL = 300
# It breaks up the control tokens that a caller spells out (see `chat/escaping.py`).
# Digits pass unchanged through JSON, repr and changes of case. A caller who knew them could only make them vanish.
GUARD = f"{secrets.randbelow(10**16):016}"
MARKUP = re.compile(r"[^\w\s]\S*\w\S*")  # such as `<think>`, unlike an added word or run of spaces
BARRED = re.compile(r"<[|｜]\S+[|｜]>")  # no ordinary text is spelled like `<|fim_prefix|>`


class Tokenizer(ABC):
    """Turns text into tokens and back, and renders the chat template. Safe to share between threads."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper
        self._template: str | None = None  # in place of the model's own
        self.special_ids = {token_id for token_id, token in wrapper.added_tokens_decoder.items() if token.special}
        self.eos_id: int | None = wrapper.eos_token_id
        self.added: dict[int, str] = {
            token_id: token.content for token_id, token in wrapper.added_tokens_decoder.items()
        }

    @abstractmethod
    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]: ...

    @abstractmethod
    def encode_pieces(self, pieces: Sequence[str]) -> list[int]:
        """Encodes the joined pieces, except that no control token reaches from one piece into the next."""

    @abstractmethod
    def decode(self, token_ids: Sequence[int]) -> str: ...

    @abstractmethod
    def _knows(self, token_id: int) -> bool: ...

    def is_silent(self, token_id: int, skip_special_tokens: bool) -> bool:
        """Whether a token adds no text. A model's vocabulary is often padded beyond its tokenizer's."""
        return (skip_special_tokens and token_id in self.special_ids) or not self._knows(token_id)

    def piece(self, token_id: int) -> str | None:
        """A token as the vocabulary spells it."""
        return self._wrapper.convert_ids_to_tokens(token_id) if self._knows(token_id) else None

    def control_tokens(self, markup: str) -> set[str]:
        """Many control tokens are not flagged as special. Those count if a template holds them, or `markup` does."""
        markup += self.template_source + str(self._wrapper.chat_template)
        return {
            token
            for token_id, token in self.added.items()
            if (token_id in self.special_ids and token.strip())
            or BARRED.fullmatch(token)
            or (MARKUP.fullmatch(token) and token in markup)
        }

    def with_template(self, source: str) -> Self:
        """The same tokenizer, with another chat template."""
        other = copy.copy(self)
        other._template = source
        return other

    @property
    def template_source(self) -> str:
        template = self._template or self._wrapper.chat_template or ""
        return "".join(template.values()) if isinstance(template, dict) else str(template)

    def render_chat(self, messages: list[dict[str, Any]], variables: Mapping[str, Any] | None = None) -> str:
        if not self.template_source:
            raise RequestError("messages", "this model has no chat template; send a plain prompt instead")
        variables = template_variables({} if variables is None else variables)
        variables.setdefault("add_generation_prompt", not variables.get("continue_final_message"))
        try:
            source = repaired(self._template or self._wrapper.get_chat_template(tools=variables.get("tools")))
            return str(self._wrapper.apply_chat_template(messages, chat_template=source, tokenize=False, **variables))
        except Exception as error:  # a template is a program, and refuses a conversation in any way it likes
            reason = str(error).replace(GUARD, "")[:LONGEST_QUOTED_REFUSAL]
            raise RequestError("messages", f"the model's chat template refused them: {reason}") from error


def template_variables(given: Any) -> dict[str, Any]:
    """Templates have two names for the switch of reasoning; either sets both."""
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise wrong("chat_template_kwargs", "an object", given)
    if reserved := sorted(NOT_VARIABLES & given.keys()):
        raise RequestError("chat_template_kwargs", f"{reserved[0]} is not a variable of a template; leave it out")
    switch = given.get("enable_thinking", given.get("thinking"))
    if not isinstance(switch, bool | None):  # to a template, the string "false" is true
        raise wrong("chat_template_kwargs", "an object whose switch of reasoning is true or false", switch)
    return ({} if switch is None else {"enable_thinking": switch, "thinking": switch}) | dict(given)


class NativeTokenizer(Tokenizer):
    """A tokenizer that runs on the `tokenizers` library."""

    def __init__(self, wrapper: TokenizersBackend) -> None:
        super().__init__(wrapper)
        self._backend = wrapper.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        # Gemma 4 writes nonsense without its BOS, which its tokenizer.json may not add, and worse text after two.
        self._needed_bos: int | None = wrapper.bos_token_id if "<|turn>" in self.added.values() else None

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        if add_special_tokens and (bos := self._needed_bos) is not None:
            ids = self.encode(text, add_special_tokens=False)
            return ids if ids[:1] == [bos] else [bos, *ids]
        # Only the batch calls release the GIL.
        return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def encode_pieces(self, pieces: Sequence[str]) -> list[int]:
        backend = self._guarded_backend if len(pieces) > 1 else self._backend
        return backend.encode_batch_fast([GUARD.join(pieces)], add_special_tokens=False)[0].ids

    def decode(self, token_ids: Sequence[int]) -> str:
        return self._backend.decode(token_ids, skip_special_tokens=False)

    def _knows(self, token_id: int) -> bool:
        return self._backend.id_to_token(token_id) is not None

    @cached_property
    def _guarded_backend(self) -> tokenizers.Tokenizer:
        """It finds control tokens first and drops the guards then, so the text around one is split as any other."""
        backend = tokenizers.Tokenizer(self._backend.model)  # the vocabulary is shared, not copied
        steps = [normalizers.Replace(GUARD, ""), self._backend.normalizer]
        backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        added = [token for _, token in sorted(self._backend.get_added_tokens_decoder().items())]
        control = {t.content for t in added if t.special or MARKUP.fullmatch(t.content) or BARRED.fullmatch(t.content)}
        backend.add_tokens([_found_first(token) if token.content in control else token for token in added])
        # A SentencePiece vocabulary may hold a control token as a piece, which plain text would then reach.
        held = [token for token in control if [piece.value for piece in backend.model.tokenize(token)] == [token]]
        firsts = "|".join(f"{re.escape(token[0])}(?={re.escape(token[1:])})" for token in held if token[1:])
        split = pre_tokenizers.Split(tokenizers.Regex(firsts), "merged_with_previous") if firsts else None
        steps = [self._backend.pre_tokenizer, split]
        backend.pre_tokenizer = pre_tokenizers.Sequence([step for step in steps if step is not None])
        return backend


def _found_first(token: AddedToken) -> AddedToken:
    """Gives the token in a form that is found before the text is normalised."""
    edges = {"single_word": token.single_word, "lstrip": token.lstrip, "rstrip": token.rstrip}
    return AddedToken(token.content, normalized=False, special=token.special, **edges)


class CodeTokenizer(Tokenizer):
    """A Python class that came with the model. Kimi's leaves its fast path when given any option, so we avoid them."""

    def __init__(self, wrapper: Any) -> None:
        super().__init__(wrapper)
        wrapper.clean_up_tokenization_spaces = False
        wrapper.chat_template = wrapper.chat_template or getattr(wrapper, "default_chat_template", None)  # DBRX's
        self._adds_tokens = bool(wrapper.encode(""))
        vocabulary = wrapper.get_vocab()
        self._ids = {*vocabulary.values(), *wrapper.added_tokens_decoder}
        self._reserved = set(filter(BARRED.fullmatch, map(str, vocabulary)))  # Kimi's code finds more than it lists

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        if self._adds_tokens and not add_special_tokens:
            return self._wrapper.encode(text, add_special_tokens=False)
        return self._wrapper.encode(text)

    def encode_pieces(self, pieces: Sequence[str]) -> list[int]:
        return [token_id for piece in pieces for token_id in self.encode(piece, add_special_tokens=False)]

    def control_tokens(self, markup: str) -> set[str]:
        return super().control_tokens(markup) | self._reserved

    def decode(self, token_ids: Sequence[int]) -> str:
        return self._wrapper.decode(list(filter(self._knows, token_ids)))

    def _knows(self, token_id: int) -> bool:
        return token_id in self._ids


def load_tokenizer(folder: Path, trust_remote_code: bool = False) -> Tokenizer | None:
    """None if the folder has no tokenizer: such a model takes and gives token ids only."""
    if (wrapper := open_tokenizer(folder, trust_remote_code)) is None:
        return None
    if not wrapper.chat_template and (config := folder / "config.json").exists():
        write_template = UNSHIPPED_TEMPLATES.get(str(read_json(config).get("model_type")))
        wrapper.chat_template = write_template and write_template(folder)
    return NativeTokenizer(wrapper) if isinstance(wrapper, TokenizersBackend) else CodeTokenizer(wrapper)


def served_tokenizer(settings: Settings, model_folder: Path) -> Tokenizer | None:
    folder = find_tokenizer(settings, model_folder)
    tokenizer, folder = load_tokenizer(folder, settings.trust_remote_code), shown(folder)
    if tokenizer is None and settings.tokenizer_path is not None:
        raise StartError(f"--tokenizer-path: {folder} holds no tokenizer; give the folder with its tokenizer.json")
    if settings.chat_template is None:
        return tokenizer
    if tokenizer is None:
        raise StartError(f"--chat-template needs a tokenizer, and {folder} holds none; give --tokenizer-path too")
    return tokenizer.with_template(read_template(settings.chat_template))
