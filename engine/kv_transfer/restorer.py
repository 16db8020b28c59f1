"""Brings prefixes back from the tiers while their requests wait and the others run."""

import logging
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor

from radixserve.engine.cache.blocks import BlockRange, hash_blocks
from radixserve.engine.cache.kinds import CacheManager
from radixserve.engine.cache.kv_cache import KVCache
from radixserve.engine.kv_transfer.saver import Saver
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
    stop: int  # in blocks
    staged: list[Tensor]  # for each pool, the new pages that it needs in order to continue from `stop`
    hits: Counter[PageSource]


@dataclass
class _Round:
    salt: int
    keys: list[int]
    hashes: list[bytes]
    start: int  # in blocks
    fetched: Future[_Fetched | None]


class Restorer:
    """A restored prefix becomes a cached sequence, which its request then hits like any other."""

    def __init__(
        self,
        sources: Sequence[PageSource],
        saver: Saver,
        mover: PageMover,
        managers: Sequence[CacheManager],
        lookback: int,
    ) -> None:
        self._sources = sources
        self._saver = saver
        self._mover = mover
        self._managers = managers
        self._page_size, self._lookback = managers[0].page_size, lookback
        self._num_faults = 0  # in a row
        self.round_blocks = max(1, _MAX_ROUND_BYTES // sum(pool.shape[1] for pool in mover.pools))
        self._reader = ThreadPoolExecutor(1, "radixserve-restore")
        self._rounds: dict[bytes, _Round] = {}  # by their first block, which a burst has in common
        # A sequence's length and cached tokens at its last try, and the round that it waits for.
        self._tries: WeakKeyDictionary[ScheduledSequence, tuple[int, int, bytes]] = WeakKeyDictionary()

    def is_loading(self, sequence: ScheduledSequence, num_cached: int) -> bool:
        """Whether the sequence should wait. Starts a round if a tier has more of its prefix."""
        if not self._sources:
            return False
        length, tried_from, awaited = self._tries.get(sequence, (0, 0, b""))
        if awaited in self._rounds:
            return True
        # Trying again only after progress keeps a full pool from restoring and evicting in circles.
        if length == sequence.length and num_cached <= tried_from:
            return False
        page_size = self._page_size
        start, useful = num_cached // page_size, (num_cached + self._lookback) // page_size
        stop = min((sequence.num_reusable_tokens + 1) // page_size, useful + self.round_blocks)
        if num_cached >= sequence.num_reusable_tokens or stop <= useful:
            return False
        keys = sequence.cache_keys(0, stop * page_size)
        hashes = hash_blocks(sequence.salt, keys, page_size)
        first = hashes[useful]
        if first not in self._rounds and self._is_stored(BlockKey(first, 0)):
            if len(self._rounds) >= _MAX_ROUNDS_AT_ONCE:
                return True
            self._rounds[first] = _Round(
                sequence.salt, keys, hashes, start, self._reader.submit(self._fetch, hashes, start)
            )
        self._tries[sequence] = (sequence.length, num_cached, first)
        return first in self._rounds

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
            elif (fetched := round_.fetched.result()) and not self._install(cache, round_, fetched):
                waiters = (each for each, (_, _, awaited) in self._tries.items() if awaited == first)
                if any(each.is_queued for each in waiters):
                    continue
            del self._rounds[first]

    def _is_stored(self, key: BlockKey) -> bool:
        return any(key in tier for tier in self._sources)

    def _needed(self, pool: int, start: int, stop: int) -> range:
        return range(max(start, self._managers[pool].first_needed(stop * self._page_size)), stop)

    def _fetch(self, hashes: list[bytes], start: int) -> _Fetched | None:
        """Read the longest run of blocks that every pool can continue from, backing off at each miss."""
        pools = range(len(self._mover.pools))
        stop = next(
            (i for i in range(start, len(hashes)) if not self._is_stored(BlockKey(hashes[i], 0))), len(hashes)
        )
        loaded: dict[BlockKey, tuple[PageSource, Page]] = {}
        while stop > start:
            needed = [
                (index, BlockKey(hashes[index], pool))
                for pool in pools
                for index in self._needed(pool, start, stop)
            ]
            missing = next(
                (index for index, key in needed if key not in loaded and not self._load(key, loaded)), None
            )
            if missing is None:
                staged = [
                    self._mover.stage([loaded[key][1] for _, key in needed if key.pool == pool])
                    for pool in pools
                ]
                return _Fetched(stop, staged, Counter(loaded[key][0] for _, key in needed))
            stop = missing
        return None

    def _load(self, key: BlockKey, loaded: dict[BlockKey, tuple[PageSource, Page]]) -> bool:
        for tier in self._sources:
            if (page := tier.get(key)) is not None:
                loaded[key] = tier, page
                return True
        return False

    def _install(self, cache: KVCache, round_: _Round, fetched: _Fetched) -> bool:
        """False if there is no room yet. Its request, which needs more, then holds up the queue for it."""
        start, stop = round_.start * cache.page_size, fetched.stop * cache.page_size
        entry = cache.match_prefix(round_.salt, round_.keys[: start + cache.lookback])
        was_evicted = entry.length < start  # then there is nothing left to continue from
        if was_evicted or not cache.can_reserve(entry, start, stop):
            cache.discard(entry)
            return was_evicted
        cache.reserve_for_import(entry, stop)
        self._saver.save()  # what was evicted to make room
        blocks = BlockRange.of(entry, self._mover.pools, round_.start, round_.hashes[: fetched.stop])
        for pool, staged in enumerate(fetched.staged):
            self._mover.scatter(blocks.in_pool(pool), staged)
        cache.cache_tokens(entry, round_.keys[start:stop])
        cache.free(entry)
        for tier, count in fetched.hits.items():
            tier.counts["hits"] += count
        return True
