"""A model's head for multi-token prediction (MTP), as a checkpoint of its own with one layer.

So the arena, profiles, adapters and weight updates know nothing of it.
"""

from pathlib import Path
from typing import NamedTuple

from kt_service.checkpoint.converted import is_converted
from kt_service.checkpoint.families.family import Family
from kt_service.checkpoint.formats import ExpertEncoding
from kt_service.checkpoint.published import PublishedExperts
from kt_service.checkpoint.random_weights import RandomExperts, random_weights
from kt_service.checkpoint.release import Release
from kt_service.checkpoint.tensor_files import Tensors, read_headers, weight_files
from kt_service.checkpoint.weights import Checkpoint, match_published


class Head(NamedTuple):
    checkpoint: Checkpoint
    experts: PublishedExperts | RandomExperts


def stored_head(model: Family, folder: Path, tensors: Tensors | None = None) -> Head | None:
    """The head among these safetensors, or the folder's. Only tensors count: many configs announce one in vain.

    Raises StartError if it is there but cannot be read.
    """
    if tensors is None:
        tensors = {} if is_converted(folder) else read_headers(weight_files(folder))
    family = model.head_family(tensors)
    if not family or not family.mtp or family.norm_tensor(family.mtp.state_norm) not in tensors:
        return None
    # Beside the model's tensors, there may be further heads, and copies of the embedding and the output head.
    weights = match_published(folder, family, tensors, may_skip=lambda _: True)
    dense = Checkpoint(family, {name: weights[name] for name in family.dense_shapes()}, folder)
    return Head(dense, PublishedExperts(family, weights))


def random_head(model: Family, release: Release, encoding: ExpertEncoding | str) -> Head | None:
    """A head if the config announces one. `encoding` is that of its one layer of experts."""
    if not model.config.mtp_layers or not (family := model.head_family()):
        return None
    return Head(Checkpoint(family, dict(random_weights(family, release))), RandomExperts(family.config, encoding))
