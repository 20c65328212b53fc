"""A model folder's tokenizer and chat template."""

import copy
import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from transformers import PreTrainedTokenizerBase, TokenizersBackend

from kt_service.checkpoint.config import read_json
from kt_service.errors import RequestError
from kt_service.text import checks, deepseek_v4
from kt_service.text.tokenizer_files import open_tokenizer

UNSHIPPED_TEMPLATES = {"deepseek_v4": deepseek_v4.chat_template}  # by model type
# These would steer transformers, not the template; one of them would replace the template.
NOT_VARIABLES = {
    "messages",
    "conversations",
    *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters,
}
NOT_VARIABLES -= {"tools", "documents", "add_generation_prompt", "continue_final_message"}
LONGEST_QUOTED_REFUSAL = 300


class Tokenizer(ABC):
    """Safe to share between threads."""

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
    def decode(self, token_ids: Sequence[int]) -> str: ...

    @abstractmethod
    def _knows(self, token_id: int) -> bool: ...

    def is_silent(self, token_id: int, skip_special_tokens: bool) -> bool:
        """Whether a token adds no text. A model's vocabulary is often padded beyond its tokenizer's."""
        return (skip_special_tokens and token_id in self.special_ids) or not self._knows(token_id)

    def piece(self, token_id: int) -> str | None:
        """A token as the vocabulary spells it."""
        return self._wrapper.convert_ids_to_tokens(token_id) if self._knows(token_id) else None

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
            return str(
                self._wrapper.apply_chat_template(messages, chat_template=self._template, tokenize=False, **variables)
            )
        except Exception as error:  # a template is a program, and refuses a conversation in any way it likes
            reason = str(error)[:LONGEST_QUOTED_REFUSAL]
            raise RequestError("messages", f"the model's chat template refused them: {reason}") from error


def template_variables(given: Any) -> dict[str, Any]:
    """Templates have two names for the switch of reasoning; either sets both."""
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise checks.wrong("chat_template_kwargs", "an object", given)
    if reserved := sorted(NOT_VARIABLES & given.keys()):
        raise RequestError("chat_template_kwargs", f"{reserved[0]} is not a variable of a template; leave it out")
    switch = given.get("enable_thinking", given.get("thinking"))
    if not isinstance(switch, bool | None):  # to a template, the string "false" is true
        raise checks.wrong("chat_template_kwargs", "an object whose switch of reasoning is true or false", switch)
    return ({} if switch is None else {"enable_thinking": switch, "thinking": switch}) | dict(given)


class NativeTokenizer(Tokenizer):
    """On the tokenizers library."""

    def __init__(self, wrapper: TokenizersBackend) -> None:
        super().__init__(wrapper)
        self._backend = wrapper.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Only the batch calls release the GIL.
        return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def decode(self, token_ids: Sequence[int]) -> str:
        return self._backend.decode(token_ids, skip_special_tokens=False)

    def _knows(self, token_id: int) -> bool:
        return self._backend.id_to_token(token_id) is not None


class CodeTokenizer(Tokenizer):
    """A Python class that came with the model. Kimi's leaves its fast path when given any option, so we avoid them."""

    def __init__(self, wrapper: Any) -> None:
        super().__init__(wrapper)
        wrapper.clean_up_tokenization_spaces = False
        wrapper.chat_template = wrapper.chat_template or getattr(wrapper, "default_chat_template", None)  # DBRX's
        self._adds_tokens = bool(wrapper.encode(""))
        self._ids = {*wrapper.get_vocab().values(), *wrapper.added_tokens_decoder}

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        if self._adds_tokens and not add_special_tokens:
            return self._wrapper.encode(text, add_special_tokens=False)
        return self._wrapper.encode(text)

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
