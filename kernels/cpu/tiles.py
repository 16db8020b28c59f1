"""The inner loops of every matrix product, those of attention included.

The right operand comes in panels of 16 columns, with one vector for each step of the depth. Two panels
make a strip. A round of 8 steps reads two vectors from each of four planes. For weights these lie far
apart, so that each is a stream of its own, or with `READS_ONE_STREAM` take turns round by round.

Each sum runs from the first step to the last in one lane, so the shape of a tile changes no result.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numba import types
from numba.extending import intrinsic

from radixserve.kernels.cpu.compiler import HAS_AVX512, READS_ONE_STREAM, compiled, inlined, kernel
from radixserve.kernels.cpu.elements import emit_load, is_quantized, load, store, vector_bytes
from radixserve.kernels.cpu.functions import ceil_divide
from radixserve.kernels.cpu.instructions import INT8, INT64, Emit
from radixserve.kernels.cpu.integers import GROUP_STEPS, emit_load_pairs, emit_multiply_add_pairs
from radixserve.kernels.cpu.memory import (
    STREAMS,
    Bytes,
    Floats,
    Halves,
    Pointer,
    Stored,
    add_bytes,
    on_stack,
    prefetch,
    prefetch_to_write,
)
from radixserve.kernels.cpu.vector import (
    LANES,
    bits_of,
    broadcast,
    emit_multiply_add,
    emit_settle,
    multiply_add,
    splat,
    to_floats,
)

STRIP = 2 * LANES
PLANES = STREAMS // 2
PLANE_STEPS = 2
ROUND = PLANES * PLANE_STEPS
TILE_ROWS = 6
ONE_STREAM_AHEAD = 6144  # bytes that a lone tile prefetches
_GROUPS_AHEAD = 8  # how far scales are prefetched
# Tiles up to this height have the registers to take both panels at once.
WIDE_ROWS = TILE_ROWS if HAS_AVX512 else 2
_INTEGER_ROWS = TILE_ROWS if HAS_AVX512 else 5  # a product of integers needs a register of its own


class Rows(NamedTuple):
    """Activations, with `stride` floats from one row to the next."""

    data: Floats
    stride: int


class Strip(NamedTuple):
    """Strides count bytes."""

    data: Stored
    panel_stride: int
    plane_stride: int
    round_stride: int
    scales: Halves  # [groups of steps, STRIP], if quantized


class Prefetch(NamedTuple):
    """What to fetch meanwhile: a stream for each plane of each panel, moving `step` bytes a round."""

    start: Bytes
    stride: int
    step: int


class Product(NamedTuple):
    """sums += x @ strip. For a quantized strip, a row of x is `depth` pairs of int16, then their scales."""

    x: Rows
    strip: Strip
    depth: int
    sums: Rows
    ahead: Prefetch
    destination: Rows  # or none. Where the caller will put the sums, which is fetched meanwhile too


@inlined
def plane_strides(plane_bytes: int, round_bytes: int) -> tuple[int, int, int]:
    """A `Strip`'s, for weights with so many bytes in a plane, and in a round of it."""
    if READS_ONE_STREAM:
        return round_bytes, 2 * round_bytes, STREAMS * round_bytes
    return PLANES * plane_bytes, plane_bytes, round_bytes


@inlined
def prefetch_from(start: Bytes, strip: Strip, step: int) -> Prefetch:
    """Of weights that lie as `strip` does."""
    return Prefetch(start, ceil_divide(step, STREAMS) if READS_ONE_STREAM else strip.plane_stride, step)


@inlined
def rows_from(rows: Rows, first: int) -> Rows:
    return Rows(rows.data + first * rows.stride, rows.stride)


@inlined
def prefetch_destination(rows: Rows, height: int) -> None:
    """A tile at a time, as AMD's cores drop most of a long burst of prefetches."""
    for row in range(height):
        prefetch_to_write(rows.data + row * rows.stride)
        prefetch_to_write(rows.data + row * rows.stride + LANES)


@inlined
def step_offset(strip: Strip, step: int) -> int:
    """The bytes from the start of a round to one of its steps."""
    return step // PLANE_STEPS * strip.plane_stride + int(step % PLANE_STEPS * vector_bytes(strip.data))


