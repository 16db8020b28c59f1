"""Reference counts for the pages of one KV pool."""

from collections import Counter
from collections.abc import Iterable


class PagePool:
    """A page is free, cached (referenced, but needed by no running sequence) or in use (locked)."""

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self.references = [0] * num_pages
        self.locks = [0] * num_pages
        # A stack, so that memory the system hasn't committed yet is the last to be touched.
        self.free = list(reversed(range(num_pages)))
        self.num_locked = 0

    @property
    def num_available(self) -> int:
        """Pages that are free, or would be after eviction."""
        return self.num_pages - self.num_locked

    @property
    def num_free(self) -> int:
        return len(self.free)

    @property
    def num_cached(self) -> int:
        return self.num_available - self.num_free

    def allocate(self) -> int:
        """Take a free page, referenced and locked once."""
        page = self.free.pop()
        self.retain(page)
        self.lock(page)
        return page

    def retain(self, page: int) -> None:
        self.references[page] += 1

    def release(self, page: int) -> None:
        self.references[page] -= 1
        if not self.references[page]:
            self.free.append(page)

    def lock(self, page: int) -> None:
        self.num_locked += not self.locks[page]
        self.locks[page] += 1

    def unlock(self, page: int) -> None:
        self.locks[page] -= 1
        self.num_locked -= not self.locks[page]

    def find_errors(self, references: Counter[int], locks: Counter[int]) -> list[str]:
        """Which of the pool's records differ from these counts."""
        pages = range(self.num_pages)
        checks = {
            "reference counts": self.references == [references[page] for page in pages],
            "locks": self.locks == [locks[page] for page in pages] and self.num_locked == len(locks),
            "free pages": sorted(self.free) == [page for page in self._own_pages() if not references[page]],
        }
        return [name for name, holds in checks.items() if not holds]

    def _own_pages(self) -> Iterable[int]:
        return range(self.num_pages)


class SlabPool(PagePool):
    """Memory that KV shares with recurrent states. A state takes a slab, which is many pages in a row.

    A slab is split into pages when those run out, and is whole again once they are all free. Meanwhile it has
    a reference for each of its pages that is referenced, and a lock for each that is locked.
    """

    def __init__(self, num_pages: int, slab_pages: int) -> None:
        super().__init__(num_pages)
        self.slab_pages = slab_pages
        self.slabs = PagePool(num_pages // slab_pages)
        self.free = []  # in slabs that are split
        self._num_locked_splits = 0

    @property
    def num_available(self) -> int:
        return super().num_available - (self.slabs.num_locked - self._num_locked_splits) * self.slab_pages

    @property
    def num_free(self) -> int:
        return len(self.free) + self.slabs.num_free * self.slab_pages

    def pages_in(self, slab: int) -> range:
        return range(slab * self.slab_pages, (slab + 1) * self.slab_pages)

    def allocate(self) -> int:
        if not self.free:
            self.free += reversed(self.pages_in(self.slabs.free.pop()))
        return super().allocate()

    def retain(self, page: int) -> None:
        if not self.references[page]:
            self.slabs.retain(page // self.slab_pages)
        super().retain(page)

    def release(self, page: int) -> None:
        super().release(page)
        if not self.references[page]:
            self.slabs.release(slab := page // self.slab_pages)
            if not self.slabs.references[slab]:
                self.free = [each for each in self.free if each // self.slab_pages != slab]

    def lock(self, page: int) -> None:
        if not self.locks[page]:
            self._num_locked_splits += not self.slabs.locks[slab := page // self.slab_pages]
            self.slabs.lock(slab)
        super().lock(page)

    def unlock(self, page: int) -> None:
        super().unlock(page)
        if not self.locks[page]:
            self.slabs.unlock(slab := page // self.slab_pages)
            self._num_locked_splits -= not self.slabs.locks[slab]

    def find_slab_errors(self, references: Counter[int], locks: Counter[int]) -> list[str]:
        """Like `find_errors`, given the counts of the slabs that hold states."""
        split, locked = self._count_by_slab(self.references), self._count_by_slab(self.locks)
        is_apart = split.keys().isdisjoint(references) and self._num_locked_splits == len(locked)
        return self.slabs.find_errors(references + split, locks + locked) + ([] if is_apart else ["slabs"])

    def _count_by_slab(self, counts: list[int]) -> Counter[int]:
        return Counter(page // self.slab_pages for page, count in enumerate(counts) if count)

    def _own_pages(self) -> Iterable[int]:
        return (page for slab in self._count_by_slab(self.references) for page in self.pages_in(slab))
