"""Each family's equations. A model exposes its parts, and the runner loops over its layers."""

from pkgutil import resolve_name

from kt_service.runner.layers.batch import CausalLM
from kt_service.runner.layers.loader import Loader


def load_model(load: Loader) -> CausalLM:
    return resolve_name(f"{__name__}.{load.family.model}")(load)
