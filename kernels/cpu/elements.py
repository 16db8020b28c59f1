"""Move vectors of float32 to and from memory, converting by the element that the pointer names.

In `bfloat16_pairs`, lanes i and i + 8 share a 32-bit word, so that one instruction widens each half.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from radixserve.kernels.cpu.compiler import inlined
from radixserve.kernels.cpu.instructions import INT8, INT16, INT32, call_external
from radixserve.kernels.cpu.memory import Floats, on_stack
from radixserve.kernels.cpu.vector import FLOATS, FLOATS_IR, LANES, WORDS_IR, Vector, shuffle

_HALF = LANES // 2
_HALF_WORDS = ir.VectorType(INT32, _HALF)
_FLOAT16_MAX = 65504.0

_IN_MEMORY = {
    "float32": FLOATS_IR,
    "float16": ir.VectorType(ir.HalfType(), LANES),
    "bfloat16": ir.VectorType(INT16, LANES),
    "bfloat16_pairs": _HALF_WORDS,
    "int8": ir.VectorType(INT8, LANES),
    "uint8": ir.VectorType(INT8, LANES),
    "int16": ir.VectorType(INT16, LANES),
}
VECTOR_BYTES = {
    "float32": 64,
    "float16": 32,
    "bfloat16": 32,
    "bfloat16_pairs": 32,
    "bfloat16x2": 64,
    "int16x2": 64,
    "int16": 32,
    "float12_pairs": 48,
    "int8": 16,
    "int8_pairs": 32,
    "int4_pairs": 16,
    "uint8x4": 64,
}


def _widen(builder: Any, element: str, stored: Any) -> Any:
    match element:
        case "float16":
            return builder.fpext(stored, FLOATS_IR)
        case "bfloat16":
            return builder.bitcast(builder.shl(builder.zext(stored, WORDS_IR), WORDS_IR(16)), FLOATS_IR)
        case "bfloat16_pairs":
            low, high = builder.shl(stored, _HALF_WORDS(16)), builder.and_(stored, _HALF_WORDS(-(2**16)))
            return builder.bitcast(shuffle(builder, low, high, range(LANES)), FLOATS_IR)
        case "int8" | "int16":
            return builder.sitofp(stored, FLOATS_IR)
        case "uint8":
            return builder.uitofp(stored, FLOATS_IR)
    return stored


def _narrow(builder: Any, element: str, vector: Any) -> Any:
    """Round to nearest, ties to even. float16 saturates, and integers must be in range."""
    match element:
        case "float16":
            for symbol, limit in ((">", FLOATS_IR(_FLOAT16_MAX)), ("<", FLOATS_IR(-_FLOAT16_MAX))):
                vector = builder.select(builder.fcmp_ordered(symbol, vector, limit), limit, vector)
            return builder.fptrunc(vector, _IN_MEMORY[element])
        case "bfloat16":
            bits = builder.bitcast(vector, WORDS_IR)
            odd = builder.and_(builder.lshr(bits, WORDS_IR(16)), WORDS_IR(1))
            rounded = builder.add(builder.add(bits, odd), WORDS_IR(0x7FFF))
            return builder.trunc(builder.lshr(rounded, WORDS_IR(16)), _IN_MEMORY[element])
        case "int8" | "int16":
            rounded = call_external(builder, f"llvm.rint.v{LANES}f32", FLOATS_IR, vector)
            return builder.fptosi(rounded, _IN_MEMORY[element])
    return vector


def _as_vectors(builder: Any, pointer: Any, element: str) -> Any:
    return builder.bitcast(pointer, _IN_MEMORY[element].as_pointer())


def emit_load(builder: Any, element: str, pointer: Any, index: int = 0) -> Any:
    """Emit the load of the vector `index` vectors past a pointer."""
    address = builder.gep(_as_vectors(builder, pointer, element), [INT32(index)])
    return _widen(builder, element, builder.load(address, align=1))


def _load(_: Any, pointer: Any) -> Any:
    return FLOATS(pointer), lambda context, builder, _, values: emit_load(builder, pointer.element, *values)


def _store(_: Any, pointer: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        stored = _narrow(builder, pointer.element, values[1])
        builder.store(stored, _as_vectors(builder, values[0], pointer.element), align=1)

    return types.void(pointer, FLOATS), emit


def _constant(kind: Any, answer: Callable[[str], int]) -> Any:
    """A fact about a pointer's element, so a branch on it costs nothing."""

    def define(_: Any, pointer: Any) -> Any:
        return kind(pointer), lambda context, *_: context.get_constant(kind, answer(pointer.element))

    return intrinsic(define)


load, store = intrinsic(_load), intrinsic(_store)
vector_bytes = _constant(types.int64, lambda element: VECTOR_BYTES[element])
is_quantized = _constant(types.boolean, lambda element: element.startswith("int"))
is_int16 = _constant(types.boolean, lambda element: element == "int16")
is_quads = _constant(types.boolean, lambda element: element == "uint8x4")


@inlined
def load_first(source: Floats, count: int, fill: float) -> Vector:
    """Load at most `count` lanes, and put `fill` in the others."""
    if count >= LANES:
        return load(source)
    padded = on_stack(LANES)
    store(padded, fill)
    for index in range(count):
        padded[index] = source[index]
    return load(padded)


@inlined
def store_first(target: Floats, count: int, vector: Vector) -> None:
    """Store at most `count` lanes."""
    if count >= LANES:
        store(target, vector)
        return
    padded = on_stack(LANES)
    store(padded, vector)
    for index in range(count):
        target[index] = padded[index]
