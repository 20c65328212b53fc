"""MTP heads against their references. A wrong head still gives right answers, so no other test would find it."""

import shutil
from contextlib import ExitStack, closing
from functools import cache

import pytest
import torch
from torch.nn.functional import silu

from kt_service.checkpoint.families import qwen3_5_moe
from kt_service.checkpoint.families.family import HeadNames
from kt_service.checkpoint.formats import expand
from kt_service.checkpoint.heads import stored_head
from kt_service.checkpoint.weights import open_checkpoint, open_stored
from kt_service.common.settings import Settings
from kt_service.runner.kernels.cpu.backend import CpuBackend
from kt_service.runner.kernels.gpu.backend import TritonBackend
from kt_service.runner.kernels.torch_backend import TorchBackend
from kt_service.runner.layers.loader import Loader
from kt_service.runner.models import load_head, load_model
from kt_service.runner.worker.inputs import made_up_chunk, make_batch
from tests.runner.models.deepseek_v4 import FP8_MATRICES
from tests.runner.models.heads import FAMILIES, IN_TRANSFORMERS, Judge, TransformersJudge, write_with_head
from tests.support.checkpoints import read_weights, replace_weights
from tests.support.parity import RANDOM_BOUND, random_texts
from tests.support.releases import write_release, write_twin
from tests.support.simulated_gpu import NoHostReads, poisoned

DEPTH = 3  # drafts after the first
TEXTS = random_texts((70, 6, 20, 35))  # whose drafts cross the edges of pages and blocks
KINDS = ("qwen3_5_moe", "qwen4_moe", "deepseek_v3", "deepseek_v4")  # one of each kind of head and of attention


def regular(names, quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.long) for name in names]


class PlainExperts:
    def __init__(self, stored):
        self._stored = stored

    def submit(self, layer, x, ids, weights):
        config, out = self._stored.config, torch.zeros(x.shape)
        limit, device = config.activation_limit or torch.inf, x.device
        x, ids, weights = x.float().cpu(), ids.cpu(), weights.cpu()
        for number in range(config.num_experts):
            matrices = self._stored.read(config.moe_layers[layer], number)
            gate, up, down = (torch.from_numpy(expand(matrix)[0].astype("float32")) for matrix in matrices)
            inner = silu((x @ gate.T).clamp(max=limit)) * (x @ up.T).clamp(-limit, limit)
            out += inner @ down.T * (weights * (ids == number)).sum(1, keepdim=True)
        self._out = out.to(device)

    def wait(self):
        return self._out


class Ours:
    """Calls a model and its head as the runner does."""

    def __init__(self, folder, kernels, guard=ExitStack, **options):
        checkpoint, self._device, self._guard = open_checkpoint(folder, "auto"), kernels.device, guard
        self.load, stored = Loader(checkpoint, kernels, **options), stored_head(checkpoint.family, folder)
        self.model, self._experts = load_model(self.load), PlainExperts(open_stored(folder).experts)
        self.head = load_head(self.load, self.model, stored.checkpoint, PlainExperts(stored.experts))

    @torch.inference_mode()
    def logits(self, texts):
        """For each text, what `Judge.logits` gives."""
        mixers = [layer.mixer for layer in (*self.model.layers, self.head.layer)]
        longest = max(map(len, texts))
        self._pages = {group: group.pages_for(longest) for mixer in mixers for group in mixer.page_bytes}
        for mixer in mixers:
            for _, pages in mixer.allocate({group: 1 + count * len(texts) for group, count in self._pages.items()}):
                poisoned(pages)
        lengths = [len(text) - DEPTH - 1 for text in texts]
        spans = [(0, length) for length in lengths]
        batch = self._batch(texts, spans, self._experts)
        residual, delta = self.model.embed(batch), None
        for layer in self.model.layers:
            delta = layer.feed(residual, layer.mix(residual, delta, batch), batch)
        with self._guard():
            state = self.head.state_of(residual, delta)
        rows = []
        for depth in range(DEPTH + 1):
            batch = self._batch([text[1:] for text in texts], spans, self.head.experts)
            with self._guard():
                residual = self.head.embed(state, batch)
            delta = self.head.layer.feed(residual, self.head.layer.mix(residual, None, batch), batch)
            with self._guard():
                state, logits = self.head.head(residual, delta)
            counts = [count for _, count in spans]
            rows.append(logits.cpu().split(counts))
            state = torch.stack([part[-1] for part in state.split(counts)])
            spans = [(length + depth, 1) for length in lengths]
        return [torch.cat(parts) for parts in zip(*rows, strict=True)]

    def _batch(self, texts, spans, experts):
        chunks = [made_up_chunk(start, count, list(self._pages)) for start, count in spans]
        for number, (chunk, text) in enumerate(zip(chunks, texts, strict=True)):
            chunk.sequence.token_ids[:] = text
            for group, count in self._pages.items():
                chunk.sequence.pages[group] = list(range(1 + number * count, 1 + (number + 1) * count))
        return make_batch(chunks, list(self._pages), experts, self._device)


