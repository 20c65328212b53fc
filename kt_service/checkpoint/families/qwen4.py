"""Qwen3.8-Flash-Next and Qwen4: Qwen3.5's blocks on a gated residual, with sparse attention and an n-gram embedding."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Self

from kt_service.checkpoint.config import ConfigFile, ModelConfig
from kt_service.checkpoint.cuts import COLUMN_STEP
from kt_service.checkpoint.families.family import HeadNames, Shapes, under
from kt_service.checkpoint.families.ngrams import MODULE, NGramConfig, read_ngrams
from kt_service.checkpoint.families.qwen3_5_moe import ATTENTION, HEAD, Qwen35Config, Qwen35Moe, hybrid_fields
from kt_service.common.records import PAGE_TOKENS

MAX_STREAMS = 8


@dataclass(frozen=True, kw_only=True)
class IndexerConfig:
    heads: int  # of the queries, which share one key
    dim: int
    block: int  # positions whose keys are averaged, and which are chosen together
    top_k: int  # blocks that a token attends to, beside its unfinished one


@dataclass(frozen=True, kw_only=True)
class Qwen4Config(Qwen35Config):
    streams: int  # of the residual
    gate_rank: int
    indexer: IndexerConfig
    ngrams: NGramConfig | None


class Qwen4(Qwen35Moe):
    model_types = ("qwen4_exp", "qwen4_exp_text", "qwen4_moe", "qwen4_moe_text")
    model = "qwen4:Qwen4"
    config: Qwen4Config

    layer_norms = ()
    layer_gates = ("attn_hyper_connection", "mlp_hyper_connection")
    indexer = "self_attn.indexer"
    never_quantised = (*Qwen35Moe.never_quantised, "block_inject_weight", "indexer")

    def __init__(self, config: ModelConfig, stored: Collection[str] = ()) -> None:
        super().__init__(config, stored)
        self.head_gate = f"{self.layers.removesuffix('layers')}hyper_connection_mixer"
        self.head_norm = f"{self.head_gate}.hc_norm"

    @staticmethod
    def read_config(file: ConfigFile) -> ModelConfig:
        fields = hybrid_fields(file, (ATTENTION, "indexed_attention"))
        streams = file.count("hc_count", default=4, least=2, most=MAX_STREAMS)
        if (rank := file.count("hc_lowrank", default=320)) % COLUMN_STEP:
            raise file.error(f"hc_lowrank must be a multiple of {COLUMN_STEP}, not {rank}")
        fields["ngrams"] = read_ngrams(file)
        indexer = _read_indexer(file, fields["rope"].dims)
        return Qwen4Config(**fields, streams=streams, gate_rank=rank, indexer=indexer)

    def head_family(self, stored: Collection[str] = ()) -> Self:
        head = super().head_family(stored)
        head.mtp = HEAD._replace(projections=("mtp.fc_embedding", "mtp.fc_hidden"))
        head.config, head.head_gate = replace(head.config, ngrams=None), "mtp.hyper_connection_mixer"
        head.head_norm = f"{head.head_gate}.hc_norm"
        return head

    def dense_shapes(self) -> Shapes:
        shapes = super().dense_shapes() | under(self.head_gate, self._gate_shapes())
        injection = {"block_inject_weight.weight": (self.config.streams, self.config.streams * self.config.hidden_size)}
        for layer in range(self.config.num_layers):
            for gate in self.layer_gates:
                shapes |= under(f"{self.layer(layer)}.{gate}", self._gate_shapes() | injection)
            if (ngrams := self.config.ngrams) and layer in ngrams.layers:
                own = ngrams.shapes(self.config.streams, self.config.hidden_size)
                shapes |= under(f"{self.layer(layer)}.{MODULE}", own)
        return shapes

    def mixer_shapes(self, layer: int) -> Shapes:
        if layer in self.config.recurrent_layers:
            return super().mixer_shapes(layer)
        indexer = self.config.indexer
        shapes: Shapes = {f"{part}_layernorm.weight": (indexer.dim,) for part in "qk"}
        shapes["index_qk_proj.weight"] = ((indexer.heads + 1) * indexer.dim, self.config.hidden_size)
        return super().mixer_shapes(layer) | under(self.indexer, shapes)

    def _head_shapes(self, names: HeadNames) -> Shapes:
        all_streams = (self.config.streams * self.config.hidden_size,)
        return super()._head_shapes(names) | {self.norm_tensor(names.state_norm): all_streams}

    def _gate_shapes(self) -> Shapes:
        width, rank = self.config.streams * self.config.hidden_size, self.config.gate_rank
        matrices = {"input_mix_weight_down.weight": (rank, width), "input_mix_weight_up.weight": (width, rank)}
        return {"hc_norm.weight": (width,), **matrices}


def _read_indexer(file: ConfigFile, rope_dims: int) -> IndexerConfig:
    if str(file.get("model_type")).startswith("qwen4_moe"):
        file = file.with_defaults(
            indexer_n_heads=4, indexer_head_dim=256, indexer_budget=2048, indexer_compress_ratio=4
        )
    file.require("indexer_kv_heads", 1)
    dim, budget, block = (file.count(f"indexer_{key}") for key in ("head_dim", "budget", "compress_ratio"))
    if PAGE_TOKENS % block:
        raise file.error(f"indexer_compress_ratio must divide the {PAGE_TOKENS} positions of a page, not be {block}")
    if budget % block:
        raise file.error(f"indexer_budget must be a multiple of indexer_compress_ratio, {block}, not {budget}")
    if dim < rope_dims or dim % 2:
        raise file.error(f"indexer_head_dim must be even, and hold RoPE's {rope_dims} dimensions, not {dim}")
    return IndexerConfig(heads=file.count("indexer_n_heads"), dim=dim, block=block, top_k=budget // block)
