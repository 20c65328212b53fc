"""The Python client: the runner in this process, and the routed experts in a sidecar."""

import os
import sys
import weakref
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Self, overload

from kt_service.checkpoint.hub import find_config
from kt_service.client.shared_core import SharedCore, Submission
from kt_service.common.errors import RequestError, StartError
from kt_service.common.records import Request, RunnerInfo, SamplingParams
from kt_service.common.settings import DEFAULT_NAME, Settings
from kt_service.runner.core.engine_core import start_core
from kt_service.runner.plan.budget import check_start
from kt_service.sidecar.preflight import find_servable_model
from kt_service.sidecar.process import start_sidecar
from kt_service.text.admission import Admission, Checked
from kt_service.text.chat.chat_format import choose_chat_format
from kt_service.text.chat.conversation import Conversation, admit_conversation
from kt_service.text.output.completion import Completion, CompletionBuilder, join
from kt_service.text.params import sampling_defaults
from kt_service.text.templates.sources import checked_adapter_template
from kt_service.text.tokenizer.tokenizer import served_tokenizer
from kt_service.text.validation import is_list, wrong

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]
AdapterNames = str | None | Sequence[str | None]


class LLM:
    """A loaded model. `options` are the flags of `kt-serve`: `--context-length 4096` is `context_length=4096`.

    Any number of threads and streams may use it at once; their requests share batches.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        options.setdefault("max_queued_requests", sys.maxsize)  # a long list of prompts is no overload
        settings = Settings(model=os.fspath(model), **options)
        # First, so that a tokenizer which cannot load ends the start before the weights are downloaded.
        folder = find_config(settings)
        tokenizer = served_tokenizer(settings, folder)
        self._chat_format = choose_chat_format(tokenizer, folder, "auto", "auto")
        if DEFAULT_NAME in settings.adapters:
            raise StartError(f"{DEFAULT_NAME!r} means the base model; load that adapter under another name")
        self._default_adapter = settings.default_adapter
        self._templates = {name: checked_adapter_template(path) for name, path in settings.adapters.items()}
        folder = find_servable_model(settings, check_start)
        self.default_params = SamplingParams(**sampling_defaults(folder))
        with ExitStack() as resources:
            self._sidecar = start_sidecar(settings, folder)
            resources.callback(self._sidecar.close)
            with self._sidecar.blamed():
                core = start_core(settings, folder, self._sidecar.address)
                self._core = SharedCore(core, self._sidecar)
                resources.callback(self._core.close)
                self._sidecar.wait_ready()
            self.info: RunnerInfo = core.info
            self._admission = Admission(tokenizer, self.info)
            resources.callback(self._admission.close)
            self._close = weakref.finalize(self, resources.pop_all().close)

    @overload
    def generate(  # type: ignore[overload-overlap]
        self, prompt: Prompt, params: SamplingParams | None = ..., *, lora_path: str | None = ...
    ) -> Completion: ...
    @overload
    def generate(
        self,
        prompt: Prompt | Sequence[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None = ...,
        *,
        lora_path: AdapterNames = ...,
    ) -> list[Completion]: ...

    def generate(self, prompt: Any, params: Any = None, *, lora_path: Any = None) -> Completion | list[Completion]:
        """Continues a prompt, given as text or token ids. A list of prompts, params or adapters gives a list.

        `lora_path` is the name of a loaded adapter, as in SGLang.
        """
        many_prompts = _starts_with(prompt, Sequence)
        lists = [prompt] if many_prompts else [given for given in (params, lora_path) if is_list(given)]
        prompts = prompt if many_prompts else [prompt] * (len(lists[0]) if lists else 1)
        each_params = [self._checked(given) for given in params] if is_list(params) else self._checked(params)
        adapters = map(self._adapter, _for_each(prompts, "lora_path", lora_path))
        rows = zip(prompts, _for_each(prompts, "params", each_params), adapters, strict=True)
        results = self._complete([self._admission.admit(*row, adapter=adapter) for *row, adapter in rows])
        return results if lists else results[0]

    def chat(
        self,
        messages: Messages,
        params: SamplingParams | None = None,
        *,
        lora_path: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Completion:
        """Answers a conversation, given as OpenAI's messages. Its tools, if any, are among the template's variables."""
        return self._complete([self._admit_chat(messages, params, lora_path, chat_template_kwargs)])[0]

    def stream(
        self,
        prompt: Prompt | Messages,
        params: SamplingParams | None = None,
        *,
        lora_path: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Generator[Completion, None, None]:
        """Yields the answer to a prompt or a conversation token by token. Dropping the generator aborts it."""
        if _starts_with(prompt, Mapping) or chat_template_kwargs is not None:
            return self._stream(self._admit_chat(prompt, params, lora_path, chat_template_kwargs))
        return self._stream(self._admission.admit(prompt, self._checked(params), adapter=self._adapter(lora_path)))

    def load_lora_adapter(self, lora_name: str, lora_path: str | os.PathLike[str]) -> None:
        """Loads an adapter while other threads' requests go on. If it raises, nothing has changed."""
        if lora_name == DEFAULT_NAME:
            raise RequestError("lora_name", f"{DEFAULT_NAME!r} means the base model; choose another name")
        try:
            template = checked_adapter_template(lora_path) if isinstance(lora_path, str | os.PathLike) else None
        except StartError as error:
            raise RequestError("lora_path", str(error)) from None
        self._core.carry_out(lambda core: core.load_adapter(lora_name, lora_path))
        self._templates[lora_name] = template

    def unload_lora_adapter(self, lora_name: str) -> None:
        """Unloads an adapter, once the requests that use it have ended."""
        if isinstance(lora_name, str):  # the core refuses any other
            self._templates.pop(lora_name, None)  # first, as another thread may load the name again at once
        self._core.carry_out(lambda core: core.unload_adapter(lora_name))

    def close(self) -> None:
        """Frees the model, and stops the sidecar if it started one. Also happens on garbage collection and at exit."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _checked(self, params: Any) -> Checked:
        return self._admission.check(self.default_params if params is None else params)

    def _adapter(self, lora_path: Any) -> str | None:
        """The name of the adapter that a request gets, or None for the base model."""
        if not isinstance(lora_path, str | None):
            raise wrong("lora_path", "the name of a loaded adapter", lora_path)
        if (name := lora_path or self._default_adapter) in (None, DEFAULT_NAME):
            return None
        if name not in self._templates:
            cure = f"load it with load_lora_adapter, or ask for the base model as {DEFAULT_NAME!r}"
            raise RequestError("lora_path", f"no adapter is named {name!r:.200}; {cure}")
        return name

    def _admit_chat(self, messages: Any, params: Any, lora_path: Any, variables: Any) -> Request:
        fields = {"messages": messages, "chat_template_kwargs": variables}
        if isinstance(variables, Mapping):
            fields["chat_template_kwargs"] = rest = dict(variables)
            fields["tools"] = rest.pop("tools", None)
        adapter = self._adapter(lora_path)
        chat_format = self._chat_format.with_template(self._templates.get(adapter or ""))
        params = self.default_params if params is None else params
        return admit_conversation(Conversation.read(fields), params, adapter, chat_format, self._admission)[0]

    def _complete(self, requests: list[Request]) -> list[Completion]:
        with self._submitted(requests) as submissions:
            return [join(list(self._core.pieces(submission))) for submission in submissions]

    def _stream(self, request: Request) -> Generator[Completion, None, None]:
        with self._submitted([request]) as [submission]:
            yield from self._core.pieces(submission)

    @contextmanager
    def _submitted(self, requests: list[Request]) -> Iterator[list[Submission]]:
        tokenizer = self._admission.tokenizer
        submissions = [Submission(request, CompletionBuilder(request, tokenizer)) for request in requests]
        try:
            for submission in submissions:
                self._core.submit(submission)
            yield submissions
        finally:
            for submission in submissions:
                self._core.drop(submission)


def _for_each(prompts: Sequence[Any], field: str, given: Any) -> Sequence[Any]:
    if is_list(given) and len(given) != len(prompts):
        raise RequestError(field, f"has {len(given)} items for {len(prompts)} prompts; give one for each")
    return given if is_list(given) else [given] * len(prompts)


def _starts_with(items: Any, kind: type) -> bool:
    return is_list(items) and len(items) > 0 and isinstance(items[0], kind)
