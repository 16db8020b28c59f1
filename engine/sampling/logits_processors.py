"""Penalties, biases, bans and grammars: all that edits logits before sampling."""

from collections.abc import Sequence
from dataclasses import dataclass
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
    """A request's rules. They keep no state, so they hold after a rollback and along any draft."""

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
        """Whether the rules depend on the reply so far, which then has to be on the host."""
        return bool(self.has_penalty or self.min_tokens or self.bad_phrases)

    def banned_tokens(self, reply: Sequence[int]) -> list[int]:
        latest = reply[-1] if reply else None
        banned = [
            phrase[-1]
            for phrase in self.bad_phrases
            if len(phrase) == 1 or (phrase[-2] == latest and list(reply[1 - len(phrase) :]) == phrase[:-1])
        ]
        return banned + self.ending_token_ids if len(reply) < self.min_tokens else banned


class RuledRow(NamedTuple):
    row: int
    rules: LogitsProcessors
    token_ids: list[int]  # all before the position that is sampled
    num_prompt_tokens: int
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


def apply_rules(logits: Tensor, rows: Sequence[RuledRow]) -> None:
    """Edit logits in place, with one device operation per kind of rule that is in use."""
    repeated, penalized, biased, banned = (_Edits(logits) for _ in range(4))
    for row, rules, token_ids, num_prompt_tokens, _ in rows:
        reply = token_ids[num_prompt_tokens:]
        if rules.repetition_penalty != 1:
            repeated.add(row, token_ids, rules.repetition_penalty)
        if rules.frequency_penalty or rules.presence_penalty:
            seen, counts = np.unique(np.asarray(reply, np.int64), return_counts=True)
            penalized.add(row, seen, -(counts * rules.frequency_penalty + rules.presence_penalty))
        biased.add(row, list(rules.bias), list(rules.bias.values()))
        banned.add(row, rules.banned_tokens(reply), _BANNED)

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
