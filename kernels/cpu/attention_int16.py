"""Attention's arithmetic in int16.

A row's weights in a block are scaled to a sum just under 2 ** 15, so their product with the values can't
overflow an int32. No scale depends on another row. A few rows multiply an int16 pool's pages where they lie.

With AVX-512, products leave adders idle, so the softmax of some rows runs beside the products of others.
"""

from typing import NamedTuple

from radixserve.kernels.cpu.attention_rounding import (
    CHUNK_STEPS,
    VALUE_STEPS,
    round_block,
    round_query,
    store_scales,
)
from radixserve.kernels.cpu.attention_tiles import (
    FEW_ROWS,
    TILE_HEIGHT,
    Fetch,
    Panels,
    block_product,
    count_left_over,
    four_from,
)
from radixserve.kernels.cpu.compiler import HAS_AVX512, inlined, kernel
from radixserve.kernels.cpu.elements import is_int16, load, store
from radixserve.kernels.cpu.functions import ceil_divide, rough_exp2, round_up
from radixserve.kernels.cpu.lanes import row_sums
from radixserve.kernels.cpu.memory import CACHE_LINE, Floats, Pointer, cast, on_stack, prefetch
from radixserve.kernels.cpu.pages import BLOCK, LARGEST_NORM, Ahead, Chunk, chunk_in_place
from radixserve.kernels.cpu.softmax import (
    HIGHEST,
    TOTALS,
    Arithmetic,
    Block,
    Softmax,
    cap_and_mask,
    is_plain,
    raise_highest,
)
from radixserve.kernels.cpu.tiles import Rows, rows_from
from radixserve.kernels.cpu.vector import (
    LANES,
    bits_of,
    broadcast,
    maximum,
    multiply_add,
    to_floats,
    true_lanes,
)
from radixserve.kernels.interface import KVDtype

_MAX_ROWS = 64
_CODE_FLOATS, _SUM_FLOATS = _MAX_ROWS * VALUE_STEPS, _MAX_ROWS * LANES
_BURST_BYTES = 8 * CACHE_LINE  # of each chunk
_SCALE_BYTES = 2 * CACHE_LINE  # that end a chunk of int16
# A state's highest score may fall this far behind the true one, so most rows raise it only once a segment.
# `merge` drops a state whose highest is 64 below another's, which with this margin is under a rounding error.
_MARGIN = 24.0


class Scoring(NamedTuple):
    softmax: Softmax
    is_plain: bool
    weight_sums: Floats  # a vector for each row, to be summed over its lanes


class Update(NamedTuple):
    """states += (codes @ values) * scales, where codes = weights * inverses, with factors for each row."""

    states: Rows
    first_column: int
    value_dim: int
    weights: Floats  # [rows, BLOCK]
    codes: Rows
    scales: Floats
    inverses: Floats


def arithmetic(kv_dtype: KVDtype) -> Arithmetic:
    kernels = round_query.address(), round_block.address(kv_dtype), take_integers.address()
    copied = Arithmetic(*kernels, product_kernel=0, max_rows=_MAX_ROWS, segment=8 * BLOCK)
    if kv_dtype != "int16" or not HAS_AVX512:  # with AVX2, a copy is as fast
        return copied
    return copied._replace(direct_kernel=take_in_place.address(kv_dtype), direct_rows=FEW_ROWS)


@inlined
def _store_scores(scoring: Scoring, first: int, stop: int, sums: Floats) -> None:
    """A tile's rows share one test for a new highest score."""
    softmax, excess = scoring.softmax, broadcast(0.0)
    for within in range(TILE_HEIGHT):
        row, highest = first + within, broadcast(0.0)
        if row < stop:
            scale = load(rows_from(softmax.queries, row).data)
            for column in range(0, BLOCK, LANES):
                products = to_floats(bits_of(load(sums + within * BLOCK + column)))
                scores = products * load(softmax.block.key_scales + column) * scale
                store(softmax.scores + row * BLOCK + column, scores)
                highest = maximum(scores, highest) if column else scores
            excess = maximum(highest - load(rows_from(softmax.states, row + 1).data + HIGHEST), excess)
    if not scoring.is_plain:
        cap_and_mask(softmax, first, stop)
    if not scoring.is_plain or true_lanes(excess > _MARGIN):  # `excess` knows of no cap or bias
        raise_highest(softmax, first, stop, _MARGIN)


@inlined
def _weigh(scoring: Scoring, row: int) -> None:
    """Turn the scores into weights, times the values' scales."""
    softmax = scoring.softmax
    end, scores = rows_from(softmax.states, row + 1).data, softmax.scores + row * BLOCK
    highest, total, scaled_total = load(end + HIGHEST), load(end + TOTALS), broadcast(0.0)
    for column in range(0, BLOCK, LANES):
        weights = rough_exp2(load(scores + column) - highest)
        scaled = weights * load(softmax.block.value_scales + column)
        total, scaled_total = total + weights, scaled_total + scaled if column else scaled
        store(scores + column, scaled)
    store(end + TOTALS, total)
    store(scoring.weight_sums + row * LANES, scaled_total)


@inlined
def _round_weights(update: Update, row: int) -> None:
    if update.first_column == 0:  # later columns find them rounded
        codes, inverse = cast(rows_from(update.codes, row).data, "int16"), update.inverses[row]
        for column in range(0, BLOCK, LANES):
            store(codes + column, load(update.weights + row * BLOCK + column) * inverse)


