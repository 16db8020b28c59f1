"""Vectors of 16 lanes, which LLVM holds in one AVX-512, two AVX2 or four NEON registers.

The lane count is the same on every host, and so are data layouts and the order of every sum. Vectors
have the usual operators, and a scalar given in place of a vector fills every lane.
"""

import operator
from collections.abc import Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.typeconv import Conversion
from numba.extending import lower_cast, models, register_model

from radixserve.kernels.cpu.compiler import CPU_FEATURES
from radixserve.kernels.cpu.instructions import (
    INT16,
    INT32,
    Emit,
    call_external,
    define_operator,
    instruction,
)

LANES = 16
Vector = Any


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, lane: Any) -> None:
        self.lane = lane
        super().__init__(f"{lane}x{LANES}")

    def can_convert_from(self, context: Any, other: Any) -> Any:
        return Conversion.safe if isinstance(other, types.Float | types.Integer) else None


FLOATS, WORDS, MASK = VectorType(types.float32), VectorType(types.uint32), VectorType(types.boolean)
FLOATS_IR, WORDS_IR = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(INT32, LANES)


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.lane).get_value_type(), LANES))


def shuffle(builder: Any, first: Any, second: Any, lanes: Iterable[int]) -> Any:
    """Emit a choice of lanes from two vectors laid end to end."""
    chosen = list(lanes)
    return builder.shuffle_vector(first, second, ir.VectorType(INT32, len(chosen))(chosen))


def emit_settle(builder: Any, vector: Any) -> Any:
    """Emit empty assembly, by which x86 has to compute `vector`, so that LLVM can't put that off."""
    lanes = vector.type.count
    if "avx2" not in CPU_FEATURES:
        return vector
    if lanes == LANES and "avx512f" not in CPU_FEATURES:
        low, high = (emit_settle(builder, half) for half in halves(builder, vector))
        return shuffle(builder, low, high, range(lanes))
    return builder.asm(ir.FunctionType(vector.type, [vector.type]), "", "=v,0", [vector], side_effect=True)


def halves(builder: Any, vector: Any) -> list[Any]:
    half = vector.type.count // 2
    return [shuffle(builder, vector, vector, range(start, start + half)) for start in (0, half)]


def splat(builder: Any, scalar: Any) -> Any:
    """Emit a vector with `scalar` in every lane."""
    vector = builder.insert_element(ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, INT32(0))
    return shuffle(builder, vector, vector, [0] * LANES)


def _cast_scalar(context: Any, builder: Any, source: Any, target: VectorType, value: Any) -> Any:
    return splat(builder, context.cast(builder, value, source, target.lane))


for _scalar in (types.Float, types.Integer):
    lower_cast(_scalar, VectorType)(_cast_scalar)


def _arithmetic(on_floats: str | None, on_words: str | None) -> Emit:
    return lambda builder, a, b: getattr(builder, str(on_floats if a.type == FLOATS_IR else on_words))(a, b)


def _comparison(symbol: str) -> Emit:
    return lambda builder, a, b: builder.fcmp_ordered(symbol, a, b)


for _name, _emit in {
    "add": _arithmetic("fadd", "add"),
    "sub": _arithmetic("fsub", "sub"),
    "mul": _arithmetic("fmul", "mul"),
    "truediv": _arithmetic("fdiv", None),
    "and": _arithmetic(None, "and_"),
    "xor": _arithmetic(None, "xor"),
    "lshift": _arithmetic(None, "shl"),
    "rshift": _arithmetic(None, "lshr"),
}.items():
    for _operator in (getattr(operator, f"__{_name}__"), getattr(operator, f"__i{_name}__")):
        define_operator(_operator, VectorType, lambda vector: vector(vector, vector), _emit)
for _operator, _symbol in {operator.lt: "<", operator.gt: ">", operator.ge: ">="}.items():
    define_operator(_operator, VectorType, lambda _: MASK(FLOATS, FLOATS), _comparison(_symbol))


@instruction(FLOATS, FLOATS)
def broadcast(builder: Any, value: Any) -> Any:
    return value


@instruction(WORDS, WORDS)
def count_from(builder: Any, first: Any) -> Any:
    """The unsigned 32-bit integers first, first + 1 and so on."""
    return builder.add(first, WORDS_IR(list(range(LANES))))


@instruction(MASK, WORDS, WORDS)
def lanes_between(builder: Any, start: Any, stop: Any) -> Any:
    """True in lanes start to stop - 1. Either bound may lie outside the vector."""
    index = WORDS_IR(list(range(LANES)))
    return builder.and_(builder.icmp_signed(">=", index, start), builder.icmp_signed("<", index, stop))


def emit_multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c, with one rounding wherever the host can."""
    return call_external(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS_IR, a, b, c)


settle = instruction(FLOATS, FLOATS)(emit_settle)
multiply_add = instruction(FLOATS, FLOATS, FLOATS, FLOATS)(emit_multiply_add)


@instruction(FLOATS, FLOATS)
def square_root(builder: Any, vector: Any) -> Any:
    return call_external(builder, f"llvm.sqrt.v{LANES}f32", FLOATS_IR, vector)


@instruction(FLOATS, MASK, FLOATS, FLOATS)
def where(builder: Any, mask: Any, chosen: Any, otherwise: Any) -> Any:
    return builder.select(mask, chosen, otherwise)


def emit_larger(builder: Any, a: Any, b: Any) -> Any:
    """b where either is NaN."""
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _smaller(builder: Any, a: Any, b: Any) -> Any:
    """b where either is NaN."""
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


def _reduction(combine: Emit) -> Any:
    def reduce(builder: Any, vector: Any) -> Any:
        while vector.type.count > 1:
            vector = combine(builder, *halves(builder, vector))
        return builder.extract_element(vector, INT32(0))

    return instruction(types.float32, FLOATS)(reduce)


maximum = instruction(FLOATS, FLOATS, FLOATS)(emit_larger)
minimum = instruction(FLOATS, FLOATS, FLOATS)(_smaller)
largest_lane = _reduction(emit_larger)
smallest_lane = _reduction(_smaller)
sum_lanes = _reduction(ir.IRBuilder.fadd)


@instruction(types.int64, MASK)
def true_lanes(builder: Any, mask: Any) -> Any:
    """An integer with bit i set where lane i is true."""
    return builder.zext(builder.bitcast(mask, INT16), ir.IntType(64))


def _lane(builder: Any, vector: Any, index: Any) -> Any:
    return builder.extract_element(vector, index)


lane = instruction(types.float32, FLOATS, types.int32)(_lane)
word_lane = instruction(types.uint32, WORDS, types.int32)(_lane)


@instruction(WORDS, FLOATS)
def bits_of(builder: Any, vector: Any) -> Any:
    return builder.bitcast(vector, WORDS_IR)


@instruction(FLOATS, WORDS)
def from_bits(builder: Any, vector: Any) -> Any:
    return builder.bitcast(vector, FLOATS_IR)


@instruction(FLOATS, WORDS)
def to_floats(builder: Any, vector: Any) -> Any:
    """The values of the words as signed integers."""
    return builder.sitofp(vector, FLOATS_IR)
