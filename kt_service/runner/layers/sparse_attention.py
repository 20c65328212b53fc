"""Qwen4's block-sparse attention: an indexer chooses the blocks of positions that each token attends to."""

from torch import Tensor

from kt_service.checkpoint.families.qwen4 import IndexerConfig
from kt_service.runner.kernels.compressor import Norm, Pooling, rope_heads
from kt_service.runner.kernels.indexer import choose_entries
from kt_service.runner.kernels.sparse_attention import attend_blocks
from kt_service.runner.layers.attention import GatedAttention
from kt_service.runner.layers.batch import BlockInput, ForwardBatch, materialized
from kt_service.runner.layers.compressor import Compressor
from kt_service.runner.layers.loader import Loader
from kt_service.runner.scheduler.groups import FULL


class BlockIndexer:
    """A block's key is the mean of its positions' keys. Every rank holds the whole indexer, so all choose alike."""

    def __init__(self, load: Loader, name: str, config: IndexerConfig) -> None:
        self._config, self._rope = config, load.rope(load.config.rope)
        self._rope_heads, self._choose = load.kernels.operation(rope_heads), load.kernels.operation(choose_entries)
        self._projection = load.linear(f"{name}.index_qk_proj")
        self._q_norm, k_norm = (Norm(load.norm_weight(f"{name}.{x}_layernorm"), load.config.norm_eps) for x in "qk")
        self._keys = Compressor(load, FULL, config.block, Pooling(k_norm, by_halves=True), self._rope)
        self.caches = self._keys.caches
        # The scores take a fixed room. The choice passes through eight shortlists.
        self.row_bytes = 16 * (config.heads + 1) * config.dim + 36 * config.top_k

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        config = self._config
        q, k = self._projection(x, batch.lora_slots).split((config.heads * config.dim, config.dim), 1)
        q = self._rope_heads(q.unflatten(1, (config.heads, -1)), self._q_norm, batch.angles(self._rope), by_halves=True)
        return self._choose(q, None, self._keys(k, batch), config.top_k)


class SparseAttention(GatedAttention):
    keys_in_rows = True  # so that a block's keys are one run of bytes

    def __init__(self, load: Loader, layer: int, indexer: str, config: IndexerConfig) -> None:
        super().__init__(load, layer)
        self._attend_blocks, self._block = load.kernels.operation(attend_blocks), config.block
        self._indexer = BlockIndexer(load, indexer, config)
        self.add_caches(*self._indexer.caches)
        self.row_bytes += self._indexer.row_bytes
        self.max_keys = config.top_k * config.block

    def __call__(self, x: BlockInput, batch: ForwardBatch) -> Tensor:
        x, angles = materialized(x), batch.angles(self._rope)  # before the fork, since both branches read them
        paged, cache = batch.paged[self._group], self._pages()
        with batch.side_stream.fork():
            chosen = self._indexer(x, batch)
        qkv, gate = self._qkv(x, batch.lora_slots).tensor_split([-self._gate_width], 1)
        q = self._kernels.rope_and_cache(qkv, angles, self._head_norms, self._config.norm_eps, paged, cache)
        batch.side_stream.join()
        out = self._attend_blocks(q, self._scoring.scale, chosen, self._block, paged, cache, gate)
        return self._out(out, batch.lora_slots)
