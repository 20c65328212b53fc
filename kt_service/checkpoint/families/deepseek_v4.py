"""DeepSeek-V4: hyper-connections, compressed attention, and experts chosen by token id."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Self

from kt_service.checkpoint.config import ConfigFile, ModelConfig, RopeConfig, Routing
from kt_service.checkpoint.cuts import MixerCuts, Rank, columns_of, rows_of
from kt_service.checkpoint.families.family import Family, HeadNames, Shapes, under
from kt_service.checkpoint.families.keys import common_fields, read_yarn, rope_section

HC_MULT = 4  # the residual streams
MIXES = HC_MULT * (2 + HC_MULT)  # of a block: its input's weights, its output's, and a matrix among the streams
LARGEST_RATIO = 128
WINDOWED, INDEXED, HEAVY = "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"
PUBLISHED_RATIOS = {WINDOWED: 0, INDEXED: 4, HEAVY: 128}
FIXED_OPTIONS = {
    "hc_mult": HC_MULT,
    "num_key_value_heads": 1,
    "n_shared_experts": 1,
    "n_group": 1,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "attention_bias": False,
    "mlp_bias": False,
}


@dataclass(frozen=True, kw_only=True)
class DeepseekV4Config(ModelConfig):
    query_rank: int
    out_groups: int  # of heads; each has a matrix of its own, with `out_rank` outputs
    out_rank: int
    ratios: tuple[int, ...]  # of each layer, the positions in a compressed block; 0: it has only the window
    compress_rope: RopeConfig  # replaces `rope` in the layers that compress
    indexed_layers: tuple[int, ...]  # their entries cover two blocks each, and a token reads the best `index_top_k`
    index_heads: int
    index_dim: int
    index_top_k: int
    hash_layers: tuple[int, ...]
    sinkhorn_rounds: int
    hc_eps: float


class DeepseekV4(Family):
    model_types = ("deepseek_v4",)
    model = "deepseek_v4:DeepseekV4"
    config: DeepseekV4Config

    embedding = "embed"
    layers = "layers"
    head_norm = "norm"
    head_mix = "hc_head"  # names of mixes lack the last part: _fn, _base or _scale
    head = "head"

    layer_norms = ("attn_norm", "ffn_norm")
    layer_mixes = ("hc_attn", "hc_ffn")
    attention = "attn"
    kv_norm = "kv_norm"
    router = "ffn.gate"
    choice_bias = "ffn.gate.bias"
    hash_table = "ffn.gate.tid2eid"
    experts = "ffn.experts"
    shared_expert = "ffn.shared_experts"
    mlp_parts = ("w1", "w3", "w2")
    never_quantised = ("compressor", "weights_proj")
    trained_modules: Mapping[str, str] = {
        "self_attn.q_a_proj": "attn.wq_a",
        "self_attn.q_b_proj": "attn.wq_b",
        "self_attn.kv_proj": "attn.wkv",
        "self_attn.o_a_proj": "attn.wo_a",
        "self_attn.o_b_proj": "attn.wo_b",
        "self_attn.compressor.kv_proj": "attn.compressor.wkv",
        "self_attn.compressor.gate_proj": "attn.compressor.wgate",
        "self_attn.compressor.indexer.kv_proj": "attn.indexer.compressor.wkv",
        "self_attn.compressor.indexer.gate_proj": "attn.indexer.compressor.wgate",
        "self_attn.compressor.indexer.q_b_proj": "attn.indexer.wq_b",
        "self_attn.compressor.indexer.scorer.weights_proj": "attn.indexer.weights_proj",
        "mlp.gate": "ffn.gate",
        "mlp.shared_experts.gate_proj": "ffn.shared_experts.w1",
        "mlp.shared_experts.up_proj": "ffn.shared_experts.w3",
        "mlp.shared_experts.down_proj": "ffn.shared_experts.w2",
    }

    def __init__(self, config: ModelConfig, stored: Collection[str] = ()) -> None:
        super().__init__(config, stored)
        if any(name.startswith("model.layers.") for name in stored):  # as transformers saves it
            self.embedding, self.layers, self.head_norm = "model.embed_tokens", "model.layers", "model.norm"
            self.head_mix, self.kv_norm = "model.hc_head.hc", "norm"

    @staticmethod
    def read_config(file: ConfigFile) -> ModelConfig:
        for key, supported in FIXED_OPTIONS.items():
            file.require(key, supported)
        common = common_fields(file, file.count("head_dim"))
        layers, index_dim = common["num_layers"], file.count("index_head_dim")
        rope, compress_rope = _read_ropes(file, common["head_dim"], index_dim)
        common |= {"num_kv_heads": 1, "rope": rope}
        if file.get("dspark_block_size"):  # another kind of drafter, which has the head's prefix and its count
            common["mtp_layers"] = 0
        if file.get("swiglu_limit") is None:
            common["activation_limit"] = 10.0
        kinds = _layer_kinds(file)
        config = DeepseekV4Config(
            **common,
            windows=(file.count("sliding_window"),) * layers,
            routing=Routing(scores="sqrt_softplus", scale=file.number("routed_scaling_factor")),
            shared_width=common["expert_width"],
            query_rank=file.count("q_lora_rank"),
            out_groups=file.count("o_groups"),
            out_rank=file.count("o_lora_rank"),
            ratios=tuple(_ratio(file, kind) for kind in kinds),
            compress_rope=compress_rope,
            indexed_layers=tuple(layer for layer, kind in enumerate(kinds) if kind == INDEXED),
            index_heads=file.count("index_n_heads"),
            index_dim=index_dim,
            index_top_k=file.count("index_topk"),
            hash_layers=_hash_layers(file, layers),
            sinkhorn_rounds=file.count("hc_sinkhorn_iters", default=20),
            hc_eps=file.number("hc_eps", default=1e-6),
        )
        if config.num_heads % config.out_groups:
            raise file.error(f"o_groups must divide the {config.num_heads} attention heads")
        if index_dim % 2 or config.head_dim % 2:
            raise file.error("head_dim and index_head_dim must be even")
        if config.out_rank % 64:
            raise file.error(f"o_lora_rank must be a multiple of 64, not {config.out_rank}")
        return config

    def head_family(self, stored: Collection[str] = ()) -> Self:
        """Its layer has only the window, and routes by scores."""
        plain = {"windows": self.config.windows[:1], "ratios": (0,), "indexed_layers": (), "hash_layers": ()}
        head = self._as_head(HeadNames.within("mtp.0", "e_proj", "h_proj"), "mtp.0.norm", **plain)
        head.head_mix, head.kv_norm = "mtp.0.hc_head", DeepseekV4.kv_norm
        return head

    def choice_bias_tensor(self, layer: int) -> str | None:
        return None if layer in self.config.hash_layers else super().choice_bias_tensor(layer)

    def dense_shapes(self) -> Shapes:
        config = self.config
        shapes = super().dense_shapes() | self._mix_shapes(self.head_mix, HC_MULT, scales=1)
        for layer in range(config.num_layers):
            for mix in self.layer_mixes:
                shapes |= self._mix_shapes(f"{self.layer(layer)}.{mix}", MIXES, scales=3)
        return shapes | {
            f"{self.layer(n)}.{self.hash_table}": (config.vocab_size, config.top_k) for n in config.hash_layers
        }

    def mixer_shapes(self, layer: int) -> Shapes:
        config = self.config
        hidden, queries = config.hidden_size, config.num_heads * config.head_dim
        shapes: Shapes = {
            "wq_a.weight": (config.query_rank, hidden),
            "q_norm.weight": (config.query_rank,),
            "wq_b.weight": (queries, config.query_rank),
            "wkv.weight": (config.head_dim, hidden),
            f"{self.kv_norm}.weight": (config.head_dim,),
            "attn_sink": (config.num_heads,),
            "wo_a.weight": (config.out_groups * config.out_rank, queries // config.out_groups),
            "wo_b.weight": (hidden, config.out_groups * config.out_rank),
        }
        if config.ratios[layer]:
            shapes |= self._compressor_shapes(layer, config.head_dim)
        if layer in config.indexed_layers:
            shapes |= under("indexer", self._compressor_shapes(layer, config.index_dim))
            shapes["indexer.wq_b.weight"] = (config.index_heads * config.index_dim, config.query_rank)
            shapes["indexer.weights_proj.weight"] = (config.index_heads, hidden)
        return under(self.attention, shapes)

    def mixer_cuts(self, layer: int, rank: Rank) -> MixerCuts:
        """Every rank makes, caches and chooses the entries."""
        config, groups = self.config, rank.share(self.config.out_groups, "groups of heads")
        cuts = {
            "wq_b.weight": rows_of(rank.heads, config.head_dim),
            "attn_sink": rows_of(rank.heads, 1),
            "wo_a.weight": rows_of(groups, config.out_rank),
            "wo_b.weight": columns_of(groups, config.out_rank),
        }
        return under(self.attention, cuts), {"out_groups": len(groups)}

    def _is_of_head(self, name: str) -> bool:
        return name.startswith(("mtp.", "model.mtp."))

    def _mix_shapes(self, name: str, mixes: int, scales: int) -> Shapes:
        fn = (mixes, HC_MULT * self.config.hidden_size)
        return {f"{name}_fn": fn, f"{name}_base": (mixes,), f"{name}_scale": (scales,)}

    def _compressor_shapes(self, layer: int, dim: int) -> Shapes:
        width = 2 * dim if layer in self.config.indexed_layers else dim
        matrix, bias = (width, self.config.hidden_size), (self.config.ratios[layer], width)
        return under("compressor", {"wkv.weight": matrix, "wgate.weight": matrix, "ape": bias, "norm.weight": (dim,)})


def _read_ropes(file: ConfigFile, head_dim: int, index_dim: int) -> tuple[RopeConfig, RopeConfig]:
    """The RoPE of the layers with only a window, and that of the layers that compress."""

    def dims(section: str) -> int:
        share = file.count("qk_rope_head_dim", default=head_dim // 8) / head_dim
        share = file.number(f"{section}.partial_rotary_factor", "partial_rotary_factor", default=share)
        count = round(share * head_dim)
        if count % 2 or not 0 < count <= min(head_dim, index_dim):
            raise file.error(f"qk_rope_head_dim must be even and at most head_dim and index_head_dim, not {count}")
        return count

    if file.get("rope_parameters.compress"):
        main, compressed = (
            RopeConfig(dims(section), file.number(f"{section}.rope_theta"), read_yarn(file, section))
            for section in ("rope_parameters.main", "rope_parameters.compress")
        )
        return main, compressed
    section = rope_section(file)
    yarn = read_yarn(file, section)
    if yarn:  # it stretches the frequencies only
        yarn = replace(yarn, magnitude=file.number(f"{section}.attention_factor", default=1))
    main = RopeConfig(dims(section), file.number("rope_theta", default=1e4))
    return main, RopeConfig(main.dims, file.number("compress_rope_theta"), yarn)


def _layer_kinds(file: ConfigFile) -> list[str]:
    if file.get("layer_types"):
        return file.of_each_layer("layer_types", list(PUBLISHED_RATIOS))
    kinds = {ratio: kind for kind, ratio in PUBLISHED_RATIOS.items()}
    return [kinds[ratio] for ratio in file.of_each_layer("compress_ratios", list(kinds))]


def _ratio(file: ConfigFile, kind: str) -> int:
    if kind == WINDOWED:
        return 0
    keys = "compress_rate_csa" if kind == INDEXED else "compress_rate_hca", f"compress_rates.{kind}"
    ratio = file.count(*keys, default=PUBLISHED_RATIOS[kind], least=2)
    if LARGEST_RATIO % ratio:
        raise file.error(f"{' or '.join(keys)} must divide {LARGEST_RATIO}, not {ratio}")
    return ratio


def _hash_layers(file: ConfigFile, layers: int) -> tuple[int, ...]:
    if not file.get("mlp_layer_types"):
        return tuple(range(min(layers, file.count("num_hash_layers", least=0))))
    kinds = file.of_each_layer("mlp_layer_types", ["hash_moe", "moe"])
    return tuple(layer for layer, kind in enumerate(kinds) if kind == "hash_moe")
