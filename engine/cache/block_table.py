"""The pages of one sequence."""

from dataclasses import dataclass, field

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

    def skip_to(self, index: int) -> None:
        """Unlock the pages before `index`, and mark those that were never there as dropped."""
        self.unlock_before(index)
        self.pages += [DROPPED] * (index - len(self.pages))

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


@dataclass(eq=False, slots=True)
class CacheEntry:
    """A sequence's KV. The entry is the sequence's id in the tree, where its salt precedes its keys."""

    tables: list[BlockTable]  # one per pool
    salt: int
    length: int = 0  # tokens published: those whose KV others may reuse
    hashes: list[bytes] = field(default_factory=list)  # of its full blocks
