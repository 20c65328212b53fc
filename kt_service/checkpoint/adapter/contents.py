"""Gives every tensor in an adapter's headers its place in the model, or fails."""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cache, cached_property

from kt_service.checkpoint.adapter import pairs
from kt_service.checkpoint.adapter.folder import KT_EXPERTS, SAVE_AGAIN, AdapterFolder, GilSharer, require_floats
from kt_service.checkpoint.adapter.names import BASE_LAYER, Dense, Fused, Routed, TargetFinder, parse_factor, unwrapped
from kt_service.checkpoint.adapter.options import MERGE, Options, Scaling
from kt_service.checkpoint.adapter.pairs import PairLayout, StoredPair
from kt_service.checkpoint.families.family import Family
from kt_service.checkpoint.tensor_files import StoredTensor, some
from kt_service.common.errors import StartError

LONGEST_NAME = 300
RELEASE = re.compile(r"([0-9]{1,4})\.([0-9]{1,4})\.([0-9]{1,4})(.*)")
ALL_SWAPPED, NONE_SWAPPED = (0, 19, 0), (0, 19, 1)  # before both, those were swapped that are held as [out, in]


@dataclass(slots=True)
class TrainedModule:
    name: str
    target: Dense | Routed | Fused
    of_embedding: bool
    a: StoredTensor
    b: StoredTensor


class Contents:
    def __init__(self, folder: AdapterFolder, family: Family, share_gil: GilSharer) -> None:
        self.dense: dict[str, dict[range, StoredPair]] = defaultdict(dict)  # by module, then by its rows
        # By layer and the parts that a pair holds, then by expert, where None is all of them.
        self.experts: dict[int, dict[tuple[str, ...], dict[int | None, StoredPair]]] = defaultdict(dict)
        self.copies: list[tuple[str, StoredTensor]] = []  # of the embedding and the head
        self.skipped: list[str] = []
        self._folder, self._options, self._family = folder, folder.options, family
        self._plain = cache(pairs.plain)  # one for tens of thousands of modules

        modules = self._find_modules(share_gil)
        wrappers = [(module.target, module.a) for module in modules if isinstance(module.target, Fused)]
        self._fused = FusedExperts(wrappers, self._options, family)
        trained_names = [self._trained_name(module, share_gil) for module in modules]
        for module, scaling in zip(modules, self._options.scalings(trained_names), strict=True):
            share_gil()
            self._place(module, scaling)

    def _find_modules(self, share_gil: GilSharer) -> list[TrainedModule]:
        names, modules, left = TargetFinder(self._family), [], []
        halves: dict[tuple[str, bool, str], StoredTensor] = {}
        for tensor in self._folder.tensors:
            share_gil()
            name = unwrapped(tensor.name) if len(tensor.name) <= LONGEST_NAME else ""
            if factor := parse_factor(name):
                key = factor.module, factor.of_embedding, factor.side
                if (other := halves.setdefault(key, tensor)) is not tensor:
                    raise _twice(other, tensor)
            elif table := name.endswith(".weight") and names.tables.get(name[:-7].removesuffix(BASE_LAYER)):
                self.copies.append((table, tensor))
            else:
                left.append(tensor.name[:LONGEST_NAME])
        for (name, of_embedding, side), tensor in halves.items():
            share_gil()
            partner = halves.get((name, of_embedding, "B" if side == "A" else "A"))
            target = names.target(name)
            if target is None or (of_embedding and names.tables.get(name) != self._family.embedding):
                (self.skipped if names.never_runs(name) else left).append(tensor.name)
            elif partner is None:
                raise StartError(f"{tensor} lacks the other factor of its pair; {SAVE_AGAIN}")
            elif side == "A":
                modules.append(TrainedModule(name, target, of_embedding, tensor, partner))
        if left:
            raise self._left_over(left)
        if not modules:
            raise StartError(f"{self._folder.path} holds no LoRA tensors for the language model; {SAVE_AGAIN}")
        return modules

    def _trained_name(self, module: TrainedModule, share_gil: GilSharer) -> str:
        """What `rank_pattern` and `alpha_pattern` are matched against: a targeted parameter's name is its own."""
        share_gil()
        if isinstance(module.target, Fused):
            return f"{module.target.module}.{self._fused.parameter(module.target)}"
        weight = f"{module.name}.weight"
        return weight if isinstance(module.target, Dense) and self._options.targets_parameter(weight) else module.name

    def _place(self, module: TrainedModule, scaling: Scaling) -> None:
        target = module.target
        if module.a.path.name == KT_EXPERTS:  # KTransformers' kernels know neither rsLoRA nor patterns
            scaling = Scaling(self._options.rank, self._options.alpha / self._options.rank)
        if isinstance(target, Dense):
            self._place_dense(module, target, scaling)
        elif isinstance(target, Fused):
            pair = self._pair(module, self._fused.layout(target, scaling.rank), scaling)
            self._place_routed(Routed(target.layer, None, self._fused.parts(target)), pair)
        else:
            config = self._family.config
            sizes = scaling.rank, *pairs.shape_of(config, target.parts)
            layout = pairs.stacked(*sizes, config.num_experts) if target.expert is None else self._plain(*sizes)
            self._place_routed(target, self._pair(module, layout, scaling))

    def _place_dense(self, module: TrainedModule, target: Dense, scaling: Scaling) -> None:
        cut = (copy.shape[0] for table, copy in self.copies if table == target.name and len(copy.shape) == 2)
        rows = target.rows[: next(cut, None)]  # a trainer may have cut the table short
        if module.of_embedding:
            layout = pairs.plain(scaling.rank, target.depth, len(rows)).transposed()
        else:
            layout = pairs.plain(scaling.rank, len(rows), target.depth)
        for taken, other in self.dense[target.name].items():
            if taken.start < rows.stop and rows.start < taken.stop:
                raise _twice(other.a, module.a)
        self.dense[target.name][rows] = self._pair(module, layout, scaling)

    def _place_routed(self, target: Routed, pair: StoredPair) -> None:
        if "down" in target.parts and target.layer in self._family.config.prescaled_layers:
            raise StartError(
                f"{pair.a} changes the experts' down_proj, which this model's conversion has multiplied by their "
                "scales; serve the safetensors release, or a GGUF that is not NVFP4"
            )
        for parts, placed in self.experts[target.layer].items():
            if parts == target.parts:
                other = placed.get(target.expert) or placed.get(None)
                if other or target.expert is None:
                    raise _twice((other or next(iter(placed.values()))).a, pair.a)
            elif set(parts) & set(target.parts):
                raise _twice(next(iter(placed.values())).a, pair.a)
        self.experts[target.layer].setdefault(target.parts, {})[target.expert] = pair

    def _pair(self, module: TrainedModule, layout: PairLayout, scaling: Scaling) -> StoredPair:
        for tensor, shapes in ((module.a, layout.a_shapes), (module.b, layout.b_shapes)):
            require_floats(tensor)
            if tensor.shape not in shapes:
                expected = " or ".join(str(list(shape)) for shape in shapes)
                raise StartError(
                    f"{tensor} has shape {list(tensor.shape)} where {expected} is expected at rank {scaling.rank}; "
                    f"check that the config belongs to these tensors, and {self._same_model()}"
                )
        return StoredPair(module.a, module.b, layout, *scaling)

    def _left_over(self, names: list[str]) -> StartError:
        found = f"{self._folder.path} holds {some(names)}"
        if any(".lora_experts." in name for name in names):
            return StartError(f"{found}: KTransformers' added experts are not LoRA; train without them")
        if self._options.whole_weights and not any(".lora_" in name for name in names):
            return StartError(f"{found}: {self._options.whole_weights} is not supported; train without it, or {MERGE}")
        model_type = self._family.config.model_type
        return StartError(f"{found}, for which this {model_type} model has no place; check {self._same_model()}")

    def _same_model(self) -> str:
        named = self._options.base_model
        return "that the adapter was trained on this model" + (f" (its config names {named!s:.200})" if named else "")


