"""Every operation of the runner in torch: the reference that faster kernels are tested against.

The residual stream is FP32. Inputs of matrix products are BF16, and products FP32. The KV cache is BF16 or FP8.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import gelu, scaled_dot_product_attention, silu, softplus

from kt_service.checkpoint.config import Routing
from kt_service.checkpoint.cuts import join_rows
from kt_service.checkpoint.formats import PANEL_ROWS, Matrix, expand
from kt_service.common.records import PAGE_TOKENS
from kt_service.runner.kernels.fp8_cache import dims_in_word, from_words, to_words
from kt_service.runner.kernels.pinning import in_host_memory

Operation = TypeVar("Operation", bound=Callable[..., Any])

SCORE_ITEMS = 1 << 24  # the most attention scores that exist at once


@dataclass(frozen=True)
class KVPages:
    """One layer's cache. Keys are stored transposed, so that a page's tokens are the lanes of a vector.

    Sparse attention gathers a few tokens at a time, so its keys lie in rows, and `keys` is a transposed view of them.
    """

    keys: Tensor  # BF16 or FP8_PAIRS [pages, kv_heads, a head's words, PAGE_TOKENS]
    values: Tensor  # the same, [pages, kv_heads, PAGE_TOKENS, a head's words]
    keys_in_rows: bool = False

    @property
    def head_shape(self) -> tuple[int, int]:
        """The KV heads, and the dims of each."""
        return self.keys.shape[1], self.keys.shape[2] * dims_in_word(self.keys.dtype)


@dataclass(frozen=True)
class PagedBatch:
    """Where a batch's tokens stand in one group of the cache. All tensors are int32, with contiguous rows.

    Pages hold anything, NaN included, until they are written; so do those that a window has left behind.

    Drafts may be rejected. So a sequence's next batch may begin at any position after the first token of a batch with
    drafts, on these pages or on copies of them, and must compute as if the later tokens had never been there.
    """

    positions: Tensor  # [tokens]
    cache_slots: Tensor  # [tokens]: page * the group's page_tokens + offset; for a recurrent state, its page
    page_table: Tensor  # [sequences, at least the most pages]
    spans: Tensor  # [sequences, 3] on the host: first token, tokens, context length with those tokens
    device_spans: Tensor  # the same on the device. A replayed CUDA graph sees new values only in this one
    drafts: int = 0  # if any, each sequence has one token and then so many drafts, and only the device knows its length

    @property
    def is_decode(self) -> bool:
        """Whether each sequence has one token."""
        return len(self.positions) == len(self.spans)

    @property
    def is_uniform(self) -> bool:
        """Whether each sequence has 1 + `drafts` tokens. A graph may replay that, so only shapes may guide launches."""
        return self.is_decode or self.drafts > 0

    @property
    def max_tokens(self) -> int:
        """The tokens of the sequence that has the most."""
        return 1 + self.drafts if self.is_uniform else int(self.spans[:, 1].max())

    def last_tokens(self) -> tuple[Tensor, "PagedBatch"]:
        """Where each sequence's last token is, and the batch of only those."""

        def narrowed(spans: Tensor) -> Tensor:
            ones = torch.ones_like(spans[:, 2])
            return torch.stack((ones.cumsum(0, dtype=torch.int32) - 1, ones, spans[:, 2]), 1)

        rows, spans = self.device_spans[:, :2].sum(1) - 1, (narrowed(self.spans), narrowed(self.device_spans))
        return rows, PagedBatch(self.positions[rows], self.cache_slots[rows], self.page_table, *spans)


@dataclass(frozen=True)
class AttentionScoring:
    """How attention turns the products of queries and keys into weights."""

    scale: float
    window: int = 0  # a token sees this many last positions, its own included; 0: all
    cap: float = 0.0  # scores become cap * tanh(score / cap); 0 is no cap
    sinks: Tensor | None = None  # FP32 [heads]: one more logit in the softmax, which carries no value

    @property
    def is_plain(self) -> bool:
        return not self.window and not self.cap and self.sinks is None


class ResidualNorm(NamedTuple):
    """The arguments of `add_norm`."""

    residual: Tensor
    delta: Tensor | None
    scale: float
    weight: Tensor
    eps: float


