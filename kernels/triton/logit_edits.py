"""Penalties, biases, bans and grammars' masks, in one pass over the rows that have any."""

import triton
import triton.language as tl
from torch import Tensor

from radixserve.kernels import interface
from radixserve.kernels.interface import EditedRows, LogitEdits
from radixserve.kernels.triton.tiles import UNFUSED

_BLOCK = 2048
_HAS_MARKS, _HAS_BIAS = tl.constexpr(interface.HAS_MARKS), tl.constexpr(interface.HAS_BIAS)
_REPETITION, _FREQUENCY = tl.constexpr(interface.REPETITION), tl.constexpr(interface.FREQUENCY)
_PRESENCE, _MIN_LENGTH = tl.constexpr(interface.PRESENCE), tl.constexpr(interface.MIN_LENGTH)
_IN_PROMPT, _ENDS_REPLY = tl.constexpr(interface.IN_PROMPT), tl.constexpr(interface.ENDS_REPLY)
_BANNED, _OCCURRENCE = tl.constexpr(interface.BANNED), tl.constexpr(interface.OCCURRENCE)
_BAN = tl.constexpr(interface.BAN)


@triton.jit(do_not_specialize=["slots", "positions", "drafted", "depth", "mask_rows", "mask_words"])
def _edit_logits(
    logits: tl.tensor,
    settings: tl.tensor,
    marks: tl.tensor,
    bias: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    drafted: tl.tensor,
    depth: tl.tensor,
    masks: tl.tensor,
    mask_rows: tl.tensor,
    mask_words: tl.tensor,
    vocabulary: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row, ids = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    slot = tl.load(slots + row).to(tl.int64)
    own, mask_row = settings + slot * (_MIN_LENGTH + 1), tl.load(mask_rows + row, mask_words > 0, -1)
    has_marks, has_bias = tl.load(own + _HAS_MARKS) != 0, tl.load(own + _HAS_BIAS) != 0
    inside = ids < tl.where(has_marks | has_bias | (mask_row >= 0), vocabulary, 0)
    x = tl.load(logits + row * vocabulary + ids, inside, 0.0)
    mark = tl.load(marks + slot * vocabulary + ids, ids < tl.where(has_marks, vocabulary, 0), 0)
    if has_marks:
        count = mark // _OCCURRENCE
        for index in range(depth):
            count += (ids == tl.load(drafted + row * depth + index)).to(tl.int32)
        penalty = tl.load(own + _REPETITION).to(tl.float32)
        x = tl.where((count > 0) | (mark & _IN_PROMPT != 0), tl.where(x > 0, x / penalty, x * penalty), x)
        frequency, presence = (
            tl.load(own + _FREQUENCY).to(tl.float32),
            tl.load(own + _PRESENCE).to(tl.float32),
        )
        x -= tl.where(count > 0, count.to(tl.float32) * frequency + presence, 0.0)
    x += tl.load(bias + slot * vocabulary + ids, ids < tl.where(has_bias, vocabulary, 0), 0.0)
    is_early = tl.load(positions + row) < tl.load(own + _MIN_LENGTH)
    x += tl.where(mark & tl.where(is_early, _BANNED + _ENDS_REPLY, _BANNED) != 0, _BAN, 0.0)
    words = tl.load(
        masks + mask_row * mask_words + ids // 32, ids < tl.where(mask_row >= 0, vocabulary, 0), -1
    )
    tl.store(
        logits + row * vocabulary + ids, tl.where((words >> ids % 32) & 1 != 0, x, float("-inf")), inside
    )


def edit_logits(logits: Tensor, edits: LogitEdits, rows: EditedRows) -> None:
    """Parts that are missing get a size of 0, so that one compiled kernel serves every step."""
    num_rows, vocabulary = logits.shape
    drafted = (rows.slots, 0) if rows.drafted is None else (rows.drafted, rows.drafted.shape[1])
    masks = (
        (edits.marks, rows.slots, 0)
        if rows.masks is None
        else (rows.masks, rows.mask_rows, rows.masks.shape[1])
    )
    _edit_logits[num_rows, triton.cdiv(vocabulary, _BLOCK)](
        *(logits, edits.settings, edits.marks, edits.bias, rows.slots, rows.positions, *drafted, *masks),
        *(vocabulary, _BLOCK),
        **UNFUSED,
    )
