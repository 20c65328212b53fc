"""Loads a `transformers` model around a running `kt-experts`, which computes its routed experts."""

import os
import re
import threading
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from kt_service.checkpoint.converted import is_converted
from kt_service.checkpoint.folders import utf8_folder
from kt_service.checkpoint.generic import NEEDS_FAMILY, lacks_family, read_any_config
from kt_service.checkpoint.gguf.parts import is_gguf
from kt_service.checkpoint.hub import find_model
from kt_service.checkpoint.layouts import FLOATS
from kt_service.checkpoint.tensor_files import read_headers, weight_files
from kt_service.client.expert_client import ExpertClient
from kt_service.common.errors import StartError
from kt_service.runner.kernels.torch_backend import activate

EXPERT_WEIGHTS = {"gate_up_proj", "down_proj"}
EXPERT_BIASES = {"gate_up_proj_bias", "down_proj_bias"}
EXPERT_TENSORS = r"\.experts\.(\d+\.|gate_up_proj|down_proj)"
JSON_FILES = ("config.json", "generation_config.json", "*.index.json")  # those that `transformers` reads
# They say which files to fetch, or from where. `from_pretrained` is given a folder, and would pass them over.
HUB_OPTIONS = (
    "revision",
    "subfolder",
    "variant",
    "cache_dir",
    "token",
    "local_files_only",
    "force_download",
    "proxies",
)


def load_transformers(
    model: str | os.PathLike[str], *, experts: str | os.PathLike[str], **options: Any
) -> PreTrainedModel:
    """`AutoModelForCausalLM.from_pretrained(model, **options)`, with the routed experts in the sidecar at `experts`.

    `transformers` neither reads their weights nor allocates room for them.
    """
    if given := [name for name in HUB_OPTIONS if options.get(name)]:
        raise StartError(f"load_transformers does not take {', '.join(given)}; download the model, and give its folder")
    client = ExpertClient(experts, model=model)  # first, since it refuses what it can before a download
    trust = {"trust_remote_code": options.pop("trust_remote_code", False)}
    try:
        folder = find_model(os.fspath(model), "auto", read_any_config)
        if is_gguf(folder):
            raise StartError(f"load_transformers does not read GGUF; give the model that {folder} was made from")
        if is_converted(folder):
            raise StartError(f"transformers cannot read the converted {folder}; give the model as it was published")
        with _experts_replaced(client, check_gate=lacks_family(folder)), utf8_folder(folder, JSON_FILES) as readable:
            # First without weights: experts that escaped the replacement would fill the memory.
            _number_layers(_empty_model(readable, trust), client)
            options = _without_idle_quantiser(readable, trust, options)
            loaded = AutoModelForCausalLM.from_pretrained(readable, **trust, **options)
        loaded.name_or_path = loaded.config.name_or_path = str(folder)
        _number_layers(loaded, client)
    except BaseException:
        client.close()
        raise
    return loaded.requires_grad_(False)


class SidecarExperts(nn.Module):
    """Takes the place of the module that holds a layer's experts in `transformers`."""

    layer: int

    def __init__(self, client: ExpertClient) -> None:
        super().__init__()
        self._client = client

    @torch.compiler.disable
    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        self._client.submit(self.layer, x, ids, weights)
        return self._client.wait().to(x.dtype)


def _experts_replaced(client: ExpertClient, check_gate: bool) -> AbstractContextManager[Any]:
    """Swaps each module of experts as this thread adds it to its parent, while its weights are only shapes."""
    thread = threading.get_ident()

    def replace(parent: nn.Module, name: str, module: nn.Module | None) -> nn.Module | None:
        if threading.get_ident() != thread or module is None:
            return None
        if isinstance(parent, PreTrainedModel):
            parent._keys_to_ignore_on_load_unexpected = {
                *(parent._keys_to_ignore_on_load_unexpected or ()),
                EXPERT_TENSORS,
            }
        if isinstance(present := parent._modules.get(name), SidecarExperts):
            return present  # a quantiser wants to put its own experts there
        if not (hasattr(module, "has_gate") and dict(module.named_parameters()).keys() >= EXPERT_WEIGHTS):
            return None
        _check_equations(module, client.info.activation if check_gate else None)
        return SidecarExperts(client)

    return register_module_module_registration_hook(replace)  # type: ignore[arg-type]


def _empty_model(folder: os.PathLike[str], trust: dict[str, Any]) -> PreTrainedModel:
    try:
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder, **trust), **trust)
    except ValueError as error:
        cause = str(error).partition("\n")[0]
        raise StartError(f"transformers cannot run {folder} as a causal language model: {cause}") from None


def _without_idle_quantiser(folder: Path, trust: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """Drops the quantiser if only the experts are quantised. It would do nothing, yet demand its packages."""
    if "config" in options or not getattr(AutoConfig.from_pretrained(folder, **trust), "quantization_config", None):
        return options
    others = (t for t in read_headers(weight_files(folder)).values() if not re.search(EXPERT_TENSORS, t.name))
    if any(tensor.dtype not in (*FLOATS, "I64") for tensor in others):
        return options
    # Beside a config, `from_pretrained` no longer applies the keywords that change one.
    kept = {name: options[name] for name in ("dtype", "torch_dtype", "quantization_config") if name in options}
    changes = {name: value for name, value in options.items() if name not in kept}
    config, unused = AutoConfig.from_pretrained(folder, return_unused_kwargs=True, **trust, **changes)
    del config.quantization_config
    return {"config": config} | kept | {name: value for name, value in changes.items() if name in unused}


def _check_equations(module: Any, activation: str | None) -> None:
    """Refuses experts that compute what the sidecar does not. `activation` is given if only the config names it."""
    name = type(module).__name__
    if module.state_dict().keys() - EXPERT_WEIGHTS - EXPERT_BIASES or getattr(module, "has_post_expert_norm", False):
        raise StartError(f"{name} computes more than gate, up and down; {NEEDS_FAMILY}")
    if activation:
        with torch.device("cpu"):
            values = torch.logspace(-1, 3, 24, dtype=torch.float32)
            gate, up = torch.cartesian_prod(*[torch.cat((-values, values))] * 2).T[:, None]
            theirs = module._apply_gate(torch.cat((gate, up), 1))
        if not torch.allclose(theirs, activate(gate, up, activation, 0), rtol=1e-4, atol=1e-3):
            raise StartError(f"{name} does not compute the plain {activation} that config.json names; {NEEDS_FAMILY}")


def _number_layers(model: PreTrainedModel, client: ExpertClient) -> None:
    stand_ins = {name: module for name, module in model.named_modules() if isinstance(module, SidecarExperts)}
    layers = [next((int(part) for part in name.split(".") if part.isdigit()), -1) for name in stand_ins]
    if layers != list(client.info.moe_layers):
        raise StartError(
            f"the sidecar holds the experts of layers {list(client.info.moe_layers)}, but {type(model).__name__} has "
            f"the common experts module of transformers in layers {layers}; call ExpertClient from its own MoE block"
        )
    for module, layer in zip(stand_ins.values(), layers, strict=True):
        module.layer = layer
