"""The inner loops of every matrix product, those of attention included.

The right operand comes in panels: 16 columns, stored as one vector per step of the depth. A strip is two
panels. A quantized panel starts each group of steps with a vector of float16 scales.

Each sum runs from the first step to the last in one lane, so the shape of a tile changes no result.
"""

from collections.abc import Callable
from typing import NamedTuple

from radixserve.kernels.cpu.compiler import CPU_FEATURES, compiled, inlined
from radixserve.kernels.cpu.elements import is_quantized, load, skip, store, vector_bytes
from radixserve.kernels.cpu.memory import Bytes, Floats, Pointer, cast, on_stack, prefetch
from radixserve.kernels.cpu.vector import LANES, multiply_add
from radixserve.kernels.quantize import GROUP_SIZE

STRIP = 2 * LANES
TILE_ROWS = 6
SCALE_BYTES = 2 * LANES
# How many vectors of sums the registers hold, next to the operands.
_ACCUMULATORS = 12 if "avx512f" in CPU_FEATURES else 6


class Product(NamedTuple):
    """sums += x @ strip. Strides count floats, but the panels' counts vectors."""

    x: Floats
    x_stride: int
    strip: Pointer
    panel_stride: int
    depth: int
    sums: Floats
    sums_stride: int


def _tile(height: int, width: int) -> Callable[[Product, int, Bytes, int], None]:
    """Multiply `height` rows by `width` panels, with all the sums in registers."""
    size = height * width * LANES

    def multiply(product: Product, panel: int, ahead: Bytes, ahead_step: int) -> None:
        x, x_stride, strip, panel_stride, depth, sums, sums_stride = product
        weights = skip(strip, panel * panel_stride)
        tile = on_stack(size)
        start = 0
        while start < depth:
            stop = depth
            scales = weights
            if is_quantized(weights):
                stop = min(start + GROUP_SIZE, depth)
                weights = skip(weights, SCALE_BYTES // vector_bytes(weights))
            for index in range(height * width):
                store(tile + index * LANES, 0.0)
            for step in range(start, stop):
                prefetch(ahead)
                ahead += ahead_step
                for column in range(width):
                    vector = load(skip(weights, column * panel_stride))
                    for row in range(height):
                        partial = tile + (row * width + column) * LANES
                        store(partial, multiply_add(x[row * x_stride + step], vector, load(partial)))
                weights = skip(weights, 1)
            for column in range(width):
                for row in range(height):
                    total = sums + row * sums_stride + (panel + column) * LANES
                    vector = load(tile + (row * width + column) * LANES)
                    if is_quantized(weights):
                        scale = load(cast(skip(scales, column * panel_stride), "float16"))
                        store(total, multiply_add(vector, scale, load(total)))
                    else:
                        store(total, vector + load(total))
            start = stop

    multiply.__qualname__ = f"tile_{height}x{width}"  # cached machine code is linked by name
    return compiled(multiply)


def _width(height: int) -> int:
    return 2 if 2 * height <= _ACCUMULATORS else 1


_TILE_1, _TILE_2, _TILE_3, _TILE_4, _TILE_5, _TILE_6 = (
    _tile(height, _width(height)) for height in range(1, TILE_ROWS + 1)
)


@inlined
def tile_height(rows_left: int) -> int:
    """Split rows evenly into tiles: a short tile can't keep the multipliers busy."""
    if rows_left <= TILE_ROWS:
        return rows_left
    return min(TILE_ROWS, (rows_left + 1) // 2)


@compiled
def multiply_strip(product: Product, height: int, ahead: Bytes, ahead_step: int) -> None:
    """Multiply up to TILE_ROWS rows, and prefetch `2 * depth * ahead_step` bytes from `ahead` meanwhile."""
    width = 2 if 2 * height <= _ACCUMULATORS else 1
    panel = 0
    while panel < 2:
        if height == 6:
            _TILE_6(product, panel, ahead, ahead_step * width)
        elif height == 5:
            _TILE_5(product, panel, ahead, ahead_step * width)
        elif height == 4:
            _TILE_4(product, panel, ahead, ahead_step * width)
        elif height == 3:
            _TILE_3(product, panel, ahead, ahead_step * width)
        elif height == 2:
            _TILE_2(product, panel, ahead, ahead_step * width)
        else:
            _TILE_1(product, panel, ahead, ahead_step * width)
        ahead += product.depth * ahead_step
        panel += width
