"""Adds drafts to scheduled steps, and learns from how they fare."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from radixserve.engine.requests.choice import Choice
from radixserve.engine.runner.runner import Runner
from radixserve.engine.runner.whole_passes import PassFollower
from radixserve.engine.scheduler.batch import Chunk, ScheduledRequests
from radixserve.engine.scheduler.draft_tree import MAX_DRAFT_TOKENS, DraftTree
from radixserve.engine.scheduler.scheduler import Scheduler
from radixserve.engine.speculation.draft_length import AcceptanceRates, DraftLengthController
from radixserve.engine.speculation.drafter import Drafter, Verified
from radixserve.engine.speculation.lookup import NgramDrafter, PredictionDrafter
from radixserve.engine.types.faults import DrafterFault, catch_fault
from radixserve.kernels.interface import Batch

logger = logging.getLogger(__name__)

_REST_STEPS = 64  # without drafts, after a fault
_MAX_FAULTS_IN_A_ROW = 3
# When drafts haven't paid for some steps in a row, the engine decodes as if it had no drafter for a while.
_DECLINED_STEPS, _IDLE_STEPS = 2, 24


class Speculator:
    """A request's own prediction, where it has one, takes the place of the engine's drafter."""

    def __init__(self, drafter: Drafter | None, adaptive: bool, max_model_len: int, vocab_size: int) -> None:
        self.drafter = drafter
        self._predictions = PredictionDrafter()
        self._drafters = [self._predictions, *([drafter] if drafter else [])]
        self._controller = DraftLengthController() if adaptive else None
        self._max_model_len = max_model_len
        self._vocab_size = vocab_size
        self._drafter_rates = {each: AcceptanceRates(each.max_nodes) for each in self._drafters}
        self._slot_rates: dict[int, AcceptanceRates] = {}
        self._is_controlled_step = False  # whether the controller had a say, and so learns from it
        self.found_nothing = False  # to copy, so that this step may just decode for a few passes
        self._verification_start = 0.0
        self._num_resting_steps = self._num_declined_steps = 0
        self._num_faults: Counter[tuple[Drafter, str]] = Counter()  # in a row, by the call that failed

    @property
    def is_idle(self) -> bool:
        """Whether the engine's drafter has no use for the results of a step that only decodes."""
        return self.drafter is None or self._num_resting_steps > 1 or self.found_nothing

    @property
    def follower(self) -> PassFollower | None:
        """What an idle drafter needs instead, if it has KV to keep up."""
        return self._follow if self.drafter and self.drafter.mixer_specs else None

    def can_wait(self, step: ScheduledRequests[Choice]) -> bool:
        """Whether the next step may be launched before this one's results are read."""
        needs_results = not self.is_idle or self.follower
        requests = (chunk.sequence.request for chunk in step.chunks)
        return not (needs_results or any(each.predicted_ids or each.beams for each in requests))

    def add_drafts(
        self, step: ScheduledRequests[Choice], scheduler: Scheduler[Choice], runner: Runner
    ) -> None:
        """Give drafts to generation requests, out of the tokens and pages that the step has left."""
        for choice in step.admitted:
            if drafter := self._drafter_of(choice):
                self._slot_rates[choice.slot] = AcceptanceRates(
                    drafter.max_nodes, self._drafter_rates[drafter]
                )
        for drafter in self._drafters if step.admitted else ():
            self._call(drafter, "reset", partial(drafter.reset, step.admitted))
        self._is_controlled_step = self.found_nothing = False
        if self._num_resting_steps:
            self._num_resting_steps -= 1
            return
        chunks = [
            chunk
            for chunk in step.generation
            if (self.drafter or chunk.sequence.request.predicted_ids)
            and not (chunk.sequence.num_pending_tokens or chunk.sequence.search)
        ]
        # A step with a prompt in it has no idle arithmetic for drafts to use.
        if not chunks or (self._controller and step.context):
            return
        size = self._choose_size(step, chunks)
        self._num_declined_steps = 0 if size else self._num_declined_steps + 1
        if self._num_declined_steps > _DECLINED_STEPS and not any(
            c.sequence.request.predicted_ids for c in chunks
        ):
            self._num_resting_steps, self._num_declined_steps = _IDLE_STEPS, 0
            for rates in (self._drafter_rates[each] for each in self._drafters):
                rates.rest(_IDLE_STEPS)
            return
        started = time.perf_counter()
        for drafter in self._drafters:
            if size >= drafter.min_nodes and (own := self._reserve(drafter, chunks, size, scheduler)):
                runner.prepare_pages(step)  # a drafter may write to the pages that were just reserved
                self._call(
                    drafter, "propose", partial(self._draft, drafter, own, min(size, drafter.max_nodes))
                )
        step.regroup()
        if self._controller and size and not step.context and isinstance(self.drafter, NgramDrafter):
            self.found_nothing = not any(chunk.sequence.request.predicted_ids for chunk in chunks)
        self._is_controlled_step, self._verification_start = self._controller is not None, time.perf_counter()
        if self._controller and size:
            self._controller.record_draft(size, len(chunks), self._verification_start - started)

    def record_path(self, choice: Choice, draft: DraftTree, path: Sequence[int]) -> None:
        choice.num_accepted_drafts += len(path)
        choice.num_rejected_drafts += draft.num_candidates - len(path)
        if self._is_controlled_step and (drafter := self._drafter_of(choice)):
            # Probes cost as much as candidates, so a tree with probes has had its full chance.
            num_tried = drafter.max_nodes if draft.num_probes else len(draft)
            self._slot_rates[choice.slot].record(num_tried, path)
            if num_tried:
                self._drafter_rates[drafter].record(num_tried, path)

    def record_step(self, step: ScheduledRequests[Choice]) -> None:
        if not self._controller or not self._is_controlled_step:
            return
        self._controller.record_forward(step.state.num_tokens, time.perf_counter() - self._verification_start)
        tried = {self._drafter_of(chunk.sequence) for chunk in step.context if chunk.draft}
        for drafter in self._drafters:
            if drafter not in tried:  # a shared record forgets by the step, not by the choice
                self._drafter_rates[drafter].record(0, ())

    def record_passes(self, num_tokens: int, seconds_each: float) -> None:
        """Of a step that only decoded. Drafts have to beat this, which is less than any other step takes."""
        if self._controller and self.drafter:
            self._controller.record_forward(num_tokens, seconds_each)

    def observe(self, drafter: Drafter, results: Sequence[Verified]) -> bool:
        """False if the drafter failed."""
        return self._call(drafter, "observe", partial(drafter.observe, results))

    def rest(self) -> None:
        """Draft nothing for a while, in case that is what made a step fail."""
        self._num_resting_steps = _REST_STEPS

    def _follow(self, hidden: Tensor, token_ids: Tensor, batch: Batch) -> None:
        drafter = self.drafter
        if drafter and not self._call(drafter, "observe", partial(drafter.follow, hidden, token_ids, batch)):
            raise DrafterFault

    def _call(self, drafter: Drafter, name: str, call: Callable[[], None]) -> bool:
        """Requests get on without a drafter that fails, and one that keeps failing is given up."""
        if not catch_fault(f"The drafter's {name}", call):
            self._num_faults[drafter, name] = 0
            return True
        self.rest()
        self._num_faults[drafter, name] += 1
        if drafter is self.drafter and self._num_faults[drafter, name] == _MAX_FAULTS_IN_A_ROW:
            logger.warning("The drafter is turned off, as it keeps failing")
            self.drafter, self._drafters = None, [self._predictions]
        return False

    def _drafter_of(self, choice: Choice) -> Drafter | None:
        return self._predictions if choice.request.predicted_ids else self.drafter

    def _choose_size(self, step: ScheduledRequests[Choice], chunks: Sequence[Chunk[Choice]]) -> int:
        drafters = {drafter for chunk in chunks if (drafter := self._drafter_of(chunk.sequence))}
        num_tokens = step.state.num_tokens
        smallest = min(drafter.min_nodes for drafter in drafters)
        room = min(step.max_tokens - num_tokens, MAX_DRAFT_TOKENS)
        largest = min(max(drafter.max_nodes for drafter in drafters), room // len(chunks))
        if largest < smallest:
            return 0
        if self._controller is None:
            return largest
        rates = [self._slot_rates[chunk.sequence.slot] for chunk in chunks]
        return self._controller.choose(num_tokens, rates, smallest, largest)

    def _reserve(
        self, drafter: Drafter, chunks: Sequence[Chunk[Choice]], size: int, scheduler: Scheduler[Choice]
    ) -> list[Chunk[Choice]]:
        """The drafter's own chunks that have a use for a draft, and room for one."""
        room = max(min(size, drafter.max_nodes), drafter.scratch_tokens)
        return [
            chunk
            for chunk in chunks
            if self._drafter_of(chunk.sequence) is drafter
            and chunk.stop + 1 < chunk.sequence.max_length
            and chunk.stop + room < self._max_model_len
            and scheduler.reserve_ahead(chunk, room)
        ]

    def _draft(self, drafter: Drafter, chunks: Sequence[Chunk[Choice]], size: int) -> None:
        drafts = drafter.propose([chunk.sequence for chunk in chunks], size)
        for chunk, draft in zip(chunks, drafts, strict=True):
            # A drafter's vocabulary may be padded further than the target's.
            if (
                draft
                and len(draft) <= size
                and 0 <= min(draft.token_ids) <= max(draft.token_ids) < self._vocab_size
            ):
                chunk.draft = draft
