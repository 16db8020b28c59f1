"""Integer products, for quantized weights.

Activations are rounded to int16 with a scale for each group of a row, which loses far less than the
weights already have. Processors multiply such numbers two pairs to a lane, so a step of the depth covers
two inputs: a vector of weights is [16 columns, 2], and in `int4_pairs` columns i and i + 8 share bytes.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from radixserve.kernels.cpu.compiler import CPU_FEATURES
from radixserve.kernels.cpu.elements import emit_load
from radixserve.kernels.cpu.instructions import INT8, INT16, INT32, call_external, emit_settle
from radixserve.kernels.cpu.vector import FLOATS, FLOATS_IR, LANES, WORDS_IR, shuffle
from radixserve.kernels.formats.quantize import GROUP_SIZE

GROUP_STEPS = GROUP_SIZE // 2
_PAIRS = ir.VectorType(INT16, 2 * LANES)


def emit_load_pairs(builder: Any, element: str, pointer: Any, index: int = 0) -> Any:
    """Emit the load of the vector of pairs `index` vectors past a pointer, widened to int16."""
    count = 2 * LANES if element == "int8_pairs" else LANES
    vectors = builder.bitcast(pointer, ir.VectorType(INT8, count).as_pointer())
    widened = ir.VectorType(INT16, count)
    codes = builder.sext(builder.load(builder.gep(vectors, [INT32(index)]), align=1), widened)
    if element == "int8_pairs":
        return codes
    low, high = builder.ashr(builder.shl(codes, widened(12)), widened(12)), builder.ashr(codes, widened(4))
    return shuffle(builder, low, high, range(2 * LANES))


def emit_multiply_add_pairs(builder: Any, factors: Any, pairs: Any, sums: Any) -> Any:
    """Emit sums + the dot product of each pair of int16. `factors` and the int32 sums pose as floats."""
    factors, sums = builder.bitcast(factors, _PAIRS), builder.bitcast(sums, WORDS_IR)
    if "avx512bw" in CPU_FEATURES:
        sums = _x86(builder, "llvm.x86.avx512.pmaddw.d.512", factors, pairs, sums)
    elif "avx2" in CPU_FEATURES:
        halves = zip(*(_halves(builder, vector) for vector in (factors, pairs, sums)), strict=True)
        low, high = (_x86(builder, "llvm.x86.avx2.pmadd.wd", *operands) for operands in halves)
        sums = shuffle(builder, low, high, range(LANES))
    else:
        for member in range(2):
            a, b = (shuffle(builder, both, both, range(member, 2 * LANES, 2)) for both in (factors, pairs))
            sums = builder.add(sums, builder.mul(builder.sext(a, WORDS_IR), builder.sext(b, WORDS_IR)))
    return builder.bitcast(sums, FLOATS_IR)


def _halves(builder: Any, vector: Any) -> list[Any]:
    half = vector.type.count // 2
    return [shuffle(builder, vector, vector, range(start, start + half)) for start in (0, half)]


def _x86(builder: Any, name: str, factors: Any, pairs: Any, sums: Any) -> Any:
    sums = builder.add(sums, call_external(builder, name, sums.type, factors, pairs))
    return emit_settle(builder, sums)  # LLVM would put off the additions, and spill every product


def _load_member(_: Any, pointer: Any, member: Any) -> Any:
    """The first or second of each pair of codes. A vector of floats has only the one."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        if not pointer.element.startswith("int"):
            return emit_load(builder, pointer.element, values[0])
        pairs = emit_load_pairs(builder, pointer.element, values[0])
        first, second = (shuffle(builder, pairs, pairs, range(start, 2 * LANES, 2)) for start in range(2))
        return builder.sitofp(builder.select(values[1], second, first), FLOATS_IR)

    return FLOATS(pointer, types.boolean), emit


load_member = intrinsic(_load_member)
