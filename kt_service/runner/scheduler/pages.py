"""Hands out cache pages, for every kind of cache."""

import math
from collections.abc import Iterable
from itertools import cycle

from kt_service.common.records import PAGE_TOKENS
from kt_service.runner.scheduler.groups import FULL, SPARE_PAGE, CacheGroup, CacheSize, PagePool
from kt_service.runner.scheduler.sequence import Chunk, Sequence
from kt_service.runner.scheduler.tree import PrefixTree

THRIFTY_SHARE = 1 / 4  # of the cache's tokens


class PageAllocator:
    """FULL is always among the groups, since it counts the tokens, even if no layer stores anything in it.

    What only the tree keeps counts as free, and is evicted when it is needed. Where untouched pages take no memory,
    `is_thrifty` also evicts rather than touch one, as long as the tree keeps more than a share of the cache.
    """

    def __init__(self, groups: Iterable[CacheGroup], size: CacheSize, is_thrifty: bool = False) -> None:
        self.pools = {group: PagePool(size.pages(group), size.scratch_pages(group)) for group in (FULL, *groups)}
        self.tree = PrefixTree(self.pools)
        self.whole_groups = [group for group in self.pools if size.is_whole(group)]
        self._sliding = [group for group in self.pools if group.window and not size.is_whole(group)]
        self._most_unused = THRIFTY_SHARE * size.tokens / PAGE_TOKENS if is_thrifty else math.inf
        self._most_snapshots = 2 * size.snapshots if is_thrifty else math.inf

    @property
    def free(self) -> int:
        """The number of FULL's pages that can be had."""
        return self.pools[FULL].free + self.retained

    @property
    def retained(self) -> int:
        """The number of FULL's pages that only the prefix cache keeps."""
        return len(self.tree.unused)

    @property
    def used(self) -> int:
        return self.pools[FULL].in_use - self.retained

    def take(self, group: CacheGroup) -> int:
        pool, tree = self.pools[group], self.tree
        while pool.would_grow:
            if group in self.whole_groups:
                if pool.free and (group != FULL or len(tree.unused) <= self._most_unused):
                    break
                tree.evict_node()
            else:
                if pool.free and len(tree.snapshots) <= self._most_snapshots:
                    break
                tree.evict_snapshot()
        return pool.take()

    def reserve(self, sequence: Sequence) -> bool:
        """Makes room for all the tokens that the sequence has, if it can."""
        table = sequence.pages[FULL]
        if lacking := FULL.pages_for(len(sequence.token_ids)) - len(table):
            if self.free < lacking:
                return False
            table.extend(self.take(FULL) for _ in range(lacking))
        return True

    def place(self, chunks: list[Chunk]) -> None:
        """Extends the other groups' tables over chunks that each layer will compute in this order."""
        for group, pool in list(self.pools.items())[1:]:
            scratch, has_ring = cycle(pool.scratch), pool.scratch and group in self._sliding
            for chunk in chunks:
                table, first_kept = chunk.sequence.pages[group], group.first_page_read(chunk.end)
                for place in range(len(table), group.pages_for(chunk.end)):
                    table.append(next(scratch) if place < first_kept and has_ring else self.take(group))

    def trim(self, sequence: Sequence) -> None:
        """Frees the pages that the sequence's window has left behind."""
        for group in self._sliding:
            table = sequence.pages[group]
            for place in reversed(range(group.first_page_read(sequence.cached))):
                if table[place] == SPARE_PAGE:
                    break
                self.pools[group].give_back(table[place])
                table[place] = SPARE_PAGE

    def release(self, sequence: Sequence, shared_tokens: int = 0) -> None:
        """The whole pages of that many leading tokens are the tree's."""
        for group, table in sequence.pages.items():
            give_back = self.pools[group].give_back
            for page in table[shared_tokens // group.page_tokens if group in self.whole_groups else 0 :]:
                give_back(page)
        sequence.pages.clear()

    def leaks(self) -> list[str]:
        """Call it when no sequence is left."""
        lost = {f"pages of {group}": pool.in_use - self.tree.page_counts[group] for group, pool in self.pools.items()}
        lost["held pages of the prefix cache"] = self.tree.nodes_in_use
        return [f"{count} {what}" for what, count in lost.items() if count]
