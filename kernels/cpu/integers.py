"""Products of int16 and of int8, whose sums are exact.

Processors multiply such numbers two pairs to a lane, so a step of the depth covers two inputs: a vector of
weights is [16 columns, 2], and in `int4_pairs` columns i and i + 8 share bytes. In `uint8x4`, a step
covers four inputs.
"""

from collections.abc import Sequence
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic

from radixserve.kernels.cpu import float12
from radixserve.kernels.cpu.compiler import CPU_FEATURES
from radixserve.kernels.cpu.elements import VECTOR_BYTES, emit_load
from radixserve.kernels.cpu.instructions import INT8, INT16, INT32, call_external, instruction
from radixserve.kernels.cpu.memory import PointerType, emit_move
from radixserve.kernels.cpu.vector import FLOATS, FLOATS_IR, LANES, WORDS_IR, emit_settle, halves, shuffle
from radixserve.kernels.formats.quantize import GROUP_SIZE

GROUP_STEPS = GROUP_SIZE // 2
PAIRS_IR = ir.VectorType(INT16, 2 * LANES)

binding.initialize_native_asmparser()


def emit_load_pairs(builder: Any, element: str, pointer: Any, index: int = 0) -> Any:
    """Emit the load of the vector of pairs `index` vectors past a pointer, widened to 16 bits."""
    if element in ("int16x2", "bfloat16x2", "uint8x4"):
        return builder.load(
            builder.gep(builder.bitcast(pointer, PAIRS_IR.as_pointer()), [INT32(index)]), align=1
        )
    if element == "float12_pairs":
        return float12.emit_widen(builder, emit_move(builder, pointer, (index, VECTOR_BYTES[element])))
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
    factors, sums = builder.bitcast(factors, PAIRS_IR), builder.bitcast(sums, WORDS_IR)
    if "avx512vnni" in CPU_FEATURES:  # in assembly, as LLVM would split it in two for some processors
        signature = ir.FunctionType(WORDS_IR, [WORDS_IR, PAIRS_IR, PAIRS_IR])
        sums = builder.asm(signature, "vpdpwssd $3, $2, $0", "=v,0,v,v", [sums, factors, pairs], True)
    elif "avx512bw" in CPU_FEATURES:
        sums = _x86(builder, "llvm.x86.avx512.pmaddw.d.512", factors, pairs, sums)
    elif "avx2" in CPU_FEATURES:
        operands = zip(*(halves(builder, vector) for vector in (factors, pairs, sums)), strict=True)
        low, high = (_x86(builder, "llvm.x86.avx2.pmadd.wd", *each) for each in operands)
        sums = shuffle(builder, low, high, range(LANES))
    else:
        for member in range(2):
            a, b = (shuffle(builder, both, both, range(member, 2 * LANES, 2)) for both in (factors, pairs))
            sums = builder.add(sums, builder.mul(builder.sext(a, WORDS_IR), builder.sext(b, WORDS_IR)))
    return builder.bitcast(sums, FLOATS_IR)


def emit_multiply_add_quads(builder: Any, factors: Any, quads: Any, sums: Any) -> Any:
    """As for pairs, with four int8 in each lane of `factors` and four uint8 in each of `quads`."""
    factors = builder.bitcast(factors, PAIRS_IR)
    if "avx512vnni" in CPU_FEATURES:
        signature = ir.FunctionType(FLOATS_IR, [FLOATS_IR, PAIRS_IR, PAIRS_IR])
        return builder.asm(signature, "vpdpbusd $3, $2, $0", "=v,0,v,v", [sums, quads, factors], True)
    byte = PAIRS_IR(8)
    for own, other in ((factors, quads), (builder.shl(factors, byte), builder.shl(quads, byte))):
        sums = emit_multiply_add_pairs(builder, builder.ashr(own, byte), builder.lshr(other, byte), sums)
    return sums


def emit_multiply_high(builder: Any, a: Any, b: Any) -> Any:
    """Emit a * b / 2 ** 15 for vectors of int16, rounded."""
    if "avx512bw" in CPU_FEATURES:
        return call_external(builder, "llvm.x86.avx512.pmul.hr.sw.512", PAIRS_IR, a, b)
    if "avx2" in CPU_FEATURES:
        operands = zip(halves(builder, a), halves(builder, b), strict=True)
        low, high = (call_external(builder, "llvm.x86.avx2.pmul.hr.sw", x.type, x, y) for x, y in operands)
        return shuffle(builder, low, high, range(2 * LANES))
    wide = ir.VectorType(INT32, 2 * LANES)
    product = builder.mul(builder.sext(a, wide), builder.sext(b, wide))
    return builder.trunc(builder.ashr(builder.add(product, wide(2**14)), wide(15)), PAIRS_IR)


def emit_look_up(builder: Any, table: Sequence[int], indices: Any) -> Any:
    """Emit the int8 of a table of 16 that the high byte of each int16 names."""
    is_x86 = "avx2" in CPU_FEATURES
    name, width = ("llvm.x86.avx2.pshuf.b", 32) if is_x86 else ("llvm.aarch64.neon.tbl1.v16i8", 16)
    entries = ir.VectorType(INT8, width)(list(table) * (width // len(table)))
    whole = builder.bitcast(indices, ir.VectorType(INT8, 4 * LANES))
    runs = (shuffle(builder, whole, whole, range(at, at + width)) for at in range(0, 4 * LANES, width))
    found = [call_external(builder, name, entries.type, entries, run) for run in runs]
    while len(found) > 1:
        pairs = zip(found[::2], found[1::2], strict=True)
        found = [shuffle(builder, a, b, range(2 * a.type.count)) for a, b in pairs]
    return builder.ashr(builder.bitcast(found[0], PAIRS_IR), PAIRS_IR(8))


def _x86(builder: Any, name: str, factors: Any, pairs: Any, sums: Any) -> Any:
    sums = builder.add(sums, call_external(builder, name, sums.type, factors, pairs))
    return emit_settle(builder, sums)  # LLVM would put off the additions, and spill every product


def _load_member(_: Any, pointer: Any, member: Any) -> Any:
    """The first or second of each pair. A vector of floats has only the one."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        if pointer.element in ("float32", "float16", "bfloat16_pairs"):
            return emit_load(builder, pointer.element, values[0])
        pairs = emit_load_pairs(builder, pointer.element, values[0])
        first, second = (shuffle(builder, pairs, pairs, range(start, 2 * LANES, 2)) for start in range(2))
        member = builder.select(values[1], second, first)
        if pointer.element == "bfloat16x2":
            return builder.bitcast(builder.shl(builder.zext(member, WORDS_IR), WORDS_IR(16)), FLOATS_IR)
        return builder.sitofp(member, FLOATS_IR)

    return FLOATS(pointer, types.boolean), emit


load_member = intrinsic(_load_member)


def emit_load_interleaved(builder: Any, first: Any, second: Any) -> Any:
    """Emit the pairs that two vectors of int16 make."""
    vectors = ir.VectorType(INT16, LANES).as_pointer()
    low, high = (builder.load(builder.bitcast(each, vectors), align=1) for each in (first, second))
    return shuffle(builder, low, high, (lane // 2 + lane % 2 * LANES for lane in range(2 * LANES)))


@instruction(FLOATS, PointerType("int16"), PointerType("int16"))
def load_interleaved(builder: Any, first: Any, second: Any) -> Any:
    """Those pairs, posing as floats."""
    return builder.bitcast(emit_load_interleaved(builder, first, second), FLOATS_IR)
