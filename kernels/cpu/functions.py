"""Elementary functions."""

import math
from typing import Any

from radixserve.kernels.cpu.compiler import HAS_AVX512, inlined
from radixserve.kernels.cpu.instructions import INT16, INT32, call_external, instruction
from radixserve.kernels.cpu.vector import (
    FLOATS,
    FLOATS_IR,
    LANES,
    WORDS_IR,
    Vector,
    broadcast,
    maximum,
    minimum,
    multiply_add,
    where,
)

LOG2_E = math.log2(math.e)
_PEAK_DENSITY = 1 / math.sqrt(2 * math.pi)
ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float32's low bits


@inlined
def ceil_divide(count: int, size: int) -> int:
    return (count + size - 1) // size


@inlined
def round_up(count: int, size: int) -> int:
    return (count + size - 1) // size * size


@instruction(FLOATS, FLOATS)
def _nearest_integer(builder: Any, x: Any) -> Any:
    return call_external(builder, f"llvm.rint.v{LANES}f32", FLOATS_IR, x)


@instruction(FLOATS, FLOATS, FLOATS)
def _ldexp(builder: Any, x: Any, exponent: Any) -> Any:
    """x * 2 ** exponent, for a whole exponent and a normal result."""
    if HAS_AVX512:
        name, all_lanes, usual_rounding = "llvm.x86.avx512.mask.scalef.ps.512", INT16(-1), INT32(4)
        return call_external(builder, name, FLOATS_IR, x, exponent, x, all_lanes, usual_rounding)
    biased = builder.bitcast(builder.fadd(exponent, FLOATS_IR(ROUNDER + 127)), WORDS_IR)
    return builder.fmul(x, builder.bitcast(builder.shl(biased, WORDS_IR(23)), FLOATS_IR))


@inlined
def _exp2_by_polynomial(x: Vector, coefficients: tuple[float, ...]) -> Vector:
    whole, power = _nearest_integer(x), broadcast(coefficients[0])
    for index in range(1, len(coefficients)):
        power = multiply_add(x - whole, power, coefficients[index])
    return where(x < -64.0, 0.0, _ldexp(power, whole))


@inlined
def exp2(x: Vector) -> Vector:
    """2 ** x for x up to 127, within 3e-7. It is exactly 1 at 0, and 0 below -64, so never subnormal."""
    return _exp2_by_polynomial(x, (0.00132647234, 0.00967151833, 0.055507338, 0.24022242, 0.693146978, 1.0))


@inlined
def rough_exp2(x: Vector) -> Vector:
    """The same within 3e-6, which is enough for weights that are multiplied in 15 bits."""
    return _exp2_by_polynomial(x, (0.00958285531, 0.0559064304, 0.240240986, 0.693124193, 1.0))


@inlined
def sigmoid(x: Vector) -> Vector:
    return 1.0 / (exp2(minimum(100.0, x * -LOG2_E)) + 1.0)


@inlined
def tanh(x: Vector) -> Vector:
    return multiply_add(sigmoid(x + x), 2.0, -1.0)


@inlined
def gelu(x: Vector) -> Vector:
    """x * Phi(x). The tail of Phi is within 1e-7, by formula 26.2.17 of Abramowitz and Stegun."""
    t = 1.0 / multiply_add(maximum(x, 0.0 - x), 0.2316419, 1.0)
    series = multiply_add(t, 1.330274429, -1.821255978)
    series = multiply_add(t, series, 1.781477937)
    series = multiply_add(t, series, -0.356563782)
    series = multiply_add(t, series, 0.319381530)
    tail = exp2(x * x * (-LOG2_E / 2)) * series * (t * _PEAK_DENSITY)
    return x * where(x < 0.0, tail, 1.0 - tail)