def _twice(one: StoredTensor, other: StoredTensor) -> StartError:
    return StartError(f"{one} and {other} are for the same matrix; keep one of the two")


class FusedExperts:
    """PEFT's pairs for parameters that hold all experts. Their keys omit which parameter, and which way round."""

    def __init__(self, wrappers: list[tuple[Fused, StoredTensor]], options: Options, family: Family) -> None:
        """Each wrapper comes with its A."""
        self._wrappers, self._options, self._family = wrappers, options, family
        self._depths: dict[str, list[int]] = defaultdict(list)
        for fused, _ in wrappers:
            self._depths[fused.module].append(fused.depth)

    def parameter(self, fused: Fused) -> str:
        named = [name for name in fused.parameters if self._options.targets_parameter(f"{fused.module}.{name}")]
        for parameters in (named, list(fused.parameters)):
            if sorted(self._depths[fused.module]) == list(range(len(parameters))):
                return parameters[-1 - fused.depth]
        raise self._options.error(
            f"target_parameters must say which of {', '.join(fused.parameters)} the tensors of {fused.module} are for, "
            "and the file must have a pair for each; use the config that was saved with the adapter"
        )

    def parts(self, fused: Fused) -> tuple[str, ...]:
        return fused.parameters[self.parameter(fused)]

    def layout(self, fused: Fused, rank: int) -> pairs.PairLayout:
        experts, (rows, depth) = self._family.config.num_experts, pairs.shape_of(self._family.config, self.parts(fused))
        if self._family.flat_experts:
            if self.parts(fused) == ("down",):
                return pairs.flat(rank, depth, rows, experts).transposed()
            return pairs.flat(rank, rows, depth, experts)
        grouped = self._options.groups_b_by_expert(self.parameter(fused))
        if self._swapped:
            return pairs.fused(rank, depth, rows, experts, grouped).transposed()
        return pairs.fused(rank, rows, depth, experts, grouped)

    @cached_property
    def _swapped(self) -> bool:
        """Whether PEFT took the inputs for the outputs. Shapes tell best, and one that is not square tells for all."""
        for fused, a in self._wrappers:
            rows, depth = pairs.shape_of(self._family.config, self.parts(fused))
            if rows != depth:
                return a.shape[-1:] == (rows,)
        version, held_transposed = self._options.peft_version, self._family.transposed_experts
        if held_transposed and not version:
            return False
        if match := RELEASE.fullmatch(version):
            release, between_releases = tuple(map(int, match.groups()[:3])), bool(match[4])
            if not (between_releases and (0, 18, 1) < release <= NONE_SWAPPED):
                return release == ALL_SWAPPED or (release < ALL_SWAPPED and not held_transposed)
        raise self._options.error(
            "releases of PEFT differ in which way round they store fused experts, and these are square, "
            'so peft_version must name the release that trained them, as in "peft_version": "0.19.1"'
        )
