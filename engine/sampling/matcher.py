"""Follows one reply through a compiled grammar."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from radixserve.engine.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_RETOKENIZED_TOKENS = 4
# Masks and jumps run inside a step, where everybody waits. Most take well under a millisecond.
_FREE_SECONDS_PER_CALL = 0.01
_MAX_STALL_SECONDS = 2.0


class Jump(NamedTuple):
    num_replaced: int  # tokens at the end of the reply
    token_ids: list[int]  # their new spelling, running on into the forced text


@dataclass
class _Stalls:
    """The CPU time by which a request's calls have overrun, for all its choices. Quick calls pay it back."""

    seconds: float = 0.0

    @property
    def are_too_long(self) -> bool:
        return self.seconds > _MAX_STALL_SECONDS

    @contextmanager
    def counting(self) -> Iterator[None]:
        started = time.thread_time()
        yield
        self.seconds = max(0.0, self.seconds + time.thread_time() - started - _FREE_SECONDS_PER_CALL)


class Matcher:
    def __init__(
        self,
        matcher: "LLMatcher",
        vocabulary: "LLTokenizer",
        tokenizer: Tokenizer,
        stalls: _Stalls | None = None,
    ) -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary
        self._tokenizer = tokenizer
        self._stalls = stalls or _Stalls()

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped()

    @property
    def error(self) -> str:
        """Why the grammar can't go on, if it can't."""
        if self._stalls.are_too_long:
            return f"following it has held up other requests for more than {_MAX_STALL_SECONDS:g} s"
        return self._matcher.get_error().strip()[:500]

    def copy(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy(), self._vocabulary, self._tokenizer, self._stalls)

    def allowed_tokens(self, drafted: Sequence[int] = ()) -> bytes | None:
        """A bit per token id, least significant first. None if the reply can't go on after `drafted`."""
        if self._stalls.are_too_long:
            return None
        with self._stalls.counting():
            if not drafted:
                return self._matcher.compute_bitmask()
            num_consumed = self._matcher.try_consume_tokens(list(drafted))
            goes_on = num_consumed == len(drafted) and not self.is_complete
            mask = self._matcher.compute_bitmask() if goes_on else None
            self.roll_back(num_consumed)
            return mask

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
        if self._stalls.are_too_long:
            return Jump(0, [])
        with self._stalls.counting():
            forced = self._matcher.compute_ff_tokens()
            return self._retokenize(reply_tail, forced) if forced else Jump(0, [])

    def _retokenize(self, reply_tail: Sequence[int], forced: list[int]) -> Jump:
        spliced, special_ids = [*reply_tail, *forced], self._tokenizer.special_ids
        if not special_ids.isdisjoint(spliced):
            return Jump(0, forced)
        text = self._tokenizer.join_bytes(spliced)
        retokenized = self._vocabulary.tokenize_bytes(text)
        if not special_ids.isdisjoint(retokenized) or self._tokenizer.join_bytes(retokenized) != text:
            return Jump(0, forced)
        kept = 0
        while kept < len(reply_tail) and retokenized[kept] == reply_tail[kept]:
            kept += 1
        return Jump(len(reply_tail) - kept, retokenized[kept:])
