"""Finds each of a family's weights among a GGUF's tensors. Every tensor is used, skipped by a rule, or an error."""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np

from kt_service.checkpoint.families.deepseek_v2 import MLAConfig
from kt_service.checkpoint.families.family import Block, Family, under
from kt_service.checkpoint.formats import BF16, Encoding
from kt_service.checkpoint.gguf.families import ARCHITECTURE_OF_TYPE
from kt_service.checkpoint.gguf.families.architecture import MLP_PARTS
from kt_service.checkpoint.gguf.families.metadata import CONVERT_AGAIN
from kt_service.checkpoint.gguf.header import TYPES
from kt_service.checkpoint.gguf.split_weights import SplitRows, SplitUp
from kt_service.checkpoint.gguf.weights import UNCHANGED, Changes, GgufWeight
from kt_service.checkpoint.layouts import FLOATS, ID_TABLES, WRONG_CONFIG, Shape
from kt_service.checkpoint.published import PublishedExperts
from kt_service.checkpoint.stored_weight import StoredWeight
from kt_service.checkpoint.tensor_files import Tensors, some
from kt_service.common.errors import StartError

EMBEDDING = "token_embd.weight"
OTHER_SPELLINGS = {"layer_output_norm": "post_ffw_norm"}
NAME_PARTS = re.compile(r"(blk\.\d+\.|)(.+?)(\.weight|\.bias|)")
UNREAD = re.compile(
    r".*\.input_scale"  # activations are never quantised with a fixed scale
    r"|.*\.exp_probs_b_vl\.bias"  # it routes an image's tokens
    r"|.*\.attn_[kv]_b\.weight"  # halves of attn_kv_b, where the file has that too
)


