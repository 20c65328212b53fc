"""Every mixer's kernels on seeded walks of prompts, decodes and drafts, of which a random share is taken back.

The judge is torch on each sequence's accepted tokens alone, as one prompt, on pages that have no room for drafts.
"""

import random
from contextlib import closing
from dataclasses import dataclass, replace

import pytest
import torch

from kt_service.common.settings import Settings
from kt_service.runner.kernels import delta_net
from kt_service.runner.kernels.compressed_attention import attend
from kt_service.runner.kernels.compressor import Entries, Norm, Pooling, Unfinished, cache_tokens, compress, rope_heads
from kt_service.runner.kernels.cpu.backend import CpuBackend
from kt_service.runner.kernels.delta_net import UPDATE_TAIL, DeltaNetWeights, gated_delta_net
from kt_service.runner.kernels.fp8_cache import FP8_PAIRS, dims_in_word
from kt_service.runner.kernels.gpu import attention as gpu_attention
from kt_service.runner.kernels.gpu.backend import TritonBackend
from kt_service.runner.kernels.hyper_connections import TAIL
from kt_service.runner.kernels.indexer import choose_entries
from kt_service.runner.kernels.latent_up import LatentUp
from kt_service.runner.kernels.mla import LatentPages, MLAHeads, MLAShape, cache_latents
from kt_service.runner.kernels.ngram_embedding import NGramWeights, add_ngrams
from kt_service.runner.kernels.sparse_attention import attend_blocks
from kt_service.runner.kernels.torch_backend import PAGE_TOKENS, AttentionScoring, KVPages, TorchBackend
from kt_service.runner.scheduler.groups import SPARE_PAGE
from tests.runner.kernels.batches import batch_of, poison_of
from tests.runner.kernels.test_mla import random_up
from tests.runner.kernels.triton_harness import compiled_for, every_target, machine_code, resources

CPU, EPS = torch.device("cpu"), 1e-6


@dataclass(frozen=True)
class Page:
    shape: tuple
    dtype: torch.dtype = torch.float32
    axis: int | None = None  # along which the entries of PAGE_TOKENS positions lie. None: it is a sequence's state


def weights(kernels, *shapes):
    """The same on every device, at every call."""
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(shape, generator=generator).to(kernels.device) for shape in shapes]


