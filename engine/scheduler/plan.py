"""A step while it is being decided."""

from collections import Counter, defaultdict
from collections.abc import Container
from typing import Generic

from radixserve.engine.scheduler.sequence import S
from radixserve.engine.scheduler.shares import Shares


class Plan(Generic[S]):
    """How far each sequence gets, out of one token budget."""

    def __init__(self, budget: int, shares: Shares[S], admissible: Container[S] | None) -> None:
        self.max_tokens = budget
        self.admissible = admissible  # None for all
        self.budget = budget  # what is left of it
        self.portion = budget  # the most that one tenant may have for its prompts
        self.shares = shares
        self.stops: dict[S, int] = {}
        self.prefilling: list[S] = []  # those that are new, or have more than a token to compute
        self.admitted: list[S] = []
        self.preempted: list[S] = []
        self.failed: list[S] = []
        self.matched_tokens: Counter[str] = Counter()  # that admission has looked up, by tenant
        self._spent: dict[str, int] = defaultdict(int)

    def has_tokens_for(self, tenant: str) -> bool:
        return self._spent[tenant] < max(1, self.portion)

    def furthest_stop(self, sequence: S) -> int:
        """As far as its tenant's portion lets a sequence go, which is a token or a whole image at least."""
        if sequence.is_whole:
            return sequence.length
        allowance = max(0, min(self.budget, self.portion - self._spent[sequence.tenant]))
        start = sequence.num_computed_tokens
        stop = min(sequence.length, max(start + 1, self.stops.get(sequence, start) + allowance))
        return sequence.layout.round_up(stop) if sequence.layout else stop

    def grant(self, sequence: S, stop: int) -> None:
        num_tokens = stop - self.stops.get(sequence, sequence.num_computed_tokens)
        self.stops[sequence] = stop
        self.budget = max(0, self.budget - num_tokens)
        self._spent[sequence.tenant] += num_tokens

    def revoke(self, sequence: S) -> None:
        self.budget += self.stops.pop(sequence, sequence.num_computed_tokens) - sequence.num_computed_tokens
        self.preempted.append(sequence)
        self.shares.record_removal(sequence)
        if sequence in self.prefilling:
            self.prefilling.remove(sequence)

    @property
    def num_promised_tokens(self) -> int:
        """What is left of the running prompts after this step, and has no pages yet."""
        return sum(sequence.length - self.stops[sequence] for sequence in self.prefilling)

    def count_forks(self, tenant: str) -> int:
        """The tenant's choices that this step starts."""
        ending = (each for each in self.prefilling if each.forks and self.stops[each] == each.length)
        return sum(len(each.forks) for each in ending if each.tenant == tenant)

    def computes_key(self, sequence: S, position: int, length: int) -> bool:
        """Whether the step computes `position` for another whose first `length` keys are this sequence's."""
        return any(
            other.num_computed_tokens <= position < self.stops[other]
            and _start_alike(sequence, other, length)
            for other in self.prefilling
        )

    def find_common_prefix(self, sequence: S, min_length: int) -> tuple[S, int] | None:
        """Another with which the sequence shares keys that this step computes, and at least `min_length`.

        It comes with the number of shared keys, counted to one past where the step stops.
        """
        for other in self.prefilling:
            least = max(min_length, other.num_computed_tokens + 1)
            most = min(sequence.num_reusable_tokens, len(other.token_ids), self.stops[other] + 1)
            if least <= most and _start_alike(sequence, other, least):
                pairs = zip(sequence.cache_keys(least, most), other.cache_keys(least, most), strict=True)
                return other, next((index for index, (a, b) in enumerate(pairs, least) if a != b), most)
        return None


def _start_alike(first: S, second: S, length: int) -> bool:
    """The last keys are compared first, since they are the likeliest to differ."""
    return (
        first.salt == second.salt
        and first.cache_keys(length - 1, length) == second.cache_keys(length - 1, length)
        and first.cache_keys(0, length) == second.cache_keys(0, length)
    )
