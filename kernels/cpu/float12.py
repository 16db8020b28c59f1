"""Hold int16 weights of 8 significant bits, as a bfloat16 checkpoint's are, in 12 bits and with no loss.

A number is a byte times a signed power of two, which a nibble names: the exponent, plus 8 if it is negative.
A vector of 32 has its bytes, and then 8 words of nibbles. Lane i's is nibble i // 8 of word i % 8.
"""

import functools
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import types
from torch import Tensor

from radixserve.kernels.cpu.compiler import CPU_FEATURES, kernel
from radixserve.kernels.cpu.elements import VECTOR_BYTES
from radixserve.kernels.cpu.instructions import INT8, INT16, call_external, instruction
from radixserve.kernels.cpu.memory import Bytes, Pointer, emit_move, to_bytes
from radixserve.kernels.cpu.vector import LANES, shuffle
from radixserve.kernels.interface import Precision

_COUNT, _NUM_WORDS = 2 * LANES, LANES // 2
_WIDE_BYTES, _NARROW_BYTES = VECTOR_BYTES["int16x2"], VECTOR_BYTES["float12_pairs"]
_NUMBERS, _BYTES = ir.VectorType(INT16, _COUNT), ir.VectorType(INT8, _COUNT)
_WORDS = ir.VectorType(INT16, _NUM_WORDS)
_NIBBLE_SHIFTS = _NUMBERS([lane // _NUM_WORDS * 4 for lane in range(_COUNT)])
# A fifth bit, which is the next nibble's, makes no difference.
_POWERS = _NUMBERS([(-1 if index & 8 else 1) << (index & 7) for index in range(_COUNT)])


def applies(dtype: torch.dtype, precision: Precision) -> bool:
    """With AVX-512, a vector widens in four instructions."""
    return dtype == torch.bfloat16 and precision.startswith("int") and "avx512bw" in CPU_FEATURES


def _place(builder: Any, pointer: Any, offset: int, vector: Any) -> Any:
    return builder.bitcast(emit_move(builder, pointer, (offset, 1)), vector.as_pointer())


def emit_widen(builder: Any, pointer: Any) -> Any:
    """Emit the load of a vector as int16."""
    significands = builder.zext(builder.load(_place(builder, pointer, 0, _BYTES), align=1), _NUMBERS)
    words = builder.load(_place(builder, pointer, _COUNT, _WORDS), align=1)
    repeated = shuffle(builder, words, words, (lane % _NUM_WORDS for lane in range(_COUNT)))
    nibbles = builder.lshr(repeated, _NIBBLE_SHIFTS)
    powers = call_external(builder, "llvm.x86.avx512.permvar.hi.512", _NUMBERS, _POWERS, nibbles)
    return builder.mul(significands, powers)


@instruction(types.void, None, None)
def _narrow_vector(builder: Any, source: Any, target: Any) -> None:
    numbers = builder.load(_place(builder, source, 0, _NUMBERS), align=1)
    is_negative = builder.icmp_signed("<", numbers, _NUMBERS(0))
    sizes = builder.select(is_negative, builder.sub(_NUMBERS(0), numbers), numbers)
    exponents = _NUMBERS(0)
    for exponent in range(1, 8):
        is_larger = builder.icmp_unsigned(">=", sizes, _NUMBERS(128 << exponent))
        exponents = builder.select(is_larger, _NUMBERS(exponent), exponents)
    nibbles = builder.or_(exponents, builder.select(is_negative, _NUMBERS(8), _NUMBERS(0)))
    placed, starts = builder.shl(nibbles, _NIBBLE_SHIFTS), range(0, _COUNT, _NUM_WORDS)
    parts = (shuffle(builder, placed, placed, range(start, start + _NUM_WORDS)) for start in starts)
    significands = builder.trunc(builder.lshr(sizes, exponents), _BYTES)
    builder.store(significands, _place(builder, target, 0, _BYTES), align=1)
    builder.store(functools.reduce(builder.or_, parts), _place(builder, target, _COUNT, _WORDS), align=1)


class Narrowing(NamedTuple):
    source: Bytes
    target: Bytes


@kernel(Narrowing)
def _narrow_vectors(jobs: Pointer, count: int, _: int) -> None:
    source, target = jobs[0]
    for index in range(count):
        _narrow_vector(source + index * _WIDE_BYTES, target + index * _NARROW_BYTES)


def narrow(vectors: Tensor) -> Tensor:
    """Contiguous int16 [..., 32] as bytes [..., 48]. Several threads may call it at once."""
    result = torch.empty(*vectors.shape[:-1], _NARROW_BYTES, dtype=torch.uint8)
    job = Narrowing(vectors.data_ptr(), result.data_ptr())
    _narrow_vectors.for_python()(to_bytes(job), vectors.numel() // _COUNT, 0)
    return result
