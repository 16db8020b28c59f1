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


def _row_reduction(combine: Emit) -> Any:
    """Lane i combines the numbers of row i, in the same order as every other row's."""

    def reduce(builder: Any, square: Any) -> Any:
        rows, evens, odds = _load_square(builder, square), range(0, 2 * LANES, 2), range(1, 2 * LANES, 2)
        while len(rows) > 1:
            pairs = zip(rows[::2], rows[1::2], strict=True)
            rows = [
                combine(builder, shuffle(builder, *two, evens), shuffle(builder, *two, odds)) for two in pairs
            ]
        return rows[0]

    return instruction(FLOATS, None)(reduce)


def _add_words(builder: Any, a: Any, b: Any) -> Any:
    return builder.bitcast(builder.add(builder.bitcast(a, WORDS_IR), builder.bitcast(b, WORDS_IR)), FLOATS_IR)


row_sums, row_maxima = _row_reduction(ir.IRBuilder.fadd), _row_reduction(emit_larger)
row_word_sums = _row_reduction(_add_words)  # of int32 that pose as floats
