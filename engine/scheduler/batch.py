"""The plan of one step."""

from dataclasses import dataclass, field
from typing import Generic

from radixserve.engine.cache.kv_cache import PageCopy
from radixserve.engine.scheduler.sequence import S


@dataclass(slots=True)
class Chunk(Generic[S]):
    """Positions `start` to `stop` of a sequence, to be computed in this step."""

    sequence: S
    start: int
    stop: int
    # Who draws a token from the last position: nobody in mid-prompt, else the sequence and its new forks.
    samplers: list[S] = field(default_factory=list)


@dataclass(frozen=True)
class BatchState:
    """The size of a step. Padded to buckets, it is the key of a CUDA graph."""

    num_context: int
    num_generation: int
    num_tokens: int
    max_kv_len: int

    def padded(self) -> "BatchState":
        """Tokens cost work, so their buckets are fine. Empty sequences don't, so theirs are coarse."""
        step = max(1, _round_up(self.num_tokens, 2) // 8, 16 if self.num_context else 0)
        num_tokens = -(-self.num_tokens // step) * step
        return BatchState(
            num_context=_round_up(self.num_context, 4),
            num_generation=_round_up(self.num_generation, 4) if self.num_context else num_tokens,
            num_tokens=num_tokens,
            max_kv_len=_round_up(max(self.max_kv_len, 256), 4),
        )


def _round_up(count: int, base: int) -> int:
    """The least power of `base` that is at least `count`, or 0 for 0."""
    power = min(count, 1)
    while power < count:
        power *= base
    return power


@dataclass(slots=True)
class ScheduledRequests(Generic[S]):
    """Generation requests (one new token) and context requests (the rest), for one forward pass."""

    generation: list[Chunk[S]] = field(default_factory=list)
    context: list[Chunk[S]] = field(default_factory=list)
    admitted: list[S] = field(default_factory=list)  # their slots need a reset
    page_copies: list[PageCopy] = field(default_factory=list)

    @property
    def chunks(self) -> list[Chunk[S]]:
        return self.generation + self.context

    @property
    def state(self) -> BatchState:
        return BatchState(
            num_context=len(self.context),
            num_generation=len(self.generation),
            num_tokens=len(self.generation) + sum(chunk.stop - chunk.start for chunk in self.context),
            max_kv_len=max((chunk.stop for chunk in self.chunks), default=0),
        )
