"""Sampling without sorting: search for the lowest logit that the filters keep, then take a Gumbel-max.

Logits are compared through ranks: integers that order as the floats do, so that a search over their
bits ends on an exact logit. The search skips most of a row. Token ids are dealt out to lanes, and the
lanes' best tokens alone show how low the floor can be; only lanes that reach that high are read again.
A program takes as many rows as fill its tile, which for a real vocabulary is one.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from radixserve.kernels.interface import SamplingState
from radixserve.kernels.triton.tiles import UNFUSED

_LANES = 2048
_SEARCH_TILE = 4096
_SUMMARY_TILE = 128
_DRAW_TILE = 2048
_LOWEST_RANK = tl.constexpr(-(2**31))


@dataclass(frozen=True)
class _Dealing:
    """How a search walks a row: token i lies in lane i % num_lanes."""

    length: int
    num_lanes: int
    lanes_per_tile: int
    tile: int


@triton.jit
def _rank(x: tl.tensor) -> tl.tensor:
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _load_logits(row_starts: tl.tensor, ids: tl.tensor, vocabulary: tl.constexpr) -> tl.tensor:
    x = tl.load(row_starts[:, None] + ids, ids < vocabulary, float("-inf"))
    return tl.where(x == x, x, float("-inf"))


@triton.jit
def _log_weights(x: tl.tensor, highest: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    """Relative to the likeliest token, even if its logit is infinite."""
    inverse = 1 / tl.where(temperature > 0, tl.minimum(temperature, 1e30), 1.0)
    best = x == highest[:, None]
    return (tl.where(best, 0.0, x) - tl.where(best, 0.0, highest[:, None])) * inverse[:, None]


@triton.jit(do_not_specialize=["num_rows", "slots", "temperatures"])
def _summarize(
    logits: tl.tensor,
    num_rows: tl.tensor,
    slots: tl.tensor,
    temperatures: tl.tensor,
    lane_logits: tl.tensor,
    lane_weights: tl.tensor,
    vocabulary: tl.constexpr,
    num_lanes: tl.constexpr,
    depth: tl.constexpr,
    block_rows: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Each lane's highest logit, and what its tokens weigh beside that one. Greedy rows need neither."""
    cells = tl.arange(0, block_rows * block)
    own_rows, lanes = tl.program_id(0) * block_rows + cells // block, tl.program_id(1) * block + cells % block
    rows = tl.minimum(own_rows, num_rows - 1)
    temperature = tl.load(temperatures + tl.load(slots + rows))
    if tl.max(temperature) > 0:
        ids = lanes[:, None] + tl.arange(0, depth)[None, :] * num_lanes
        x = _load_logits(logits + rows.to(tl.int64) * vocabulary, ids, vocabulary)
        highest = tl.max(x, 1)
        weights = tl.where(ids < vocabulary, tl.exp(_log_weights(x, highest, temperature)), 0.0)
        tl.store(lane_logits + rows * num_lanes + lanes, highest, own_rows < num_rows)
        tl.store(lane_weights + rows * num_lanes + lanes, tl.sum(weights, 1), own_rows < num_rows)


@triton.jit
def _weigh(
    source: tl.tuple, dealing: tl.constexpr, floors: tl.tuple, highest: tl.tensor, temperature: tl.tensor
) -> tl.tuple:
    """What some lanes' tokens weigh at and above each of three ranks. Without a temperature, 1 each.

    A source is the rows, the lanes to read of each (or None for the first), and how many those are.
    """
    cells, counts = tl.arange(0, dealing.tile)[None, :], source[2][:, None]
    low = tl.full([counts.shape[0], dealing.tile], 0.0, tl.float32)
    middle, high = low, low
    for first in range(0, tl.max(source[2]), dealing.lanes_per_tile):
        places = first + cells % dealing.lanes_per_tile
        lanes = tl.where(places < counts, places, dealing.length)
        if source[1] is not None:
            lanes = tl.load(source[1][:, None] + places, places < counts, dealing.length)
        x = _load_logits(
            source[0], lanes + cells // dealing.lanes_per_tile * dealing.num_lanes, dealing.length
        )
        ranks = _rank(x)
        weights = 1.0 if temperature is None else tl.exp(_log_weights(x, highest, temperature))
        low += tl.where(ranks >= floors[0][:, None], weights, 0.0)
        middle += tl.where(ranks >= floors[1][:, None], weights, 0.0)
        high += tl.where(ranks >= floors[2][:, None], weights, 0.0)
    return tl.sum(low, 1), tl.sum(middle, 1), tl.sum(high, 1)


@triton.jit
def _search(
    source: tl.tuple, dealing: tl.constexpr, target: tl.tensor, highest: tl.tensor, temperature: tl.tensor
) -> tl.tensor:
    """The highest rank at and above which the tokens weigh `target`."""
    floor = tl.full(target.shape, _LOWEST_RANK, tl.int32)
    for digit in range(16):
        step = tl.full(target.shape, 1 << 30, tl.int32) >> (2 * digit)
        floors = floor + step, floor + step + step, floor + step + step + step
        above = _weigh(source, dealing, floors, highest, temperature)
        for index in tl.static_range(3):
            floor = tl.where(above[index] >= target, floors[index], floor)
    return floor


