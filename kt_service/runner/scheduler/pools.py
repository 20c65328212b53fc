"""The free pages of one kind of cache."""

import heapq

from kt_service.runner.scheduler.groups import SPARE_PAGE


class PagePool:
    """Gives the lowest free page, because on the CPU a page that was never touched takes no memory."""

    def __init__(self, pages: int, scratch_pages: int) -> None:
        self.scratch = range(SPARE_PAGE + 1, SPARE_PAGE + 1 + scratch_pages)
        self._end = pages
        self._first_untouched = self.scratch.stop
        self._returned: list[int] = []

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
        if self._returned:
            return heapq.heappop(self._returned)
        self._first_untouched += 1
        return self._first_untouched - 1

    def give_back(self, page: int) -> None:
        if page >= self.scratch.stop:
            heapq.heappush(self._returned, page)