@inlined
def _add_values(update: Update, first: int, stop: int, sums: Floats) -> None:
    for within in range(TILE_HEIGHT):
        row = first + within
        if row < stop:
            state, scale = rows_from(update.states, row).data + update.first_column, update.scales[row]
            for column in range(0, BLOCK, LANES):
                if update.first_column + column < update.value_dim:
                    values = to_floats(bits_of(load(sums + within * BLOCK + column)))
                    store(state + column, multiply_add(values, scale, load(state + column)))


_multiply_keys = block_product(_store_scores, _weigh, -TILE_HEIGHT)
_multiply_values = block_product(_add_values, _round_weights, TILE_HEIGHT)


@kernel(Softmax)
def take_integers(jobs: Pointer, rows: int, size: int) -> None:
    block, steps = jobs[0].block, ceil_divide(jobs[0].block.read.cache.head_dim, 2)
    keys = Panels((four_from(block.keys, steps * LANES),), steps, LANES, 0)
    values = Panels((four_from(block.values, VALUE_STEPS * LANES),), ceil_divide(size, 2), LANES, 0)
    _take(jobs[0], rows, keys, values, VALUE_STEPS)


@kernel(Softmax)
def take_in_place(jobs: Pointer, rows: int, _: int) -> None:
    """For an int16 pool. Panels past the end of a row of values read on, at most into the chunk's scales."""
    block = jobs[0].block
    a, b, c, d = _open(block, 0), _open(block, 1), _open(block, 2), _open(block, 3)
    keys = Panels(
        ((a.keys, b.keys, c.keys, d.keys),), ceil_divide(block.read.cache.head_dim, 2), 2 * LANES, 0
    )
    runs = _value_panels(a), _value_panels(b), _value_panels(c), _value_panels(d)
    values = Panels(runs, CHUNK_STEPS, 2 * round_up(block.value_dim, LANES), 0)
    _take(jobs[0], min(rows, FEW_ROWS), keys, values, 1)  # so that no code is compiled for more


@inlined
def _open(block: Block, index: int) -> Chunk:
    """Only its scales are copied. The next block's are fetched first, as they are needed first."""
    chunk, chunk_bytes = chunk_in_place(block.read, index), block.read.cache.chunk_bytes
    for offset in range(-_SCALE_BYTES, 0, CACHE_LINE):
        prefetch(block.read.ahead[index] + chunk_bytes + offset)
    store_scales(block, index, load(chunk.key_scales), load(chunk.value_scales))
    return chunk


@inlined
def _value_panels(chunk: Chunk) -> tuple[Pointer, ...]:
    return four_from(chunk.values, LANES)


@inlined
def _take(softmax: Softmax, rows: int, keys: Panels, values: Panels, column_stride: int) -> None:
    """`values` has the first 64 columns. Later ones start `column_stride` elements on for each column."""
    block, left_over = softmax.block, count_left_over(rows)
    # Each product fetches half of the next block's chunks, short of where int16 has its scales.
    ahead, half = block.read.ahead, (block.read.cache.chunk_bytes - _SCALE_BYTES) // 2
    scoring = Scoring(softmax, is_plain(softmax, rows), on_stack(_SUM_FLOATS))
    queries = Rows(softmax.queries.data + LANES, softmax.queries.stride)
    _multiply_keys(scoring, queries, rows, keys, Fetch(ahead, 0, half))
    _fetch_burst(keys, ahead, half)
    for row in range(rows - left_over, rows):
        _weigh(scoring, row)

    codes = Rows(on_stack(_CODE_FLOATS), VALUE_STEPS)
    scales, inverses = on_stack(_MAX_ROWS), on_stack(_MAX_ROWS)
    _fetch_burst(keys, ahead, half + _BURST_BYTES)
    _choose_scales(scoring.weight_sums, rows, scales, inverses)
    _fetch_burst(keys, ahead, half + 2 * _BURST_BYTES)

    share = half // ceil_divide(block.value_dim, BLOCK)
    for first in range(0, block.value_dim, BLOCK):
        update = Update(softmax.states, first, block.value_dim, softmax.scores, codes, scales, inverses)
        for row in range(left_over):
            _round_weights(update, row)
        columns = Panels(values.runs, values.steps, values.stride, first * column_stride)
        _multiply_values(update, codes, rows, columns, Fetch(ahead, half + first // BLOCK * share, share))


@inlined
def _fetch_burst(keys: Panels, ahead: Ahead, start: int) -> None:
    """If the block lies in place, keep memory busy between its products."""
    if is_int16(keys.runs[0][0]):
        for offset in range(start, start + _BURST_BYTES, CACHE_LINE):
            for index in range(len(ahead)):
                prefetch(ahead[index] + offset)


@inlined
def _choose_scales(weight_sums: Floats, rows: int, scales: Floats, inverses: Floats) -> None:
    """For rounding each row's weights."""
    for row in range(rows, round_up(rows, LANES)):
        store(weight_sums + row * LANES, 0.0)
    for row in range(0, rows, LANES):
        store(scales + row, maximum(1e-30, row_sums(weight_sums + row * LANES) * (1 / LARGEST_NORM)))
        store(inverses + row, 1.0 / load(scales + row))
