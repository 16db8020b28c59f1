"""Brings prefixes back from the tiers while their requests wait and the others run."""

import logging
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor

from radixserve.engine.cache.block_table import CacheEntry
from radixserve.engine.cache.blocks import BlockRange
from radixserve.engine.cache.kinds import CacheManager
from radixserve.engine.cache.kv_cache import KVCache
from radixserve.engine.kv_transfer.saver import Saver
from radixserve.engine.kv_transfer.search import BlockSearch, End, Prefix
from radixserve.engine.kv_transfer.tier import BlockKey, PageSource
from radixserve.engine.runner.page_mover import Page, PageMover
from radixserve.engine.scheduler.sequence import Sequence as ScheduledSequence
from radixserve.engine.types.faults import catch_fault

logger = logging.getLogger(__name__)

# A longer prefix comes in several rounds, so that what is in transit stays small.
_MAX_ROUND_BYTES = 256 * 2**20
_MAX_ROUNDS_AT_ONCE = 2
_MAX_FAULTS_IN_A_ROW = 3


class _Fetched(NamedTuple):
    start: int  # in blocks
    end: End
    staged: list[Tensor]  # for each pool, the new pages that it needs in order to continue from `end`
    hits: Counter[PageSource]


class _Round(NamedTuple):
    prefix: Prefix
    fetched: Future[_Fetched | None]


class Restorer:
    """A restored prefix becomes a cached sequence, which its request then hits like any other."""

    def __init__(
        self,
        sources: Sequence[PageSource],
        saver: Saver,
        mover: PageMover,
        managers: Sequence[CacheManager],
        search: BlockSearch,
    ) -> None:
        self._sources = sources
        self._saver = saver
        self._mover = mover
        self._managers = managers
        self._search = search
        self._num_faults = 0  # in a row
        block_bytes = sum(pool.shape[1] for pool in mover.pools[: len(managers)])
        self.round_blocks = max(1, _MAX_ROUND_BYTES // block_bytes)
        self._reader = ThreadPoolExecutor(1, "radixserve-restore")
        self._rounds: dict[bytes, _Round] = {}  # by the name of their prefix
        # A sequence's length and progress at its last try, and the round that it waits for.
        self._tries: WeakKeyDictionary[ScheduledSequence, tuple[int, int, bytes]] = WeakKeyDictionary()

    def is_loading(self, sequence: ScheduledSequence, entry: CacheEntry) -> bool:
        """Whether the sequence should wait. Starts a round if a tier has more of its prefix."""
        if not self._sources:
            return False
        length, tried_from, awaited = self._tries.get(sequence, (0, 0, b""))
        if awaited in self._rounds:
            return True
        # Trying again only after progress keeps a full pool from restoring and evicting in circles.
        progress = entry.length + entry.num_matched
        if length == sequence.length and progress <= tried_from:
            return False
        if (prefix := self._search.describe(sequence, entry, self.round_blocks)) is None:
            return False
        if prefix.name not in self._rounds and self._search.may_find(prefix, self._is_stored):
            if len(self._rounds) >= _MAX_ROUNDS_AT_ONCE:
                return True
            self._rounds[prefix.name] = _Round(prefix, self._reader.submit(self._fetch, prefix))
        self._tries[sequence] = (sequence.length, progress, prefix.name)
        return prefix.name in self._rounds

    def finish_loads(self, cache: KVCache) -> bool:
        """Call it between steps. False after a fault, which may have left pages half written."""
        fault = catch_fault("Restoring a prefix", lambda: self._install_fetched(cache))
        self._num_faults = self._num_faults + 1 if fault else 0
        if self._num_faults == _MAX_FAULTS_IN_A_ROW:
            logger.warning("Prefixes are no longer restored from the tiers, as that keeps failing")
            self._sources, self._rounds = (), {}
        return not fault

    def _install_fetched(self, cache: KVCache) -> None:
        for first, round_ in list(self._rounds.items()):
            if not round_.fetched.done():
                continue
            if error := round_.fetched.exception():
                logger.warning("A prefix couldn't be restored, and will be computed: %r", error)
            elif (fetched := round_.fetched.result()) and not self._install(cache, round_.prefix, fetched):
                waiters = (each for each, (_, _, awaited) in self._tries.items() if awaited == first)
                if any(each.is_queued for each in waiters):
                    continue
            del self._rounds[first]

    def _is_stored(self, block: bytes, is_state: bool = False) -> bool:
        key = BlockKey(block, len(self._managers) if is_state else 0)
        return any(key in tier for tier in self._sources)

    def _list_needed(self, start: int, end: End) -> list[tuple[int, BlockKey]]:
        """Each page that it takes to continue from `end`, with the index of its block."""
        stop = len(end.hashes)
        firsts = [max(start, manager.first_needed(end.length)) for manager in self._managers]
        return [
            (index, BlockKey(end.hashes[index], pool))
            for pool, first in enumerate(firsts + [stop - 1] * end.has_state)
            for index in range(first, stop)
        ]

    def _fetch(self, prefix: Prefix) -> _Fetched | None:
        """Read the longest run of blocks that every pool can continue from, backing off at each miss."""
        hashes, page_size = prefix.hashes, self._search.page_size
        unstored = (index for index in range(prefix.start, len(hashes)) if not self._is_stored(hashes[index]))
        limit = min(len(prefix.keys), (next(unstored, len(hashes)) + 1) * page_size - 1)
        loaded: dict[BlockKey, tuple[PageSource, Page]] = {}
        while end := self._search.find_end(prefix, limit, self.round_blocks, self._is_stored):
            start = min(prefix.start, len(end.hashes) - 1)
            needed = self._list_needed(start, end)
            missing = next(
                (index for index, key in needed if key not in loaded and not self._load(key, loaded)), None
            )
            if missing is None:
                staged = [
                    self._mover.stage([loaded[key][1] for _, key in needed if key.pool == pool])
                    for pool in range(len(self._managers) + end.has_state)
                ]
                return _Fetched(start, end, staged, Counter(loaded[key][0] for _, key in needed))
            limit = min(end.length, (missing + 1) * page_size) - 1
        return None

    def _load(self, key: BlockKey, loaded: dict[BlockKey, tuple[PageSource, Page]]) -> bool:
        for tier in self._sources:
            if (page := tier.get(key)) is not None:
                loaded[key] = tier, page
                return True
        return False

    def _install(self, cache: KVCache, prefix: Prefix, fetched: _Fetched) -> bool:
        """False if there is no room yet. Its request, which needs more, then holds up the queue for it."""
        start, stop = fetched.start * cache.page_size, fetched.end.length
        entry = cache.match_kv(prefix.salt, prefix.keys[: start + cache.lookback])
        was_evicted = entry.length < start  # then there is nothing left to continue from
        if was_evicted or not cache.can_reserve(entry, start, stop):
            cache.discard(entry)
            return was_evicted
        cache.reserve_for_import(entry, stop, fetched.end.has_state)
        self._saver.save()  # what was evicted to make room
        blocks = BlockRange.of(entry, self._mover.pools, fetched.start, fetched.end.hashes)
        for pool, staged in enumerate(fetched.staged):
            self._mover.scatter(blocks.in_pool(pool), staged)
        cache.cache_tokens(entry, prefix.keys[start:stop])
        cache.free(entry)
        for tier, count in fetched.hits.items():
            tier.counts["hits"] += count
        return True
