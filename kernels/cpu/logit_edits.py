"""Penalties, biases, bans and grammars' masks."""

import math
from typing import Annotated, Any, NamedTuple

import torch
from numba import float32
from torch import Tensor

from radixserve.kernels.cpu.compiler import inlined, kernel
from radixserve.kernels.cpu.elements import load_first, store_first
from radixserve.kernels.cpu.memory import Floats, Ints, Pointer, cast
from radixserve.kernels.cpu.tensors import address
from radixserve.kernels.cpu.vector import LANES, bits_of, count_from, to_floats, true_lanes, where
from radixserve.kernels.interface import (
    BAN,
    BANNED,
    ENDS_REPLY,
    FREQUENCY,
    HAS_BIAS,
    HAS_MARKS,
    IN_PROMPT,
    MIN_LENGTH,
    OCCURRENCE,
    PRESENCE,
    REPETITION,
    EditedRows,
    LogitEdits,
)

Doubles = Annotated[Any, "float64"]


class Editing(NamedTuple):
    logits: Floats
    vocabulary: int
    settings: Doubles
    marks: Ints
    bias: Floats
    slots: Ints
    positions: Ints
    drafted: Ints
    masks: Ints
    mask_rows: Ints
    depth: int
    mask_words: int


def describe(logits: Tensor, edits: LogitEdits, rows: EditedRows) -> Editing:
    tables = zip(vars(edits).values(), (torch.float64, torch.int32, torch.float32), strict=True)
    return Editing._make(
        [
            *(address(logits, torch.float32), logits.shape[1]),
            *(address(*each) for each in tables),
            *(address(each, torch.int32) for each in vars(rows).values()),
            *(0 if each is None else each.shape[1] for each in (rows.drafted, rows.masks)),
        ]
    )


@kernel(Editing)
def edit(jobs: Pointer, row: int, _: int) -> None:
    job = jobs[0]
    size, slot = job.vocabulary, job.slots[row]
    logits, settings = job.logits + row * size, job.settings + slot * (MIN_LENGTH + 1)
    marks, drafted = job.marks + slot * size, job.drafted + row * job.depth
    if settings[HAS_MARKS]:
        _penalize(logits, size, settings, marks, drafted, job.depth)
    for token in range(size if settings[HAS_BIAS] else 0):
        logits[token] += job.bias[slot * size + token]
    bans = BANNED + ENDS_REPLY * (job.positions[row] < settings[MIN_LENGTH])
    for token in range(size if settings[HAS_MARKS] else 0):
        logits[token] += float32(BAN if marks[token] & bans else 0)
    if job.masks and job.mask_rows[row] >= 0:
        halves = cast(job.masks + job.mask_rows[row] * job.mask_words, "uint16")
        for start in range(0, size, LANES):
            is_allowed = to_floats((halves[start // LANES] >> count_from(0)) & 1) > 0.0
            vector = load_first(logits + start, size - start, 0.0)
            store_first(logits + start, size - start, where(is_allowed, vector, -math.inf))


@inlined
def _penalize(logits: Floats, size: int, settings: Doubles, marks: Ints, drafted: Ints, depth: int) -> None:
    for start in range(0, size, LANES):
        own = bits_of(load_first(cast(marks + start, "float32"), size - start, 0.0))
        for token in range(start, min(start + LANES, size) if true_lanes(to_floats(own) > 0.0) else start):
            if marks[token]:
                count = marks[token] // OCCURRENCE + _count(token, drafted, depth)
                _penalize_token(logits + token, settings, count, marks[token] & IN_PROMPT)
    for index in range(depth):
        token = drafted[index]
        if token >= 0 and not marks[token] and not _count(token, drafted, index):
            _penalize_token(logits + token, settings, _count(token, drafted, depth), 0)


@inlined
def _count(token: int, drafted: Ints, depth: int) -> int:
    count = 0
    for index in range(depth):
        count += drafted[index] == token
    return count


@inlined
def _penalize_token(logit: Floats, settings: Doubles, count: int, is_in_prompt: int) -> None:
    penalty = float32(settings[REPETITION])
    if count or is_in_prompt:
        logit[0] = logit[0] / penalty if logit[0] > 0 else logit[0] * penalty
    if count:
        logit[0] -= float32(count * settings[FREQUENCY] + settings[PRESENCE])
