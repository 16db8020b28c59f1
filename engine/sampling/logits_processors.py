"""Penalties, biases, bans and grammars: all that edits logits before sampling."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from radixserve.kernels.transfer import upload

# Finite, so that a grammar which allows nothing but banned tokens still gets one of them.
_BANNED = -1e30


@dataclass(frozen=True)
class LogitsProcessors:
    """What a request asks for. It keeps no state, so it holds after a rollback and along any draft."""

    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    bias: dict[int, float]
    bad_phrases: list[list[int]]
    min_tokens: int
    ending_token_ids: list[int]

    @property
    def has_penalty(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.frequency_penalty or self.presence_penalty)

    @property
    def reads_reply(self) -> bool:
        """Whether they depend on the reply so far, which then has to be on the host."""
        return bool(self.has_penalty or self.min_tokens or self.bad_phrases)

    @cached_property
    def longest_bad_phrase(self) -> int:
        return max(map(len, self.bad_phrases), default=0)

    def banned_tokens(self, reply_tail: list[int], reply_length: int) -> list[int]:
        """`reply_tail` is the reply's end, as long as the longest bad phrase if the reply is."""
        latest = reply_tail[-1] if reply_tail else None
        banned = [
            phrase[-1]
            for phrase in self.bad_phrases
            if len(phrase) == 1 or (phrase[-2] == latest and reply_tail[1 - len(phrase) :] == phrase[:-1])
        ]
        return banned + self.ending_token_ids if reply_length < self.min_tokens else banned


class TokenCounts:
    """How often each token is in a reply. It is kept up to date, so that no step reads the whole reply."""

    def __init__(self) -> None:
        self._places: dict[int, int] = {}
        self._token_ids, self._counts = array("q"), array("q")

    def add(self, token_ids: Sequence[int], times: int = 1) -> None:
        for token_id in token_ids:
            if token_id not in self._places:
                self._places[token_id] = len(self._token_ids)
                self._token_ids.append(token_id)
                self._counts.append(0)
            self._counts[self._places[token_id]] += times

    def after(self, drafted: Sequence[int]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The tokens that occur, and how often, once some drafted ones are added."""
        self.add(drafted)
        token_ids, counts = np.array(self._token_ids), np.array(self._counts)
        self.add(drafted, -1)
        return token_ids[counts > 0], counts[counts > 0]


class ProcessedRow(NamedTuple):
    row: int
    processors: LogitsProcessors
    prompt_ids: NDArray[np.int64] | None  # each once, if a repetition penalty needs them
    reply_counts: tuple[NDArray[np.int64], NDArray[np.int64]] | None  # if any penalty does
    banned_tokens: list[int]
    allowed_tokens: bytes | None  # a grammar's bit mask


class _Edits:
    """Entries of the flattened logits, each with an amount, collected over rows for one operation."""

    def __init__(self, logits: Tensor) -> None:
        self._logits = logits
        self._indices: list[NDArray[np.int64]] = []
        self._amounts: list[NDArray[np.float32]] = []

    def __bool__(self) -> bool:
        return bool(self._indices)

    def add(self, row: int, token_ids: "Sequence[int] | NDArray[np.int64]", amounts: object) -> None:
        if len(token_ids):
            self._indices.append(np.asarray(token_ids, np.int64) + row * self._logits.shape[1])
            self._amounts.append(np.broadcast_to(np.asarray(amounts, np.float32), len(token_ids)))

    def tensors(self) -> tuple[Tensor, Tensor]:
        device = self._logits.device
        return upload(np.concatenate(self._indices), device), upload(np.concatenate(self._amounts), device)


def process_logits(logits: Tensor, rows: Sequence[ProcessedRow]) -> None:
    """Edit logits in place, with one device operation per kind of edit that is in use."""
    repeated, penalized, biased, banned = (_Edits(logits) for _ in range(4))
    for row, processors, prompt_ids, reply_counts, banned_tokens, _ in rows:
        if reply_counts:
            seen, counts = reply_counts
            if prompt_ids is not None:
                repeated.add(row, np.concatenate([prompt_ids, seen]), processors.repetition_penalty)
            if processors.frequency_penalty or processors.presence_penalty:
                penalized.add(
                    row, seen, -(counts * processors.frequency_penalty + processors.presence_penalty)
                )
        biased.add(row, list(processors.bias), list(processors.bias.values()))
        banned.add(row, banned_tokens, _BANNED)

    # Each edit reads before it writes, so a token that is listed twice is still edited once.
    flat = logits.view(-1)
    if repeated:
        indices, penalties = repeated.tensors()
        values = flat[indices]
        flat[indices] = torch.where(values > 0, values / penalties, values * penalties)
    for edits in (penalized, biased, banned):
        if edits:
            indices, amounts = edits.tensors()
            flat[indices] += amounts
    _apply_grammars(logits, {row.row: row.allowed_tokens for row in rows if row.allowed_tokens})


def _apply_grammars(logits: Tensor, masks: dict[int, bytes]) -> None:
    if not masks:
        return
    bits = np.stack([np.frombuffer(mask, np.uint8) for mask in masks.values()])
    forbidden = np.unpackbits(~bits, axis=1, count=logits.shape[1], bitorder="little").view(np.bool_)
    rows = upload(np.array(list(masks)), logits.device)
    logits[rows] = logits[rows].masked_fill_(upload(forbidden, logits.device), -torch.inf)
