"""The model as the routes see it, once it is ready."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from kt_service.config import ServerSettings
from kt_service.errors import RequestError
from kt_service.records import RunnerInfo
from kt_service.server.runner_link import RunnerLink
from kt_service.text import checks
from kt_service.text.admission import Admission
from kt_service.text.dialect import Dialect

DEFAULT_NAME = "default"  # what SGLang's clients call whichever model is served


@dataclass(frozen=True)
class Model:
    name: str  # in the API
    eos_token_ids: Collection[int]
    config: dict[str, Any]  # its config.json
    sampling_defaults: dict[str, Any]  # from its generation_config.json
    settings: ServerSettings
    info: RunnerInfo
    admission: Admission
    dialect: Dialect
    link: RunnerLink

    def adapter_for(self, model_field: Any, lora_path: Any) -> str | None:
        """The adapter that a request names, or None for the base model. As in SGLang, `model` wins."""
        if lora_path is not None:
            checks.text("lora_path", lora_path)
        if model_field is not None and (name := self._adapter_in(checks.text("model", model_field))) is not None:
            return self._loaded("model", name)
        return self._loaded("lora_path", lora_path) if lora_path else None

    def template_of(self, adapter: str | None) -> str | None:
        """The source of a loaded adapter's own chat template, as it was at the load."""
        return None if adapter is None else self.link.template_of(adapter)

    def is_base(self, name: str) -> bool:
        return name in (self.name, DEFAULT_NAME, "")

    def _adapter_in(self, model_field: str) -> str | None:
        if model_field in self.link.adapters:
            return model_field
        if self.is_base(model_field):
            return None
        if model_field.startswith(f"{self.name}:"):  # the served name may have colons of its own
            return model_field.removeprefix(f"{self.name}:")
        if ":" in model_field:
            return model_field.partition(":")[2]
        # Any name will do for a lone model. Beside adapters, it could be one that is misspelt or gone.
        return model_field if self.link.has_had_adapters else None

    def _loaded(self, field: str, name: str) -> str:
        if name not in self.link.adapters:
            base = f"the base model is {self.name!r}" if field == "model" else "give its name, not its folder"
            raise RequestError(field, f"no adapter named {name[:200]!r} is loaded; /v1/models lists them, and {base}")
        return name