class GgufTensors:
    def __init__(self, path: Path, family: Family, tensors: Tensors, first_layer: int = 0) -> None:
        """`path` names the model in errors. The family may be an MTP head's, whose layer follows the model's."""
        self._path, self._family, self._tensors, self._first_layer = path, family, tensors, first_layer
        if family.config.model_type not in ARCHITECTURE_OF_TYPE:
            raise StartError(
                f"{path} holds a GGUF's tensors, which no {family.config.model_type} model has; {WRONG_CONFIG}"
            )
        self._architecture = ARCHITECTURE_OF_TYPE[family.config.model_type](family)
        self._top_names, self._layer_names = self._architecture.top_names(), self._architecture.layer_names()
        if family.mtp:
            self._top_names = self._architecture.head_names(f"blk.{first_layer}.nextn")
        self._shapes = family.dense_shapes()
        self._stored_names = {name: self._stored_name(name) for name in self._shapes}
        self._heights = {self._stored_names[name]: shape[0] for name, shape in self._shapes.items()}

    def dense(self) -> dict[str, StoredWeight]:
        """By the family's names, and in their order."""
        return {name: self._dense(name, shape) for name, shape in self._shapes.items()}

    def experts(self, dense: dict[str, StoredWeight]) -> PublishedExperts:
        """For a model, it also checks that the file holds nothing but these and the dense weights."""
        config = self._family.config
        weights = dict(dense)
        for layer in config.moe_layers:
            weights |= self._expert_weights(layer)
        if not self._family.mtp:
            self._require_nothing_but(weights)
        return PublishedExperts(self._family, weights, self._blocks)

    def table(self, name: str, width: int) -> StoredWeight:
        """A tensor with any number of rows, by GGUF's name."""
        return self._weight(name, (self._tensors[name].shape[0] if name in self._tensors else 0, width))

    def _require_nothing_but(self, weights: dict[str, StoredWeight]) -> None:
        config, used = self._family.config, {tensor.name for weight in weights.values() for tensor in weight.tensors}
        mtp_layers = tuple(f"blk.{config.num_layers + extra}." for extra in range(config.mtp_layers))
        skipped = (name for name in self._tensors if name.startswith(mtp_layers) or UNREAD.fullmatch(name))
        if unknown := sorted(self._tensors.keys() - used - {*skipped, *self._architecture.in_config}):
            raise StartError(
                f"{self._path} holds {some(unknown)}, which {config.model_type} models do not have; "
                "this variant of the architecture is not supported, so use another model"
            )

    def _stored_name(self, name: str) -> str:
        prefix, names = "", self._top_names
        if name not in names and name.rpartition(".")[0] not in names:
            layer, _, name = name.removeprefix(f"{self._family.layers}.").partition(".")
            prefix, names = f"blk.{self._first_layer if self._family.mtp else layer}.", self._layer_names
        module, _, end = name.rpartition(".")
        return prefix + (names[name] if name in names else f"{names[module]}.{'bias' if end == 'bias' else 'weight'}")

    def _dense(self, name: str, shape: Shape) -> StoredWeight:
        stored = self._stored_names[name]
        prefix, stem, end = cast(re.Match[str], NAME_PARTS.fullmatch(stored)).groups()
        changes = self._architecture.changes(stem)
        if stored not in self._tensors:
            if stem == "attn_kv_b":
                return self._split_up(prefix, shape)
            if pieces := self._architecture.pieces(stem):
                return self._split_rows(under(prefix[:-1], pieces), shape)
            for merged, parts in self._architecture.merged.items():
                if stem in parts and prefix + merged + end in self._tensors:
                    heights = [self._heights[prefix + part + end] for part in parts]
                    whole = self._weight(prefix + merged + end, (sum(heights), *shape[1:]))
                    first_row = sum(heights[: parts.index(stem)])
                    return replace(whole, shape=shape, changes=changes._replace(first_row=first_row))
            stored = prefix + OTHER_SPELLINGS.get(stem, stem) + end
        return self._weight(stored, shape, changes, holds_ids=name.endswith(ID_TABLES))

    def _split_up(self, prefix: str, shape: Shape) -> SplitUp:
        config = self._family.config
        assert isinstance(config, MLAConfig)
        heads, rank = config.num_heads, config.latent_rank
        keys = self._weight(f"{prefix}attn_k_b.weight", (heads * rank, config.head_dim - config.rope.dims))
        values = self._weight(f"{prefix}attn_v_b.weight", (heads * config.value_dim, rank))
        return SplitUp(shape, BF16, keys.codes, pieces=(keys, values))

    def _split_rows(self, rows_of_piece: dict[str, np.ndarray], shape: Shape) -> SplitRows:
        first, second = (self._weight(f"{name}.weight", (len(rows), shape[1])) for name, rows in rows_of_piece.items())
        encoding = first.encoding if first.encoding == second.encoding else BF16
        places = np.concatenate(list(rows_of_piece.values())).argsort()
        return SplitRows(shape, encoding, first.codes, pieces=(first, second), places=places)

    def _expert_weights(self, layer: int) -> dict[str, StoredWeight]:
        config = self._family.config
        width, hidden, experts = config.expert_width, config.hidden_size, config.num_experts
        gate, up, down = self._blocks(layer, 0)
        stack = (experts,) if "_exps." in down.tensor else ()
        gate_up = (2 * width if gate.tensor == up.tensor else width, hidden)
        weights: dict[str, StoredWeight] = {}
        for expert in range(1 if stack else experts):
            for block, shape in zip(self._blocks(layer, expert), (gate_up, gate_up, (hidden, width)), strict=True):
                weights[block.tensor] = self._weight(block.tensor, (*stack, *shape))
                if block.bias:
                    weights[block.bias] = self._weight(block.bias, (*stack, shape[0]))
        return weights

    def _blocks(self, layer: int, expert: int) -> tuple[Block, Block, Block]:
        config, whole = self._family.config, slice(None)
        gate, up, down = (f"blk.{self._first_layer + layer}.{part}" for part in MLP_PARTS)
        if f"{down}.0.weight" in self._tensors:  # Mixtral's first files have a tensor for each expert
            return Block(f"{gate}.{expert}.weight"), Block(f"{up}.{expert}.weight"), Block(f"{down}.{expert}.weight")

        def block(part: str, rows: slice = whole) -> Block:
            return Block(f"{part}_exps.weight", expert, rows, f"{part}_exps.bias" if config.expert_bias else None)

        if f"{gate}_up_exps.weight" in self._tensors:
            width = config.expert_width
            return block(f"{gate}_up", slice(width)), block(f"{gate}_up", slice(width, None)), block(down)
        return block(gate), block(up), block(down)

    def _weight(self, name: str, shape: Shape, changes: Changes = UNCHANGED, holds_ids: bool = False) -> GgufWeight:
        if not (tensor := self._tensors.get(name)):
            raise StartError(f"{self._path} lacks {name}; {CONVERT_AGAIN}")
        # The conversion drops axes of size 1, and may keep heads or groups as an axis of their own.
        if tensor.shape[-1] != shape[-1] or math.prod(tensor.shape) != math.prod(shape):
            expected = f"the file's metadata says {list(shape)}"
            raise StartError(f"{tensor} has shape {list(tensor.shape)} where {expected}; {CONVERT_AGAIN}")
        is_matrix = name.endswith(".weight") and len(shape) > 1 and "conv1d" not in name
        is_plain = tensor.dtype in FLOATS or tensor.dtype in ("I32", "I64")
        if holds_ids != (tensor.dtype in ("I32", "I64")) or not (is_plain or (is_matrix and tensor.dtype in TYPES)):
            raise StartError(f"{tensor} cannot be of type {tensor.dtype}; {CONVERT_AGAIN}")

        encoding = BF16 if is_plain else Encoding(tensor.dtype.lower())
        if changes.columns and not is_plain and changes.columns.run % max(encoding.scale_depth, 32):
            raise StartError(
                f"{tensor} is {tensor.dtype}, whose blocks span heads of {changes.columns.run} columns; "
                "use a file that has it as Q8_0 or BF16"
            )
        factors = self._tensors.get(f"{name.removesuffix('.weight')}.scale") if tensor.dtype == "NVFP4" else None
        if factors and (factors.dtype not in FLOATS or math.prod(factors.shape) not in (1, math.prod(shape[:-2]))):
            raise StartError(f"{factors} must hold one number for each matrix of {name}; {CONVERT_AGAIN}")
        return GgufWeight(shape, encoding, tensor, factors=factors, changes=changes)