def stack_bf16(parts: Sequence[Matrix]) -> Tensor:
    """Stacks the matrices on the host, expanding those that are quantised."""
    values = [expand(part)[0] for part in parts]
    return torch.from_numpy((values[0] if len(values) == 1 else np.concatenate(values)).view(np.int16)).view(
        torch.bfloat16
    )


def stored_bytes(matrix: Matrix) -> int:
    return sum(array.nbytes for array in (matrix.codes, matrix.scales, matrix.factors) if array is not None)


def join_alike(parts: Sequence[Matrix]) -> list[Matrix]:
    """Stacks the neighbours that have one encoding. Parts that share numbers within a panel must not meet in one."""
    runs = [[parts[0]]]
    for above, part in pairwise(parts):
        storage = part.encoding.storage
        mixes = len(above.codes) % PANEL_ROWS and 1 in (storage.scale_lanes, storage.factor_lanes)
        if above.encoding != part.encoding or mixes:
            runs.append([])
        runs[-1].append(part)
    return [run[0] if len(run) == 1 else join_rows(run) for run in runs]


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def rotate_pairs(x: Tensor, cos_sin: Tensor, backwards: bool = False) -> Tensor:
    """Applies RoPE to the last dims of x [tokens, heads, dim], pairing 2i with 2i + 1. cos_sin has cosines first."""
    cos, sin = cos_sin[:, None].chunk(2, -1)
    sin = -sin if backwards else sin
    kept = x.shape[2] - cos_sin.shape[1]
    even, odd = x[..., kept::2], x[..., kept + 1 :: 2]
    rotated = torch.stack((even * cos - odd * sin, odd * cos + even * sin), -1)
    return torch.cat((x[..., :kept], rotated.flatten(2)), -1)


def rotate_halves(x: Tensor, cos_sin: Tensor) -> Tensor:
    """Applies RoPE to the first dims of x [tokens, heads, dim], pairing one half of them with the other."""
    cos, sin = cos_sin[:, None].chunk(2, -1)
    low, high, kept = x.tensor_split((cos.shape[2], cos_sin.shape[1]), -1)
    return torch.cat((low * cos - high * sin, high * cos + low * sin, kept), -1)


def activate(gate: Tensor, up: Tensor, activation: str, limit: float) -> Tensor:
    if limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if activation == "gpt_oss":
        return gate * (1.702 * gate).sigmoid() * (up + 1)
    if activation == "swiglu":
        return silu(gate) * up
    return gelu(gate, approximate={"gelu": "none", "gelu_tanh": "tanh"}[activation]) * up


def expert_scores(logits: Tensor, routing: Routing) -> Tensor:
    if routing.scores == "softmax":
        return logits.softmax(-1)
    return logits.sigmoid() if routing.scores == "sigmoid" else softplus(logits).sqrt()


def routing_weights(scores: Tensor, ids: Tensor, routing: Routing) -> Tensor:
    weights = scores.gather(1, ids.long())
    if routing.renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return weights * routing.scale


