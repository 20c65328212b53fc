"""The one check that every request passes before it reaches the runner."""

import uuid
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from random import Random
from typing import Any

from kt_service.errors import RequestError
from kt_service.records import Request, RunnerInfo, SamplingParams
from kt_service.text import checks
from kt_service.text.grammar import constraint_of, lark_rule
from kt_service.text.matchers import Checker
from kt_service.text.messages import read_messages
from kt_service.text.params import checked_params, overflow
from kt_service.text.tokenizer import Tokenizer
from kt_service.text.vocabulary import Vocabulary

PROBE_CHARACTERS = 1 << 18
MOST_COPIES = 128
LONGEST_ADAPTER_NAME = 4096


class Admission:
    """Turns what a user sent, whatever its types, into a request that the runner can take, or raises RequestError.

    Safe to share between threads. Long work on one request leaves the GIL to the others.
    """

    def __init__(self, tokenizer: Tokenizer | None, info: RunnerInfo) -> None:
        self.tokenizer = tokenizer
        self._info = info
        self._checker = Checker(info.vocab_size)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.require_tokenizer("logprobs"))

    def admit(self, prompt: Any, params: SamplingParams, *, adapter: Any = None) -> Request:
        """`prompt` is text or a list of token ids."""
        if isinstance(prompt, str):
            prompt = self.tokenize(prompt)
        elif not checks.is_list(prompt):
            raise checks.wrong("prompt", "text or a list of token ids", prompt)
        return self.admit_ids("prompt", prompt, params, adapter)

    def tokenize(self, prompt: str) -> list[int]:
        """As `admit` would, for a caller whose params depend on the prompt's length."""
        return self._encode("prompt", prompt, add_special_tokens=True) if prompt else []

    def admit_chat(
        self,
        messages: Any,
        params: SamplingParams,
        *,
        adapter: Any = None,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> Request:
        text = self.require_tokenizer("messages").render_chat(read_messages(messages), template_kwargs)
        return self.admit_rendered(text, params, adapter=adapter)

    def admit_rendered(
        self, text: str, params: SamplingParams, *, adapter: Any = None, grammar: str | None = None
    ) -> Request:
        """`text` comes from a chat template. `grammar` is Lark, and must hold the constraint of `params`, if any."""
        prompt_ids = self._encode("messages", text, add_special_tokens=False)
        return self.admit_ids("messages", prompt_ids, params, adapter, grammar)

    def admit_embeds(self, rows: Any, params: SamplingParams, *, adapter: Any = None) -> Request:
        """`rows` has the embedding of each of the prompt's positions."""
        if not checks.is_list(rows):
            raise checks.wrong("input_embeds", f"a list of rows of {self._info.hidden_size} numbers", rows)
        request = self.admit_ids("input_embeds", [0] * len(rows), params, adapter)
        if request.params.prompt_logprobs_from not in (None, len(rows)):
            raise RequestError("prompt_logprobs_from", "needs the prompt's tokens, and embeddings have none; drop it")
        return replace(request, embeds=checks.float32_rows("input_embeds", rows, self._info.hidden_size))

    def copies(self, request: Request, n: Any) -> list[Request]:
        """The request itself and n - 1 others, which draw differently even if it has a seed."""
        params, others = request.params, checks.whole_number("n", n, 1, MOST_COPIES) - 1
        source = Random(f"copies of {params.seed}")
        seeds = [None if params.seed is None else source.getrandbits(63) for _ in range(others)]
        return [request, *(replace(request, id=uuid.uuid4().hex, params=replace(params, seed=seed)) for seed in seeds)]

    def check_grammar(self, field: str, grammar: str) -> None:
        """Raises RequestError unless this Lark compiles."""
        self._checker.check(field, checks.text(field, grammar))

    def require_tokenizer(self, field: str) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError(field, "needs a tokenizer, and the model's folder has none; use token ids")
        return self.tokenizer

    def close(self) -> None:
        self._checker.close()

    def _encode(self, field: str, text: str, *, add_special_tokens: bool) -> list[int]:
        tokenizer = self.require_tokenizer(field)
        checks.text(field, text)
        # Tokenising takes a hundred times the text's size in memory, so a hopeless text is found out slice by slice.
        count = 0
        for end in range(PROBE_CHARACTERS, len(text), PROBE_CHARACTERS):
            count += len(tokenizer.encode(text[end - PROBE_CHARACTERS : end], add_special_tokens=False))
            if count > 2 * self._info.context_length:
                raise self._too_long(field, f"about {count * len(text) // end}")
        return tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def admit_ids(
        self, field: str, prompt_ids: Any, given: SamplingParams, adapter: Any, grammar: str | None = None
    ) -> Request:
        """`field` is where the prompt came from. `grammar` is Lark, and must hold the constraint of `given`, if any."""
        if not isinstance(given, SamplingParams):
            raise checks.wrong("params", "a SamplingParams", given)
        if adapter is not None and len(checks.text("lora_path", adapter)) > LONGEST_ADAPTER_NAME:
            raise checks.wrong("lora_path", "the name of a loaded adapter", adapter)
        if not prompt_ids:
            raise RequestError(field, "is empty; give at least one token")
        only_scores = isinstance(given.max_tokens, int) and given.max_tokens == 0
        if len(prompt_ids) + (not only_scores) > self._info.context_length:
            raise self._too_long(field, str(len(prompt_ids)))
        prompt_ids = checks.token_ids(field, prompt_ids, self._info.vocab_size)
        params = checked_params(given, len(prompt_ids), self._info)
        for name in ("stop", "stop_regex"):
            if getattr(params, name):
                self.require_tokenizer(name)
        grammar = self._checked_grammar(given, grammar)
        if grammar and params.ignore_eos:  # nothing else can follow a grammar's end, so EOS is only put off
            params = replace(params, ignore_eos=False, min_tokens=params.max_tokens or 0)
        # The runner knows the EOS ids of the configs, which often lack the one that ends a chat turn.
        if self.tokenizer and self.tokenizer.eos_id is not None and not params.ignore_eos:
            params = replace(params, stop_token_ids=[*params.stop_token_ids, self.tokenizer.eos_id])
        return Request(uuid.uuid4().hex, prompt_ids, params, adapter, grammar)

    def _checked_grammar(self, params: SamplingParams, whole: str | None) -> str | None:
        if whole is not None:
            try:
                self.check_grammar("tools", whole)
            except RequestError:
                self._checked_grammar(params, None)  # raises if the fault lies there
                raise
            return whole
        if field := constraint_of(params):
            self.require_tokenizer(field)
            self._checker.check(field, grammar := f"start: {lark_rule(params)}")
            return grammar
        return None

    def _too_long(self, field: str, count: str) -> RequestError:
        return overflow(field, f"{count} tokens leave no room for output", self._info.context_length, "send fewer")
