"""A batch gets the rows that its tokens have in their whole texts, on each way there."""

import os
import threading
from contextlib import closing

import numpy as np
import pytest
import torch

from kt_service import _engine
from kt_service.checkpoint.weights import open_checkpoint
from kt_service.common.errors import ServiceError
from kt_service.common.memory_file import new_memory_file
from kt_service.common.records import Request, SamplingParams
from kt_service.runner.distributed.group import Group
from kt_service.runner.scheduler.sequence import Chunk, Sequence
from kt_service.runner.worker.inputs import make_batch
from kt_service.runner.worker.ngram_rows import NO_CONNECTION, NGramRows
from tests.runner.models.ngrams import rows_for
from tests.runner.models.qwen4 import write_qwen4
from tests.support.checkpoints import EOS

LAYER = 1
TEXTS = [[9, 8, EOS, 7, 6, 5, 4], [1, 2, 3, 4, 5, EOS, 7], [200, 100, 50, 25, 12, 6, 3]]
every_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture
def tables(tmp_path):
    return open_checkpoint(write_qwen4(tmp_path), "auto").tables


@pytest.fixture
def ngrams(tables, device):
    with closing(NGramRows(tables, 4, torch.device(device), Group())) as opened:
        yield opened


def batch_of(spans, device, pending=(), padding=0):
    """Each text's tokens in its span. The host does not know the last token of those in `pending`."""
    chunks, sampled = [], []
    for number, (text, span) in enumerate(zip(TEXTS, spans, strict=True)):
        sequence = Sequence(Request("", text[: span.stop], SamplingParams()), 99)
        if number in pending:
            sampled.append(sequence.token_ids[-1])
            sequence.token_ids[-1] = -len(sampled)
        chunks.append(Chunk(sequence, span.start, span.stop, range(0), True))
    sampled = torch.tensor(sampled, dtype=torch.int64, device=device)[:, None]
    return make_batch(chunks, [], None, torch.device(device), sampled, padding, ngram_size=3)


def expected(ngrams, spans):
    whole = (rows_for(ngrams.readers[LAYER], text) for text in TEXTS)
    return torch.cat([rows[list(span)] for rows, span in zip(whole, spans, strict=True)])


def fetched(ngrams, batch, is_decode):
    rows = ngrams.fetch(batch, is_decode).ngram_rows[LAYER]().cpu()
    ngrams.check()
    return rows


@every_device
@pytest.mark.parametrize("pending", [(), (0, 2)])
def test_chunks_of_prompts_beside_decodes(ngrams, device, pending):
    for spans in ([range(4, 5), range(7), range(1, 2)], [range(1, 7), range(3, 6), range(6, 7)]):
        assert torch.equal(fetched(ngrams, batch_of(spans, device, pending), False), expected(ngrams, spans))


@every_device
def test_padded_decodes_whose_tokens_only_the_device_knows(ngrams, device):
    for position in range(7):
        spans = [range(position, position + 1)] * 3
        rows = fetched(ngrams, batch_of(spans, device, (0, 1, 2), padding=1), True)
        assert torch.equal(rows[:3], expected(ngrams, spans)) and rows[3].isfinite().all()


@pytest.mark.parametrize("wakes", [True, False])
def test_a_client_that_cannot_ring_as_a_gpu_cannot_is_answered(tables, wakes):
    reader = tables[LAYER].open()
    with os.fdopen(new_memory_file("mailbox")) as memory:
        server = _engine.NGramServer(reader, memory.fileno(), 2)
        client = _engine.Client(memory.fileno(), server.doorbell, NO_CONNECTION, sleeps=False)
    for text in TEXTS:
        if wakes:
            server.wake()
        ids = np.array([text[2::-1]], np.int32)
        client.submit(0, np.zeros((1, reader.width), np.int16), ids, np.zeros(ids.shape, np.float32))
        client.wait()
        assert not client.failure and torch.equal(torch.from_numpy(client.sums[0]), rows_for(reader, text)[2].float())


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_a_cuda_graph_fetches_anew_at_each_replay(ngrams, device):
    held, graph = batch_of([range(1)] * 3, device), torch.cuda.CUDAGraph()
    fetched(ngrams, held, True)
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        rows = ngrams.fetch(held, True).ngram_rows[LAYER]()
    for position in range(7):
        batch = batch_of(spans := [range(position, position + 1)] * 3, device, (0, 1, 2))
        held.token_ids.copy_(batch.token_ids)
        held.ngram_ids.earlier.copy_(batch.ngram_ids.earlier)
        ngrams.wake()
        graph.replay()
        assert torch.equal(rows.cpu(), expected(ngrams, spans))
    ngrams.check()


@every_device
@pytest.mark.parametrize("is_decode", [True, False])
def test_a_truncated_file_ends_the_step_in_an_error(ngrams, tables, device, is_decode):
    for part in tables[LAYER].table.parts:
        os.truncate(part.codes.path, 100)
    with pytest.raises(ServiceError, match=r"model-0000\d-of-00003.safetensors was truncated while it was being"):
        fetched(ngrams, batch_of([range(2, 3)] * 3, device), is_decode)


@pytest.mark.parametrize("device", ["cpu"])
def test_an_abandoned_prompt_is_not_read(ngrams, device):
    busy, batch, table = threading.Event(), batch_of([range(7)] * 3, device), ngrams.readers[LAYER].table
    ngrams._thread.submit(busy.wait)
    ngrams.fetch(batch)
    busy.set()
    fetched(ngrams, batch, False)
    assert table.counts[0] == 21 * 6
