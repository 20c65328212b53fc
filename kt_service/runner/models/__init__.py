"""Each family's equations. A model exposes its parts, and the runner loops over its layers."""

from pkgutil import resolve_name
from typing import Protocol, cast

from kt_service.checkpoint.weights import Checkpoint
from kt_service.runner.layers.batch import CausalLM, DraftHead, Experts
from kt_service.runner.layers.loader import Loader


class _HasHead(Protocol):
    """The model of a family whose `head_family` gives one."""

    def load_head(self, load: Loader, experts: Experts) -> DraftHead: ...


def load_model(load: Loader) -> CausalLM:
    return resolve_name(f"{__name__}.{load.family.model}")(load)


def load_head(load: Loader, model: CausalLM, head: Checkpoint, experts: Experts) -> DraftHead:
    """`load` is the loader that made the model."""
    return cast(_HasHead, model).load_head(load.for_head(head), experts)
