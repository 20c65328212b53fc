"""The Python client: the runner in this process, and the routed experts in a sidecar."""

import os
import sys
import weakref
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Self, overload

from kt_service.config import Settings
from kt_service.errors import RequestError
from kt_service.loop import StepLoop
from kt_service.plan.budget import check_start
from kt_service.records import Request, RunnerInfo, SamplingParams
from kt_service.shared_loop import Job, SharedLoop
from kt_service.supervisor.preflight import find_servable_model
from kt_service.supervisor.sidecar import start_sidecar
from kt_service.text.admission import Admission
from kt_service.text.checks import is_list
from kt_service.text.completion import Completion, CompletionBuilder, join
from kt_service.text.served_tokenizer import served_tokenizer

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]
AdapterNames = str | None | Sequence[str | None]

DEFAULT_PARAMS = SamplingParams()


class LLM:
    """A loaded model. `options` are the flags of `kt-serve`: `--context-length 4096` is `context_length=4096`.

    Any number of threads and streams may use it at once; their requests share batches.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        options.setdefault("max_queued_requests", sys.maxsize)  # a long list of prompts is no overload
        settings = Settings(model=os.fspath(model), **options)
        # First, so that a tokenizer which cannot load ends the start before the weights are downloaded.
        tokenizer, _ = served_tokenizer(settings)
        folder = find_servable_model(settings, check_start)
        with ExitStack() as resources:
            self._sidecar = start_sidecar(settings, folder)
            resources.callback(self._sidecar.close)
            with self._sidecar.blamed():
                loop = StepLoop(settings, folder, self._sidecar.address)
                self._loop = SharedLoop(loop, self._sidecar)
                resources.callback(self._loop.close)
                self._sidecar.wait_ready()
            self.info: RunnerInfo = loop.info
            self._admission = Admission(tokenizer, self.info)
            resources.callback(self._admission.close)
            self._close = weakref.finalize(self, resources.pop_all().close)

    @overload
    def generate(self, prompt: Prompt, params: SamplingParams = ..., *, lora_path: str | None = ...) -> Completion: ...  # type: ignore[overload-overlap]
    @overload
    def generate(
        self,
        prompt: Prompt | Sequence[Prompt],
        params: SamplingParams | Sequence[SamplingParams] = ...,
        *,
        lora_path: AdapterNames = ...,
    ) -> list[Completion]: ...

    def generate(
        self, prompt: Any, params: Any = DEFAULT_PARAMS, *, lora_path: Any = None
    ) -> Completion | list[Completion]:
        """Continues a prompt, given as text or token ids. A list of prompts, params or adapters gives a list.

        `lora_path` is the name of a loaded adapter, as in SGLang.
        """
        many_prompts = _starts_with(prompt, Sequence)
        lists = [prompt] if many_prompts else [given for given in (params, lora_path) if is_list(given)]
        prompts = prompt if many_prompts else [prompt] * (len(lists[0]) if lists else 1)
        rows = zip(
            prompts, _for_each(prompts, "params", params), _for_each(prompts, "lora_path", lora_path), strict=True
        )
        results = self._complete([self._admission.admit(*row, adapter=adapter) for *row, adapter in rows])
        return results if lists else results[0]

    def chat(
        self,
        messages: Messages,
        params: SamplingParams = DEFAULT_PARAMS,
        *,
        lora_path: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Completion:
        """Answers a conversation, given as OpenAI's messages."""
        request = self._admission.admit_chat(messages, params, adapter=lora_path, template_kwargs=chat_template_kwargs)
        return self._complete([request])[0]

    def stream(
        self,
        prompt: Prompt | Messages,
        params: SamplingParams = DEFAULT_PARAMS,
        *,
        lora_path: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Generator[Completion, None, None]:
        """Yields the answer to a prompt or a conversation in pieces. Dropping the generator aborts the request."""
        if _starts_with(prompt, Mapping) or chat_template_kwargs is not None:
            options = chat_template_kwargs
            return self._stream(self._admission.admit_chat(prompt, params, adapter=lora_path, template_kwargs=options))
        return self._stream(self._admission.admit(prompt, params, adapter=lora_path))

    def load_lora_adapter(self, lora_name: str, lora_path: str | os.PathLike[str]) -> None:
        """Other threads' requests go on meanwhile. If it raises, nothing has changed."""
        self._loop.carry_out(lambda loop: loop.load_adapter(lora_name, lora_path))

    def unload_lora_adapter(self, lora_name: str) -> None:
        """Returns once the requests that use it have ended."""
        self._loop.carry_out(lambda loop: loop.unload_adapter(lora_name))

    def close(self) -> None:
        """Frees the model, and stops the sidecar if it started one. Also happens on garbage collection and at exit."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _complete(self, requests: list[Request]) -> list[Completion]:
        with self._submitted(requests) as jobs:
            return [join(list(self._loop.pieces(job))) for job in jobs]

    def _stream(self, request: Request) -> Generator[Completion, None, None]:
        with self._submitted([request]) as [job]:
            yield from self._loop.pieces(job)

    @contextmanager
    def _submitted(self, requests: list[Request]) -> Iterator[list[Job]]:
        jobs = [Job(request, CompletionBuilder(request, self._admission.tokenizer)) for request in requests]
        try:
            for job in jobs:
                self._loop.submit(job)
            yield jobs
        finally:
            for job in jobs:
                self._loop.drop(job)


def _for_each(prompts: Sequence[Any], field: str, given: Any) -> Sequence[Any]:
    if is_list(given) and len(given) != len(prompts):
        raise RequestError(field, f"has {len(given)} items for {len(prompts)} prompts; give one for each")
    return given if is_list(given) else [given] * len(prompts)


def _starts_with(items: Any, kind: type) -> bool:
    return is_list(items) and len(items) > 0 and isinstance(items[0], kind)
