"""Scores the experts and picks the best, with one warp for each token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kt_service.checkpoint.config import Routing
from kt_service.runner.kernels.gpu.rows import as_rows, ordered_bits

# Keys below that of any float.
TAKEN = tl.constexpr(-(1 << 31))
DROPPED = tl.constexpr(1 - (1 << 31))


def scaled_route(logits: Tensor, top_k: int, scales: Tensor) -> tuple[Tensor, Tensor]:
    return route(logits, top_k, Routing(), None, scales)


def route(
    logits: Tensor, top_k: int, routing: Routing, bias: Tensor | None, expert_scales: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """A token's ids are distinct and within range whatever its logits are, NaN included. Ties go to the lower id."""
    logits = as_rows(logits)
    rows, experts = logits.shape
    ids = torch.empty(rows, top_k, dtype=torch.int32, device=logits.device)
    weights = torch.empty(rows, top_k, dtype=torch.float32, device=logits.device)
    groups = routing.groups if routing.kept_groups < routing.groups else 1
    _route[(rows,)](
        logits,
        logits.stride(0),
        bias,
        float(routing.scale),
        expert_scales,
        ids,
        weights,
        TOP_K=top_k,
        SCORES=routing.scores,
        RENORMALIZE=routing.renormalize,
        GROUPS=groups,
        MEMBERS=experts // groups,
        KEPT_GROUPS=routing.kept_groups,
        GROUP_BEST=routing.group_best,
        BLOCK_GROUPS=triton.next_power_of_2(groups),
        BLOCK_MEMBERS=triton.next_power_of_2(experts // groups),
        num_warps=1,
    )
    return ids, weights


@triton.jit
def _route(
    logits,
    logits_stride,
    bias,
    scale,
    expert_scales,
    ids,
    weights,
    TOP_K: tl.constexpr,
    SCORES: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    MEMBERS: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    GROUP_BEST: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_MEMBERS: tl.constexpr,
):
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_GROUPS * BLOCK_MEMBERS)
    inside = (lanes // BLOCK_MEMBERS < GROUPS) & (lanes % BLOCK_MEMBERS < MEMBERS)
    experts = lanes // BLOCK_MEMBERS * MEMBERS + lanes % BLOCK_MEMBERS
    scores = _scores(tl.load(logits + row * logits_stride + experts, inside, -float("inf")), SCORES)
    if expert_scales is not None:
        scale *= tl.load(expert_scales + experts, inside, 0.0)
    ranks = scores
    if bias is not None:
        ranks += tl.load(bias + experts, inside, 0.0)
    keys = _keys(ranks)
    if GROUPS > 1:
        grouped = tl.where(inside, ranks, -float("inf")).reshape(BLOCK_GROUPS, BLOCK_MEMBERS)
        kept = _kept_groups(grouped, GROUPS, KEPT_GROUPS, GROUP_BEST)
        keys = tl.where(kept[:, None], keys.reshape(BLOCK_GROUPS, BLOCK_MEMBERS), DROPPED).reshape(lanes.shape)
    keys = tl.where(inside, keys, TAKEN)

    places = tl.full(lanes.shape, -1, tl.int32)
    for place in range(TOP_K):
        is_best = lanes == tl.min(tl.where(keys == tl.max(keys), lanes, BLOCK_GROUPS * BLOCK_MEMBERS))
        places = tl.where(is_best, place, places)
        keys = tl.where(is_best, TAKEN, keys)
    chosen = places >= 0
    if RENORMALIZE:
        scores /= tl.sum(tl.where(chosen, scores, 0.0)) + 1e-20
    tl.store(ids + row * TOP_K + places, experts, chosen)
    tl.store(weights + row * TOP_K + places, scores * scale, chosen)


@triton.jit
def _scores(logits, SCORES: tl.constexpr):
    if SCORES == "softmax":
        powers = tl.exp(logits - tl.max(logits))
        scores = powers / tl.sum(powers)
    elif SCORES == "sigmoid":
        scores = tl.sigmoid(logits)
    else:
        tl.static_assert(SCORES == "sqrt_softplus")
        small = tl.exp(-tl.abs(logits))
        # log(1 + small), by its series where the sum would round most of `small` away.
        rest = tl.where(small < 1 / 64, small * (1 - small * (1 / 2 - small * (1 / 3))), tl.log(1 + small))
        scores = tl.sqrt_rn(tl.maximum(logits, 0.0) + rest)
    return scores


@triton.jit
def _keys(values):
    return tl.maximum(ordered_bits(values), DROPPED + 1)


@triton.jit
def _kept_groups(ranks, GROUPS: tl.constexpr, KEPT_GROUPS: tl.constexpr, GROUP_BEST: tl.constexpr):
    groups, members = tl.arange(0, ranks.shape[0]), tl.arange(0, ranks.shape[1])[None, :]
    sums = tl.zeros(groups.shape, tl.float32)
    for _ in tl.static_range(GROUP_BEST):
        best = tl.max(ranks, 1)
        sums += best
        first = tl.min(tl.where(ranks == best[:, None], members, ranks.shape[1]), 1)
        ranks = tl.where(members == first[:, None], -float("inf"), ranks)
    keys = tl.where(groups < GROUPS, _keys(sums), TAKEN)
    ours, theirs = keys[:, None], keys[None, :]
    beaten = (theirs > ours) | ((theirs == ours) & (groups[None, :] < groups[:, None]))
    return tl.sum(beaten.to(tl.int32), 1) < KEPT_GROUPS
