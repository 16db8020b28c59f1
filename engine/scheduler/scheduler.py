"""Continuous batching under one token budget, shared fairly between tenants."""

import time
from collections import Counter
from collections.abc import Container
from typing import Generic

from radixserve.engine.cache.block_table import CacheEntry
from radixserve.engine.cache.kv_cache import MIN_SHARED_TOKENS, KVCache
from radixserve.engine.scheduler.batch import Chunk, ScheduledRequests
from radixserve.engine.scheduler.connector import KVConnector
from radixserve.engine.scheduler.draft_tree import NO_DRAFT
from radixserve.engine.scheduler.plan import Plan
from radixserve.engine.scheduler.sequence import MAX_SKIPS, S
from radixserve.engine.scheduler.shares import Shares
from radixserve.engine.scheduler.status import SequenceStatus
from radixserve.engine.scheduler.waiting import WaitingQueue

# How far admission looks past sequences that wait for a prefix, and past tenants that find no room: a long
# queue must cost nothing.
_MAX_PASSED = 32
# How many of a tenant's sequences may have their inputs prepared at once. Any number may wait for that.
_MAX_UNREADY = 32
# Matching costs time even where the budget doesn't see it, as for many copies of a long cached prompt.
_MAX_MATCHED_TOKENS = 2**19  # of one tenant in one step


