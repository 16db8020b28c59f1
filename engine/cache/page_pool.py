"""Reference counts for the pages of one KV pool."""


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
    def num_cached(self) -> int:
        return self.num_available - len(self.free)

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
