"""Lays a step's chunks end to end as tensors, which reach the device in one copy."""

from collections.abc import Iterator
from itertools import product

import numpy as np
import torch
from torch import Tensor

from kt_service.common.progress import with_progress
from kt_service.common.records import Request, SamplingParams
from kt_service.runner.kernels.lora import LoRASlots
from kt_service.runner.kernels.torch_backend import PagedBatch
from kt_service.runner.layers.batch import Embeds, Experts, ForwardBatch, NGramIds
from kt_service.runner.offload.stream import upload
from kt_service.runner.scheduler.groups import SPARE_PAGE, CacheGroup
from kt_service.runner.scheduler.sequence import Chunk, Sequence

ALIGNMENT = 4  # items; Triton compiles a kernel anew for a pointer that is not a multiple of 16 bytes
WARM_UP_TOKENS = (1, 8, 32, 128, 512)  # kernels choose their tiles by the number of tokens
WARM_UP_STARTS = (0, 512)  # and MLA its form by the positions before them


def make_batch(
    chunks: list[Chunk],
    groups: list[CacheGroup],
    experts: Experts,
    device: torch.device,
    sampled: Tensor | None = None,
    padding: int = 0,
    slots: LoRASlots | None = None,
    ngram_size: int = 0,
) -> ForwardBatch:
    """Negative ids stand in for the tokens in `sampled`. Each padding token is a sequence on the spare page."""
    ids = np.array([token for c in chunks for token in c.sequence.token_ids[c.start : c.end]] + [0] * padding)
    lengths = np.array([chunk.num_tokens for chunk in chunks] + [1] * padding)
    ends = np.array([chunk.end for chunk in chunks] + [1] * padding)
    spans = np.stack((lengths.cumsum() - lengths, lengths, ends), 1)
    owners = np.repeat(np.arange(len(lengths)), lengths)
    positions = np.arange(len(ids)) + (ends - lengths.cumsum())[owners]

    arrays = [ids, positions, spans]
    for group in groups:
        table, size = _page_table(chunks, group, padding), group.page_tokens
        arrays += [table[owners, positions // size] * size + positions % size if size else table[owners, 0], table]
    if ngram_size:
        arrays.append((ngrams := _ngrams(chunks, padding, owners, ngram_size))[:, 1:])
    token_ids, device_positions, device_spans, *paging = _upload_together(arrays, device)
    ngram_ids = NGramIds(paging.pop(), ngrams) if ngram_size else None

    if len(pending := np.flatnonzero(ids < 0)):
        assert sampled is not None
        _fill_in(token_ids, pending, sampled, -1 - ids[pending])
    host_spans = torch.from_numpy(spans.astype(np.int32))
    batches = {
        group: PagedBatch(device_positions, places, page_table, host_spans, device_spans)
        for group, places, page_table in zip(groups, paging[::2], paging[1::2], strict=True)
    }
    embeds = _given_embeds(chunks, device)
    return ForwardBatch(token_ids, device_positions, batches, experts, slots, embeds, ngram_ids=ngram_ids)


def _ngrams(chunks: list[Chunk], padding: int, owners: np.ndarray, size: int) -> np.ndarray:
    before, ids = size - 1, []
    for chunk in chunks:
        ids += [-1] * (before - chunk.start) + chunk.sequence.token_ids[max(0, chunk.start - before) : chunk.end]
    ids += ([-1] * before + [0]) * padding
    places = np.arange(len(owners)) + before * (owners + 1)
    return np.array(ids, np.int32)[places[:, None] - np.arange(size)]


def _fill_in(token_ids: Tensor, places: np.ndarray, sampled: Tensor, sources: np.ndarray) -> None:
    count = len(places)
    if places[-1] == count - 1 and (sources == places).all():  # as in most steps, in which the same requests go on
        token_ids[:count].copy_(sampled[:count])
    else:
        targets, origins = upload(np.stack((places, sources)), torch.int64, token_ids.device)
        token_ids[targets] = sampled[origins].int()


def slots_of(chunks: list[Chunk], device: torch.device, padding: int = 0) -> LoRASlots | None:
    if not any(chunk.sequence.slot for chunk in chunks):
        return None
    counts = [chunk.num_tokens for chunk in chunks]
    return upload_slots(np.repeat([chunk.sequence.slot for chunk in chunks] + [0], [*counts, padding]), device)


def upload_slots(slots: np.ndarray, device: torch.device) -> LoRASlots | None:
    if not slots.any():
        return None
    return LoRASlots(upload(slots, torch.int32, device), torch.from_numpy(slots.astype(np.int32)))


def _given_embeds(chunks: list[Chunk], device: torch.device) -> Embeds | None:
    rows, values, first = [], [], 0
    for chunk in chunks:
        if has_embeds(chunk):
            values.append(embeds_of(chunk))
            rows.append(first + np.arange(len(values[-1])))
        first += chunk.num_tokens
    if not rows:
        return None
    return Embeds(
        upload(np.concatenate(rows), torch.int64, device), upload(np.concatenate(values), torch.float32, device)
    )


def embeds_of(chunk: Chunk) -> np.ndarray:
    prompt = np.frombuffer(chunk.sequence.request.embeds or b"", np.float32)
    return prompt.reshape(chunk.sequence.prompt_length, -1)[chunk.start : chunk.end]


def has_embeds(chunk: Chunk) -> bool:
    return chunk.sequence.request.embeds is not None and chunk.start < chunk.sequence.prompt_length


def _page_table(chunks: list[Chunk], group: CacheGroup, padding: int) -> np.ndarray:
    tables = [chunk.sequence.pages[group][: group.pages_for(chunk.end)] for chunk in chunks]
    page_table = np.full((len(chunks) + padding, max(map(len, tables), default=1)), SPARE_PAGE, np.int32)
    for row, pages in zip(page_table, tables, strict=False):
        row[: len(pages)] = pages
    return page_table


def _upload_together(arrays: list[np.ndarray], device: torch.device) -> list[Tensor]:
    starts = np.cumsum([0] + [-(-array.size // ALIGNMENT) * ALIGNMENT for array in arrays]).tolist()
    packed = np.zeros(starts.pop(), np.int32)
    for array, start in zip(arrays, starts, strict=True):
        packed[start : start + array.size] = array.ravel()
    whole = upload(packed, torch.int32, device)
    return [whole[start : start + array.size].view(array.shape) for array, start in zip(arrays, starts, strict=True)]


def made_up_prompts(max_tokens: int, groups: list[CacheGroup], slot: int = 0) -> Iterator[Chunk]:
    """Prompts for the warm-up, so that no request waits for the compiler, and too little memory shows at once.

    They lie on the spare page alone, so their results mean nothing.
    """
    cases = [
        *product(WARM_UP_STARTS, [rows for rows in WARM_UP_TOKENS if rows < max_tokens]),
        (WARM_UP_STARTS[-1], max_tokens),
    ]
    for start, rows in with_progress(cases, "Compiling kernels", len(cases)):
        yield made_up_chunk(start, rows, groups, slot)
    if slot:  # a lone token without an adapter has fused products of its own
        yield made_up_chunk(0, 1, groups)


def made_up_chunk(start: int, rows: int, groups: list[CacheGroup], slot: int = 0) -> Chunk:
    sequence = Sequence(Request("", [0] * (start + rows), SamplingParams()), start + rows + 1)
    sequence.cached, sequence.slot = start, slot
    for group in groups:
        sequence.pages[group] = [SPARE_PAGE] * group.pages_for(start + rows)
    return sequence.next_chunk(rows)
