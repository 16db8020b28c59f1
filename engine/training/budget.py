"""A run's time limit. It imports nothing heavy, so the clock can start before torch loads."""

from dataclasses import dataclass
from time import monotonic


@dataclass(frozen=True)
class Deadline:
    start: float
    end: float

    @classmethod
    def after(cls, seconds: float) -> "Deadline":
        now = monotonic()
        return cls(now, now + seconds)

    @property
    def elapsed(self) -> float:
        return monotonic() - self.start

    @property
    def remaining(self) -> float:
        return self.end - monotonic()

    def leaving(self, seconds: float) -> "Deadline":
        """From now until `seconds` before this one."""
        return Deadline(monotonic(), self.end - seconds)


class Laps:
    """Says whether a loop has time for another round like its slowest recent one."""

    def __init__(self, deadline: Deadline) -> None:
        self._deadline = deadline
        self._remaining = deadline.remaining
        self._slowest = 0.0

    @property
    def elapsed(self) -> float:
        """When the latest round began."""
        return self._deadline.end - self._deadline.start - self._remaining

    def has_time(self) -> bool:
        before, self._remaining = self._remaining, self._deadline.remaining
        self._slowest = max(0.95 * self._slowest, before - self._remaining)
        return self._remaining > self._slowest
