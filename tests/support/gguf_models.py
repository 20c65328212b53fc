"""Converts the checkpoints of `gguf_originals` to GGUF. It shares no code with the product's reader.

tests/checkpoint/gguf/test_llama_cpp.py holds its output to that of llama.cpp's own converter.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import mkdtemp

import gguf
import numpy as np
import torch

from tests.support.checkpoints import CHAT_TEMPLATE, EOS, SPECIAL_TOKENS, read_weights
from tests.support.gguf_originals import write_original
from tests.support.releases import write_twin

Types = str | Callable[[str], str]  # of every matrix, or by GGUF's name of each
Arrays = dict[str, np.ndarray]

ARCHITECTURES = {
    "granitemoe": "granitemoe", "mixtral": "llama", "olmoe": "olmoe", "qwen2_moe": "qwen2moe", "qwen3_moe": "qwen3moe",
    "qwen3_5_moe_text": "qwen35moe", "deepseek": "deepseek", "deepseek_v4": "deepseek4", "glm4_moe": "glm4moe",
    "minimax_m2": "minimax-m2", "gpt_oss": "gpt-oss", "dbrx": "dbrx", "grok-1": "grok",
    "gemma4_text": "gemma4", "qwen3_next": "qwen3next", "qwen4_exp_text": "qwen4exp",
    **dict.fromkeys(("deepseek_v2", "deepseek_v3", "kimi_k2", "glm4_moe_lite"), "deepseek2"),
}  # fmt: skip
HYBRIDS = ("qwen35moe", "qwen3next", "qwen4exp")
MERGED = {  # as the converter now writes Flash-Next
    "hc_attn_down_inject": "hc_attn_down hc_attn_inject", "hc_ffn_down_inject": "hc_ffn_down hc_ffn_inject",
    "attn_qkv_gate": "attn_qkv attn_gate", "ssm_beta_alpha": "ssm_beta ssm_alpha",
}  # fmt: skip
PRE_TOKENIZERS = {"kimi_k2": "kimi-k2", "glm4_moe_lite": "glm4"}
KEYS = {  # GGUF's, each with its spellings in a config
    "block_count": "num_hidden_layers n_layers",
    "context_length": "max_position_embeddings max_seq_len",
    "embedding_length": "hidden_size d_model",
    "feed_forward_length": "intermediate_size ffn_hidden_size",
    "attention.head_count": "num_attention_heads n_heads",
    "attention.head_count_kv": "num_key_value_heads kv_n_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.clamp_kqv": "clip_qkv",
    "attention.sliding_window": "sliding_window",
    "attention.scale": "attention_multiplier",
    "attention.output_scale": "attn_output_multiplier",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.value_length_mla": "v_head_dim",
    "attention.output_group_count": "o_groups",
    "attention.output_lora_rank": "o_lora_rank",
    "attention.compress_ratios": "compress_ratios",
    "attention.compress_rope_freq_base": "compress_rope_theta",
    "attention.indexer.head_count": "index_n_heads indexer_n_heads",
    "attention.indexer.key_length": "index_head_dim indexer_head_dim",
    "attention.indexer.top_k": "index_topk indexer_budget",
    "rope.freq_base": "rope_theta",
    "rope.dimension_count": "rotary_dim qk_rope_head_dim",
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_truncate": "truncate",
    "expert_count": "num_local_experts num_experts n_routed_experts moe_num_experts",
    "expert_used_count": "num_experts_per_tok moe_top_k",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_scale": "routed_scaling_factor",
    "leading_dense_block_count": "first_k_dense_replace",
    "nextn_predict_layers": "num_nextn_predict_layers mtp_num_hidden_layers",
    "embedding_scale": "embedding_multiplier embedding_multiplier_scale",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling output_multiplier_scale",
    "full_attention_interval": "full_attention_interval",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "hyper_connection.count": "hc_mult hc_count",
    "hyper_connection.low_rank": "hc_lowrank",
    "hyper_connection.sinkhorn_iterations": "hc_sinkhorn_iters",
    "hyper_connection.epsilon": "hc_eps",
    "hash_layer_count": "num_hash_layers",
    "ple.ngram_size": "ngram_size",
    "ple.heads_per_ngram": "heads_per_ngram",
    "ple.conv_kernel": "ple_conv_kernel_size",
}
HASH_KEYS = {"layer_multipliers": "layer_multipliers", "ngram_heads_offsets": "head_offsets"}  # by the tensors' names
HASH_KEYS |= {"ngram_heads_vocab_sizes": "head_vocab_sizes"}
HEAD_RENAMES = [  # which make an MTP head the layer after the last, {}
    (r"^mtp\.0\.hc_head", "hc_head"),
    (r"^mtp\.(0\.)?norm", "mtp.shared_head.norm"),
    (r"^mtp\.pre_fc_norm_(\w)\w+", r"mtp.\1norm"),
    (r"^mtp\.fc_(\w)\w+", r"mtp.\1_proj"),
    (r"^mtp\.fc", "mtp.eh_proj"),
    (r"^mtp\.hyper_connection_mixer\.", "mtp.nextn.hc_head_"),
    (r"^mtp\.(layers\.0\.|0\.)?", "layers.{}."),
]
BESIDE_HEAD = re.compile(r"(model\.embed_tokens|embed|(model\.)?norm|(lm_)?head)\.weight")  # in a file of its own
RENAMES = [  # applied in turn
    (r".*\.ngram_embedding\.shard_(\d+)\.weight", r"table.\1"),
    (r"\.ple\.(\w+?)(_proj)?\.", r".ple_\1."),
    (r"^(model\.embed_tokens|transformer\.wte|embed)\.", "token_embd."),
    (r"^(model\.norm|transformer\.norm_f|norm)\.", "output_norm."),
    (r"^(lm_)?head\.", "output."),
    (r"^hc_head", "output_hc"),
    (r"^(model\.layers|transformer\.blocks|layers)\.", "blk."),
    (r"\.scale$", ".weight"),
    (r"^model\.hyper_connection_mixer\.", "output_hc_"),
    (r"attn_hyper_connection\.", "hc_attn_"),
    (r"mlp_hyper_connection\.", "hc_ffn_"),
    (r"_hc_norm", "_norm"),
    (r"input_mix_weight_|block_(?=inject)|(?<=inject)_weight", ""),
    (r"self_attn\.indexer\.(index_)?", "indexer."),
    (r"(_fn|_base|_scale|\.ape|\.tid2eid|\.sinks|\.attn_sink|mlp\.[wv]\d)$", r"\1.weight"),
    (r"input_layernorm|norm_attn_norm\.norm_1|pre_attn_norm", "attn_norm"),
    (r"post_attention_layernorm|pre_moe_norm", "ffn_norm"),
    (r"post_attn_norm|norm_attn_norm\.norm_2", "attn_output_norm"),
    (r"post_moe_norm", "layer_output_norm"),
    (r"\.attn\.q_norm", ".attn_q_a_norm"),
    (r"\.(self_attn|norm_attn_norm\.attn|attn)\.", ".attn_"),
    (r"attn_(o_proj|out_proj)", "attn_output"),
    (r"attn_wo_", "attn_output_"),
    (r"attn_Wqkv", "attn_qkv"),
    (r"attn_attn_sink", "attn_sinks"),
    (r"attn_kv_norm", "attn_kv_a_norm"),
    (r"attn_indexer\.wq_b", "indexer.attn_q_b"),
    (r"attn_indexer\.weights_proj", "indexer.proj"),
    (r"attn_indexer\.", "indexer_"),
    (r"(compressor\.|attn_)w", r"\1"),
    (r"compressor\.", "compressor_"),
    (r"(\.attn_\w+)_proj(_with)?", r"\1"),
    (r"_layernorm", "_norm"),
    (r"linear_attn\.in_proj_qkvz", "ssm_in"),
    (r"linear_attn\.in_proj_ba", "ssm_ba"),
    (r"linear_attn\.in_proj_qkv", "attn_qkv"),
    (r"linear_attn\.in_proj_z", "attn_gate"),
    (r"linear_attn\.in_proj_a", "ssm_alpha"),
    (r"linear_attn\.in_proj_b", "ssm_beta"),
    (r"linear_attn\.A_log", "ssm_a"),
    (r"linear_attn\.dt_bias", "ssm_dt.bias"),
    (r"linear_attn\.(conv1d|norm|out)(_proj)?", r"ssm_\1"),
    (r"(eh_proj|enorm|hnorm)", r"nextn.\1"),
    (r"shared_head\.norm", "nextn.shared_head_norm"),
    (r"ffn\.gate\.bias|\w+\.(gate\.)?e_score_correction_bias", "exp_probs_b.bias"),
    (r"(\d)\.(mlp|block_sparse_moe|moe_block|ffn)\.", r"\1.ffn_"),
    (r"ffn_gate\.tid2eid", "ffn_gate_tid2eid"),
    (r"ffn_(gate|router\.layer|router)\.", "ffn_gate_inp."),
    (r"ffn_shared_expert_gate", "ffn_gate_inp_shexp"),
    (r"(gate_proj|w1|\.linear)\.", r".gate."),
    (r"((?<!gate_)up_proj|w3|v1|linear_v)\.", ".up."),
    (r"(down_proj|w2|linear_1)\.", ".down."),
    (r"ffn_shared_experts?\.+(\w+)", r"ffn_\1_shexp"),
    (r"ffn_experts\.(\d+)\.+(\w+)", r"ffn_\2.\1"),
    (r"ffn_experts\.mlp\.+(\w+)", r"ffn_\1_exps"),
    (r"ffn_\.", "ffn_"),
    (r"ffn_(input_linear\.weight|experts\.gate_up_proj)$", "ffn_gate_up_exps.weight"),
    (r"ffn_(output_linear\.weight|experts\.down_proj)$", "ffn_down_exps.weight"),
    (r"ffn_experts\.(\w+)_proj_bias", r"ffn_\1_exps.bias"),
]
GEMMA_NAMES = [  # what becomes of the names that only Gemma has, after those
    (r"ffn_norm", "post_attention_norm"),
    (r"pre_feedforward_norm\.", "ffn_norm."),
    (r"_feedforward_", "_ffw_"),
    (r"router\.proj", "ffn_gate_inp"),
    (r"router\.weight", "ffn_gate_inp.scale"),
    (r"router\.per_expert_scale\.weight", "ffn_down_exps.scale"),
    (r"layer_scalar", "layer_output_scale.weight"),
    (r"experts\.(\w+)_proj", r"ffn_\1_exps.weight"),
]
TYPES_OF_32 = ("Q8_0", "Q4_0", "Q5_1", "BF16", "Q4_1", "MXFP4", "Q5_0")
KEPT_IN_F32 = re.compile(r"\.bias$|gate_inp|conv1d|_ape|hc_\w*fn\.|_inject(?<!down_inject)")
# The gguf package cannot quantise to these, so they get random blocks. Each FP16 field has its offset and its size.
FP16_FIELDS = {
    "Q2_K": {80: 1, 82: 1.5}, "Q3_K": {108: 1}, "Q4_K": {0: 1, 2: 7.5}, "Q5_K": {0: 1, 2: 15.5}, "Q6_K": {208: 1},
    **{name: {0: 1} for name in ("IQ4_NL", "IQ4_XS", "IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS")},
}  # fmt: skip


@dataclass
class Conversion:
    """Change `keys` and `tensors` as you like, and then write it."""

    architecture: str
    keys: dict  # without the architecture's name
    tensors: dict[str, tuple[str, np.ndarray]]  # each with its type; a quantised one is its rows' bytes
    exact: dict[str, torch.Tensor]  # the values that the tensors stand for, in the original's names and layout
    others: dict = field(default_factory=dict)  # keys that are not the architecture's

    def write(self, path: Path, **options) -> Path:
        """`options` are GGUFWriter's, such as `split_max_tensors`."""
        writer = gguf.GGUFWriter(path, self.architecture, **options)
        for key, value in ({f"{self.architecture}.{k}": v for k, v in self.keys.items()} | self.others).items():
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            is_wide = key.endswith(tuple(HASH_KEYS.values())) and isinstance(value, list)
            writer.add_key_value(key, value, kind, gguf.GGUFValueType.UINT64 if is_wide else None)
        for name, (kind, data) in self.tensors.items():
            writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[kind])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return writer.format_shard_names(path)[0]


