"""The model as the routes see it, once it is ready."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from kt_service.common.errors import RequestError
from kt_service.common.records import RunnerInfo
from kt_service.common.settings import DEFAULT_NAME, ServerSettings
from kt_service.server.supervision.runner_link import RunnerLink
from kt_service.text.admission import Admission
from kt_service.text.chat.chat_format import ChatFormat


@dataclass(frozen=True)
class ServedModel:
    name: str  # in the API
    eos_token_ids: Collection[int]
    config: dict[str, Any]  # its config.json
    sampling_defaults: dict[str, Any]  # from its generation_config.json
    settings: ServerSettings
    info: RunnerInfo
    admission: Admission
    chat_format: ChatFormat
    link: RunnerLink
    default_adapter: str | None = None  # for requests that name none

    @property
    def names(self) -> Sequence[str]:
        return self.settings.served_model_name or [self.name]

    def name_of(self, adapter: str | None) -> str:
        """What a request gives as its `model` to get that adapter, or with None, the base model."""
        return adapter or (f"{self.name}:{DEFAULT_NAME}" if self.default_adapter else self.name)

    def adapter_for(self, model_field: str | None, lora_path: str | None) -> str | None:
        """The adapter that a request gets, or None for the base model. As in SGLang, `model` wins."""
        if model_field and (name := self._adapter_in(model_field)) is not None:
            hint = f"the base model is {self.name_of(None)!r}; --served-model-name gives the model further names"
            return self._loaded("model", name, hint)
        if lora_path:
            return self._loaded("lora_path", lora_path, "a request gives its name, not its folder")
        # The base model must not answer in its place, as it would between an unload and the next load.
        if self.default_adapter and self.default_adapter not in self.link.adapters:
            cure = f"load it again, or ask for the base model as {self.name_of(None)!r}"
            raise RequestError("model", f"the default adapter {self.default_adapter!r} is not loaded; {cure}")
        return self.default_adapter

    def template_of(self, adapter: str | None) -> str | None:
        """The source of a loaded adapter's own chat template, as it was at the load."""
        return None if adapter is None else self.link.template_of(adapter)

    def is_base(self, name: str) -> bool:
        """Whether this is one of the model's own names, which no adapter may take."""
        return name in (*self.names, DEFAULT_NAME, "")

    def _adapter_in(self, model_field: str) -> str | None:
        """None if it names only a model. A model's name may have colons, and an adapter's has none."""
        if self.is_base(model_field):
            return None
        model, _, adapter = model_field.rpartition(":")
        # Clients come with the names of other models. Beside adapters, such a name could be one that is misspelt.
        has_choice = self.link.adapters.keys() - {self.default_adapter}
        is_ours = model and self.is_base(model)
        if has_choice or is_ours or adapter == DEFAULT_NAME or adapter in self.link.known_adapters:
            return adapter
        return None

    def _loaded(self, field: str, name: str, hint: str) -> str | None:
        if name == DEFAULT_NAME:
            return None
        if name not in self.link.adapters:
            raise RequestError(field, f"no adapter named {name[:200]!r} is loaded; /v1/models lists them, and {hint}")
        return name
