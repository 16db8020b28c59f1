"""Continuous batching under one token budget."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Generic

from radixserve.engine.cache.block_table import CacheEntry
from radixserve.engine.cache.kv_cache import KVCache
from radixserve.engine.scheduler.batch import Chunk, ScheduledRequests
from radixserve.engine.scheduler.sequence import S

# A common prefix shorter than this is cheaper to compute twice than to wait a step for.
_MIN_AWAITED_PREFIX = 16
# How far admission looks past sequences that wait for a prefix: a long queue must cost nothing.
_MAX_DEFERRED = 32
# How many sequences may have their inputs prepared at once. Any number may wait without holding others up.
_MAX_UNREADY = 32


class Scheduler(Generic[S]):
    """First come, first served: the oldest sequence always advances, and the newest is preempted.

    Each step is `schedule()`, then the forward pass, then `advance()`. Every sequence must fit the pools
    on its own.
    """

    def __init__(self, cache: KVCache, max_batch_tokens: int, num_slots: int) -> None:
        self.cache = cache
        self.max_batch_tokens = max_batch_tokens
        self.waiting: OrderedDict[S, None] = OrderedDict()
        self.running: list[S] = []
        self.num_preemptions = 0
        # Whether more of a sequence's prefix than the given number of tokens is on its way from a tier.
        self.is_restoring: Callable[[S, int], bool] = lambda sequence, num_cached: False
        # With no more slots than tokens, every running sequence is in every step.
        self._free_slots = list(reversed(range(min(num_slots, max_batch_tokens))))

    def add(self, sequence: S) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: S, keep_kv: bool = True) -> None:
        """Take a sequence out, wherever it is. Without `keep_kv` its tokens leave the prefix cache too."""
        self.waiting.pop(sequence, None)
        if sequence.slot >= 0:
            self._free_slots.append(sequence.slot)
            sequence.slot = -1
        if sequence.cache_entry:
            self.running.remove(sequence)
            if keep_kv:
                self.cache.retire(self._publish(sequence))
            else:
                self.cache.discard(sequence.cache_entry)
            sequence.cache_entry = None

    def roll_back(self, sequence: S, length: int) -> None:
        """Forget the KV of a running sequence from position `length` on, as its tokens there will change."""
        if sequence.cache_entry and length < sequence.num_computed_tokens:
            sequence.num_computed_tokens = length
            self.cache.truncate(self._publish(sequence), length)

    def reserve_ahead(self, chunk: Chunk[S], num_tokens: int) -> bool:
        """Take pages for a draft after a scheduled chunk, unless that would preempt somebody."""
        entry, stop = chunk.sequence.cache_entry, chunk.stop + num_tokens
        if entry is None or not self.cache.can_reserve(entry, chunk.start, stop):
            return False
        self.cache.reserve(entry, chunk.start, stop)
        return True

    def schedule(self) -> ScheduledRequests[S]:
        step: ScheduledRequests[S] = ScheduledRequests()
        preemptions_before = self.num_preemptions
        budget = self._schedule_running(step)
        if self.num_preemptions == preemptions_before:
            self._admit_waiting(step, budget)
        step.page_copies = self.cache.take_copies()
        return step

    def advance(self, step: ScheduledRequests[S]) -> None:
        """Record that a step was launched. Its sampled tokens are pending until the caller appends them."""
        for chunk in step.chunks:
            sequence = chunk.sequence
            sequence.num_computed_tokens = chunk.stop
            for sampler in chunk.samplers:
                sampler.num_pending_tokens += 1
            # A reply is published a page at a time, and its last tokens when it ends: the tree isn't free.
            is_mid_page = chunk.stop - chunk.start == 1 and chunk.stop % self.cache.page_size
            if chunk.start >= sequence.num_prompt_tokens and is_mid_page and not chunk.draft:
                continue
            entry = self._publish(sequence)
            self.cache.slide_windows(entry, keep_before=sequence.num_prompt_tokens)
            if chunk.samplers and sequence.forks:
                self._start_forks(sequence, entry)

    def _schedule_running(self, step: ScheduledRequests[S]) -> int:
        budget = self.max_batch_tokens
        # Preemption shortens the list from its far end while we walk it.
        for index, sequence in enumerate(self.running):
            if sequence.num_pending_tokens and sequence.length >= sequence.max_length:
                continue  # its last token is already on its way
            start, num_later = sequence.num_computed_tokens, len(self.running) - index - 1
            stop = min(sequence.length, start + budget - num_later)
            while (entry := sequence.cache_entry) and not self.cache.can_reserve(entry, start, stop):
                self._preempt(self.running[-1])
            if entry:
                self._add_chunk(step, sequence, entry, stop)
                budget -= stop - start
        return budget

    def _admit_waiting(self, step: ScheduledRequests[S], budget: int) -> None:
        admitted: list[S] = []
        num_deferred = num_unready = 0
        for sequence in self.waiting:
            if not budget or not self._free_slots or num_deferred == _MAX_DEFERRED:
                break
            if sequence.has_slow_inputs and num_unready == _MAX_UNREADY:
                continue
            keys = sequence.cache_keys(0, sequence.num_reusable_tokens + self.cache.lookback)
            entry = self.cache.open(sequence.salt, keys)
            # Room for the first chunk alone would only lead to a preemption in mid-prompt.
            if not self.cache.can_reserve(entry, entry.length, sequence.length):
                self.cache.discard(entry)
                break
            if self._prefix_is_coming(step, sequence, entry.length) or self.is_restoring(
                sequence, entry.length
            ):
                num_deferred += 1
            elif not sequence.is_ready(entry.length):
                num_unready += 1
                step.failed += [sequence] if sequence.failure else []
            else:
                budget -= self._admit(step, sequence, entry, budget)
                admitted.append(sequence)
                continue
            self.cache.discard(entry)
        for sequence in admitted:
            del self.waiting[sequence]
        self.running += admitted

    def _admit(self, step: ScheduledRequests[S], sequence: S, entry: CacheEntry, budget: int) -> int:
        """Returns the part of the budget that its first chunk takes."""
        sequence.cache_entry, sequence.num_computed_tokens = entry, entry.length
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = entry.length
        self._take_slot(step, sequence)
        stop = min(sequence.length, entry.length + budget)
        self._add_chunk(step, sequence, entry, stop)
        return stop - entry.length

    def _prefix_is_coming(self, step: ScheduledRequests[S], sequence: S, num_cached: int) -> bool:
        """Whether this step computes more of the sequence's prefix for somebody else."""
        length = max(num_cached + self.cache.lookback + 1, _MIN_AWAITED_PREFIX)
        if not self.cache.reuse_prefixes or length > sequence.num_reusable_tokens:
            return False
        keys = sequence.cache_keys(0, length)
        return any(
            chunk.start <= num_cached + self.cache.lookback < chunk.stop
            and chunk.sequence.salt == sequence.salt
            and chunk.sequence.cache_keys(length - 1, length) == keys[-1:]
            and chunk.sequence.cache_keys(0, length) == keys
            for chunk in step.context
        )

    def _add_chunk(self, step: ScheduledRequests[S], sequence: S, entry: CacheEntry, stop: int) -> None:
        chunk = Chunk(sequence, sequence.num_computed_tokens, stop)
        self.cache.reserve(entry, chunk.start, stop)
        if stop == sequence.length:
            # Where KV depends on the next token, each fork has to compute the last position for itself.
            num_forks = 0 if self.cache.lookback else len(self._free_slots)
            chunk.samplers = [sequence, *sequence.forks[:num_forks]]
            for fork in chunk.samplers[1:]:
                self._take_slot(step, fork)
        is_generation = stop - chunk.start == 1 and chunk.start >= sequence.num_prompt_tokens
        (step.generation if is_generation else step.context).append(chunk)

    def _start_forks(self, parent: S, entry: CacheEntry) -> None:
        """Forks that got a slot run beside their parent. The rest are next in line."""
        position = self.running.index(parent) + 1
        for fork in reversed(parent.forks):
            if fork.slot >= 0:
                fork.cache_entry = self.cache.fork(entry, entry.length)
                fork.num_computed_tokens = entry.length
                self.running.insert(position, fork)
            else:
                self._wait_first(fork)
        parent.forks = []

    def _take_slot(self, step: ScheduledRequests[S], sequence: S) -> None:
        sequence.slot = self._free_slots.pop()
        step.admitted.append(sequence)

    def _preempt(self, sequence: S) -> None:
        """Its KV stays in the prefix cache, so it resumes from whatever hasn't been evicted by then."""
        self.remove(sequence)
        self._wait_first(sequence)
        self.num_preemptions += 1

    def _wait_first(self, sequence: S) -> None:
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)

    def _publish(self, sequence: S) -> CacheEntry:
        """Bring a running sequence's entry up to date with the tokens that are both computed and known."""
        entry = sequence.cache_entry
        assert entry is not None
        if entry.length < sequence.num_computed_tokens:
            self.cache.publish(entry, sequence.cache_keys(entry.length, sequence.num_computed_tokens))
        return entry
