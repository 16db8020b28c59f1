"""Penalties, biases and bans, as a request asks for them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from radixserve.kernels.interface import BANNED, ENDS_REPLY


@dataclass(frozen=True)
class LogitsProcessors:
    """It keeps no state, so it holds after a rollback and along any draft."""

    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    bias: dict[int, float]
    banned_ids: NDArray[np.int64]
    bad_phrases: list[list[int]]  # of several tokens each, which only the host can match
    min_tokens: int
    ending_token_ids: list[int]

    @cached_property
    def has_penalty(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.frequency_penalty or self.presence_penalty)

    @cached_property
    def has_marks(self) -> bool:
        return bool(self.has_penalty or self.min_tokens or len(self.banned_ids))

    @cached_property
    def marks(self) -> tuple[NDArray[np.int64], NDArray[np.int32]]:
        """Token ids, and what each adds to its mark in `LogitEdits` whatever the text."""
        marks = np.repeat(
            np.array([BANNED, ENDS_REPLY], np.int32), [len(self.banned_ids), len(self.ending_token_ids)]
        )
        return np.concatenate([self.banned_ids, np.array(self.ending_token_ids, np.int64)]), marks

    @cached_property
    def biases(self) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        return np.array(list(self.bias), np.int64), np.array(list(self.bias.values()), np.float32)

    @cached_property
    def longest_bad_phrase(self) -> int:
        return max(map(len, self.bad_phrases), default=0)

    def phrase_ends(self, reply_tail: list[int]) -> set[int]:
        """The tokens that would complete a bad phrase after the reply's last `longest_bad_phrase` tokens."""
        latest = reply_tail[-1] if reply_tail else None
        return {
            phrase[-1]
            for phrase in self.bad_phrases
            if phrase[-2] == latest and reply_tail[1 - len(phrase) :] == phrase[:-1]
        }