class Reference:
    def __init__(self, folder, judge=Judge, texts=TEXTS):
        self.texts, judges = texts, (judge(folder, dtype) for dtype in (torch.float32, torch.bfloat16))
        self._exact, rounded = ([each.logits(text, DEPTH) for text in texts] for each in judges)
        self._bf16_error = self._errors(rounded)[0]

    def _errors(self, logits):
        """Of first drafts, and of further ones. Medians, since rounding tips a few choices of experts over."""
        errors = [(ours - exact).abs().mean(1) for ours, exact in zip(logits, self._exact, strict=True)]
        return [torch.cat([row[part] for row in errors]).median() for part in (slice(-DEPTH), slice(-DEPTH, None))]

    def ratios(self, ours):
        ratios = [round(float(error / self._bf16_error), 2) for error in self._errors(ours.logits(self.texts))]
        print("first drafts and further ones:", ratios)
        return ratios

    def check(self, ours):
        assert all(ratio <= RANDOM_BOUND for ratio in self.ratios(ours))


@pytest.fixture(scope="module")
def judged(tmp_path_factory):
    @cache
    def folder_and_reference(family):
        changes = {"ple_layer_ids": []} if family.startswith("qwen4") else {}  # only the runner reads n-gram tables
        folder = write_with_head(tmp_path_factory.mktemp(family), family, **changes)
        return folder, Reference(folder, TransformersJudge if family in IN_TRANSFORMERS else Judge)

    return folder_and_reference


@pytest.fixture(scope="module")
def cpu():
    with closing(CpuBackend(Settings(model="", device="cpu", kt_cpuinfer=1))) as kernels:
        yield kernels


@pytest.mark.parametrize("family", regular(FAMILIES, ["qwen3_5_moe", "qwen4_moe", "deepseek_v4"]))
def test_first_and_further_drafts(judged, cpu, family):
    folder, reference = judged(family)
    reference.check(Ours(folder, cpu))
    reference.check(Ours(folder, TorchBackend(torch.device("cpu")), NoHostReads))


@pytest.mark.long
@pytest.mark.parametrize("family", IN_TRANSFORMERS)
def test_the_written_equations_are_those_of_transformers(judged, family):
    folder, _ = judged(family)
    ours, theirs = (judge(folder).logits(TEXTS[0], DEPTH) for judge in (Judge, TransformersJudge))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.long
@pytest.mark.parametrize("family", KINDS)
def test_in_triton(judged, triton_device, family):
    reference = Reference(folder := judged(family)[0], texts=random_texts((19, 6)))
    reference.check(Ours(folder, TritonBackend(triton_device), NoHostReads))


