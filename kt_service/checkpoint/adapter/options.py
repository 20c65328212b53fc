"""An adapter's config. Each option is followed, has no effect after training, or is refused by name."""

import json
import math
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from kt_service.checkpoint.adapter import first_match
from kt_service.checkpoint.config import read_json
from kt_service.common.errors import StartError

FOLLOWED = {
    *("peft_type", "task_type", "peft_version", "init_lora_weights", "auto_mapping", "base_model_name_or_path"),
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "target_parameters"),
    *("bias", "modules_to_save", "lora_B_layout", "unsloth_fused_expert_lora"),
}
WITHOUT_EFFECT = {
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),  # the tensors show these
    *("ensure_weight_tying", "fan_in_fan_out", "lora_dropout", "inference_mode", "revision", "runtime_config"),
    *("megatron_config", "megatron_core", "qalora_group_size"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),  # init_lora_weights decides
    *("lora_dtype", "lorap_lr_ratio", "lorap_emb_lr"),  # ms-swift's
    *("unsloth_training_method", "unsloth_load_in_4bit"),  # Unsloth's notes on the base model's precision
}
VARIANTS = {
    *("use_dora", "lora_bias", "use_qalora", "use_bdlora"),
    *("alora_invocation_tokens", "layer_replication", "trainable_token_indices"),
}
INITS_THAT_KEEP_THE_BASE = ("none", "true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
B_LAYOUTS = ("rank_major", "grouped_by_expert")
LARGEST_ALPHA = 1e30
MATCH_SECONDS = 5
MERGE = "merge the adapter into the model with PEFT's merge_and_unload, and serve the result"


class Scaling(NamedTuple):
    rank: int
    scale: float


class Options:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._values = read_json(path, "save the adapter again")
        self._refuse_variants()
        self.rank = self._get("r", _is_rank, "a whole number of at least 1")
        self.alpha = self._get("lora_alpha", _is_alpha, "a number")
        self._rank_stabilised = self._get("use_rslora", lambda value: type(value) is bool, "true or false", False)
        self._ranks = self._get("rank_pattern", _all_are(dict, _is_rank), "an object of ranks of at least 1", {})
        self._alphas = self._get("alpha_pattern", _all_are(dict, _is_alpha), "an object of numbers", {})
        parameters = self._get("target_parameters", _all_are(list, lambda v: type(v) is str), "a list of names", [])
        self._parameters = frozenset(parameters)
        self.base_model = self._values.get("base_model_name_or_path")
        self.peft_version = str(self._values.get("peft_version") or "")  # releases before 0.18 do not record it

    @property
    def whole_weights(self) -> str:
        """The options, if any, that had PEFT train and save weights of the model itself."""
        names = ("modules_to_save", "bias")
        return " and ".join(self._shown(name) for name in names if (self._values.get(name) or "none") != "none")

    def targets_parameter(self, name: str) -> bool:
        return not self._parameters.isdisjoint(first_match.endings_of(name))

    def scalings(self, names: list[str]) -> list[Scaling]:
        """`names` are those that the trainer had for the modules or parameters."""
        ranks = self._by_pattern("rank_pattern", self._ranks, names, self.rank)
        alphas = self._by_pattern("alpha_pattern", self._alphas, names, self.alpha)
        pairs = list(zip(ranks, alphas, strict=True))
        known = {
            (r, alpha): Scaling(r, alpha / (math.sqrt(r) if self._rank_stabilised else r)) for r, alpha in set(pairs)
        }
        return [known[pair] for pair in pairs]

    def groups_b_by_expert(self, parameter: str) -> bool:
        """PEFT deals a fused B's columns to the experts in turn. Unsloth used to give each expert a block of them."""
        record = _object(self._values.get("unsloth_fused_expert_lora"))
        if record.get("lora_A_layout", B_LAYOUTS[1]) != B_LAYOUTS[1]:
            raise self.error(f"this lora_A_layout in unsloth_fused_expert_lora is not supported; {MERGE}")
        places = _object(_object(record.get("parameters")).get(parameter)), record, self._values
        layout = next(filter(None, (place.get("lora_B_layout") for place in places)), None)
        if layout is None and _object(self._values.get("auto_mapping")).get("unsloth_fixed"):
            raise self.error(
                "Unsloth has stored the B of fused experts in two orders, and this does not say which; add "
                '"lora_B_layout": "grouped_by_expert" if its own MoE kernels trained the adapter before '
                'unsloth_zoo 2026.9.6, and "rank_major" otherwise'
            )
        if layout not in (None, *B_LAYOUTS):
            raise self.error(f"lora_B_layout must be {' or '.join(B_LAYOUTS)}, not {layout!r}")
        return layout == B_LAYOUTS[1]

    def error(self, problem: str) -> StartError:
        return StartError(f"{self.path}: {problem}")

    def _refuse_variants(self) -> None:
        for name, supported in {"peft_type": "LORA", "task_type": "CAUSAL_LM"}.items():
            if str(self._values.get(name) or supported).upper() != supported:
                raise self.error(f"{self._shown(name)} is not supported; use an adapter in which it is {supported}")
        if str(self._values.get("init_lora_weights")).lower() not in INITS_THAT_KEEP_THE_BASE:
            raise self.error(
                f"{self._shown('init_lora_weights')} is not supported, since the adapter may fit only base weights "
                f"that PEFT has changed; save it with path_initial_model_for_weight_conversion, or {MERGE}"
            )
        for name, value in self._values.items():
            switched_on = value or (value == {} and name.endswith("_config"))
            if switched_on and name not in FOLLOWED and name not in WITHOUT_EFFECT:
                is_variant = name in VARIANTS or name.endswith("_config")
                cure = "train without it" if is_variant else "remove it from the config if it is only a note"
                raise self.error(f"{self._shown(name)} is not supported; {cure}, or {MERGE}")

    def _get(self, name: str, is_valid: Callable[[Any], bool], wanted: str, default: Any = None) -> Any:
        value = default if self._values.get(name) is None else self._values[name]
        if value is None:
            raise self.error(f"{name} is missing; use the config that was saved with the adapter")
        if not is_valid(value):
            raise self.error(f"{name} must be {wanted}, but {self._shown(name)}")
        return value

    def _shown(self, name: str) -> str:
        return f"{name} = {json.dumps(self._values[name]):.100}"

    def _by_pattern(self, option: str, patterns: dict[str, Any], names: list[str], default: Any) -> list[Any]:
        if not patterns:
            return [default] * len(names)
        command = sys.executable, "-I", "-S", "-W", "ignore", first_match.__file__, str(MATCH_SECONDS)
        done = subprocess.run(command, input=json.dumps([list(patterns), names]), capture_output=True, text=True)
        if done.returncode:
            problem = done.stderr.strip() or f"takes over {MATCH_SECONDS} s to match"
            raise self.error(f"{option} {problem}; write its keys as the names of modules")
        values = list(patterns.values())
        return [default if place is None else values[place] for place in json.loads(done.stdout)]


def _is_rank(value: Any) -> bool:
    return type(value) is int and 1 <= value < 2**31


def _is_alpha(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= LARGEST_ALPHA


def _all_are(container: Any, is_valid: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda v: type(v) is container and all(map(is_valid, v.values() if container is dict else v))


def _object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