def mixed(name: str, turns=TYPES_OF_32) -> str:
    """Types differ between layers and between projections, but not among a layer's experts."""
    return turns[sum(map(ord, "".join(name.split(".")[:3]))) % len(turns)]


def write_gguf_model(root: Path, name: str, types: Types = "Q8_0", wide: bool = False, **changes) -> tuple[Path, Path]:
    """A GGUF of `gguf_originals.CONFIGS[name]`, and a safetensors folder of its values. K and IQ types need `wide`."""
    root.mkdir(parents=True, exist_ok=True)
    own = Path(mkdtemp(dir=root))
    original = write_original(own / "original", name, wide, **changes)
    conversion = convert(original, types)
    return conversion.write(own / "model.gguf"), write_twin(original, own / "twin", conversion.exact)


def convert(original: Path, types: Types = "Q8_0", layouts: tuple[str, ...] = ()) -> Conversion:
    """`layouts` may ask for other tensors: attn_qkv, ffn_gate_up_exps, attn_kv_b, ssm_in, "each expert", "unmerged".

    "head" asks for the MTP head's own file, and "no head" for the model's file that goes with it.
    """
    config = json.loads((original / "config.json").read_text())
    for section in ("attn_config", "ffn_config", "rope_scaling", "rope_parameters"):
        config |= config.get(section) or {}
    architecture, weights = ARCHITECTURES[config["model_type"]], read_weights(original)
    if "no head" in layouts or (architecture == "deepseek4" and "head" not in layouts):
        config, layouts = config | dict.fromkeys(KEYS["nextn_predict_layers"].split()), (*layouts, "no head")
    keys = _keys(architecture, config, layouts)
    constants = {name: weights.pop(name) for name in list(weights) if name.endswith(tuple(HASH_KEYS))}
    keys |= {f"ple.{HASH_KEYS[name.rpartition('.')[2]]}": values.tolist() for name, values in constants.items()}

    # The conversion is done on the values' positions, which then also tell where each rounded value came from.
    values = np.concatenate([weight.float().numpy().ravel() for weight in weights.values()])
    pieces = np.split(np.arange(len(values)), np.cumsum([weight.numel() for weight in weights.values()]))
    places = {name: piece.reshape(weights[name].shape) for name, piece in zip(weights, pieces, strict=False)}
    tensors, random = {}, np.random.default_rng(0)
    for name, place in _arranged(architecture, keys, _wanted(places, config, layouts), layouts).items():
        data = values[place]
        if "tid2eid" in name:
            tensors[name] = "I32", data.astype(np.int32)
        elif name.endswith("ssm_a"):
            tensors[name] = "F32", -np.exp(data)
        elif data.ndim == 1 or KEPT_IN_F32.search(name):
            tensors[name] = "F32", data + (architecture in HYBRIDS and "norm" in name and "ssm" not in name)
        else:
            kind = types if isinstance(types, str) else types(name)
            kind = "Q8_0" if data.shape[-1] % gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][0] else kind
            tensors[name] = kind, _quantised(data, kind, random)
            values[place] = gguf.dequantize(tensors[name][1], gguf.GGMLQuantizationType[kind])
    if "head" in layouts:
        keys = {key: value for key, value in keys.items() if not key.startswith("ple.")}
    if architecture == "gemma4":
        pairs = np.arange(config["global_head_dim"] // 2)
        rotates = pairs < len(pairs) * config["full_attention"]["partial_rotary_factor"]
        tensors["rope_freqs.weight"] = "F32", np.where(rotates, 1, 1e30).astype(np.float32)
    exact = {name: torch.from_numpy(values[place]) for name, place in places.items()}
    exact |= {name: weight for name, weight in weights.items() if not weight.is_floating_point()} | constants
    return Conversion(architecture, keys, tensors, exact, _tokenizer(original, config))


def _wanted(originals: Arrays, config: dict, layouts: tuple[str, ...]) -> Arrays:
    last, wanted = config.get("num_hidden_layers"), {}
    for name, array in originals.items():
        is_of_head = name.startswith(("mtp.", f"model.layers.{last}."))
        if "no head" not in layouts if is_of_head else "head" not in layouts or BESIDE_HEAD.fullmatch(name):
            for pattern, replacement in HEAD_RENAMES:
                name = re.sub(pattern, replacement.format(last), name)
            wanted[name] = array
    return wanted


def _keys(architecture: str, config: dict, layouts: tuple[str, ...]) -> dict:
    keys = {key: config[name] for key, names in KEYS.items() for name in names.split() if config.get(name) is not None}
    keys["block_count"] += keys.get("nextn_predict_layers", 0)
    if scoring := config.get("scoring_func", "sigmoid" * (architecture == "glm4moe")):
        keys["expert_gating_func"] = {"softmax": 1, "sigmoid": 2, "sqrtsoftplus": 4}[scoring]
    if config.get("norm_topk_prob") and "n_routed_experts" in config:
        keys["expert_weights_norm"] = True
    if "partial_rotary_factor" in config:
        keys["rope.dimension_count"] = int(config["head_dim"] * config["partial_rotary_factor"])
    if "mscale_all_dim" in config:
        keys["rope.scaling.yarn_log_multiplier"] = 0.1 * config["mscale_all_dim"]
    if architecture in ("gpt-oss", "minimax-m2"):
        keys["expert_feed_forward_length"] = config["intermediate_size"]
    elif architecture == "dbrx":
        keys["attention.layer_norm_epsilon"] = 1e-5
    elif architecture in HYBRIDS:
        keys["ssm.inner_size"] = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        if architecture != "qwen3next":
            keys["rope.dimension_sections"] = [*config["mrope_section"], 0]
        if architecture == "qwen4exp":
            attends = [kind == "full_attention" for kind in config["layer_types"]]
            attends += [True] * keys.get("nextn_predict_layers", 0)
            keys["attention.compress_ratios"] = [config["indexer_compress_ratio"] * one for one in attends]
            if layers := [number - 1 for number in config["ple_layer_ids"]]:
                keys |= {"ple.layers": layers, "ple.eos_token_id": config["eos_token_id"]}
    elif architecture == "gemma4":
        sliding = [kind == "sliding_attention" for kind in config["layer_types"]]
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            keys |= {key: config["global_head_dim"], f"{key}_swa": config["head_dim"]}
        keys |= {
            "attention.sliding_window_pattern": sliding,
            "attention.head_count_kv": [config[f"num_{'global_' * (not one)}key_value_heads"] for one in sliding],
            "rope.freq_base_swa": config["sliding_attention"]["rope_theta"],
            "final_logit_softcapping": config["final_logit_softcapping"],
        }
    elif architecture == "deepseek4":
        keys["swiglu_clamp_exp"] = [config["swiglu_limit"]] * keys["block_count"]
    elif architecture == "deepseek2":
        rank, rope = config["kv_lora_rank"], config["qk_rope_head_dim"]
        keys["attention.key_length"] = config["qk_nope_head_dim"] + rope
        if "attn_kv_b" in layouts:
            keys["attention.value_length"] = keys.pop("attention.value_length_mla")
        else:
            keys["attention.key_length_mla"] = keys["attention.key_length"]
            keys |= {"attention.head_count_kv": 1, "attention.key_length": rank + rope, "attention.value_length": rank}
    return keys


def _arranged(architecture: str, keys: dict, originals: Arrays, layouts: tuple[str, ...]) -> Arrays:
    tensors: Arrays = {}
    for name, array in originals.items():
        for pattern, replacement in RENAMES + GEMMA_NAMES * (architecture == "gemma4"):
            name = re.sub(pattern, replacement, name)
        if architecture in (*HYBRIDS, "glm4moe", "gpt-oss"):
            name = name.replace(".ffn_norm", ".post_attention_norm")
        tensors |= _reshaped(architecture, keys, name, array, layouts)

    def join(name: str, parts: list[str], how: Callable) -> None:
        if all(part in tensors for part in parts):
            tensors[name] = how([tensors.pop(part) for part in parts])

    if shards := sum(name.startswith("table.") for name in tensors):
        join("per_layer_token_embd.weight", [f"table.{number}" for number in range(shards)], np.concatenate)
    for layer in (f"blk.{number}" for number in range(keys["block_count"])):
        for part in ("gate", "up", "down") if "each expert" not in layouts else ():
            each = [f"{layer}.ffn_{part}.{expert}.weight" for expert in range(keys["expert_count"])]
            join(f"{layer}.ffn_{part}_exps.weight", each, np.stack)
        join(f"{layer}.nextn.eh_proj.weight", [f"{layer}.{part}_proj.weight" for part in "eh"], np.hstack)
        if "ffn_gate_up_exps" in layouts or (architecture == "gemma4" and "unmerged" not in layouts):
            both = [f"{layer}.ffn_{part}_exps.weight" for part in ("gate", "up")]
            join(f"{layer}.ffn_gate_up_exps.weight", both, np.hstack)
        for name, parts in MERGED.items() if architecture == "qwen4exp" and "unmerged" not in layouts else ():
            join(f"{layer}.{name}.weight", [f"{layer}.{part}.weight" for part in parts.split()], np.concatenate)
        for end in ("weight", "bias") if "attn_qkv" in layouts else ():
            join(f"{layer}.attn_qkv.{end}", [f"{layer}.attn_{part}.{end}" for part in "qkv"], np.concatenate)
    return tensors


def _reshaped(architecture: str, keys: dict, name: str, array: np.ndarray, layouts: tuple[str, ...]) -> Arrays:
    stem, heads = name.split(".")[2] if name.startswith("blk.") else name, keys["attention.head_count"]
    if architecture in ("llama", "granitemoe", "deepseek") and stem in ("attn_q", "attn_k"):
        count = heads if stem == "attn_q" else keys["attention.head_count_kv"]
        array = np.stack(np.split(array.reshape(count, -1, *array.shape[1:]), 2, 1), 2).reshape(array.shape)
    elif stem == "ssm_in" and stem not in layouts:
        groups, key_dim = np.split(array, keys["ssm.group_count"]), keys["ssm.state_size"]
        edges = [key_dim, 2 * key_dim, (len(groups[0]) + 2 * key_dim) // 2]
        q, k, v, z = map(np.concatenate, zip(*(np.split(group, edges) for group in groups), strict=True))
        return {name.replace(stem, "attn_qkv"): np.concatenate((q, k, v)), name.replace(stem, "attn_gate"): z}
    elif "indexer.qk_proj" in name:
        q, k = np.split(array, [-keys["attention.indexer.key_length"]])
        return {name.replace("qk_", "q_"): q, name.replace("qk_", "k_"): k}
    elif stem == "ple_conv1d" or (architecture == "qwen3next" and stem.startswith("ssm_")):
        array = array.squeeze()
    elif architecture in HYBRIDS and stem in ("ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt", "attn_gate"):
        array = _in_turns(array, keys)
    elif architecture in HYBRIDS and stem in ("attn_qkv", "ssm_conv1d"):
        width = keys["ssm.inner_size"]
        array = np.concatenate((array[:-width], _in_turns(array[-width:], keys))).squeeze()
    elif stem == "ssm_out":
        array = _in_turns(array.T, keys).T
    elif stem == "ffn_gate_inp_shexp":
        array = array[0]
    elif stem == "attn_kv_b" and stem not in layouts:
        k, v = np.split(array.reshape(heads, -1, array.shape[1]), [-keys["attention.value_length_mla"]], 1)
        return {name.replace("kv_b", "k_b"): k.swapaxes(1, 2), name.replace("kv_b", "v_b"): v}
    elif architecture == "dbrx" and stem.endswith("_exps"):
        array = array.reshape(keys["expert_count"], -1, array.shape[1])
        array = array.swapaxes(1, 2) if "down" in stem else array
    elif architecture == "gpt-oss" and name.endswith("_exps.weight"):
        array = array.swapaxes(1, 2)
    if stem == "ffn_gate_up_exps":
        gate, up = (array[:, ::2], array[:, 1::2]) if architecture == "gpt-oss" else np.split(array, 2, 1)
        return {name.replace("gate_up", "gate"): gate, name.replace("gate_up", "up"): up}
    return {name: array}


def _in_turns(rows: np.ndarray, keys: dict) -> np.ndarray:
    """The first value head of every key head, then the second of each, and so on."""
    heads = np.split(rows, keys["ssm.time_step_rank"])
    each = len(heads) // keys["ssm.group_count"]
    return np.concatenate([head for first in range(each) for head in heads[first::each]])


def _quantised(data: np.ndarray, name: str, random: np.random.Generator) -> np.ndarray:
    kind = gguf.GGMLQuantizationType[name]
    if name not in FP16_FIELDS:
        return gguf.quantize(np.ascontiguousarray(data), kind)
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (data.size // weights, size), np.uint8)

    def set_scales(scale: float) -> None:
        scales = scale * random.uniform(0.7, 1.3, (len(blocks), 1))
        for offset, factor in FP16_FIELDS[name].items():
            blocks[:, offset : offset + 2] = (factor * scales).astype(np.float16).view(np.uint8)

    set_scales(1)
    set_scales(data.std() / gguf.dequantize(blocks[:64], kind).std())
    return blocks.reshape(*data.shape[:-1], -1)


def _tokenizer(original: Path, config: dict) -> dict:
    letters = json.loads((original / "tokenizer.json").read_text())["model"]["vocab"]
    padding = [f"[PAD{token}]" for token in range(len(letters) + len(SPECIAL_TOKENS), config["vocab_size"])]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": PRE_TOKENIZERS.get(config["model_type"], "gpt-2"),
        "tokenizer.ggml.tokens": sorted(letters, key=letters.get) + SPECIAL_TOKENS + padding,
        "tokenizer.ggml.token_type": [1] * len(letters) + [3] * len(SPECIAL_TOKENS) + [5] * len(padding),
        "tokenizer.ggml.eos_token_id": EOS,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": CHAT_TEMPLATE,
    }
