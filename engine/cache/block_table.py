"""The pages of one sequence."""

from dataclasses import dataclass, field
from typing import cast

from radixserve.engine.cache.page_pool import PagePool


class BlockTable:
    """A sequence's pages in one pool, in order: first the unlocked ones, then the locked ones.

    Only locked pages are computed with, and they are always there. Unlocked ones are behind a window, or
    belong to a finished sequence. They stay only for the prefix cache, and one that has gone is None.
    """

    __slots__ = ("locked", "pool", "unlocked")

    def __init__(self, pool: PagePool) -> None:
        self.pool = pool
        self.unlocked: list[int | None] = []
        self.locked: list[int] = []

    @property
    def num_pages(self) -> int:
        return len(self.unlocked) + len(self.locked)

    @property
    def pages(self) -> list[int | None]:
        return [*self.unlocked, *self.locked]

    def locked_page(self, index: int) -> int | None:
        index -= len(self.unlocked)
        return self.locked[index] if 0 <= index < len(self.locked) else None

    def fork(self, num_pages: int, first_locked: int) -> "BlockTable":
        """A table that shares the first `num_pages`. None may be missing from `first_locked` on."""
        table, pages = BlockTable(self.pool), self.pages
        table.unlocked, table.locked = pages[:first_locked], cast(list[int], pages[first_locked:num_pages])
        for page in table.unlocked:
            if page is not None:
                self.pool.retain(page)
        for page in table.locked:
            self.pool.retain(page)
            self.pool.lock(page)
        return table

    def unlock_before(self, index: int) -> None:
        """Pages that the table doesn't have yet are skipped, and so count as gone."""
        count = max(0, index - len(self.unlocked))
        for page in self.locked[:count]:
            self.pool.unlock(page)
        self.unlocked += [*self.locked[:count], *[None] * (count - len(self.locked))]
        del self.locked[:count]

    def drop_unlocked(self, start: int = 0) -> None:
        for index, page in enumerate(self.unlocked[start:], start):
            if page is not None:
                self.pool.release(page)
                self.unlocked[index] = None

    def truncate(self, num_pages: int) -> None:
        for _ in range(self.num_pages - num_pages):
            if self.locked:
                self.pool.unlock(self.locked[-1])
            if (page := (self.locked or self.unlocked).pop()) is not None:
                self.pool.release(page)


@dataclass(eq=False, slots=True)
class CacheEntry:
    """A sequence's KV. The entry is the sequence's id in the tree, where its salt precedes its keys."""

    tables: list[BlockTable]  # one per pool
    salt: int
    length: int = 0  # tokens in the prefix cache: those whose KV others may reuse
    hashes: list[bytes] = field(default_factory=list)  # of its full blocks
    # The rest is for models with recurrent layers.
    state: int | None = None  # the slab that holds the state after its last computed token
    num_matched: int = 0  # tokens that had KV when it started, whether or not they had a checkpoint
    wanted: list[int] = field(default_factory=list)  # lengths at which to take checkpoints, ascending
    pending: list[tuple[int, int]] = field(default_factory=list)  # those that a step writes, and their slabs
    checkpoint_hashes: list[bytes] | None = None  # once it is a checkpoint: of all its blocks, full or not
