"""The native indexer and block-sparse attention, in each instruction set, against float64."""

import pytest
import torch

from kt_service import _engine
from kt_service.common.settings import Settings
from kt_service.runner.kernels.compressor import compress, rope_heads
from kt_service.runner.kernels.cpu.backend import CpuBackend
from kt_service.runner.kernels.indexer import choose_entries
from kt_service.runner.kernels.sparse_attention import attend_blocks
from tests.engine.harness import CPUS, every_isa
from tests.runner.kernels import test_indexer as indexing
from tests.runner.kernels.batches import batch_of, every_cache
from tests.runner.kernels.test_compressed_attention import DIM, check_compressing, random_entries
from tests.runner.kernels.test_sparse_attention import check_attention, check_cache_write, every_step, pages_in_rows


@pytest.fixture
def kernels():
    torch.manual_seed(0)
    return CpuBackend(Settings(model=""))


@pytest.fixture
def native(kernels, isa):
    kernels.dense = _engine.Dense(isa, CPUS[:2])  # the flag does not offer every build
    return kernels


def test_queries_and_entries(kernels):
    indexing.check_queries(kernels.operation(rope_heads))
    indexing.check_plain_means(kernels.operation(compress))
    for ratio, parts in ((4, 2), (8, 1)):
        check_compressing(kernels.operation(compress), ratio, parts)


@every_isa
@pytest.mark.parametrize("chunks", [*indexing.CHUNKS.values(), [(9000, 9003)]], ids=[*indexing.CHUNKS, "long"])
@pytest.mark.parametrize(("heads", "is_weighted"), [(3, False), (5, True), (70, True)])
def test_the_choice(native, heads, is_weighted, chunks):
    indexing.check_choice(native.operation(choose_entries), chunks, heads, is_weighted)


@every_isa
def test_any_scores_give_distinct_visible_entries(native):
    indexing.check_any_scores(native.operation(choose_entries))


def test_a_long_prompt_is_scored_in_waves(kernels):
    keys = random_entries([(0, 50), (40000, 40220)], 4, 4)
    keys.pages.round_()
    arguments = torch.randn(270, 2, DIM).round().bfloat16(), None, keys, 9
    assert torch.equal(kernels.operation(choose_entries)(*arguments)[35:], choose_entries(*arguments)[35:])


@every_cache
def test_keys_are_written_in_rows(kernels, dtype):
    check_cache_write(kernels, dtype)


def attend_on(kernels):
    return lambda q, *others: kernels.operation(attend_blocks)(q.float(), *others)


@every_isa
@every_step
@every_cache
@pytest.mark.parametrize("sizes", [{"top_k": 60}, {"heads": 70, "kv_heads": 1, "dim": 16, "block": 1}], ids=str)
def test_attention(native, sizes, dtype, chunks):
    check_attention(attend_on(native), chunks, dtype, **sizes)


@pytest.mark.parametrize("chunks", [[(0, 135), (9000, 9002)], [(9001, 9002)]], ids=["prefill", "decode"])
def test_attention_at_full_size(kernels, chunks):
    check_attention(attend_on(kernels), chunks, torch.bfloat16, heads=24, dim=256, top_k=512)


@pytest.mark.parametrize("number", [-1, 5])
def test_a_chosen_block_that_is_not_visible_is_refused(kernels, number):
    batch, cache = batch_of(torch.tensor([[0, 1]]), [21], [22]), pages_in_rows(2, 1, 16, torch.bfloat16)
    chosen = torch.tensor([[0, number]], dtype=torch.int32)
    with pytest.raises(ValueError, match="not visible"):
        attend_on(kernels)(torch.zeros(1, 2, 16), 1.0, chosen, 4, batch, cache, torch.zeros(1, 32))