class Scheduler(Generic[S]):
    """The tenant with the least share goes first. Within a tenant it is priority, and then arrival.

    Each step is `schedule`, the forward pass, `advance`, and then `record_tokens` for each sequence that
    drew a token. Every sequence must fit the pools on its own.
    """

    def __init__(
        self, cache: KVCache, max_batch_tokens: int, num_slots: int, connector: KVConnector | None = None
    ) -> None:
        self.cache = cache
        self.max_batch_tokens = max_batch_tokens
        self.waiting: WaitingQueue[S] = WaitingQueue()
        self.running: list[S] = []  # oldest first
        self.candidate: S | None = None  # the one that admission is looking at, for tracing a fault
        self.num_preemptions = 0
        self._connector = connector or KVConnector()
        self._num_slots = min(num_slots, max_batch_tokens)
        self._free_slots = list(reversed(range(self._num_slots)))
        self._new_forks: list[S] = []  # that got their slots since the last step

    def add(self, sequence: S) -> None:
        sequence.move_to(SequenceStatus.WAITING)
        for fork in sequence.forks:
            fork.move_to(SequenceStatus.WAITING_FOR_PARENT)
        self.waiting.add(sequence)

    def add_fork(self, parent: S, fork: S) -> None:
        """Between steps, start a sequence that begins with all of the parent's computed tokens."""
        if parent.status is SequenceStatus.RUNNING and self._free_slots and self.cache.forks_share_last_token:
            fork.move_to(SequenceStatus.WAITING_FOR_PARENT)
            fork.held_slot, parent.forks = self._free_slots.pop(), [fork]
            self._start_forks(parent, self._cache_tokens(parent))
            self._new_forks.append(fork)
        else:
            fork.move_to(SequenceStatus.WAITING)
            self.waiting.add(fork, first=True)

    def finish(self, sequence: S, keep_kv: bool = True) -> None:
        """End a sequence, wherever it is. Without `keep_kv` its tokens leave the prefix cache too."""
        if sequence.status is not SequenceStatus.FINISHED:
            self.waiting.discard(sequence)
            self._release(sequence, keep_kv)
            sequence.move_to(SequenceStatus.FINISHED)

    def requeue(self, sequence: S) -> None:
        """Between steps, send a running sequence to the front of the queue."""
        self._release(sequence, keep_kv=True)
        sequence.move_to(SequenceStatus.PREEMPTED)
        self.waiting.add(sequence, first=True)

    def restart(self, sequences: list[S]) -> None:
        """After a step that broke off anywhere, have `sequences` wait with their known tokens.

        They are all those that should go on. Any other that was running is finished.
        """
        self.cache.abandon_step()
        for sequence in (*self.running, *sequences):
            sequence.held_slot, sequence.cache_entry, sequence.num_pending_tokens = None, None, 0
            sequence.forks = [f for f in sequence.forks if f.status is SequenceStatus.WAITING_FOR_PARENT]
        for sequence in reversed(sequences):
            if sequence.status is SequenceStatus.RUNNING:
                sequence.move_to(SequenceStatus.PREEMPTED)
            if sequence.is_queued and sequence not in self.waiting:
                self.waiting.add(sequence, first=True)
        for sequence in set(self.running).difference(sequences):
            self.finish(sequence)
        self.running.clear()
        self.candidate = None
        self._free_slots = list(reversed(range(self._num_slots)))

    def record_tokens(self, sequence: S, num_accepted_drafts: int = 0, num_drawn: int = 1) -> None:
        """Tokens that were pending have been appended, after any drafted ones, whose KV exists."""
        sequence.num_pending_tokens -= num_drawn
        sequence.num_computed_tokens += num_accepted_drafts

    def roll_back(self, sequence: S, length: int) -> None:
        """Forget the KV of a running sequence from position `length` on, as its tokens there will change."""
        if sequence.status is SequenceStatus.RUNNING and length < sequence.num_computed_tokens:
            sequence.num_computed_tokens = length
            entry = sequence.cache_entry = self.cache.roll_back(self._cache_tokens(sequence), length)
            sequence.num_computed_tokens = entry.length

    def reserve_ahead(self, chunk: Chunk[S], num_tokens: int) -> bool:
        """Take pages for a draft after a scheduled chunk, unless that would preempt somebody."""
        entry, stop = chunk.sequence.cache_entry, chunk.stop + num_tokens
        if entry is None or not self.cache.can_reserve(entry, chunk.start, stop):
            return False
        self.cache.reserve(entry, chunk.start, stop)
        return True

    def add_passes(self, step: ScheduledRequests[S], num_passes: int) -> None:
        """Let a step that only decodes run up to this many passes, or as many as there are pages for."""
        chunks, page_size = step.generation, self.cache.page_size
        num_more = min(num_passes, *[chunk.sequence.max_length - chunk.stop for chunk in chunks]) - 1
        for chunk in chunks:
            left_in_page = -chunk.stop % page_size
            if num_more > left_in_page and not self.reserve_ahead(chunk, num_more):
                num_more = left_in_page
        if num_more > 0:
            step.add_passes(num_more)

    def schedule(
        self, max_tokens: int | None = None, admissible: Container[S] | None = None
    ) -> ScheduledRequests[S]:
        """`max_tokens` lowers the budget, but not below the number that run. Only `admissible` may start."""
        shares = Shares(self.running, self.cache, self._num_slots)
        plan = Plan(max_tokens or self.max_batch_tokens, shares, admissible)
        self._give_each_a_token(plan)
        if plan.prefilling or self.waiting:
            self._share_out(plan)
        # Their KV stays in the prefix cache, so they resume from whatever hasn't been evicted by then.
        for sequence in plan.preempted:
            self.waiting.add(sequence, first=True)
        return self._to_step(plan)

    def advance(self, step: ScheduledRequests[S]) -> None:
        """Record that a step was launched. Its sampled tokens are pending until `record_tokens`."""
        num_passes, run = step.num_passes, self.cache.reply_run
        for chunk in step.chunks:
            sequence = chunk.sequence
            sequence.num_computed_tokens = chunk.stop + num_passes - 1
            for sampler in chunk.samplers:
                sampler.num_pending_tokens += num_passes
            # A reply is cached a run at a time, and its last tokens when it ends: the tree isn't free.
            is_mid_run = chunk.stop - chunk.start == 1 and chunk.start % run + num_passes < run
            if chunk.start >= sequence.num_prompt_tokens and is_mid_run and chunk.draft is NO_DRAFT:
                continue
            entry = self._cache_tokens(sequence)
            self.cache.slide_windows(entry, keep_before=sequence.num_prompt_tokens)
            if chunk.samplers and sequence.forks:
                self._start_forks(sequence, entry)

    def _count_open_slots(self, plan: Plan[S]) -> int:
        """With no more sequences than tokens, every running sequence is in every step."""
        return len(self._free_slots) - max(0, self._num_slots - plan.max_tokens)

    def _give_each_a_token(self, plan: Plan[S]) -> None:
        for sequence in self.running.copy():
            start, length = sequence.num_computed_tokens, sequence.length
            if start == length or (sequence.num_pending_tokens and length >= sequence.max_length):
                continue  # it has nothing to compute, or its last token is already on its way
            entry = sequence.cache_entry
            if (entry and self.cache.reserve_in_place(entry, start)) or self._reserve(
                plan, sequence, start + 1
            ):
                plan.stops[sequence] = start + 1
                plan.budget -= 1
                if start + 1 < length or start < sequence.num_prompt_tokens:
                    plan.prefilling.append(sequence)

    def _share_out(self, plan: Plan[S]) -> None:
        """Tenants with prompts split the budget equally, and then whoever can use it gets what they leave."""
        tenants = self.waiting.lines
        num_tenants = len(tenants) + len(
            {each.tenant for each in plan.prefilling if each.tenant not in tenants}
        )
        if num_tenants > 1:
            self._spend_on_prompts(plan, plan.budget // num_tenants)
        if num_tenants == 1 or plan.budget:
            self._spend_on_prompts(plan, plan.max_tokens)

    def _spend_on_prompts(self, plan: Plan[S], portion: int) -> None:
        plan.portion = portion
        for sequence in plan.prefilling.copy():
            self._extend(plan, sequence)
        if self.waiting and not plan.preempted:
            self._admit_waiting(plan)
            self.candidate = None
            for sequence in plan.admitted:
                self.waiting.discard(sequence, was_served=True)

    def _extend(self, plan: Plan[S], sequence: S) -> None:
        if self._reserve(plan, sequence, stop := plan.furthest_stop(sequence)):
            plan.grant(sequence, stop)

    def _reserve(self, plan: Plan[S], sequence: S, stop: int) -> bool:
        """Take pages, preempting if need be. False if the sequence itself has been preempted."""
        while entry := sequence.cache_entry:
            if self.cache.can_reserve(entry, sequence.num_computed_tokens, stop):
                self.cache.reserve(entry, sequence.num_computed_tokens, stop)
                return True
            self._preempt(plan, plan.shares.find_victim())
        return False

    def _preempt(self, plan: Plan[S], sequence: S) -> None:
        self._release(sequence, keep_kv=True)
        sequence.move_to(SequenceStatus.PREEMPTED)
        plan.revoke(sequence)
        self.num_preemptions += 1

    def _admit_waiting(self, plan: Plan[S]) -> None:
        closed: set[str] = set()  # tenants that get no more in this round
        deferred: Counter[str] = Counter()
        unready: Counter[str] = Counter()
        num_blocked = 0
        for sequence in self.waiting.in_turn(plan.shares.of, closed):
            tenant, self.candidate = sequence.tenant, sequence
            if (not plan.budget and self._count_open_slots(plan)) or num_blocked == _MAX_PASSED:
                return
            has_had_its_turn = (
                deferred[tenant] == _MAX_PASSED or plan.matched_tokens[tenant] >= _MAX_MATCHED_TOKENS
            )
            if has_had_its_turn or not plan.has_tokens_for(tenant):
                closed.add(tenant)
                continue
            is_barred = plan.admissible is not None and sequence not in plan.admissible
            if is_barred or (sequence.has_slow_inputs and unready[tenant] == _MAX_UNREADY):
                continue
            if not sequence.acquire_adapter():  # before any matching, so that many may wait at little cost
                plan.failed += [sequence] if sequence.failure else []
                continue
            plan.matched_tokens[tenant] += sequence.length
            if (entry := self._find_room(plan, sequence)) is None:
                closed.add(tenant)
                num_blocked += 1
                if sequence.skips_left and len(self.waiting.lines) > 1:
                    sequence.skips_left -= 1
            elif self._prefix_is_coming(plan, sequence, entry) or self._connector.is_loading(sequence, entry):
                deferred[tenant] += 1
            elif not sequence.is_ready(entry.length):
                unready[tenant] += 1
                sequence.skips_left = MAX_SKIPS  # room is kept only for one that could use it
                plan.failed += [sequence] if sequence.failure else []
            else:
                self._admit(plan, sequence, entry)
                closed.update(each.tenant for each in plan.preempted)
                continue
            if entry:
                self.cache.discard(entry)
            if not sequence.skips_left:  # the room that there is, and any that comes, is kept for it
                return

    def _find_room(self, plan: Plan[S], sequence: S) -> CacheEntry | None:
        """Open a sequence's entry if it can have a slot and pages, displacing others if it is entitled to."""
        has_slot = self._count_open_slots(plan) > plan.count_forks(sequence.tenant)
        if not has_slot and (self._count_open_slots(plan) or not plan.shares.is_entitled(sequence)):
            return None
        keys = sequence.cache_keys(0, sequence.num_reusable_tokens + self.cache.lookback)
        entry = self.cache.match_prefix(sequence.salt, keys)
        if self._has_room(plan, sequence, entry):
            return entry
        if plan.shares.is_entitled(sequence) and sequence.is_ready(entry.length):
            sequence.skips_left = 0
            while self.running and (victim := plan.shares.find_displaceable(sequence)):
                self._preempt(plan, victim)
                if self._has_room(plan, sequence, entry):
                    return entry
        self.cache.discard(entry)
        return None

    def _has_room(self, plan: Plan[S], sequence: S, entry: CacheEntry) -> bool:
        """Pages for the first chunk alone would only lead to a preemption in mid-prompt."""
        stop = sequence.length + plan.num_promised_tokens
        return bool(self._count_open_slots(plan) and plan.budget) and self.cache.can_admit(entry, stop)

    def _prefix_is_coming(self, plan: Plan[S], sequence: S, entry: CacheEntry) -> bool:
        """Whether this step computes more of the sequence's prefix for somebody else."""
        if not self.cache.reuse_prefixes:
            return False
        if self.cache.keeps_states:
            return self._checkpoint_is_coming(plan, sequence, entry)
        position = entry.length + self.cache.lookback
        length = max(position + 1, MIN_SHARED_TOKENS)
        return length <= sequence.num_reusable_tokens and plan.computes_key(sequence, position, length)

    def _checkpoint_is_coming(self, plan: Plan[S], sequence: S, entry: CacheEntry) -> bool:
        """The one that computes the prefix is asked to leave a checkpoint where the two part."""
        if found := plan.find_common_prefix(sequence, entry.length + MIN_SHARED_TOKENS):
            other, length = found
            if other.cache_entry and length <= plan.stops[other]:
                self.cache.want_checkpoint(other.cache_entry, length)
        return found is not None

    def _admit(self, plan: Plan[S], sequence: S, entry: CacheEntry) -> None:
        sequence.cache_entry, sequence.num_computed_tokens = entry, entry.length
        if sequence.admission_time is None:
            sequence.num_cached_tokens, sequence.admission_time = entry.length, time.monotonic()
        sequence.move_to(SequenceStatus.RUNNING)
        sequence.held_slot, sequence.skips_left = self._free_slots.pop(), MAX_SKIPS
        self.running.append(sequence)
        boundaries = sequence.boundaries or (sequence.num_prompt_tokens - 1,)
        self.cache.plan_checkpoints(entry, boundaries, sequence.length)
        plan.shares.record_admission(sequence)
        plan.admitted.append(sequence)
        plan.prefilling.append(sequence)
        self._extend(plan, sequence)

    def _to_step(self, plan: Plan[S]) -> ScheduledRequests[S]:
        for sequence in plan.prefilling:
            if entry := sequence.cache_entry:
                self.cache.reserve_checkpoints(entry, sequence.num_computed_tokens, plan.stops[sequence])
        started, self._new_forks = dict.fromkeys(self._new_forks + plan.admitted), []
        admitted = [sequence for sequence in started if sequence.status is SequenceStatus.RUNNING]
        step = ScheduledRequests(
            admitted=admitted,
            failed=plan.failed,
            page_copies=self.cache.take_copies(),
            max_tokens=plan.max_tokens - max(0, plan.budget - self.cache.max_draft_tokens),
        )
        for sequence, stop in plan.stops.items():
            start = sequence.num_computed_tokens
            chunk = Chunk(sequence, start, stop, [sequence] if stop == sequence.length else [])
            # Where KV depends on the next token, each fork has to compute the last position for itself.
            if sequence.forks and chunk.samplers and self.cache.forks_share_last_token:
                for fork in sequence.forks[: self._count_open_slots(plan)]:
                    fork.held_slot = self._free_slots.pop()
                    chunk.samplers.append(fork)
                    step.admitted.append(fork)
            is_generation = stop - start == 1 and start >= sequence.num_prompt_tokens
            (step.generation if is_generation else step.context).append(chunk)
        if any(sequence.has_adapter for sequence in plan.stops):  # neighbours read an adapter once
            step.generation.sort(key=lambda chunk: chunk.sequence.adapter_slots(chunk.start, chunk.stop))
        return step

    def _start_forks(self, parent: S, entry: CacheEntry) -> None:
        """Forks that got a slot run beside their parent. The rest are next in line."""
        position = self.running.index(parent) + 1
        for fork in reversed(parent.forks):
            if fork.held_slot is not None:
                fork.cache_entry = self.cache.fork(entry, entry.length)
                fork.num_computed_tokens = entry.length
                fork.move_to(SequenceStatus.RUNNING)
                self.running.insert(position, fork)
            else:
                fork.move_to(SequenceStatus.WAITING)
                self.waiting.add(fork, first=True)
        parent.forks = []

    def _release(self, sequence: S, keep_kv: bool) -> None:
        if sequence.cache_entry:
            # Passes may have gone on past a reply's end, from where a recurrent state can't come back.
            if keep_kv and not (
                self.cache.keeps_states and sequence.num_computed_tokens > len(sequence.token_ids)
            ):
                self.cache.free(self._cache_tokens(sequence))
            else:
                self.cache.discard(sequence.cache_entry)
            self.running.remove(sequence)  # only now, so that `restart` finds it if the cache raised
            sequence.cache_entry = None
        if sequence.held_slot is not None:
            self._free_slots.append(sequence.held_slot)
            sequence.held_slot = None

    def _cache_tokens(self, sequence: S) -> CacheEntry:
        """Bring a running sequence's entry up to date with the tokens that are both computed and known."""
        entry = sequence.cache_entry
        assert entry is not None
        if entry.length < sequence.num_computed_tokens:
            self.cache.cache_tokens(entry, sequence.cache_keys(entry.length, sequence.num_computed_tokens))
        return entry
