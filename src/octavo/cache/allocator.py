"""Page allocation with reference counts."""

import heapq


class PageAllocator:
    """Hands out the lowest free page, so that committed memory is reused before more is touched."""

    def __init__(self, pages: int) -> None:
        self.pages = pages
        self._owners: list[int] = []  # the reference count of each page that has ever been used
        self._released: list[int] = []  # a min-heap of the pages whose count has fallen to 0

    @property
    def free(self) -> int:
        return self.pages - len(self._owners) + len(self._released)

    def take(self) -> int:
        """Allocate a page with one owner. The caller has checked that a page is free."""
        if self._released:
            page = heapq.heappop(self._released)
            self._owners[page] = 1
            return page
        self._owners.append(1)
        return len(self._owners) - 1

    def share(self, page: int) -> None:
        self._owners[page] += 1

    def owners(self, page: int) -> int:
        return self._owners[page]

    def release(self, page: int) -> None:
        self._owners[page] -= 1
        if not self._owners[page]:
            heapq.heappush(self._released, page)