def swap_inputs(head):
    if len(head._projections) == 2:
        head._projections.reverse()
    else:
        matrix = head._projections[0].matrix
        matrix.copy_(matrix.roll(matrix.shape[1] // 2, 1))


def state_before_the_models_norm(head):
    head.state_of = lambda residual, delta: head._state(residual + delta)


def state_before_its_own_norm(head):
    right = head.head
    head.head = lambda residual, delta: (head._state(residual + delta), right(residual, delta)[1])


def state_without_the_last_block(head):
    right = head.state_of
    head.state_of = lambda residual, delta: right(residual, torch.zeros_like(delta))


def the_other_mean(head):
    head._one_mean = not head._one_mean


FAULTS = {
    "swapped inputs": ("qwen3_5_moe", swap_inputs),
    "swapped projections": ("deepseek_v4", swap_inputs),
    "no norm of the embedding": ("deepseek_v3", lambda head: head._embedding_norm.weight.fill_(1)),
    "no norm of the state": ("qwen3_5_moe", lambda head: head._state_norm.weight.fill_(1)),
    "the model's last norm for its own": ("deepseek_v3", lambda head: vars(head).update(_own_norm=head._models_norm)),
    "the state before the model's norm": ("qwen3_5_moe", state_before_the_models_norm),
    "the state before its own norm": ("deepseek_v3", state_before_its_own_norm),
    "streams without the last block": ("deepseek_v4", state_without_the_last_block),
    "one mean over all streams": ("qwen4_moe", the_other_mean),
}


@pytest.mark.long
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found(judged, fault):
    family, plant = FAULTS[fault]
    folder, reference = judged(family)
    ours = Ours(folder, TorchBackend(torch.device("cpu")))
    plant(ours.head)
    assert max(reference.ratios(ours)) > 2 * RANDOM_BOUND


def matrices(*modules):
    return lambda name: name.removesuffix(".weight").endswith(modules) and name.endswith(".weight")


def of_experts(within):
    return lambda name: name.startswith(within) and ".experts." in name and name.endswith(".weight")


BLOCKS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
RELEASES = {
    "Qwen3.5 in FP8": ("qwen3_5_moe", "block fp8", matrices(*BLOCKS)),
    "Qwen3-Next in NVFP4, but for its head": ("qwen3_next", "nvfp4, modelopt", of_experts("model.")),
    "GLM in NVFP4": ("glm4_moe", "nvfp4", of_experts("model.")),
    "GLM in FP8": ("glm4_moe", "channel fp8", matrices(*BLOCKS)),
    "DeepSeek-V3": ("deepseek_v3", "block fp8", matrices(*BLOCKS, "a_proj", "b_proj", "with_mqa")),
    "DeepSeek-V4 in FP8": ("deepseek_v4", "block fp8, e8m0 scales", matrices(*FP8_MATRICES, "e_proj", "h_proj")),
    "DeepSeek-V4's experts": ("deepseek_v4", "mxfp4, deepseek", of_experts("")),
}


@pytest.mark.long
@pytest.mark.parametrize("name", RELEASES)
def test_a_quantised_release(tmp_path, cpu, name):
    family, layout, is_quantised = RELEASES[name]
    original = write_with_head(tmp_path / "original", family)
    exact = write_release(original, tmp_path / "release", layout, is_quantised)
    Reference(write_twin(original, tmp_path / "twin", exact)).check(Ours(tmp_path / "release", cpu))


def test_only_the_frequent_tokens_get_logits(judged, cpu, monkeypatch):
    folder = judged("qwen3_5_moe")[0]
    whole = Ours(folder, cpu).logits(TEXTS[1:2])[0]
    monkeypatch.setattr(qwen3_5_moe, "FREQUENT_TOKENS", (range(64), range(128, 192), range(256, 260)))
    ours = Ours(folder, cpu)
    assert ours.head.tokens.tolist() == [*range(64), *range(128, 192), *range(256, 260)]
    assert torch.equal(ours.logits(TEXTS[1:2])[0], whole[:, ours.head.tokens])


def test_a_head_copies_no_table_and_takes_no_room_in_a_lora_slot(judged):
    folder, kernels = judged("qwen3_5_moe")[0], TorchBackend(torch.device("cpu"))
    ours, alone = Ours(folder, kernels), Loader(open_checkpoint(folder, "auto"), kernels)
    load_model(alone)
    assert ours.load.targets.modules == alone.targets.modules
    assert ours.load.targets.store.slot_bytes(8) == alone.targets.store.slot_bytes(8)
    assert ours.head._embedding is ours.model._embedding
    assert ours.head._outputs[0].data_ptr() == ours.model._head.matrix.data_ptr()


@pytest.mark.long
def test_streams_through_one_joined_projection_as_a_gguf_has_it(judged, cpu, tmp_path, monkeypatch):
    folder, reference = judged("deepseek_v4")
    weights, names = read_weights(folder), HeadNames.within("mtp.0", "eh_proj")
    weights["mtp.0.eh_proj.weight"] = torch.cat([weights.pop(f"mtp.0.{part}_proj.weight") for part in "eh"], 1)
    replace_weights(joined := shutil.copytree(folder, tmp_path / "joined"), weights)
    monkeypatch.setattr(HeadNames, "within", lambda *_: names)
    reference.check(Ours(joined, cpu))
