"""Sampling without sorting: search for the lowest logit that the filters keep, then take a Gumbel-max.

Logits are compared through ranks: integers that order as the floats do, so that a search over their
bits ends on an exact logit. A program takes as many rows as fill its tile, which for a real vocabulary
is one.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from radixserve.kernels.interface import SamplingState
from radixserve.kernels.triton.tiles import UNFUSED

_SEARCH_TILE = 8192
_DRAW_TILE = 2048
_LOWEST_RANK = tl.constexpr(-(2**31))


@triton.jit
def _rank(x: tl.tensor) -> tl.tensor:
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _load_logits(row_starts: tl.tensor, ids: tl.tensor, vocabulary: tl.constexpr) -> tl.tensor:
    x = tl.load(row_starts[:, None] + ids[None, :], ids[None, :] < vocabulary, float("-inf"))
    return tl.where(x == x, x, float("-inf"))


@triton.jit
def _log_weights(x: tl.tensor, highest: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    """Relative to the likeliest token, even if its logit is infinite."""
    inverse = 1 / tl.where(temperature > 0, tl.minimum(temperature, 1e30), 1.0)
    best = x == highest[:, None]
    return (tl.where(best, 0.0, x) - tl.where(best, 0.0, highest[:, None])) * inverse[:, None]


@triton.jit
def _search(
    row_starts: tl.tensor,
    target: tl.tensor,
    highest: tl.tensor,
    temperature: tl.tensor,
    vocabulary: tl.constexpr,
    block: tl.constexpr,
) -> tl.tensor:
    """The highest rank at and above which the tokens weigh `target`. Without a temperature each weighs 1."""
    floor = tl.full(target.shape, _LOWEST_RANK, tl.int32)
    for digit in range(16):
        step = tl.full(target.shape, 1 << 30, tl.int32) >> (2 * digit)
        low = floor + step
        middle = low + step
        high = middle + step
        above_low = tl.full([target.shape[0], block], 0.0, tl.float32)
        above_middle, above_high = above_low, above_low
        for first in range(0, vocabulary, block):
            x = _load_logits(row_starts, first + tl.arange(0, block), vocabulary)
            ranks = _rank(x)
            weights = 1.0 if temperature is None else tl.exp(_log_weights(x, highest, temperature))
            above_low += tl.where(ranks >= low[:, None], weights, 0.0)
            above_middle += tl.where(ranks >= middle[:, None], weights, 0.0)
            above_high += tl.where(ranks >= high[:, None], weights, 0.0)
        floor = tl.where(tl.sum(above_low, 1) >= target, low, floor)
        floor = tl.where(tl.sum(above_middle, 1) >= target, middle, floor)
        floor = tl.where(tl.sum(above_high, 1) >= target, high, floor)
    return floor


@triton.jit(do_not_specialize=["num_rows", "slots", "temperatures", "top_ks", "top_ps"])
def _find_floors(
    logits: tl.tensor,
    num_rows: tl.tensor,
    slots: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    highest_logits: tl.tensor,
    floors: tl.tensor,
    vocabulary: tl.constexpr,
    block_rows: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Each row's highest logit, and the lowest rank that top_k and top_p keep. Greedy rows need neither."""
    own_rows = tl.program_id(0) * block_rows + tl.arange(0, block_rows)
    rows = tl.minimum(own_rows, num_rows - 1)
    row_starts, slot = logits + rows.to(tl.int64) * vocabulary, tl.load(slots + rows)
    temperature = tl.load(temperatures + slot)
    top_k = tl.where(temperature > 0, tl.load(top_ks + slot), 0)
    top_p = tl.where(temperature > 0, tl.load(top_ps + slot), 1.0)

    highest = tl.full([block_rows], 0.0, tl.float32)
    if tl.max(temperature) > 0:
        lanes = tl.full([block_rows, block], float("-inf"), tl.float32)
        for first in range(0, vocabulary, block):
            lanes = tl.maximum(lanes, _load_logits(row_starts, first + tl.arange(0, block), vocabulary))
        highest = tl.max(lanes, 1)

    floor = tl.full([block_rows], _LOWEST_RANK, tl.int32)
    if tl.max(top_k) > 0:
        floor = tl.where(
            top_k > 0, _search(row_starts, top_k.to(tl.float32), None, None, vocabulary, block), floor
        )
    if tl.min(top_p) < 1:
        kept = tl.full([block_rows, block], 0.0, tl.float32)
        for first in range(0, vocabulary, block):
            x = _load_logits(row_starts, first + tl.arange(0, block), vocabulary)
            kept += tl.where(_rank(x) >= floor[:, None], tl.exp(_log_weights(x, highest, temperature)), 0.0)
        # The likeliest token weighs 1, and is always kept.
        target = tl.maximum(top_p * tl.sum(kept, 1), 0.5)
        nucleus = _search(row_starts, target, highest, temperature, vocabulary, block)
        floor = tl.where(top_p < 1, tl.maximum(floor, nucleus), floor)

    tl.store(highest_logits + own_rows, highest, own_rows < num_rows)
    tl.store(floors + own_rows, floor, own_rows < num_rows)