class TorchBackend:
    name = "torch"

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @contextmanager
    def step(self) -> Iterator[None]:
        """Surrounds one step, sampling included."""
        yield

    def rest(self) -> None:
        """Says that the sidecar works next and needs the cores."""

    def wake(self) -> None:
        """Called when the sidecar has finished, so that those threads are ready for the next product."""

    def close(self) -> None:
        """Ends the backend's threads."""

    def operation(self, reference: Operation) -> Operation:
        """This backend's version of a torch function or class from another file of this package."""
        return reference

    def load_matrix(self, parts: Sequence[Matrix]) -> Any:
        """Stacks [out, in] matrices from the host into the form that `linear` and `embed` read."""
        return stack_bf16(parts).to(self.device)

    def matrix_bytes(self, matrix: Matrix) -> int:
        """What it takes once it is loaded. Only this backend expands what is quantised."""
        return 2 * math.prod(matrix.shape)

    def load_table(self, matrix: Matrix) -> Any:
        """Loads a matrix that only `embed` reads. A step needs a few of its rows, so beside a GPU it stays in RAM."""
        table = stack_bf16([matrix])
        return in_host_memory(table, self.device) if self.device.type == "cuda" else table

    def view_rows(self, matrix: Any, rows: range) -> Any:
        """Some rows of a matrix of one part, in its own memory. They begin at a multiple of 64."""
        return matrix[rows.start : rows.stop]

    def embed(self, ids: Tensor, matrix: Any) -> Tensor:
        """Rows `ids` (int32) of the matrix, in FP32."""
        return matrix[ids].float()

    def linear(self, x: Tensor, matrix: Any, bias: Tensor | None = None) -> Tensor:
        """BF16 [tokens, in] to FP32 [tokens, out]."""
        out = torch.mm(x, matrix.T, out_dtype=torch.float32) if x.is_cuda else x.float() @ matrix.float().T
        return out if bias is None else out.add_(bias)

    def norm_linear(self, norm: ResidualNorm, matrix: Any, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The results of `add_norm`, and of `linear` on that."""
        x = self.add_norm(*norm)
        return x, self.linear(x, matrix, bias)

    def gated_linear(self, x: Tensor, matrix: Any, activation: str, limit: float) -> Tensor:
        """`linear` with a matrix of gate and then up, followed by `activate`."""
        return self.activate(self.linear(x, matrix), activation, limit)

    def add_norm(self, residual: Tensor, delta: Tensor | None, scale: float, weight: Tensor, eps: float) -> Tensor:
        """Adds `scale * delta` to the residual in place and returns its RMS norm in BF16. Arguments are FP32."""
        if delta is not None:
            residual.add_(delta, alpha=scale)
        return rms_norm(residual, weight, eps).bfloat16()

    def activate(self, gate_up: Tensor, activation: str, limit: float) -> Tensor:
        """FP32 [tokens, 2 * width], gate first, to BF16 [tokens, width]."""
        gate, up = gate_up.chunk(2, -1)
        return activate(gate, up, activation, limit).bfloat16()

    def add_shared(self, shared: Tensor, gate: Tensor | None, routed: Tensor) -> Tensor:
        """Gives `sigmoid(gate) * shared + routed` in shared's memory. All are FP32, and gate is [tokens, 1]."""
        return (shared if gate is None else shared.mul_(gate.sigmoid())).add_(routed)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        """x is BF16 and gate FP32, both [tokens, width]."""
        return gate.sigmoid().mul_(x).bfloat16()

    def self_attention(
        self,
        qkv: Tensor,
        cos_sin: Tensor,
        head_norms: Tensor | None,
        eps: float,
        scoring: AttentionScoring,
        batch: PagedBatch,
        cache: KVPages,
        gate: Tensor | None = None,
    ) -> Tensor:
        """`rope_and_cache`, `attention`, and then `sigmoid_gate` if there is a gate."""
        out = self.attention(self.rope_and_cache(qkv, cos_sin, head_norms, eps, batch, cache), scoring, batch, cache)
        return out if gate is None else self.sigmoid_gate(out, gate)

    def rope_and_cache(
        self, qkv: Tensor, cos_sin: Tensor, head_norms: Tensor | None, eps: float, batch: PagedBatch, cache: KVPages
    ) -> Tensor:
        """Normalises and rotates q and k, caches k and v, and returns q as FP32 [tokens, heads, head_dim].

        qkv is FP32 [tokens, (heads + 2 * kv_heads) * head_dim]. cos_sin is FP32 [tokens, dims], cosines first; of each
        head's first dims, i and i + dims / 2 are a pair. head_norms is FP32 [2, head_dim]: q's weight, then k's.
        """
        kv_heads, head_dim = cache.head_shape
        heads = qkv.shape[1] // head_dim - 2 * kv_heads
        q, k, v = qkv.unflatten(1, (-1, head_dim)).split((heads, kv_heads, kv_heads), 1)
        if head_norms is not None:
            q, k = rms_norm(q, head_norms[0], eps), rms_norm(k, head_norms[1], eps)
        pages, places = batch.cache_slots // PAGE_TOKENS, batch.cache_slots % PAGE_TOKENS
        cache.keys[pages, :, :, places] = to_words(rotate_halves(k, cos_sin), cache.keys.dtype)
        cache.values[pages, :, places] = to_words(v, cache.values.dtype)
        return rotate_halves(q, cos_sin)

    def attention(self, q: Tensor, scoring: AttentionScoring, batch: PagedBatch, cache: KVPages) -> Tensor:
        """Causal GQA over the cache, as BF16 [tokens, heads * head_dim]."""
        attend = _fused_attention if scoring.is_plain else _scored_attention
        out = torch.empty(q.shape, dtype=torch.bfloat16, device=q.device)
        for pages, (first, tokens, length) in zip(batch.page_table, batch.spans.tolist(), strict=True):
            oldest = max(0, length - tokens + 1 - scoring.window) if scoring.window else 0
            used = pages[oldest // PAGE_TOKENS : -(-length // PAGE_TOKENS)]
            seen = slice(oldest % PAGE_TOKENS, oldest % PAGE_TOKENS + length - oldest)
            keys = from_words(cache.keys[used].permute(1, 0, 3, 2).flatten(1, 2)[:, seen])
            values = from_words(cache.values[used].transpose(0, 1).flatten(1, 2)[:, seen])
            mixed = attend(q[first : first + tokens].transpose(0, 1), keys, values, scoring)
            out[first : first + tokens] = mixed.transpose(0, 1)
        return out.flatten(1)

    def route(self, logits: Tensor, top_k: int, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """The best experts (int32) and their weights (FP32), both [tokens, top_k]. `bias` moves only the choice."""
        scores = expert_scores(logits, routing)
        ranks = scores if bias is None else scores + bias
        if routing.kept_groups < routing.groups:
            grouped = ranks.unflatten(1, (routing.groups, -1))
            kept = grouped.topk(routing.group_best).values.sum(-1).topk(routing.kept_groups).indices
            dropped = torch.ones(grouped.shape[:2], dtype=torch.bool, device=ranks.device).scatter_(1, kept, False)
            ranks = grouped.masked_fill(dropped[..., None], -torch.inf).flatten(1)
        ids = ranks.topk(top_k).indices
        return ids.int(), routing_weights(scores, ids, routing)


def _fused_attention(q: Tensor, keys: Tensor, values: Tensor, scoring: AttentionScoring) -> Tensor:
    """q, keys and values are [heads, positions, head_dim]; the last query stands at the last key."""
    from torch.nn.attention.bias import causal_lower_right  # loads the compiler, which the CPU runner does without

    # Unlike a mask, this allows the flash kernel. Given its sizes at once, it would allocate tokens x length.
    visible = causal_lower_right(1, 1)
    visible.seq_len_q, visible.seq_len_kv = q.shape[1], keys.shape[1]
    q, keys, values = (x[None].to(torch.bfloat16 if q.is_cuda else torch.float32) for x in (q, keys, values))
    return scaled_dot_product_attention(q, keys.contiguous(), values, visible, scale=scoring.scale, enable_gqa=True)[0]


def _scored_attention(q: Tensor, keys: Tensor, values: Tensor, scoring: AttentionScoring) -> Tensor:
    heads, length = len(q), keys.shape[1]
    places = torch.arange(length, device=q.device)
    parts, end = [], length - q.shape[1]
    for queries in q.split(max(1, SCORE_ITEMS // (heads * length)), 1):
        start, end = end, end + queries.shape[1]
        seen = slice(max(0, start + 1 - scoring.window) if scoring.window else 0, end)
        scores = queries.unflatten(0, (len(keys), -1)) @ keys[:, None, seen].float().mT * scoring.scale
        if scoring.cap:
            scores = scoring.cap * (scores / scoring.cap).tanh()
        ages = places[start:end, None] - places[seen]
        scores.masked_fill_((ages < 0) | (ages >= (scoring.window or length)), -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        if scoring.sinks is not None:
            total = total.logaddexp(scoring.sinks.view(len(keys), -1, 1, 1))
        parts.append(((scores - total).exp_() @ values[:, None, seen].float()).flatten(0, 1))
    return torch.cat(parts, 1)
