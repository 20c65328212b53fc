"""The kinds of cache, and the pool of pages that each needs. Layers of one kind form a group and share page numbers."""

import heapq
from dataclasses import dataclass

from kt_service.common.records import PAGE_TOKENS

SPARE_PAGE = 0  # of each group: padding tokens write to it, and tables name it where they hold nothing
MIN_GAPS, GAPS_SHARE = 4, 1 / 4  # fewer free pages among those in use are not worth closing up


@dataclass(frozen=True)
class CacheGroup:
    page_tokens: int = PAGE_TOKENS  # the positions that a page stands for; 0: one page for the whole sequence
    window: int = 0  # a token reads this many last positions, its own included; 0: all of them

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens) if self.page_tokens else 1

    def first_page_read(self, position: int) -> int:
        return max(0, position + 1 - self.window) // self.page_tokens if self.window else 0


FULL = CacheGroup()  # keys and values, or MLA's latents, of every position
STATE = CacheGroup(page_tokens=0)  # a recurrent layer's

PageCopy = tuple[CacheGroup, int, int]  # from one page to another


@dataclass(frozen=True)
class CacheSize:
    """Only FULL can run out. Every other group is sized for the worst case, so that no request waits on two pools."""

    tokens: int
    running: int  # most sequences at once
    step_tokens: int  # most tokens that a layer attends for at once
    keeps_prefixes: bool = False
    base_snapshots: int = 8  # those that fit however few sequences may run
    drafts: int = 0  # most that a sequence has in one step

    @property
    def snapshots(self) -> int:
        """The snapshots that fit while the most sequences run. The prefix cache also uses what those leave free."""
        return self.base_snapshots + self.running // 4 if self.keeps_prefixes else 0

    def is_whole(self, group: CacheGroup) -> bool:
        """Whether a sequence keeps a page for every position. A wide window does, if its pool is as large anyway."""
        if not group.window:
            return bool(group.page_tokens)
        return self.keeps_prefixes and self._owned_pages(group) == self._unwindowed_pages(group)

    def pages(self, group: CacheGroup) -> int:
        """The size of the group's pool, with the spare page and the scratch pages."""
        return 1 + self.scratch_pages(group) + self._owned_pages(group)

    def scratch_pages(self, group: CacheGroup) -> int:
        """The size of a ring of pages for the part of a chunk that is behind the window by the chunk's end."""
        if not 0 < group.window < self.tokens:
            return 0
        return min(group.pages_for(self.step_tokens + group.window) + 3, self._unwindowed_pages(group))

    def _owned_pages(self, group: CacheGroup) -> int:
        if not group.window:
            return self._unwindowed_pages(group)
        tail = group.pages_for(group.window) + 1
        # A decode may open one more page. A prompt that is half done holds its old tail beside its new one: there is
        # one such prompt, unless any may resume from a snapshot.
        more_tails = self.running + self.snapshots + 1 if self.keeps_prefixes else 1
        ahead = 1 + group.pages_for(2 * self.drafts)  # a step's drafts follow those of the step under way
        return min(self.running * (tail + ahead) + more_tails * tail, self._unwindowed_pages(group))

    def _unwindowed_pages(self, group: CacheGroup) -> int:
        saved = self.snapshots + self.keeps_prefixes  # those being saved, and the one being restored
        if not group.page_tokens:
            return self.running + saved
        pages = group.pages_for(FULL.pages_for(self.tokens) * PAGE_TOKENS)
        if group.page_tokens == PAGE_TOKENS:
            return pages
        # A sequence may fill only a part of its last page, and of the one in which it leaves a shared prefix.
        return pages + self.running * (1 + self.keeps_prefixes) + saved


class PagePool:
    """Gives the lowest free page, because the pages above the highest in use take no memory."""

    def __init__(self, pages: int, scratch_pages: int) -> None:
        self.scratch = range(SPARE_PAGE + 1, SPARE_PAGE + 1 + scratch_pages)
        self._end = pages
        self._first_untouched = self.scratch.stop
        self._returned: list[int] = []
        self._is_taken = bytearray(b"\1" * self.scratch.stop)  # up to the highest page in use

    @property
    def extent(self) -> int:
        """The number of pages up to the highest in use."""
        return len(self._is_taken)

    @property
    def free(self) -> int:
        return self._end - self._first_untouched + len(self._returned)

    @property
    def in_use(self) -> int:
        return self._end - self.scratch.stop - self.free

    @property
    def would_grow(self) -> bool:
        """Whether the next page is one that was never touched."""
        return not self._returned

    def take(self) -> int:
        assert self.free, "CacheSize has made this pool too small"
        page = heapq.heappop(self._returned) if self._returned else self._first_untouched
        self._first_untouched = max(self._first_untouched, page + 1)
        self._is_taken[page : page + 1] = b"\1"
        return page

    def compact(self) -> dict[int, int]:
        """If many pages below the highest are free, moves the highest ones there. Gives each one's new number."""
        needed, moves = self.scratch.stop + self.in_use, {}
        if self.extent - needed >= max(MIN_GAPS, GAPS_SHARE * self.extent):
            while self.extent > needed:
                page = self.extent - 1
                moves[page] = self.take()
                self.give_back(page)
        return moves

    def give_back(self, page: int) -> None:
        if page >= self.scratch.stop:
            heapq.heappush(self._returned, page)
            self._is_taken[page] = 0
            if page == self.extent - 1:
                del self._is_taken[self._is_taken.rfind(1) + 1 :]
