"""One sequence's pages in one pool."""

from radixserve.engine.cache.page_pool import PagePool

DROPPED = -1


class BlockTable:
    """References every page in `pages`, and locks those from `first_locked` on.

    Pages before `first_locked` are behind a window, or belong to a finished sequence. They stay only for
    the prefix cache, and one that has been given up is marked DROPPED.
    """

    __slots__ = ("first_locked", "pages", "pool")

    def __init__(self, pool: PagePool, pages: list[int], first_locked: int) -> None:
        self.pool = pool
        self.pages = pages
        self.first_locked = first_locked
        for page in pages:
            if page != DROPPED:
                pool.retain(page)
        for page in pages[first_locked:]:
            pool.lock(page)

    def unlock_before(self, index: int) -> None:
        for page in self.pages[self.first_locked : index]:
            self.pool.unlock(page)
        self.first_locked = max(self.first_locked, index)

    def drop(self, start: int, stop: int) -> None:
        """Give up a range of unlocked pages."""
        for index in range(start, stop):
            if self.pages[index] != DROPPED:
                self.pool.release(self.pages[index])
                self.pages[index] = DROPPED

    def truncate(self, num_pages: int) -> None:
        while len(self.pages) > num_pages:
            page = self.pages.pop()
            if len(self.pages) >= self.first_locked:
                self.pool.unlock(page)
            if page != DROPPED:
                self.pool.release(page)
        self.first_locked = min(self.first_locked, num_pages)
