"""Finds the request that makes steps fail, and the size of step that memory allows."""

from radixserve.engine.requests.choice import Choice
from radixserve.engine.scheduler.scheduler import Scheduler
from radixserve.engine.scheduler.status import SequenceStatus
from radixserve.engine.types.faults import Fault

# After this many good steps, a token budget that was cut for lack of memory doubles.
_REGROWTH_STEPS = 64

Suspects = dict[Choice, int]  # each with the position that it must reach to be cleared


class FaultBisector:
    """Bisects: each half of a failed step's requests runs by itself, until it fails or gets past the place.

    Everybody else waits for that, which takes about two steps for each halving.
    """

    def __init__(self, scheduler: Scheduler[Choice]) -> None:
        self._scheduler = scheduler
        self._trials: list[Suspects] = []  # the last is under way
        self._is_alone = False  # whether that one began with a single request
        self.max_tokens = scheduler.max_batch_tokens  # of the next step
        self._num_good_steps = 0

    @property
    def trial(self) -> Suspects | None:
        """The only choices that may run, while a fault is being traced."""
        return self._trials[-1] if self._trials else None

    def find_suspects(self) -> Suspects:
        """Those that the broken step had to do with. Call it before the scheduler is restarted."""
        scheduler = self._scheduler
        involved = [*scheduler.running, *([scheduler.candidate] if scheduler.candidate else [])]
        return {
            choice: min(len(choice.token_ids), choice.num_computed_tokens + self.max_tokens)
            for choice in involved
        }

    def record_fault(self, fault: Fault, suspects: Suspects, num_tokens: int) -> str | None:
        """Plan the next trials after a step of `num_tokens`, or name a request that failed alone."""
        request_ids = list(dict.fromkeys(choice.request.request_id for choice in suspects))
        can_shrink = fault.is_out_of_memory and num_tokens > 1
        if can_shrink:
            self.max_tokens, self._num_good_steps = num_tokens // 2, 0
        was_alone = bool(self._trials) and self._is_alone
        del self._trials[-1:]
        culprit = request_ids[0] if was_alone and len(request_ids) == 1 and not can_shrink else None
        if culprit is None:
            later = set(request_ids[len(request_ids) // 2 :])
            for is_later in (True, False):
                half = {
                    c: goal for c, goal in suspects.items() if (c.request.request_id in later) == is_later
                }
                self._trials += [half] if half else []
        elif fault.is_out_of_memory:  # it was the request, and not the size of the step
            self.max_tokens = self._scheduler.max_batch_tokens
        self._begin_trial()
        return culprit

    def record_good_step(self) -> None:
        scheduler = self._scheduler
        if self.max_tokens < scheduler.max_batch_tokens and scheduler.running:
            self._num_good_steps += 1
            if self._num_good_steps % _REGROWTH_STEPS == 0:
                self.max_tokens = min(scheduler.max_batch_tokens, 2 * self.max_tokens)
        if (trial := self.trial) is None:
            return
        for choice, goal in list(trial.items()):
            is_running = choice.status is SequenceStatus.RUNNING
            if choice.num_computed_tokens >= goal if is_running else not choice.is_queued:
                del trial[choice]
        for choice in reversed([each for each in scheduler.running if each not in trial]):
            scheduler.requeue(choice)
        if not trial:
            self._trials.pop()
            self._begin_trial()

    def _begin_trial(self) -> None:
        self._is_alone = len({choice.request for choice in self.trial or ()}) == 1