@triton.jit
def _gumbel_noise(seed: tl.tensor, position: tl.tensor, ids: tl.tensor) -> tl.tensor:
    token_counter, position_counter = tl.broadcast(ids[None, :], position[:, None])
    zeros = token_counter * 0
    bits, _, _, _ = tl.philox(seed[:, None], token_counter, position_counter, zeros, zeros)
    uniform = tl.minimum((bits.to(tl.uint32, bitcast=True).to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # Rare tokens win through tiny values, which 1 - uniform would round away. There, use the series.
    series = uniform * (1 + uniform * (0.5 + uniform / 3))
    return -tl.log(tl.where(uniform < 0.01, series, -tl.log(1 - uniform)))


@triton.jit(do_not_specialize=["num_rows", "slots", "positions", "temperatures", "min_ps", "seeds"])
def _draw(
    logits: tl.tensor,
    num_rows: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    temperatures: tl.tensor,
    min_ps: tl.tensor,
    seeds: tl.tensor,
    highest_logits: tl.tensor,
    floors: tl.tensor,
    winners: tl.tensor,
    vocabulary: tl.constexpr,
    block_rows: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """The winner of one block of the vocabulary, as a number that orders by score and then by lower id."""
    own_rows = tl.program_id(0) * block_rows + tl.arange(0, block_rows)
    rows = tl.minimum(own_rows, num_rows - 1)
    ids = tl.program_id(1) * block + tl.arange(0, block)
    slot = tl.load(slots + rows)
    temperature = tl.load(temperatures + slot)
    scores = _load_logits(logits + rows.to(tl.int64) * vocabulary, ids, vocabulary)
    if tl.max(temperature) > 0:
        log_weights = _log_weights(scores, tl.load(highest_logits + rows), temperature)
        kept = _rank(scores) >= tl.load(floors + rows)[:, None]
        kept &= (log_weights == 0) | (tl.exp(log_weights) >= tl.load(min_ps + slot)[:, None])
        noise = _gumbel_noise(tl.load(seeds + slot), tl.load(positions + rows), ids)
        scores = tl.where(
            temperature[:, None] > 0, tl.where(kept, log_weights + noise, float("-inf")), scores
        )

    ranks = tl.where(ids[None, :] < vocabulary, _rank(scores), _LOWEST_RANK)
    entries = (ranks.to(tl.int64) << 32) + (ids[None, :] ^ 0x7FFFFFFF)
    tl.store(
        winners + own_rows * tl.num_programs(1) + tl.program_id(1), tl.max(entries, 1), own_rows < num_rows
    )


@triton.jit(do_not_specialize=["num_rows"])
def _pick(
    winners: tl.tensor,
    token_ids: tl.tensor,
    num_rows: tl.tensor,
    num_blocks: tl.constexpr,
    block_rows: tl.constexpr,
    block: tl.constexpr,
) -> None:
    own_rows = tl.program_id(0) * block_rows + tl.arange(0, block_rows)
    rows, blocks = tl.minimum(own_rows, num_rows - 1), tl.minimum(tl.arange(0, block), num_blocks - 1)
    winner = tl.max(tl.load(winners + rows[:, None] * num_blocks + blocks[None, :]), 1)
    tl.store(token_ids + own_rows, winner.to(tl.int32) ^ 0x7FFFFFFF, own_rows < num_rows)


def _tile(size: int, vocabulary: int) -> tuple[int, int]:
    block = min(size, triton.next_power_of_2(vocabulary))
    return size // block, block


def sample(logits: Tensor, state: SamplingState, slots: Tensor, positions: Tensor) -> Tensor:
    num_rows, vocabulary = logits.shape
    highest, floors = logits.new_empty(num_rows), logits.new_empty(num_rows, dtype=torch.int32)
    block_rows, block = _tile(_SEARCH_TILE, vocabulary)
    _find_floors[(triton.cdiv(num_rows, block_rows),)](
        *(logits, num_rows, slots, state.temperature, state.top_k, state.top_p, highest, floors),
        *(vocabulary, block_rows, block),
        num_warps=16,
        **UNFUSED,
    )

    block_rows, block = _tile(_DRAW_TILE, vocabulary)
    num_tiles, num_blocks = triton.cdiv(num_rows, block_rows), triton.cdiv(vocabulary, block)
    winners = logits.new_empty(num_rows, num_blocks, dtype=torch.int64)
    _draw[num_tiles, num_blocks](
        *(logits, num_rows, slots, positions, state.temperature, state.min_p, state.seed, highest, floors),
        *(winners, vocabulary, block_rows, block),
        num_warps=8,
        **UNFUSED,
    )

    token_ids = torch.empty_like(floors)
    _pick[(num_tiles,)](
        winners, token_ids, num_rows, num_blocks, block_rows, triton.next_power_of_2(num_blocks), **UNFUSED
    )
    return token_ids
