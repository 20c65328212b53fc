"""Lays a step's chunks end to end as tensors, which reach the device in one copy."""

from collections.abc import Iterator
from itertools import product

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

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
    drafts: int = 0,
) -> ForwardBatch:
    """Negative ids stand in for the rows of `sampled`, which holds each one's tokens, and -1 after them.

    Padding is so many more sequences, on the spare page. Drafts' places hold 0 until `put_drafts`.
    """
    blanks = [0] * (drafts := chunks[0].drafts if chunks else drafts)
    live = [token for chunk in chunks for token in (*chunk.sequence.token_ids[chunk.start : chunk.end], *blanks)]
    ids = np.array(live + [0, *blanks] * padding)
    lengths = np.array([chunk.num_tokens for chunk in chunks] + [1] * padding) + drafts
    ends = np.array([chunk.end for chunk in chunks] + [1] * padding) + drafts
    spans = np.stack((lengths.cumsum() - lengths, lengths, ends), 1)
    owners = np.repeat(np.arange(len(lengths)), lengths)
    positions = np.arange(len(ids)) + (ends - lengths.cumsum())[owners]

    arrays = [ids, positions, spans]
    for group in groups:
        table, size = _page_table(chunks, group, padding, drafts), group.page_tokens
        arrays += [table[owners, positions // size] * size + positions % size if size else table[owners, 0], table]
    if ngram_size:
        arrays.append((ngrams := _ngrams(chunks, padding, blanks, owners, ngram_size))[:, 1:])
    token_ids, device_positions, device_spans, *paging = _upload_together(arrays, device)
    ngram_ids = NGramIds(paging.pop(), ngrams) if ngram_size else None

    host_spans = torch.from_numpy(spans.astype(np.int32))
    batches = {
        group: PagedBatch(device_positions, places, page_table, host_spans, device_spans, drafts)
        for group, places, page_table in zip(groups, paging[::2], paging[1::2], strict=True)
    }
    embeds = _given_embeds(chunks, device)
    batch = ForwardBatch(token_ids, device_positions, batches, experts, slots, embeds, ngram_ids=ngram_ids)
    if any(chunk.slack for chunk in chunks):
        assert sampled is not None
        _move_past_accepted(batch, pending_tokens(chunks, sampled, padding))
    else:
        _fill_in(token_ids, ids, sampled)
    return batch


def pending_tokens(chunks: list[Chunk], sampled: Tensor, padding: int = 0) -> Tensor:
    """Each decode's row of `sampled`, or -1 throughout if the host knows all its tokens."""
    rows = [-1 - min(0, chunk.sequence.token_ids[chunk.start]) for chunk in chunks] + [-1] * padding
    if rows == list(range(len(rows))):  # as in most steps, in which the same requests go on
        return sampled[: len(rows)]
    return pad(sampled, (0, 0, 0, 1), value=-1)[upload(rows, torch.int64, sampled.device)]


def accepted_drafts(sampled: Tensor) -> Tensor:
    """How many each row of `sampled` has."""
    return (sampled[:, 1:] >= 0).sum(1)


def next_tokens(chunks: list[Chunk], sampled: Tensor | None, device: torch.device) -> Tensor:
    """The token after each of a step's positions, as int32. `sampled` is that step's own."""
    ids, stand_in = [], -1
    for chunk in chunks:
        last = stand_in if chunk.samples else 0
        ids += [*chunk.sequence.token_ids[chunk.start + 1 : chunk.end + 1], last][: chunk.num_tokens]
        stand_in -= chunk.samples
    _fill_in(tokens := upload(ids, torch.int32, device), np.array(ids), sampled)
    return tokens


def put_drafts(batch: ForwardBatch, drafts: Tensor) -> Tensor:
    """Writes the first sequences' drafts into the batch. Gives int32 [tokens, 1]: -1 for each token that is padding."""
    ids = batch.token_ids.view(-1, 1 + drafts.shape[1])
    ids[: len(drafts), 1:] = drafts
    if len(drafts) < len(ids):
        ids[len(drafts) :] = -1
    padding = batch.token_ids.clamp(max=0)[:, None]
    ids.clamp_(min=0)
    if batch.ngram_ids:
        earlier = batch.ngram_ids.earlier.view(*ids.shape, -1)
        earlier.copy_(_ngrams_before(earlier[:, 0], ids))
    return padding


def one_token_each(batch: ForwardBatch) -> Iterator[ForwardBatch]:
    """The decodes that a batch with drafts stands for, in order. It reads nothing on the host."""
    shared = next(iter(batch.paged.values()))
    width = 1 + shared.drafts

    def spans_at(place: int, spans: Tensor) -> Tensor:
        return torch.stack((spans[:, 0] // width, spans[:, 1] // width, spans[:, 2] + (place + 1 - width)), 1)

    for place in range(width):
        positions, spans = batch.positions[place::width].clone(), spans_at(place, shared.spans)
        device_spans = spans_at(place, shared.device_spans)
        paged = {
            group: PagedBatch(positions, own.cache_slots[place::width].clone(), own.page_table, spans, device_spans)
            for group, own in batch.paged.items()
        }
        yield ForwardBatch(batch.token_ids[place::width].clone(), positions, paged, batch.experts)


def _move_past_accepted(batch: ForwardBatch, pending: Tensor) -> None:
    """The host has laid the decodes out as if the step under way accepted no draft."""
    ids, positions = batch.token_ids.view(len(pending), -1), batch.positions.view(len(pending), -1)
    accepted = accepted_drafts(pending)[:, None]
    ids[:, :1] = torch.maximum(ids[:, :1], pending.gather(1, accepted))
    positions += accepted
    for group, paged in batch.paged.items():
        if size := group.page_tokens:
            pages = paged.page_table.gather(1, (positions // size).long())
            torch.add(positions % size, pages, alpha=size, out=paged.cache_slots.view_as(pages))
    paged.device_spans[:, 2:].add_(accepted)  # groups share the spans
    if batch.ngram_ids:
        earlier = batch.ngram_ids.earlier.view(*ids.shape, -1)[:, :1]
        earlier.copy_(_ngrams_before(earlier[:, 0], pending.int()).take_along_dim(accepted[..., None], 1))


def _ngrams_before(first: Tensor, ids: Tensor) -> Tensor:
    """The ids before each of [sequences, tokens], the nearest first, given those before the first."""
    return torch.cat((first.flip(1), ids[:, :-1]), 1).unfold(1, first.shape[1], 1).flip(2)


def _ngrams(chunks: list[Chunk], padding: int, blanks: list[int], owners: np.ndarray, size: int) -> np.ndarray:
    before, ids = size - 1, []
    for chunk in chunks:
        ids += [-1] * (before - chunk.start) + chunk.sequence.token_ids[max(0, chunk.start - before) : chunk.end]
        ids += blanks
    ids += ([-1] * before + [0, *blanks]) * padding
    places = np.arange(len(owners)) + before * (owners + 1)
    return np.array(ids, np.int32)[places[:, None] - np.arange(size)]


def _fill_in(token_ids: Tensor, ids: np.ndarray, sampled: Tensor | None) -> None:
    """Replaces the stand-ins of a step without drafts."""
    if not (count := len(places := np.flatnonzero(ids < 0))):
        return
    assert sampled is not None
    sources = -1 - ids[places]
    if places[-1] == count - 1 and (sources == places).all():  # as in most steps, in which the same requests go on
        token_ids[:count].copy_(sampled[:count, 0])
    else:
        targets, origins = upload(np.stack((places, sources)), torch.int64, token_ids.device)
        token_ids[targets] = sampled[origins, 0].int()


def slots_of(chunks: list[Chunk], device: torch.device, padding: int = 0) -> LoRASlots | None:
    if not any(chunk.sequence.slot for chunk in chunks):
        return None
    counts = [*(chunk.num_tokens + chunk.drafts for chunk in chunks), padding * (1 + chunks[0].drafts)]
    return upload_slots(np.repeat([chunk.sequence.slot for chunk in chunks] + [0], counts), device)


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


def _page_table(chunks: list[Chunk], group: CacheGroup, padding: int, drafts: int) -> np.ndarray:
    tables = [chunk.sequence.pages[group][: group.pages_for(chunk.reach)] for chunk in chunks]
    width = max(map(len, tables), default=group.pages_for(1 + drafts))
    page_table = np.full((len(chunks) + padding, width), SPARE_PAGE, np.int32)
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
    if slot:  # without an adapter, one token and a few have fused products of their own
        yield from (made_up_chunk(0, rows, groups) for rows in (1, 2) if rows <= max_tokens)


def made_up_chunk(start: int, rows: int, groups: list[CacheGroup], slot: int = 0) -> Chunk:
    sequence = Sequence(Request("", [0] * (start + rows), SamplingParams()), start + rows + 1)
    sequence.cached, sequence.slot = start, slot
    for group in groups:
        sequence.pages[group] = [SPARE_PAGE] * group.pages_for(start + rows)
    return sequence.next_chunk(rows)
