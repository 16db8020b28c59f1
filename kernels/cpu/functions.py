"""Elementary functions."""

import math

from radixserve.kernels.cpu.compiler import inlined
from radixserve.kernels.cpu.vector import Vector, bits_of, from_bits, maximum, minimum, multiply_add, where

LOG2_E = math.log2(math.e)
_PEAK_DENSITY = 1 / math.sqrt(2 * math.pi)
ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float32's low bits


@inlined
def ceil_divide(count: int, size: int) -> int:
    return (count + size - 1) // size


@inlined
def round_up(count: int, size: int) -> int:
    return (count + size - 1) // size * size


@inlined
def exp2(x: Vector) -> Vector:
    """2 ** x for x up to 127, within 3e-7. It is exactly 1 at 0, and 0 below -64, so never subnormal."""
    shifted = x + ROUNDER
    fraction = x - (shifted - ROUNDER)
    power = multiply_add(fraction, 0.00132647234, 0.00967151833)
    power = multiply_add(fraction, power, 0.055507338)
    power = multiply_add(fraction, power, 0.24022242)
    power = multiply_add(fraction, power, 0.693146978)
    power = multiply_add(fraction, power, 1.0)
    return where(x < -64.0, 0.0, from_bits(bits_of(power) + (bits_of(shifted) << 23)))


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
