"""Decides how much to draft, from measured acceptance and measured cost."""

from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

_SIZES = (1, 2, 3, 5, 7, 11, 15, 23, 31, 47, 63)  # with the root, these fill the kernels' tiles
_HOPED_FIRST_RATE = 0.7
_LEARNING_RATE = 0.06
_FORGETTING_RATE = 0.004
_PRIOR_DRAFTS = 8
_TIMING_LIFETIME = 1000  # steps
_MIN_SPEEDUP = 1.03

Key = TypeVar("Key", bound=Hashable)


class AcceptanceRates:
    """How often the first, the second, ... node of a draft is accepted.

    A request's rates have its drafter's as their `prior`, which counts for less as its own drafts add up.
    """

    def __init__(self, max_nodes: int, prior: "AcceptanceRates | None" = None) -> None:
        hoped = [_HOPED_FIRST_RATE ** (1 + rank) for rank in range(max_nodes)]
        self.rates: list[float] = list(prior.rates) if prior else hoped
        self._prior = prior
        self._num_drafts = 0

    def expected_tokens(self, size: int) -> float:
        if self._prior is None:
            return sum(self.rates[:size])
        weight = self._num_drafts / (self._num_drafts + _PRIOR_DRAFTS)
        return weight * sum(self.rates[:size]) + (1 - weight) * self._prior.expected_tokens(size)

    def rest(self, num_steps: int) -> None:
        """As if nothing was tried for so many steps."""
        self.rates[0] += (1 - (1 - _FORGETTING_RATE) ** num_steps) * (_HOPED_FIRST_RATE - self.rates[0])

    def record(self, num_tried: int, accepted: Sequence[int]) -> None:
        """Ranks that weren't tried drift back towards hope, so that they get another chance."""
        self._num_drafts += num_tried > 0
        hope = _HOPED_FIRST_RATE
        for rank, rate in enumerate(self.rates):
            if rank < num_tried:
                self.rates[rank] += _LEARNING_RATE * ((rank in accepted) - rate)
            else:
                self.rates[rank] += (_LEARNING_RATE if rank else _FORGETTING_RATE) * (hope - rate)
            hope = self.rates[rank] * self.rates[0]


@dataclass
class _Timing:
    samples: deque[float] = field(default_factory=lambda: deque(maxlen=4))
    last_step: int = 0


class _Timings(Generic[Key]):
    """The least of the latest few times, as disturbances only ever add. Old ones are forgotten."""

    def __init__(self, min_samples: int) -> None:
        self._min_samples = min_samples
        self._timings: dict[Key, _Timing] = {}

    def record(self, key: Key, seconds: float, step: int) -> None:
        timing = self._timings.setdefault(key, _Timing())
        timing.samples.append(seconds)
        timing.last_step = step

    def known(self, step: int) -> dict[Key, float]:
        self._timings = {k: t for k, t in self._timings.items() if step - t.last_step < _TIMING_LIFETIME}
        return {k: min(t.samples) for k, t in self._timings.items() if len(t.samples) >= self._min_samples}


class DraftLengthController:
    """Picks the draft size with the most expected tokens per second, which may be 0.

    What hasn't been measured lately is assumed cheap, so it gets tried, one size up at a time.
    """

    def __init__(self) -> None:
        self._step = 0
        self._last_size = 0
        self._forward_times: _Timings[int] = _Timings(min_samples=1)  # by tokens in the step
        # By size and number of choices. A drafter's first call may have a whole prompt to read.
        self._draft_times: _Timings[tuple[int, int]] = _Timings(min_samples=2)

    def record_forward(self, num_tokens: int, seconds: float) -> None:
        self._step += 1
        self._forward_times.record(num_tokens, seconds, self._step)

    def record_draft(self, size: int, num_choices: int, seconds: float) -> None:
        self._draft_times.record((size, num_choices.bit_length()), seconds, self._step)

    def choose(self, num_tokens: int, rates: Sequence[AcceptanceRates], smallest: int, largest: int) -> int:
        """The nodes to draft for each of `rates`, in a step that has `num_tokens` without drafts."""
        forward_times, draft_times = (
            self._forward_times.known(self._step),
            self._draft_times.known(self._step),
        )
        if not forward_times or min(forward_times) > num_tokens:
            return 0  # first learn what a plain step costs
        best_size, best_speed = 0, _MIN_SPEEDUP * num_tokens / _interpolate(forward_times, num_tokens)
        draft_seconds = 0.0  # an unmeasured size is taken to cost what the one below does
        for size in sorted({smallest, largest, *(size for size in _SIZES if smallest < size < largest)}):
            seconds = _interpolate(forward_times, num_tokens + size * len(rates))
            draft_seconds = draft_times.get((size, len(rates).bit_length()), draft_seconds)
            seconds += draft_seconds
            speed = (num_tokens + sum(each.expected_tokens(size) for each in rates)) / seconds
            if speed > best_speed:
                best_size, best_speed = size, speed
            if size > self._last_size:
                break
        self._last_size = best_size
        return best_size


def _interpolate(times: dict[int, float], num_tokens: int) -> float:
    below = max(count for count in times if count <= num_tokens)
    above = min((count for count in times if count > num_tokens), default=None)
    if above is not None:
        return times[below] + (times[above] - times[below]) * (num_tokens - below) / (above - below)
    # Past the largest measured step, cost grows at least as it did up to there. With nothing to go by,
    # guess halfway between free and proportional.
    earlier = max((count for count in times if count <= below / 2), default=None)
    if earlier is None:
        return float(times[below] * (num_tokens / below) ** 0.5)
    return times[below] + max(0, times[below] - times[earlier]) * (num_tokens - below) / (below - earlier)
