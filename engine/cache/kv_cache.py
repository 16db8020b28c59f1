"""The paged KV manager, with the prefix cache on top."""

import sys
from collections import Counter, OrderedDict
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple, cast

from radixserve.engine.cache.block_table import BlockTable, CacheEntry
from radixserve.engine.cache.hash_index import BlockHashIndex, BlockListener
from radixserve.engine.cache.kinds import CacheManager, SlidingWindowManager
from radixserve.engine.cache.page_pool import PagePool
from radixserve.engine.cache.radix_tree import PAGE_TOKENS, PagedRadixTree

# Sequences that share a prefix differ only in what their windows dropped, so trying a few is enough.
_MAX_DONORS = 4
# A common prefix shorter than this is cheaper to compute twice than to wait for, or to take a checkpoint of.
MIN_SHARED_TOKENS = 16


class PageCopy(NamedTuple):
    pool: int
    source: int
    target: int


class KVCache:
    """Hands out pages, shares them between sequences with equal prefixes, and evicts finished ones.

    Tokens are identified by keys: integers that cover all that their KV depends on. A salt is a key that
    stands before the first token, so sequences under different salts share nothing.
    """

    # What `CheckpointCache` changes, for a model with recurrent layers.
    keeps_states = False
    state_pages = 0  # of the first pool, that one state takes
    max_draft_tokens = sys.maxsize  # in a step

    def __init__(
        self,
        managers: Sequence[CacheManager],
        reuse_prefixes: bool = True,
        lookback: int = 0,
        listener: BlockListener | None = None,
    ) -> None:
        self.managers = managers  # one for each kind of cache
        self.pools = [manager.pool for manager in managers]
        self.page_size = managers[0].page_size
        # How many tokens of a running reply are cached together. A window slides only when they are.
        has_window = any(isinstance(manager, SlidingWindowManager) for manager in managers)
        self.reply_run = self.page_size if has_window else max(self.page_size, PAGE_TOKENS)
        self.reuse_prefixes = reuse_prefixes
        self.lookback = lookback  # how many following tokens a position's KV depends on
        self.forks_share_last_token = not lookback
        self._tree = PagedRadixTree()
        self._running: dict[CacheEntry, None] = {}
        # Oldest first. A hit needs no touch: the new sequence itself holds the shared pages from then on.
        self._finished: OrderedDict[CacheEntry, None] = OrderedDict()
        self.pinned: OrderedDict[CacheEntry, None] = OrderedDict()  # finished too, but evicted last
        self.shrunk_pins: set[CacheEntry] = set()  # cut short or gone since `Pins` last counted their pages
        self.index = BlockHashIndex(self.page_size, listener or BlockListener())
        self._copies: list[PageCopy] = []
        # The entries that the current step writes to, each with the first position that it writes.
        self._uncommitted: dict[CacheEntry, int] = {}

    def match_prefix(self, salt: int, keys: Sequence[int]) -> CacheEntry:
        """Start a running sequence that holds the longest reusable prefix of `keys`."""
        best_length, best_donor = 0, None
        if self.reuse_prefixes:
            depth, donors = self._tree.iter_match([salt, *keys])
            matched = max(0, depth - 1 - self.lookback)
            for donor in islice(donors, _MAX_DONORS):
                length = self._resumable_length(cast(CacheEntry, donor), matched)
                if length > best_length:
                    best_length, best_donor = length, cast(CacheEntry, donor)
                if length == matched:
                    break
        return self.fork(best_donor, best_length) if best_donor else self._start(salt)

    def match_kv(self, salt: int, keys: Sequence[int]) -> CacheEntry:
        """Like `match_prefix`, for an entry whose recurrent state, if it needs one, is imported."""
        return self.match_prefix(salt, keys)

    def fork(self, parent: CacheEntry, length: int) -> CacheEntry:
        """Start a running sequence that shares the parent's first `length` cached tokens."""
        tables = [
            table.fork(self.pages_for(length), manager.first_needed(length))
            for manager, table in zip(self.managers, parent.tables, strict=True)
        ]
        entry = CacheEntry(tables, parent.salt, length)
        self._tree.fork(entry, parent, 1 + length)
        self.index.inherit(entry, parent)
        if parent in self._uncommitted:
            self._uncommitted[entry] = self._uncommitted[parent]
        self._running[entry] = None
        return entry

    def plan_checkpoints(self, entry: CacheEntry, boundaries: Sequence[int], length: int) -> None:
        """A sequence of `length` tokens is admitted, and others may branch off at its `boundaries`."""

    def want_checkpoint(self, entry: CacheEntry, length: int) -> None:
        """Another sequence shares just `length` tokens with the entry, which has yet to compute them all."""

    def reserve_checkpoints(self, entry: CacheEntry, start: int, stop: int) -> None:
        """Take room for the checkpoints in a chunk, unless that would displace a sequence or a pin."""

    def reserve_for_import(self, entry: CacheEntry, stop: int, with_state: bool = False) -> None:
        """Like `reserve`, for KV from elsewhere: what isn't needed to go on from `stop` gets no page."""
        for manager, table in zip(self.managers, entry.tables, strict=True):
            table.unlock_before(manager.first_needed(stop))
        self.reserve(entry, entry.length, stop)

    def can_admit(self, entry: CacheEntry, stop: int) -> bool:
        return self.can_reserve(entry, entry.length, stop)

    def can_reserve(self, entry: CacheEntry, start: int, stop: int) -> bool:
        """Whether `reserve` would find its pages without taking any from a running sequence."""
        return all(self._count_lacking(each, start, stop) <= each.pool.num_available for each in entry.tables)

    def reserve(self, entry: CacheEntry, start: int, stop: int) -> None:
        """Give the entry pages of its own for positions `start` to `stop`. Check `can_reserve` first.

        A shared page is copy-on-write: the entry gets a copy of it.
        """
        first, count = start // self.page_size, self.pages_for(stop)
        self._uncommitted[entry] = min(start, self._uncommitted.get(entry, start))
        for index, table in enumerate(entry.tables):
            pool = table.pool
            if (source := table.locked_page(first)) is not None and pool.references[source] > 1:
                pool.unlock(source)
                pool.release(source)
                target = table.locked[first - len(table.unlocked)] = self._allocate(pool)
                if target != source:
                    self._copies.append(PageCopy(index, source, target))
            for _ in range(count - table.num_pages):
                table.locked.append(self._allocate(pool))

    def reserve_in_place(self, entry: CacheEntry, position: int) -> bool:
        """A quick `reserve` of one position, if the entry has that page to itself, as it mostly does."""
        index = position // self.page_size
        for table in entry.tables:
            if (page := table.locked_page(index)) is None or table.pool.references[page] > 1:
                return False
        self._uncommitted[entry] = min(position, self._uncommitted.get(entry, position))
        return True

    def take_copies(self) -> list[PageCopy]:
        """The copies that reservations called for. Run them in order, before any KV is next written."""
        copies, self._copies = self._copies, []
        return copies

    def commit_step(self) -> None:
        """Record that all the KV reserved so far has been written."""
        self._uncommitted.clear()

    def abandon_step(self) -> None:
        """End every running sequence, and forget every page that was to be written since `commit_step`.

        Whole pages go, as the copy that was to fill the start of one may not have run.
        """
        self._copies.clear()
        for entry, start in self._uncommitted.copy().items():
            if length := min(entry.length, start - start % self.page_size):
                self.truncate(entry, length)
            else:
                self.discard(entry)
        for entry in list(self._running):
            self.free(entry)
        self.commit_step()

    def cache_tokens(self, entry: CacheEntry, keys: Sequence[int]) -> None:
        """Offer the entry's next tokens, whose KV now exists, for reuse."""
        self._tree.extend(entry, keys)
        entry.length += len(keys)
        if len(entry.hashes) < entry.length // self.page_size:
            self.index.extend(
                entry, self._tree.get_tail(entry, entry.length - len(entry.hashes) * self.page_size)
            )

    def slide_windows(self, entry: CacheEntry, keep_before: int) -> None:
        """Let go of the pages that have left a window.

        Those of the first `keep_before` tokens (the prompt) stay cached, as others may start from there.
        """
        kept = self.pages_for(keep_before) if self.reuse_prefixes else 0
        for manager, table in zip(self.managers, entry.tables, strict=True):
            previous, first = len(table.unlocked), manager.first_needed(entry.length)
            if first > previous:
                table.unlock_before(first)
                table.drop_unlocked(max(previous, kept))

    def truncate(self, entry: CacheEntry, length: int) -> None:
        """Keep only the first `length` cached tokens, in the tree and in the pools alike."""
        self._note_shrinking(entry)
        self._tree.rollback(entry, entry.length - length)
        entry.length = length
        self.index.truncate(entry, length // self.page_size)
        for table in entry.tables:
            table.truncate(self.pages_for(length))

    def roll_back(self, entry: CacheEntry, length: int) -> CacheEntry:
        """The entry with which a running sequence goes on from at most `length` tokens."""
        self.truncate(entry, length)
        return entry

    def free(self, entry: CacheEntry, pin: bool = False) -> None:
        """End a running sequence, keeping its cached tokens until their pages are needed."""
        if self.reuse_prefixes and entry.length:
            self._retire(entry, pin)
        else:
            self.discard(entry)

    def unpin(self, entry: CacheEntry) -> None:
        if entry in self.pinned:
            self._finished[entry] = self.pinned.pop(entry)

    def discard(self, entry: CacheEntry) -> None:
        """Forget a sequence, running or finished."""
        self._note_shrinking(entry)
        for table in entry.tables:
            table.truncate(0)
        self._tree.remove(entry)
        self.index.truncate(entry, 0)
        for group in (self._running, self._finished, self.pinned):
            group.pop(entry, None)
        self._uncommitted.pop(entry, None)

    def check_integrity(self) -> None:
        """Recount every page from the block tables, and raise RuntimeError if a count is wrong."""
        entries = [*self._running, *self._finished, *self.pinned]
        if self.index.holders != Counter(block for entry in entries for block in entry.hashes):
            raise RuntimeError("KV cache is corrupt: the index of block hashes is wrong")
        for entry in entries:
            if self._tree.get_length(entry) != 1 + entry.length:
                raise RuntimeError("KV cache is corrupt: the tree and an entry differ in length")
        for index, pool in enumerate(self.pools):
            tables = [entry.tables[index] for entry in entries]
            references = Counter(page for table in tables for page in table.pages if page is not None)
            locks = Counter(page for table in tables for page in table.locked)
            if wrong := pool.find_errors(references, locks):
                raise RuntimeError(f"KV cache is corrupt: pool {index} has wrong {' and '.join(wrong)}")

    def pages_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.page_size)

    def pages_of(self, entry: CacheEntry) -> list[int]:
        """Those that it holds of the first pool."""
        return [page for page in entry.tables[0].pages if page is not None]

    def _start(self, salt: int) -> CacheEntry:
        entry = CacheEntry([BlockTable(pool) for pool in self.pools], salt)
        self._tree.add(entry)
        self._tree.extend(entry, [salt])
        self._running[entry] = None
        return entry

    def _retire(self, entry: CacheEntry, pin: bool) -> None:
        self.truncate(entry, entry.length)
        for table in entry.tables:
            table.unlock_before(table.num_pages)
        del self._running[entry]
        (self.pinned if pin else self._finished)[entry] = None

    def _count_lacking(self, table: BlockTable, start: int, stop: int) -> int:
        """A copy of a page that nobody else has locked costs nothing: the original becomes evictable."""
        page = table.locked_page(start // self.page_size)
        needs_copy = page is not None and table.pool.locks[page] > 1
        return max(0, self.pages_for(stop) - table.num_pages) + needs_copy

    def _resumable_length(self, entry: CacheEntry, length: int) -> int:
        """The longest prefix, up to `length`, that every kind of cache can go on from."""
        for manager, table in zip(self.managers, entry.tables, strict=True):
            if (shorter := manager.resumable_length(table, length)) < length:
                return self._resumable_length(entry, shorter)
        return length

    def _note_shrinking(self, entry: CacheEntry) -> None:
        if entry in self.pinned:
            self.shrunk_pins.add(entry)

    def _allocate(self, pool: PagePool) -> int:
        while not pool.num_free and (victims := self._finished or self.pinned):
            self._evict_tail(next(iter(victims)))
        if not pool.num_free:  # all that is left to take lies behind the windows of running sequences
            for entry in self._running:
                for table in entry.tables:
                    table.drop_unlocked()
                if pool.num_free:
                    break
        return pool.allocate()

    def _evict_tail(self, entry: CacheEntry) -> None:
        if not entry.length % self.page_size:
            self.index.record_eviction(entry)
        length = (self.pages_for(entry.length) - 1) * self.page_size
        # Where another sequence has the block before, it has all the rest too.
        if length and (
            self.index.holders[entry.hashes[length // self.page_size - 1]] == 1 or entry in self.pinned
        ):
            self.truncate(entry, length)
        else:
            self.discard(entry)
