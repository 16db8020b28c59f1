"""Follows one reply through a compiled grammar."""

import functools
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from radixserve.engine.text.tokenizer import Tokenizer
from radixserve.engine.types.gc_pause import without_garbage_collection

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher, LLTokenizer

MAX_RETOKENIZED_TOKENS = 4
_MAX_JUMP_TOKENS = 2048  # each is appended to the reply inside the step
# Masks and jumps run inside a step, where everybody waits. Most take well under a millisecond.
_FREE_SECONDS_PER_CALL = 0.01
_MAX_STALL_SECONDS = 2.0
_MAX_STEP_SECONDS = 0.15
# A mask's cost follows the vocabulary. A request with many choices or drafts may take this much for each.
_USUAL_SECONDS_PER_CALL, _USUAL_VOCAB_SIZE = 0.002, 50_000
_MIN_BATCHED_MASKS = 8  # fewer aren't worth waking threads for


class Jump(NamedTuple):
    num_replaced: int  # tokens at the end of the reply
    token_ids: list[int]  # their new spelling, running on into the forced text


class Constraint(Protocol):
    """What a reply is held to: a `Matcher`, or one behind a gate."""

    @property
    def is_complete(self) -> bool: ...

    @property
    def error(self) -> str: ...

    @property
    def batchable(self) -> "Matcher | None": ...

    def copy(self) -> "Constraint": ...

    def allowed_tokens(self, drafted: Sequence[int] = ()) -> bytes | None: ...

    def consume(self, token_id: int) -> None: ...

    def roll_back(self, num_tokens: int) -> None: ...

    def could_end_with(self, num_replaced: int, replacement: bytes) -> bool: ...

    def find_jump(self, reply_tail: Sequence[int]) -> Jump: ...


@dataclass
class _Stalls:
    """The CPU time by which a request's calls have overrun, for all its choices."""

    usual_seconds: float
    seconds: float = 0.0  # so far; quick calls pay it back
    step_seconds: float = 0.0
    stepped: set[int] = field(default_factory=set)  # the matchers that have had their mask in this step
    excess: str = ""  # the limit that was passed
    is_quick: bool = False  # whether its last mask took no longer than is usual, as far as is known

    def note_mask(self, matcher: "Matcher") -> None:
        """A choice asks for one mask without drafts in each step, so its second means a new step."""
        if id(matcher) in self.stepped:
            self.stepped.clear()
            self.step_seconds = 0.0
        self.stepped.add(id(matcher))

    @contextmanager
    def counting(self, is_mask: bool = True) -> Iterator[None]:
        with without_garbage_collection():  # a full one can take longer than the limit
            started = time.thread_time()
            yield
            spent = time.thread_time() - started
        self.is_quick = (is_mask or self.is_quick) and spent <= self.usual_seconds and not self.seconds
        self.seconds = max(0.0, self.seconds + spent - _FREE_SECONDS_PER_CALL)
        self.step_seconds += max(0.0, spent - self.usual_seconds)
        if self.seconds > _MAX_STALL_SECONDS:
            self.excess = f"{_MAX_STALL_SECONDS:g} s"
        elif self.step_seconds > _MAX_STEP_SECONDS:
            self.excess = f"{_MAX_STEP_SECONDS:g} s in one step"


