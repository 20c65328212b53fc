"""MTP heads against their references. A wrong head still gives right answers, so no other test would find it."""

from contextlib import ExitStack, closing
from functools import cache

import pytest
import torch
from torch.nn.functional import silu

from kt_service.checkpoint.formats import expand
from kt_service.checkpoint.heads import stored_head
from kt_service.checkpoint.weights import open_checkpoint, open_stored
from kt_service.common.settings import Settings
from kt_service.runner.kernels.cpu.backend import CpuBackend
from kt_service.runner.kernels.torch_backend import TorchBackend
from kt_service.runner.layers.loader import Loader
from kt_service.runner.models import load_head, load_model
from kt_service.runner.worker.inputs import made_up_chunk, make_batch
from tests.runner.models.heads import FAMILIES, IN_TRANSFORMERS, Judge, TransformersJudge, write_with_head
from tests.support.parity import RANDOM_BOUND, random_texts
from tests.support.simulated_gpu import NoHostReads, poisoned

DEPTH = 3  # drafts after the first
TEXTS = random_texts((70, 6, 20, 35))  # whose drafts cross the edges of pages and blocks
QUICK = ("qwen3_5_moe", "qwen4_moe", "deepseek_v3", "deepseek_v4")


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


@pytest.mark.parametrize("family", regular(FAMILIES, QUICK))
def test_first_and_further_drafts(judged, cpu, family):
    folder, reference = judged(family)
    reference.check(Ours(folder, cpu))
    reference.check(Ours(folder, TorchBackend(torch.device("cpu")), NoHostReads))
