"""Winograd's inner product, which trades a multiplication for two additions.

For inputs a and b, xa * wa + xb * wb = (xa + wb) * (xb + wa) - xa * xb - wa * wb. The last two terms belong
to a row and to a column, so many products share them. In integers the result is exactly the plain one.

Of every `RUN` steps, the first two are taken so and the rest plainly, which keeps adders and multipliers both
busy. Their additions must fit an int16, so those inputs of a row leave `HEADROOM` for the weights. It is left
on every processor, so that all give the same bits.
"""

from typing import Any

from llvmlite import ir
from torch import Tensor

from radixserve.kernels.cpu.compiler import CPU_NAME, HAS_AVX512, inlined
from radixserve.kernels.cpu.elements import emit_load
from radixserve.kernels.cpu.instructions import instruction
from radixserve.kernels.cpu.integers import PAIRS_IR, emit_multiply_add_pairs
from radixserve.kernels.cpu.memory import Floats
from radixserve.kernels.cpu.vector import FLOATS, FLOATS_IR, LANES, MASK, shuffle

RUN = 4
_ADDED = 4  # inputs of a run, of which a step has two
HEADROOM = 14336  # weights and activations lose the least accuracy between them
# Zen 5 has four vector pipes that add and two that multiply. Intel's cores do both on the same two.
IS_FASTER = CPU_NAME == "znver5" and HAS_AVX512
FEWEST_ROWS = 14  # fewer wait for memory


@inlined
def applies(input_scales: Floats, num_rows: int) -> bool:
    """Only an equalized matrix has the headroom."""
    return IS_FASTER and bool(input_scales) and num_rows >= FEWEST_ROWS


def largest_added(spans: Tensor) -> Tensor:
    """Of the inputs in the first two steps of any run, as a column. Takes [rows, spans, inputs]."""
    runs: Tensor = spans.abs().amax(1).unflatten(1, (-1, 2 * RUN))
    return runs[:, :, :_ADDED].amax((1, 2))[:, None]


@instruction(MASK)
def added_lanes(_: Any) -> Any:
    """Those inputs, in a vector of floats."""
    return ir.VectorType(ir.IntType(1), LANES)([lane % (2 * RUN) < _ADDED for lane in range(LANES)])


@instruction(FLOATS, None)
def row_products(builder: Any, pairs: Any) -> Any:
    """The xa * xb of 32 steps of a row, as int32 that pose as floats, and zeros."""
    low, high = (emit_load(builder, "float32", pairs, index) for index in range(2))
    steps = [shuffle(builder, low, high, range(step, 2 * LANES, RUN)) for step in range(2)]
    first, second = (shuffle(builder, each, each.type(0.0), range(LANES)) for each in steps)
    return emit_multiply_add_pairs(builder, first, builder.bitcast(second, PAIRS_IR), FLOATS_IR(0.0))
