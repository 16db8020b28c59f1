"""The plan of one step."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Generic

from radixserve.engine.cache.kv_cache import PageCopy
from radixserve.engine.scheduler.draft_tree import NO_DRAFT, DraftTree
from radixserve.engine.scheduler.sequence import S


@dataclass(slots=True)
class Chunk(Generic[S]):
    """Positions `start` to `stop` of a sequence, to be computed in this step."""

    sequence: S
    start: int
    stop: int
    # Who draws a token from the last position: nobody in mid-prompt, else the sequence and its new forks.
    samplers: list[S] = field(default_factory=list)
    draft: DraftTree = NO_DRAFT  # stored from index `stop` on

    @property
    def num_tokens(self) -> int:
        return self.stop - self.start + len(self.draft)


@dataclass(frozen=True)
class BatchState:
    """The size of a step. Padded to buckets, it is the key of a CUDA graph."""

    num_context: int
    num_generation: int
    num_tokens: int
    max_kv_len: int
    tree_depth: int = 0  # of the deepest draft, or 0 if none needs a tree mask
    has_layouts: bool = False  # whether any sequence has a `TokenLayout`
    has_adapters: bool = False

    def padded(self) -> "BatchState":
        """Tokens cost work, so their buckets are fine. Empty sequences don't, so theirs are coarse."""
        step = max(1, _round_up(self.num_tokens, 2) // 8, 16 if self.num_context else 0)
        num_tokens = -(-self.num_tokens // step) * step
        return BatchState(
            num_context=_round_up(self.num_context, 4),
            num_generation=_round_up(self.num_generation, 4) if self.num_context else num_tokens,
            num_tokens=num_tokens,
            max_kv_len=kv_bucket(self.max_kv_len),
            tree_depth=_round_up(self.tree_depth, 4),
            has_layouts=self.has_layouts,
            has_adapters=self.has_adapters,
        )


def kv_bucket(length: int) -> int:
    return _round_up(max(length, 256), 4)


def _round_up(count: int, base: int) -> int:
    """The least power of `base` that is at least `count`, or 0 for 0."""
    power = min(count, 1)
    while power < count:
        power *= base
    return power


@dataclass
class ScheduledRequests(Generic[S]):
    """Generation requests (one new token) and context requests (the rest), for a forward pass."""

    generation: list[Chunk[S]] = field(default_factory=list)
    context: list[Chunk[S]] = field(default_factory=list)
    admitted: list[S] = field(default_factory=list)  # their slots need a reset
    failed: list[S] = field(default_factory=list)  # still waiting, but their inputs will never come
    page_copies: list[PageCopy] = field(default_factory=list)
    max_tokens: int = 0  # the step's budget, whose rest drafts may use
    num_passes: int = 1  # a step that only decodes may go on for more tokens, each fed from the one before

    @cached_property
    def chunks(self) -> list[Chunk[S]]:
        return self.generation + self.context

    def regroup(self) -> None:
        """A generation request that has been given a draft has several tokens, like a context request."""
        self.context += [chunk for chunk in self.generation if chunk.draft]
        self.generation = [chunk for chunk in self.generation if not chunk.draft]
        for cached in ("chunks", "state"):
            vars(self).pop(cached, None)

    def add_passes(self, count: int) -> None:
        self.num_passes += count
        vars(self).pop("state", None)  # whose `max_kv_len` covers them

    @cached_property
    def state(self) -> BatchState:
        drafts = [chunk.draft for chunk in self.context]
        branches = not all(draft.is_chain for draft in drafts)
        lengths = [chunk.stop for chunk in self.generation] + [c.stop + len(c.draft) for c in self.context]
        return BatchState(
            num_context=len(self.context),
            num_generation=len(self.generation),
            num_tokens=len(self.generation) + sum(chunk.num_tokens for chunk in self.context),
            max_kv_len=max([0, *lengths]) + self.num_passes - 1,
            tree_depth=max(len(path) for draft in drafts for path in draft.paths) if branches else 0,
            has_layouts=any(chunk.sequence.layout for chunk in self.chunks),
            has_adapters=any(chunk.sequence.has_adapter for chunk in self.chunks),
        )
