"""The paged KV manager, with the prefix cache on top."""

from collections import Counter, OrderedDict
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple, cast

from radixserve.engine.cache.block_table import DROPPED, BlockTable, CacheEntry
from radixserve.engine.cache.ledger import BlockLedger
from radixserve.engine.cache.page_pool import PagePool
from radixserve.engine.cache.radix_tree import PagedRadixTree

# Sequences that share a prefix differ only in what their windows dropped, so trying a few is enough.
_MAX_DONORS = 4


class PageCopy(NamedTuple):
    pool: int
    source: int
    target: int


class KVCache:
    """Hands out pages, shares them between sequences with equal prefixes, and evicts finished ones.

    Tokens are identified by keys: integers that cover all that their KV depends on. A salt is a key that
    stands before the first token, so sequences under different salts share nothing.
    """

    def __init__(
        self, pools: list[PagePool], page_size: int, reuse_prefixes: bool = True, lookback: int = 0
    ) -> None:
        self.pools = pools
        self.page_size = page_size
        self.reuse_prefixes = reuse_prefixes
        self.lookback = lookback  # how many following tokens a position's KV depends on
        self._tree = PagedRadixTree()
        self._running: dict[CacheEntry, None] = {}
        # Oldest first. A hit needs no touch: the new sequence itself holds the shared pages from then on.
        self._finished: OrderedDict[CacheEntry, None] = OrderedDict()
        self.pinned: OrderedDict[CacheEntry, None] = OrderedDict()  # finished too, but evicted last
        self.ledger = BlockLedger(page_size)
        self._copies: list[PageCopy] = []
        # The entries that the current step writes to, each with the first position that it writes.
        self._unsettled: dict[CacheEntry, int] = {}

    def open(self, salt: int, keys: Sequence[int]) -> CacheEntry:
        """Start a running sequence that holds the longest reusable prefix of `keys`."""
        best_length, best_donor = 0, None
        if self.reuse_prefixes:
            depth, donors = self._tree.iter_match([salt, *keys])
            matched = max(0, depth - 1 - self.lookback)
            for donor in islice(donors, _MAX_DONORS):
                length = self._intact_length(cast(CacheEntry, donor), matched)
                if length > best_length:
                    best_length, best_donor = length, cast(CacheEntry, donor)
                if length == matched:
                    break
        if best_donor:
            return self.fork(best_donor, best_length)
        entry = CacheEntry([BlockTable(pool, [], 0) for pool in self.pools], salt)
        self._tree.add(entry)
        self._tree.extend(entry, [salt])
        self._running[entry] = None
        return entry

    def fork(self, parent: CacheEntry, length: int) -> CacheEntry:
        """Start a running sequence that shares the parent's first `length` published tokens."""
        tables = [
            BlockTable(
                table.pool, table.pages[: self.pages_for(length)], self.first_needed(table.pool, length)
            )
            for table in parent.tables
        ]
        entry = CacheEntry(tables, parent.salt, length)
        self._tree.fork(entry, parent, 1 + length)
        self.ledger.inherit(entry, parent)
        if parent in self._unsettled:
            self._unsettled[entry] = self._unsettled[parent]
        self._running[entry] = None
        return entry

    def reserve_for_import(self, entry: CacheEntry, stop: int) -> None:
        """Like `reserve`, for KV from elsewhere: what is behind a window at `stop` gets no page."""
        for table in entry.tables:
            table.skip_to(self.first_needed(table.pool, stop))
        self.reserve(entry, entry.length, stop)

    def can_reserve(self, entry: CacheEntry, start: int, stop: int) -> bool:
        """Whether `reserve` would find its pages without taking any from a running sequence."""
        first, count = start // self.page_size, self.pages_for(stop)
        for table in entry.tables:
            # A copy of a page that nobody else has locked costs nothing: the original becomes evictable.
            needs_copy = first < len(table.pages) and table.pool.locks[table.pages[first]] > 1
            if max(0, count - len(table.pages)) + needs_copy > table.pool.num_available:
                return False
        return True

    def reserve(self, entry: CacheEntry, start: int, stop: int) -> None:
        """Give the entry pages of its own for positions `start` to `stop`. Check `can_reserve` first."""
        first, count = start // self.page_size, self.pages_for(stop)
        self._unsettled[entry] = min(start, self._unsettled.get(entry, start))
        for index, table in enumerate(entry.tables):
            pool, pages = table.pool, table.pages
            if first < len(pages) and pool.references[source := pages[first]] > 1:
                pool.unlock(source)
                pool.release(source)
                pages[first] = self._allocate(pool)
                if pages[first] != source:
                    self._copies.append(PageCopy(index, source, pages[first]))
            while len(pages) < count:
                pages.append(self._allocate(pool))

    def reserve_in_place(self, entry: CacheEntry, position: int) -> bool:
        """A quick `reserve` of one position, if the entry has that page to itself, as it mostly does."""
        index = position // self.page_size
        for table in entry.tables:
            if index >= len(table.pages) or table.pool.references[table.pages[index]] > 1:
                return False
        self._unsettled[entry] = min(position, self._unsettled.get(entry, position))
        return True

    def take_copies(self) -> list[PageCopy]:
        """The copies that reservations called for. Run them in order, before any KV is next written."""
        copies, self._copies = self._copies, []
        return copies

    def settle(self) -> None:
        """Record that all the KV reserved so far has been written."""
        self._unsettled.clear()

    def abandon_step(self) -> None:
        """End every running sequence, and forget every page that was to be written since `settle`.

        Whole pages go, as the copy that was to fill the start of one may not have run.
        """
        self._copies.clear()
        for entry, start in self._unsettled.copy().items():
            if length := min(entry.length, start - start % self.page_size):
                self.truncate(entry, length)
            else:
                self.discard(entry)
        for entry in list(self._running):
            self.retire(entry)
        self.settle()

    def publish(self, entry: CacheEntry, keys: Sequence[int]) -> None:
        """Offer the entry's next tokens, whose KV now exists, for reuse."""
        self._tree.extend(entry, keys)
        entry.length += len(keys)
        if len(entry.hashes) < entry.length // self.page_size:
            self.ledger.extend(
                entry, self._tree.get_tail(entry, entry.length - len(entry.hashes) * self.page_size)
            )

    def slide_windows(self, entry: CacheEntry, keep_before: int) -> None:
        """Let go of the pages that have left a window.

        Those of the first `keep_before` tokens (the prompt) stay cached, as others may start from there.
        """
        kept = self.pages_for(keep_before) if self.reuse_prefixes else 0
        for table in entry.tables:
            previous, first = table.first_locked, self.first_needed(table.pool, entry.length)
            if first > previous:
                table.unlock_before(first)
                table.drop(max(previous, kept), first)

    def truncate(self, entry: CacheEntry, length: int) -> None:
        """Keep only the first `length` published tokens, in the tree and in the pools alike."""
        self._tree.rollback(entry, entry.length - length)
        entry.length = length
        self.ledger.truncate(entry, length // self.page_size)
        for table in entry.tables:
            table.truncate(self.pages_for(length))

    def retire(self, entry: CacheEntry, pin: bool = False) -> None:
        """End a running sequence, keeping its published tokens until their pages are needed."""
        if not self.reuse_prefixes or not entry.length:
            self.discard(entry)
            return
        self.truncate(entry, entry.length)
        for table in entry.tables:
            table.unlock_before(len(table.pages))
        del self._running[entry]
        (self.pinned if pin else self._finished)[entry] = None

    def unpin(self, entry: CacheEntry) -> None:
        if entry in self.pinned:
            self._finished[entry] = self.pinned.pop(entry)

    def discard(self, entry: CacheEntry) -> None:
        """Forget a sequence, running or finished."""
        for table in entry.tables:
            table.truncate(0)
        self._tree.remove(entry)
        self.ledger.truncate(entry, 0)
        for group in (self._running, self._finished, self.pinned):
            group.pop(entry, None)
        self._unsettled.pop(entry, None)

    def check_integrity(self) -> None:
        """Recount every page from the block tables, and raise RuntimeError if the books differ."""
        entries = [*self._running, *self._finished, *self.pinned]
        if self.ledger.holders != Counter(block for entry in entries for block in entry.hashes):
            raise RuntimeError("KV cache is corrupt: the ledger of block hashes is wrong")
        for entry in entries:
            if self._tree.get_length(entry) != 1 + entry.length:
                raise RuntimeError("KV cache is corrupt: the tree and an entry differ in length")
        for index, pool in enumerate(self.pools):
            tables = [entry.tables[index] for entry in entries]
            references = Counter(page for table in tables for page in table.pages)
            locks = Counter(page for table in tables for page in table.pages[table.first_locked :])
            pages = range(pool.num_pages)
            books = {
                "reference counts": pool.references == [references[page] for page in pages],
                "locks": pool.locks == [locks[page] for page in pages] and pool.num_locked == len(locks),
                "free pages": sorted(pool.free) == [page for page in pages if not references[page]],
            }
            if wrong := [name for name, balanced in books.items() if not balanced]:
                raise RuntimeError(f"KV cache is corrupt: pool {index} has wrong {' and '.join(wrong)}")

    def pages_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.page_size)

    def first_needed(self, pool: PagePool, length: int) -> int:
        """The first page that the token after `length` tokens attends to."""
        return 0 if pool.window is None else max(0, length - pool.window + 1) // self.page_size

    def _intact_length(self, entry: CacheEntry, length: int) -> int:
        """The longest prefix, up to `length`, that every pool still has the KV to continue from."""
        for table in entry.tables:
            if table.pool.window is not None:
                needed = range(self.first_needed(table.pool, length), self.pages_for(length))
                hole = next((index for index in needed if table.pages[index] == DROPPED), None)
                if hole is not None:
                    while hole and table.pages[hole - 1] == DROPPED:
                        hole -= 1
                    return self._intact_length(entry, hole * self.page_size)
        return length

    def _allocate(self, pool: PagePool) -> int:
        while not pool.free and (victims := self._finished or self.pinned):
            self._evict_tail(next(iter(victims)))
        if not pool.free:  # all that is left to take lies behind the windows of running sequences
            for entry in self._running:
                table = entry.tables[self.pools.index(pool)]
                table.drop(0, table.first_locked)
                if pool.free:
                    break
        return pool.allocate()

    def _evict_tail(self, entry: CacheEntry) -> None:
        if not entry.length % self.page_size:
            self.ledger.record_eviction(entry)
        length = (self.pages_for(entry.length) - 1) * self.page_size
        # Where another sequence has the block before, it has all the rest too.
        if length and (
            self.ledger.holders[entry.hashes[length // self.page_size - 1]] == 1 or entry in self.pinned
        ):
            self.truncate(entry, length)
        else:
            self.discard(entry)
