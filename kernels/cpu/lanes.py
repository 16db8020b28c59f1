"""Operations across the lanes of 16 vectors at once, which cost far less than on one vector at a time."""

from typing import Any

from llvmlite import ir
from numba import types

from radixserve.kernels.cpu.elements import emit_load
from radixserve.kernels.cpu.instructions import INT32, Emit, instruction
from radixserve.kernels.cpu.vector import FLOATS, FLOATS_IR, LANES, WORDS_IR, emit_larger, shuffle

SQUARE = LANES * LANES  # the floats that each of these takes


def _load_square(builder: Any, square: Any) -> list[Any]:
    return [emit_load(builder, "float32", square, row) for row in range(LANES)]


@instruction(types.void, None)
def transpose(builder: Any, square: Any) -> None:
    rows, half = _load_square(builder, square), LANES // 2
    zips = [[start + lane // 2 + lane % 2 * LANES for lane in range(LANES)] for start in (0, half)]
    for _ in range(half.bit_length()):
        rows = [shuffle(builder, rows[row], rows[row + half], lanes) for row in range(half) for lanes in zips]
    vectors = builder.bitcast(square, FLOATS_IR.as_pointer())
    for index, row in enumerate(rows):
        builder.store(row, builder.gep(vectors, [INT32(index)]), align=1)


def _every_other(builder: Any, two: tuple[Any, Any], size: int, first: int) -> Any:
    """Of every four runs of `size` lanes, two from each vector. That is one cheap shuffle on x86."""
    starts = range(0, LANES, 4 * size)
    runs = (start + side + (first + run) * size for start in starts for side in (0, LANES) for run in (0, 2))
    return shuffle(builder, *two, (run + lane for run in runs for lane in range(size)))


def _row_reduction(combine: Emit) -> Any:
    """Lane i combines the numbers of row i, neighbours first, in the same order as every other row's."""

    def reduce(builder: Any, square: Any) -> Any:
        rows = _load_square(builder, square)
        for size in (1, 1, 4, 4):
            rows = [
                combine(builder, _every_other(builder, two, size, 0), _every_other(builder, two, size, 1))
                for two in zip(rows[::2], rows[1::2], strict=True)
            ]
        return rows[0]

    return instruction(FLOATS, None)(reduce)


def _add_words(builder: Any, a: Any, b: Any) -> Any:
    return builder.bitcast(builder.add(builder.bitcast(a, WORDS_IR), builder.bitcast(b, WORDS_IR)), FLOATS_IR)


row_sums, row_maxima = _row_reduction(ir.IRBuilder.fadd), _row_reduction(emit_larger)
row_word_sums = _row_reduction(_add_words)  # of int32 that pose as floats
