"""The prefix cache of a hybrid model, whose recurrent layers keep a state that can't be cut back."""

from bisect import insort
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import cast

from radixserve.engine.cache.block_table import CacheEntry
from radixserve.engine.cache.blocks import hash_partial_block
from radixserve.engine.cache.hash_index import BlockListener
from radixserve.engine.cache.kinds import CacheManager
from radixserve.engine.cache.kv_cache import MIN_SHARED_TOKENS, KVCache, PageCopy
from radixserve.engine.cache.page_pool import SlabPool

MAX_CHECKPOINTS_PER_STEP = 12  # of one sequence
_MIN_INTERVAL = 1024
_MAX_INTERVALS = 8  # in one prompt
# Admission leaves room for this many states, or a full pool would have none for a system prompt's checkpoint.
_SPARE_STATES = 2
_MAX_REWIND_POINTS = 2


class CheckpointCache(KVCache):
    """A checkpoint is a finished entry that holds the recurrent state after its last token.

    A hit resumes from the last checkpoint inside the match. Checkpoints are evicted whole, so KV stays
    exactly as long as one needs it. States are slabs of the first pool, and are copy-on-write like pages.
    """

    keeps_states = True

    def __init__(
        self,
        managers: Sequence[CacheManager],
        reuse_prefixes: bool,
        lookback: int,
        listener: BlockListener | None,
        max_draft_tokens: int,
    ) -> None:
        # A hit can't step back for a drafter, whose KV for the last token may then be for another sequel.
        # That can cost a draft, but changes no reply.
        super().__init__(managers, reuse_prefixes, 0, listener)
        self.forks_share_last_token = not lookback
        self.max_draft_tokens = max_draft_tokens
        self._memory = cast(SlabPool, self.pools[0])
        self.states, self.state_pages = self._memory.slabs, self._memory.slab_pages
        # For each running entry that has rolled back: checkpoints that serve only its next rollback.
        self._rewind_points: dict[CacheEntry, list[CacheEntry]] = {}

    @property
    def num_checkpoints(self) -> int:
        return len({entry.state for entry in (*self._finished, *self.pinned)} - {None})

    def match_prefix(self, salt: int, keys: Sequence[int]) -> CacheEntry:
        return self._resume(salt, keys if self.reuse_prefixes else [])

    def match_kv(self, salt: int, keys: Sequence[int]) -> CacheEntry:
        entry = super().match_prefix(salt, keys)
        self._release_state(entry)
        return entry

    def fork(self, parent: CacheEntry, length: int) -> CacheEntry:
        entry = super().fork(parent, length)
        if length == parent.length and parent.state is not None:
            entry.state = parent.state
            self.states.retain(parent.state)
            self.states.lock(parent.state)
        return entry

    def plan_checkpoints(self, entry: CacheEntry, boundaries: Sequence[int], length: int) -> None:
        if not self.reuse_prefixes:
            return
        _, passed = self._find_checkpoints(entry.salt, self._keys(entry))
        for checkpoint in [each for each in passed if each.length in (entry.length, *boundaries)]:
            if checkpoint in self._finished:
                self._finished.move_to_end(checkpoint)
            self._announce(checkpoint)
        # The states take at most half as much memory as the KV between them.
        interval = max(_MIN_INTERVAL, 2 * self.state_pages * self.page_size, -(-length // _MAX_INTERVALS))
        wanted = {*boundaries, *range(entry.length + interval, length, interval)}
        entry.wanted = sorted(each for each in wanted if each > entry.length)
        if entry.num_matched >= entry.length + MIN_SHARED_TOKENS:  # here a match was seen to diverge
            self.want_checkpoint(entry, entry.num_matched)

    def want_checkpoint(self, entry: CacheEntry, length: int) -> None:
        if not any(length - MIN_SHARED_TOKENS < each <= length for each in entry.wanted):
            insort(entry.wanted, length)

    def reserve_checkpoints(self, entry: CacheEntry, start: int, stop: int) -> None:
        while entry.wanted and entry.wanted[0] <= stop:
            length = entry.wanted.pop(0)
            while not self.states.free and self._finished:
                self._evict_tail(next(iter(self._finished)))
            if self.states.free and start < length and len(entry.pending) < MAX_CHECKPOINTS_PER_STEP:
                entry.pending.append((length, self.states.allocate()))

    def can_admit(self, entry: CacheEntry, stop: int) -> bool:
        return self.can_reserve(entry, entry.length, stop, _SPARE_STATES if len(self._running) > 1 else 0)

    def can_reserve(self, entry: CacheEntry, start: int, stop: int, num_spare_states: int = 0) -> bool:
        num_states = num_spare_states + (entry.state is None or self.states.locks[entry.state] > 1)
        num_pages = self._count_lacking(entry.tables[0], start, stop) + num_states * self.state_pages
        fits = num_states <= self.states.num_available and num_pages <= self._memory.num_available
        return fits and super().can_reserve(entry, start, stop)

    def reserve(self, entry: CacheEntry, start: int, stop: int) -> None:
        """The state comes first, so KV can never split up the last whole slab."""
        if (source := entry.state) is None or self.states.references[source] > 1:
            self._release_state(entry)
            entry.state = self._allocate(self.states)
            if source not in (None, entry.state):
                self._copies.append(PageCopy(len(self.pools), source, entry.state))
        super().reserve(entry, start, stop)

    def reserve_in_place(self, entry: CacheEntry, position: int) -> bool:
        is_own = entry.state is not None and self.states.references[entry.state] == 1
        return is_own and super().reserve_in_place(entry, position)

    def reserve_for_import(self, entry: CacheEntry, stop: int, with_state: bool = False) -> None:
        super().reserve_for_import(entry, stop)
        if not with_state:
            self._release_state(entry)

    def cache_tokens(self, entry: CacheEntry, keys: Sequence[int]) -> None:
        super().cache_tokens(entry, keys)
        while entry.pending and entry.pending[0][0] <= entry.length:
            length, state = entry.pending.pop(0)
            checkpoint = super().fork(entry, length)
            checkpoint.state = state
            if (points := self._rewind_points.get(entry)) is None:
                self.free(checkpoint)
            else:
                self._keep(checkpoint)
                points.append(checkpoint)
                self._forget_rewind_points(points, len(points) - _MAX_REWIND_POINTS)

    def roll_back(self, entry: CacheEntry, length: int) -> CacheEntry:
        """The tokens since a checkpoint are computed again, and leave one so that few are the next time."""
        rewound = self._resume(entry.salt, self._keys(entry)[:length])
        rewound.wanted = [length] if length > rewound.length else []
        self._rewind_points[rewound] = self._rewind_points.pop(entry, [])
        self.discard(entry)
        return rewound

    def abandon_step(self) -> None:
        """A state is updated in place, so none that the step may have touched is of any use."""
        while spoilt := self._uncommitted or self._running:
            self.discard(next(iter(spoilt)))
        super().abandon_step()

    def free(self, entry: CacheEntry, pin: bool = False) -> None:
        if entry.state is None or not entry.length or not self.reuse_prefixes:
            super().free(entry, pin)  # only the first part of an import stays without a state
            return
        self._drop_plans(entry)
        _, passed = self._find_checkpoints(entry.salt, self._keys(entry))
        if not pin:
            for twin in [each for each in passed if each.length == entry.length and each in self._finished]:
                self.discard(twin)
        self._keep(entry, pin)
        self._announce(entry)

    def discard(self, entry: CacheEntry) -> None:
        self._drop_plans(entry)
        self._release_state(entry)
        super().discard(entry)

    def pages_of(self, entry: CacheEntry) -> list[int]:
        return super().pages_of(entry) + (
            [] if entry.state is None else [*self._memory.pages_in(entry.state)]
        )

    def check_integrity(self) -> None:
        super().check_integrity()
        running = [entry.state for entry in self._running if entry.state is not None]
        locks = Counter([*running, *(state for entry in self._running for _, state in entry.pending)])
        kept = Counter(entry.state for entry in (*self._finished, *self.pinned) if entry.state is not None)
        if wrong := self._memory.find_slab_errors(locks + kept, locks):
            raise RuntimeError(f"KV cache is corrupt: the recurrent states have wrong {' and '.join(wrong)}")

    def _keys(self, entry: CacheEntry) -> list[int]:
        return self._tree.get_tail(entry, entry.length)

    def _find_checkpoints(self, salt: int, keys: Sequence[int]) -> tuple[int, Iterator[CacheEntry]]:
        """How many of the keys have KV, and the checkpoints among those, from the last to the first."""
        depth, entries = self._tree.iter_prefixes([salt, *keys])
        return max(0, depth - 1), (e for e in cast(Iterator[CacheEntry], entries) if e.checkpoint_hashes)

    def _resume(self, salt: int, keys: Sequence[int]) -> CacheEntry:
        num_matched, checkpoints = self._find_checkpoints(salt, keys)
        last = next(checkpoints, None)
        entry = self.fork(last, last.length) if last else self._start(salt)
        entry.num_matched = num_matched
        return entry

    def _keep(self, entry: CacheEntry, pin: bool = False) -> None:
        """Turn a running entry into a checkpoint."""
        assert entry.state is not None
        self.states.unlock(entry.state)
        tail = self._tree.get_tail(entry, entry.length % self.page_size)
        entry.checkpoint_hashes = entry.hashes + hash_partial_block(entry.salt, entry.hashes, tail)
        self._retire(entry, pin)

    def _announce(self, checkpoint: CacheEntry) -> None:
        if self._is_written(checkpoint):
            self.index.listener.record_checkpoint(checkpoint)

    def _is_written(self, checkpoint: CacheEntry) -> bool:
        """A sequence that is preempted as its step is planned may end in pages that still await a copy."""
        last = [*(table.unlocked[-1] for table in checkpoint.tables), checkpoint.state]
        return not any(copy.target == last[copy.pool] for copy in self._copies)

    def _release_state(self, entry: CacheEntry) -> None:
        if entry.state is not None:
            if not entry.checkpoint_hashes:
                self.states.unlock(entry.state)
            self.states.release(entry.state)
            entry.state = None

    def _drop_plans(self, entry: CacheEntry) -> None:
        while entry.pending:
            _, state = entry.pending.pop()
            self.states.unlock(state)
            self.states.release(state)
        points = self._rewind_points.pop(entry, [])
        self._forget_rewind_points(points, len(points))

    def _forget_rewind_points(self, points: list[CacheEntry], count: int) -> None:
        for _ in range(count):
            if (point := points.pop(0)) in self._finished:
                self.discard(point)

    def _evict_tail(self, entry: CacheEntry) -> None:
        if entry.checkpoint_hashes and self._is_written(entry):
            self.index.listener.record_evicted(entry, 0)
        self.index.num_evictions += sum(self.index.holders[block] == 1 for block in entry.hashes)
        self.discard(entry)