def angles(positions, dims):
    turns = positions[:, None] * 0.6 ** torch.arange(dims // 2, device=positions.device)
    return torch.cat((turns.cos(), turns.sin()), 1)


@dataclass(frozen=True)
class DeltaNet:
    key_heads: int = 1
    key_dim: int = 24
    heads: int = 2
    value_dim: int = 40
    runs_ahead = False  # whether it can take back tokens that were not drafts

    @property
    def channels(self):
        return 2 * self.key_heads * self.key_dim + self.heads * self.value_dim

    @property
    def width(self):
        return self.channels + self.heads * (self.value_dim + 2)

    def pages(self, max_drafts):
        updates = [Page((max_drafts, self.heads, self.key_dim + self.value_dim + UPDATE_TAIL))] if max_drafts else []
        return [Page((4 + max_drafts, self.channels)), Page((self.heads, self.key_dim, self.value_dim)), *updates]

    def __call__(self, kernels, x, paged, state, pages):
        taps, rates, biases, norm = weights(kernels, (4, self.channels), self.heads, self.heads, self.value_dim)
        net = DeltaNetWeights(taps, rates.abs() / 8, biases, norm, 1e-4)
        return kernels.operation(gated_delta_net)(x, net, state, *pages)


@dataclass(frozen=True)
class NGrams:
    hidden: int = 40
    runs_ahead = True

    @property
    def width(self):
        return 5 * self.hidden

    def pages(self, max_drafts):
        return [Page((7 + max_drafts, 2 * self.hidden))]

    def __call__(self, kernels, x, paged, state, pages):
        embedding = NGramWeights(*weights(kernels, (2, self.hidden), (2, self.hidden), (3, 2 * self.hidden)), 3, EPS)
        queries, projected = x.tensor_split([2 * self.hidden], 1)
        residual = x.new_zeros(len(x), 2 * self.hidden + TAIL)
        kernels.operation(add_ngrams)(residual, queries.bfloat16(), projected, embedding, state, *pages)
        return residual


@dataclass(frozen=True)
class GQA:
    heads: int = 6
    kv_heads: int = 2
    dim: int = 48
    window: int = 0
    cap: float = 0.0
    has_sinks: bool = False
    dtype: torch.dtype = torch.bfloat16
    runs_ahead = True

    @property
    def width(self):
        return 2 * (self.heads + self.kv_heads) * self.dim

    def pages(self, max_drafts):
        words = self.dim // dims_in_word(self.dtype)
        keys, values = (self.kv_heads, words, PAGE_TOKENS), (self.kv_heads, PAGE_TOKENS, words)
        return [Page(keys, self.dtype, 2), Page(values, self.dtype, 1)]

    def __call__(self, kernels, x, paged, state, pages):
        norms, sinks = weights(kernels, (2, self.dim), self.heads)
        scoring = AttentionScoring(self.dim**-0.5, self.window, self.cap, sinks + 2 if self.has_sinks else None)
        qkv, gate = x.tensor_split([-self.heads * self.dim], 1)
        return kernels.self_attention(
            qkv, angles(paged.positions, 16), norms, EPS, scoring, paged, KVPages(*pages), gate
        )


@dataclass(frozen=True)
class MLA:
    shape: MLAShape
    dtype: torch.dtype = torch.bfloat16
    runs_ahead = True

    @property
    def width(self):
        return self.shape.heads * (self.shape.nope + self.shape.rope) + self.shape.entry

    def pages(self, max_drafts):
        return [Page((PAGE_TOKENS, self.shape.rank // dims_in_word(self.dtype) + self.shape.rope), self.dtype, 0)]

    def __call__(self, kernels, x, paged, state, pages):
        shape, cos_sin = self.shape, angles(paged.positions, self.shape.rope)
        cache = LatentPages(*pages, *weights(kernels, shape.rank))
        up = kernels.operation(LatentUp)(kernels, random_up(shape, "bf16")[0], shape.heads, shape.nope)
        q = kernels.operation(cache_latents)(x, None, EPS, cos_sin, paged.cache_slots, cache)
        return kernels.operation(MLAHeads)(shape, up, shape.nope**-0.5, kernels.device)(q, cos_sin, paged, cache)


def compressor_pages(ratio, parts, dim, max_drafts):
    return [Page((PAGE_TOKENS // ratio, dim), torch.bfloat16, 0), Page((1 + max_drafts, parts, 2, dim))]


def compressed(kernels, x, pooling, ratio, paged, state, pages):
    entries, unfinished = Entries(pages[0], ratio, paged), Unfinished(pages[1], state.cache_slots)
    kernels.operation(compress)(x, pooling, angles(paged.positions & -ratio, 8), unfinished, entries)
    return entries


@dataclass(frozen=True)
class Sparse:
    heads: int = 3
    dim: int = 32
    runs_ahead = True

    @property
    def width(self):
        return (2 * self.heads + 2 + 5) * self.dim

    def pages(self, max_drafts):
        return [Page((1, PAGE_TOKENS, self.dim), torch.bfloat16, 1)] * 2 + compressor_pages(4, 1, self.dim, max_drafts)

    def __call__(self, kernels, x, paged, state, pages):
        dim, cos_sin, cache = self.dim, angles(paged.positions, 8), KVPages(pages[0].mT, pages[1], keys_in_rows=True)
        qkv, gate, index_q, index_k = x.split([(self.heads + 2) * dim, self.heads * dim, 4 * dim, dim], 1)
        pooling = Pooling(Norm(*weights(kernels, dim), EPS), by_halves=True)
        keys = compressed(kernels, index_k, pooling, 4, paged, state, pages[2:])
        index_q = kernels.operation(rope_heads)(index_q.unflatten(1, (4, dim)), None, cos_sin, True)
        chosen = kernels.operation(choose_entries)(index_q, None, keys, 3)
        q = kernels.rope_and_cache(qkv, cos_sin, None, EPS, paged, cache)
        return kernels.operation(attend_blocks)(q, dim**-0.5, chosen, 4, paged, cache, gate)


@dataclass(frozen=True)
class Compressed:
    """The window is short, so that the entries weigh much. They serve as the indexer's keys too."""

    ratio: int = 4
    parts: int = 2
    top_k: int = 0
    heads: int = 3
    dim: int = 32
    runs_ahead = True

    @property
    def width(self):
        return (self.heads + 1 + 2 * self.parts) * self.dim + self.heads

    def pages(self, max_drafts):
        recent = Page((PAGE_TOKENS, self.dim), torch.bfloat16, 0)
        return [recent, *compressor_pages(self.ratio, self.parts, self.dim, max_drafts)]

    def __call__(self, kernels, x, paged, state, pages):
        heads, dim, cos_sin = self.heads, self.dim, angles(paged.positions, 8)
        gains, bias, sinks = weights(kernels, dim, (self.ratio, self.parts, dim), heads)
        q, kv, projected, factors = x.split([heads * dim, dim, 2 * self.parts * dim, heads], 1)
        q, norm, recent, chosen = q.unflatten(1, (heads, dim)), Norm(gains, EPS), Entries(pages[0], 1, paged), None
        kernels.operation(cache_tokens)(kv, norm, cos_sin, recent)
        far = compressed(kernels, projected, Pooling(norm, bias), self.ratio, paged, state, pages[1:])
        if self.top_k:
            index_q = kernels.operation(rope_heads)(q, None, cos_sin)
            chosen = kernels.operation(choose_entries)(index_q, factors, far, self.top_k)
        scoring = AttentionScoring(0.5 / dim**0.5, 3, sinks=sinks)
        return kernels.operation(attend)(q, norm, scoring, cos_sin, recent, far, chosen)


class Sequences:
    """A mixer's pages, NaN wherever no batch may read. A sequence has two sets of them, and moves to and fro."""

    def __init__(self, mixer, kernels, count, max_length, max_drafts):
        self._mixer, self._kernels, self._kinds = mixer, kernels, mixer.pages(max_drafts)
        width = max_length // PAGE_TOKENS + 2
        self._tables = 1 + torch.randperm(2 * count * width, device=kernels.device).view(count, 2, width)
        self._pages = [
            torch.full(
                (1 + 2 * count * width, *page.shape), poison_of(page.dtype), dtype=page.dtype, device=kernels.device
            )
            for page in self._kinds
        ]

    def run(self, inputs, starts, drafts=0, padding=0):
        """Gives each sequence's outputs. Those of padding lie on the spare page."""
        table = torch.nn.functional.pad(self._tables[:, 0], (0, 0, 0, padding), value=SPARE_PAGE)
        inputs, starts = inputs + [torch.randn_like(inputs[0])] * padding, starts + [0] * padding
        ends = [start + len(x) for start, x in zip(starts, inputs, strict=True)]
        batches = [replace(batch_of(table, starts, ends, size), drafts=drafts) for size in (PAGE_TOKENS, 0)]
        if isinstance(self._kernels, TritonBackend) and batches[0].is_uniform:  # the host does not know the lengths
            batches = [replace(batch, spans=batch.spans.to("meta")) for batch in batches]
        out = self._mixer(self._kernels, torch.cat(inputs).to(self._kernels.device), *batches, self._pages)
        return out.flatten(1).float().cpu().split([len(x) for x in inputs])[: len(self._tables)]

    def cut(self, sequence, length):
        """Poisons the entries that need a position from `length` on."""
        for kind, pages in zip(self._kinds, self._pages, strict=True):
            if kind.axis is not None:
                size, table = kind.shape[kind.axis], self._tables[sequence, 0]
                numbers = torch.arange(length * size // PAGE_TOKENS, len(table) * size, device=table.device)
                pages.movedim(1 + kind.axis, 1)[table[numbers // size], numbers % size] = poison_of(kind.dtype)

    def move(self, sequence):
        old, new = self._tables[sequence]
        for pages in self._pages:
            pages[new], pages[old] = pages[old], poison_of(pages.dtype)
        self._tables[sequence] = self._tables[sequence].flip(0)


def walk(mixer, kernels, seed, kinds, max_drafts=7, count=2, first_tokens=40):
    """The largest error of an accepted token's output, as a share of the usual size.

    `kinds` has a letter for each step: p, prompts beside decodes; o, one token each; d, some drafts; D, the most; and
    a, one token each that a later batch may take back, as a draft head's are.
    """
    rng, max_length = random.Random(seed), first_tokens + len(kinds) * (12 + max_drafts)
    torch.manual_seed(seed)
    sequences = Sequences(mixer, kernels, count, max_length, max_drafts)
    inputs, outputs, furthest = [[] for _ in range(count)], [[] for _ in range(count)], [0] * count
    for number, kind in enumerate(kinds):
        drafts = {"d": rng.randint(1, max_drafts), "D": max_drafts}.get(kind, 0)
        counts = [1 + drafts] * count
        if kind == "p":
            counts = [rng.randint(2, 12) if number else first_tokens, *rng.choices([1, 2, 5], k=count - 1)]
            rng.shuffle(counts)
        new = [torch.randn(tokens, mixer.width) for tokens in counts]
        results = sequences.run(new, list(map(len, inputs)), drafts, padding=0 if kind == "p" else rng.randint(0, 1))
        for sequence, (own, made) in enumerate(zip(inputs, outputs, strict=True)):
            own += new[sequence]
            made += results[sequence]
            furthest[sequence] = max(furthest[sequence], len(own))
            least = max(1, furthest[sequence] - max_drafts) if kind == "a" and mixer.runs_ahead else len(own) - drafts
            length = rng.choice([least, len(own), rng.randint(least, len(own))])
            del own[length:], made[length:]
            sequences.cut(sequence, length)
            if rng.random() < 0.3:
                sequences.move(sequence)
    judge = Sequences(mixer, TorchBackend(CPU), count, max_length, 0)
    expected = torch.cat(judge.run([torch.stack(own) for own in inputs], [0] * count))
    errors = torch.cat([torch.stack(made) for made in outputs]) - expected
    return (errors.norm(dim=1) / expected.norm(dim=1).clamp(min=expected.norm(dim=1).median())).max()


MIXERS = {
    "delta_net": DeltaNet(),
    "ngrams": NGrams(),
    "gqa": GQA(),
    "gqa_window": GQA(5, 1, 64, window=9, cap=2.0, has_sinks=True, dtype=FP8_PAIRS),
    "mla": MLA(MLAShape(heads=5, rank=48, nope=24, rope=8, value=16)),
    "mla_fp8": MLA(MLAShape(heads=3, rank=80, nope=24, rope=12, value=24), FP8_PAIRS),
    "sparse": Sparse(),
    "compressed": Compressed(ratio=8, parts=1),
    "compressed_chosen": Compressed(top_k=3),
}
PUBLISHED = {
    "qwen3.5_delta_net": DeltaNet(16, 128, 32, 128),
    "qwen3.5_gqa": GQA(16, 2, 256),
    "qwen3.5_gqa_fp8": GQA(16, 2, 256, dtype=FP8_PAIRS),
    "qwen3_gqa": GQA(32, 4, 128),
    "gpt_oss": GQA(64, 8, 64, window=128, has_sinks=True),
    "gemma": GQA(16, 2, 512),
    "glm_flash": MLA(MLAShape(heads=20, rank=512, nope=192, rope=64, value=256)),
}
every_mixer = pytest.mark.parametrize("mixer", MIXERS.values(), ids=MIXERS)
long = pytest.mark.long
# Each kind of step follows drafts, and a sequence may begin with them.
WALKS = "pDdDpDoDaaapddaaDdpdoDaaaoDDp", "DDaaaDpdoddpDaaadD", "oDpDDoaaaDdp"
SHORT_WALK = "pDdpDoaaDo"
every_walk = pytest.mark.parametrize(
    ("seed", "kinds", "max_drafts"),
    [(0, SHORT_WALK, 7), *(pytest.param(*case, most, marks=long) for case in enumerate(WALKS) for most in (1, 7))],
)
BOUND = 0.015  # a few roundings to BF16


@every_mixer
@every_walk
def test_in_torch(mixer, seed, kinds, max_drafts):
    assert walk(mixer, TorchBackend(CPU), seed, kinds, max_drafts) < BOUND


@every_mixer
@every_walk
def test_in_the_engine(mixer, seed, kinds, max_drafts):
    with closing(CpuBackend(Settings(model=""))) as kernels:
        assert walk(mixer, kernels, seed, kinds, max_drafts) < BOUND


def test_a_state_that_keeps_rejected_drafts_fails_the_walk(monkeypatch):
    catch_up = delta_net._catch_up
    monkeypatch.setattr(delta_net, "_catch_up", lambda state, updates, start: catch_up(state, updates, start + 1))
    assert walk(DeltaNet(), TorchBackend(CPU), 0, "DDD") > 5 * BOUND


def test_the_engine_keeps_drafts_with_their_token_in_a_batch_of_several_waves():
    with closing(CpuBackend(Settings(model=""))) as kernels:
        assert walk(DeltaNet(2, 21, 4, 171), kernels, 0, "pDDo", max_drafts=16, count=17) < BOUND


@pytest.mark.parametrize("name", ["delta_net", "gqa_window"])
def test_a_few_steps_in_triton(triton_device, name):
    assert walk(MIXERS[name], TritonBackend(triton_device), 0, "DDp", max_drafts=3, count=1, first_tokens=3) < BOUND


@long
@every_mixer
def test_in_triton(triton_device, mixer):
    assert walk(mixer, TritonBackend(triton_device), 0, SHORT_WALK, max_drafts=5) < BOUND


@long
@pytest.mark.parametrize("full_grid", [1, 12])
@pytest.mark.parametrize("mixer", [GQA(), GQA(5, 1, 64, window=70, has_sinks=True)], ids=["whole", "window"])
def test_gqa_in_one_split_and_in_splits_of_several_blocks(triton_device, monkeypatch, mixer, full_grid):
    monkeypatch.setattr(gpu_attention, "FULL_GRID", full_grid)
    assert walk(mixer, TritonBackend(triton_device), 0, "pDD", count=1, first_tokens=253) < BOUND


@long
@every_mixer
@pytest.mark.parametrize("max_drafts", [1, 16])
def test_the_fewest_and_the_most_drafts_in_triton(triton_device, mixer, max_drafts):
    assert walk(mixer, TritonBackend(triton_device), 1, "DDaaDpdo", max_drafts) < BOUND


@pytest.mark.gpu
@pytest.mark.parametrize("mixer", PUBLISHED.values(), ids=PUBLISHED)
def test_in_triton_at_the_published_sizes(mixer):
    assert walk(mixer, TritonBackend(torch.device("cuda")), 0, WALKS[0], first_tokens=700) < BOUND


def compile_steps(mixer, target, token_counts):
    pages = [torch.empty(1, *page.shape, dtype=page.dtype) for page in mixer.pages(7)]
    with compiled_for(target) as kernels:
        for tokens in token_counts:
            batches = (batch_of(torch.zeros(1, 512), [5000], [5000 + tokens], size) for size in (PAGE_TOKENS, 0))
            batches = (replace(batch, drafts=tokens - 1) for batch in batches)
            mixer(TritonBackend(CPU), torch.empty(tokens, mixer.width), *batches, pages)
    return kernels


@long
@every_target
@pytest.mark.parametrize("mixer", PUBLISHED.values(), ids=PUBLISHED)
def test_few_kernels_serve_every_depth_and_spill_little(target, mixer):
    kernels = compile_steps(mixer, target, range(2, 9))
    names = [kernel.name for kernel in kernels]
    assert max(map(names.count, set(names) - {"_multiply"})) <= 2
    assert max(resources(kernel)["STACK"] for kernel in kernels) <= (40 if target == 120 else 32)


@long
@every_target
def test_room_for_drafts_leaves_a_states_tile_in_its_layout(target):
    """Triton may pass the whole tile through shared memory to meet an update, which triples a decode's instructions."""
    advance, _ = compile_steps(PUBLISHED["qwen3.5_delta_net"], target, [1])
    assert advance.metadata.shared <= 1024 and machine_code(advance).count("BAR.") <= 16