class Matcher:
    def __init__(
        self,
        matcher: "LLMatcher",
        vocabulary: "LLTokenizer",
        tokenizer: Tokenizer,
        may_retokenize: bool,  # not where the grammar asks for tokens by their ids
        stalls: _Stalls | None = None,
    ) -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary
        self._tokenizer = tokenizer
        self._may_retokenize = may_retokenize
        self._stalls = stalls or _Stalls(
            _USUAL_SECONDS_PER_CALL * max(1, tokenizer.vocab_size / _USUAL_VOCAB_SIZE)
        )

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped()

    @property
    def error(self) -> str:
        """Why the grammar can't go on, if it can't."""
        if self._stalls.excess:
            return f"following it has held up other requests for more than {self._stalls.excess}"
        return self._matcher.get_error().partition("\n<")[0].strip()[:500]  # without the parser's state

    @property
    def batchable(self) -> "Matcher | None":
        """Itself, if its masks have been quick enough to be computed together with others."""
        return self if self._stalls.is_quick else None

    def copy(self) -> "Matcher":
        copied = self._matcher.deep_copy()
        return Matcher(copied, self._vocabulary, self._tokenizer, self._may_retokenize, self._stalls)

    def allowed_tokens(self, drafted: Sequence[int] = ()) -> bytes | None:
        """A bit per token id, least significant first. None if the reply can't go on after `drafted`."""
        if self._stalls.excess:
            return None
        with self._stalls.counting():
            if not drafted:
                self._stalls.note_mask(self)
                return self._matcher.compute_bitmask()
            num_consumed = self._matcher.try_consume_tokens(list(drafted))
            goes_on = num_consumed == len(drafted) and not self.is_complete
            mask = self._matcher.compute_bitmask() if goes_on else None
            self.roll_back(num_consumed)
            return mask

    def accepts(self, token_ids: Sequence[int]) -> bool:
        num_consumed = self._matcher.try_consume_tokens(list(token_ids))
        self.roll_back(num_consumed)
        return num_consumed == len(token_ids)

    def consume(self, token_id: int) -> None:
        self._matcher.consume_token(token_id)

    def roll_back(self, num_tokens: int) -> None:
        self._matcher.rollback(num_tokens)

    def could_end_with(self, num_replaced: int, replacement: bytes) -> bool:
        """Whether the reply would be complete with these bytes in place of its last tokens."""
        trial, token_ids = self._matcher.deep_copy(), self._vocabulary.tokenize_bytes(replacement)
        trial.rollback(num_replaced)
        return trial.try_consume_tokens(token_ids) == len(token_ids) and trial.is_accepting()

    def find_jump(self, reply_tail: Sequence[int]) -> Jump:
        """The tokens that the grammar forces next, spelled as the tokenizer would spell them in context."""
        if self._stalls.excess:
            return Jump(0, [])
        with self._stalls.counting(is_mask=False):
            forced = self._matcher.compute_ff_tokens()[:_MAX_JUMP_TOKENS]
            return (
                self._retokenize(reply_tail, forced) if forced and self._may_retokenize else Jump(0, forced)
            )

    def _retokenize(self, reply_tail: Sequence[int], forced: list[int]) -> Jump:
        """Only the plain text around the joint, since no token spans a marker."""
        marker_ids = self._tokenizer.marker_ids
        start = max((index + 1 for index, each in enumerate(reply_tail) if each in marker_ids), default=0)
        stop = next((index for index, each in enumerate(forced) if each in marker_ids), len(forced))
        if not stop:
            return Jump(0, forced)
        reply_tail = reply_tail[start:]
        text = self._tokenizer.join_bytes([*reply_tail, *forced[:stop]])
        retokenized = self._vocabulary.tokenize_bytes(text)
        if not marker_ids.isdisjoint(retokenized) or self._tokenizer.join_bytes(retokenized) != text:
            return Jump(0, forced)
        kept = 0
        while kept < len(reply_tail) and retokenized[kept] == reply_tail[kept]:
            kept += 1
        return Jump(len(reply_tail) - kept, retokenized[kept:] + forced[stop:])


def fill_masks(places: Sequence[tuple[Constraint, Sequence[int]]], vocab_size: int) -> NDArray[np.int32]:
    """`allowed_tokens` of each matcher after its drafted tokens, as rows of words. None allows all.

    Requests whose masks have been quick get one each from a single call, on several threads. If that call is
    slow, they are next timed one by one, so that a slow grammar is found.
    """
    masks = np.full((len(places), -(-vocab_size // 32)), -1, np.int32)
    quick = {
        id(matcher._stalls): (matcher, row)
        for row, (constraint, drafted) in enumerate(places)
        if not drafted and (matcher := constraint.batchable)
    }
    batched = list(quick.values()) if len(quick) >= _MIN_BATCHED_MASKS else []
    if batched:
        from llguidance.numpy import fill_next_token_bitmask_par

        started = time.perf_counter()
        fill_next_token_bitmask_par(_executor(), [(each._matcher, row) for each, row in batched], masks)
        is_quick = time.perf_counter() - started < _MAX_STEP_SECONDS / 4
        for matcher, _ in batched:
            matcher._stalls.note_mask(matcher)
            matcher._stalls.is_quick = is_quick
    for row in sorted({*range(len(places))}.difference(row for _, row in batched)):
        constraint, drafted = places[row]
        if mask := constraint.allowed_tokens(drafted):
            masks[row] = np.frombuffer(mask, np.int32, masks.shape[1])
    return masks


@functools.cache
def _executor() -> "LLExecutor":
    from llguidance import LLExecutor

    return LLExecutor()