@inlined
def tile_height(rows_left: int, tallest: int) -> int:
    """The last two tiles split their rows evenly, as a short one can't keep the multipliers busy."""
    return rows_left if rows_left <= tallest else min(tallest, (rows_left + 1) // 2)


def _steps(height: int, width: int, count: int) -> Any:
    """An instruction that adds `count` steps to a tile. LLVM wouldn't unroll this far by itself."""

    def define(_: Any, tile: Any, x: Any, x_stride: Any, data: Any, strides: Any) -> Any:
        element = data.element
        emit_operand: Emit = emit_load
        emit_product: Emit = emit_multiply_add
        if element.startswith("int"):
            emit_operand, emit_product = emit_load_pairs, emit_multiply_add_pairs

        def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
            tile, x, x_stride, data, strides = values
            data = builder.bitcast(data, INT8.as_pointer())
            panel_stride, plane_stride = (builder.extract_value(strides, index) for index in range(2))

            def move(pointer: Any, stride: Any, times: int) -> Any:
                return builder.gep(pointer, [builder.mul(stride, INT64(times))])

            places = [builder.gep(tile, [INT64(index * LANES)]) for index in range(height * width)]
            sums = [emit_load(builder, "float32", place) for place in places]
            for step in range(count):
                plane = move(data, plane_stride, step // PLANE_STEPS)
                panels = [move(plane, panel_stride, column) for column in range(width)]
                vectors = [emit_operand(builder, element, panel, step % PLANE_STEPS) for panel in panels]
                for row in range(height):
                    factor = splat(builder, builder.load(builder.gep(move(x, x_stride, row), [INT64(step)])))
                    for index, vector in enumerate(vectors, row * width):
                        sums[index] = emit_product(builder, factor, vector, sums[index])
                if HAS_AVX512:
                    # LLVM would otherwise load the factors of later steps now, and spill them.
                    sums = [emit_settle(builder, vector) for vector in sums]
            for place, vector in zip(places, sums, strict=True):
                builder.store(vector, builder.bitcast(place, vector.type.as_pointer()))

        return types.void(tile, x, x_stride, data, strides), emit

    return intrinsic(define)


def _tile(height: int) -> Callable[[Pointer, int, int, Bytes], None]:
    """Multiply `height` rows by a strip, with the sums in registers."""
    width = 2 if height <= WIDE_ROWS else 1
    size = height * width * LANES
    add_round, add_step = _steps(height, width, ROUND), _steps(height, width, 1)

    def multiply(products: Pointer, first_row: int, panel: int, ahead: Bytes) -> None:
        x, strip, depth, sums, fetch, _ = products[0]
        tile = on_stack(size)
        factors = x.data + first_row * x.stride
        data = add_bytes(strip.data, panel * strip.panel_stride)
        strides = strip.panel_stride, strip.plane_stride
        row_scales, scales = factors + depth, strip.scales + panel * LANES
        while depth:
            steps = GROUP_STEPS if is_quantized(data) else depth
            for index in range(0, size, LANES):
                store(tile + index, 0.0)
            if is_quantized(data):
                prefetch(scales + _GROUPS_AHEAD * STRIP)
            for _ in range(steps // ROUND):
                for stream in range(width * PLANES):
                    prefetch(ahead + stream * fetch.stride)
                add_round(tile, factors, x.stride, data, strides)
                ahead, factors = ahead + fetch.step, factors + ROUND
                data = add_bytes(data, strip.round_stride)
            for step in range(steps % ROUND):
                add_step(tile, factors + step, x.stride, add_bytes(data, step_offset(strip, step)), strides)
            for column in range(width):
                column_scales = load(scales + column * LANES) if is_quantized(data) else broadcast(1.0)
                for row in range(height):
                    total = sums.data + (first_row + row) * sums.stride + (panel + column) * LANES
                    partial = load(tile + (row * width + column) * LANES)
                    if is_quantized(data):
                        partial = to_floats(bits_of(partial)) * column_scales
                        store(total, multiply_add(partial, row_scales[row * x.stride], load(total)))
                    else:
                        store(total, partial + load(total))
            depth, row_scales, scales = depth - steps, row_scales + 1, scales + STRIP

    multiply.__qualname__ = f"tile_{height}x{width}"  # cached machine code is linked by name
    return compiled(multiply)


_TILE_1, _TILE_2, _TILE_3, _TILE_4, _TILE_5, _TILE_6 = map(_tile, range(1, TILE_ROWS + 1))


@kernel(Product)
def multiply_strip(products: Pointer, num_rows: int, _: int) -> None:
    """Compute a product. Each tile continues the prefetch from where the one above it stopped."""
    product = products[0]
    ahead, row = product.ahead.start, 0
    tallest = _INTEGER_ROWS if is_quantized(product.strip.data) else TILE_ROWS
    while row < num_rows:
        height, panel = tile_height(num_rows - row, tallest), 0
        if product.destination.data:
            prefetch_destination(rows_from(product.destination, row), height)
        while panel < 2:
            streams = ahead + panel * PLANES * product.ahead.stride
            if height == 6:
                _TILE_6(products, row, panel, streams)
            elif height == 5:
                _TILE_5(products, row, panel, streams)
            elif height == 4:
                _TILE_4(products, row, panel, streams)
            elif height == 3:
                _TILE_3(products, row, panel, streams)
            elif height == 2:
                _TILE_2(products, row, panel, streams)
            else:
                _TILE_1(products, row, panel, streams)
            panel += 2 if height <= WIDE_ROWS else 1
        ahead += product.depth // ROUND * product.ahead.step
        row += height