@triton.jit(do_not_specialize=["num_rows", "slots", "temperatures", "top_ks", "top_ps"])
def _find_floors(
    logits: tl.tensor,
    num_rows: tl.tensor,
    slots: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    lane_logits: tl.tensor,
    lane_weights: tl.tensor,
    listed: tl.tensor,
    highest_logits: tl.tensor,
    floors: tl.tensor,
    of_bests: tl.constexpr,
    of_tokens: tl.constexpr,
    block_rows: tl.constexpr,
) -> None:
    """Each row's highest logit, and the lowest rank that top_k and top_p keep."""
    num_lanes: tl.constexpr = of_tokens.num_lanes
    own_rows = tl.program_id(0) * block_rows + tl.arange(0, block_rows)
    rows, lanes = tl.minimum(own_rows, num_rows - 1), tl.arange(0, num_lanes)[None, :]
    slot = tl.load(slots + rows)
    temperature = tl.load(temperatures + slot)
    top_k = tl.where(temperature > 0, tl.load(top_ks + slot), 0).to(tl.float32)
    top_p = tl.where(temperature > 0, tl.load(top_ps + slot), 1.0)
    bests = tl.load(lane_logits + rows[:, None] * num_lanes + lanes, temperature[:, None] > 0, 0.0)
    highest, floor = tl.max(bests, 1), tl.full([block_rows], _LOWEST_RANK, tl.int32)
    filters = (top_k > 0) | (top_p < 1)
    if tl.max(filters.to(tl.int32)) > 0:
        weights = tl.load(lane_weights + rows[:, None] * num_lanes + lanes, temperature[:, None] > 0, 0.0)
        total = tl.sum(weights * tl.exp(_log_weights(bests, highest, temperature)), 1)
        summary = lane_logits + rows * num_lanes, None, tl.where(filters, num_lanes, 0)
        if tl.max(top_k) > 0:
            floor = tl.where(top_k > 0, _search(summary, of_bests, top_k, None, None), floor)
        only_top_p = (top_k == 0) & (top_p < 1)
        if tl.max(only_top_p.to(tl.int32)) > 0:  # the likeliest token weighs 1, and is always kept
            bound = _search(summary, of_bests, tl.maximum(top_p * total, 0.5), highest, temperature)
            floor = tl.where(only_top_p, bound, floor)

        reaches = (filters[:, None] & (_rank(bests) >= floor[:, None]) & (bests > float("-inf"))).to(tl.int32)
        lists = listed + own_rows * num_lanes
        tl.store(lists[:, None] + tl.cumsum(reaches, 1) - 1, lanes + reaches * 0, reaches > 0)
        tl.debug_barrier()
        source = logits + rows.to(tl.int64) * of_tokens.length, lists, tl.sum(reaches, 1)
        if tl.max(top_k) > 0:
            floor = tl.where(top_k > 0, _search(source, of_tokens, top_k, None, None), floor)
        if tl.min(top_p) < 1:
            kept = _weigh(source, of_tokens, (floor, floor, floor), highest, temperature)[0]
            target = tl.maximum(top_p * tl.where(top_k > 0, kept, total), 0.5)
            floor = tl.where(
                top_p < 1, tl.maximum(floor, _search(source, of_tokens, target, highest, temperature)), floor
            )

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
    scores = _load_logits(logits + rows.to(tl.int64) * vocabulary, ids[None, :], vocabulary)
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
    num_lanes = _tile(_LANES, vocabulary)[1]
    depth = triton.next_power_of_2(triton.cdiv(vocabulary, num_lanes))
    summaries = [logits.new_empty(num_rows, num_lanes) for _ in range(2)]
    block_rows, block = _tile(max(_SUMMARY_TILE, 2 * _SEARCH_TILE // depth), num_lanes)
    _summarize[triton.cdiv(num_rows, block_rows), num_lanes // block](
        *(
            logits,
            num_rows,
            slots,
            state.temperature,
            *summaries,
            vocabulary,
            num_lanes,
            depth,
            block_rows,
            block,
        ),
        num_warps=8,
        **UNFUSED,
    )

    block_rows, block = _tile(_SEARCH_TILE, vocabulary)
    listed = floors.new_empty(num_rows + block_rows, num_lanes)
    _find_floors[(triton.cdiv(num_rows, block_rows),)](
        *(
            logits,
            num_rows,
            slots,
            state.temperature,
            state.top_k,
            state.top_p,
            *summaries,
            listed,
            highest,
            floors,
        ),
        *(_Dealing(*[num_lanes] * 4), _Dealing(vocabulary, num_lanes, block // depth, block), block_rows),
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
