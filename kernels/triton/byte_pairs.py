"""Products with 8-bit keys and values, which are read as int16 words of two neighbouring elements.

Shared memory transposes nothing narrower than 16 bits, and a conversion instruction is slow and takes one
number. So the even and the odd elements get a product each, and are widened two at a time by their bits.
"""

import triton
import triton.language as tl


@triton.jit
def dot_with_keys(queries: tl.tensor, words: tl.tensor, element: tl.constexpr) -> tl.tensor:
    even, odd = queries.reshape(queries.shape[0], words.shape[1], 2).split()
    scores = tl.dot(even, _widen(tl.trans(words), 0, element, queries.dtype))
    return tl.dot(odd, _widen(tl.trans(words), 1, element, queries.dtype), scores)


@triton.jit
def add_values(sums: tl.tensor, weights: tl.tensor, words: tl.tensor, element: tl.constexpr) -> tl.tensor:
    even, odd = sums.reshape(sums.shape[0], words.shape[1], 2).split()
    even = tl.dot(weights, _widen(words, 0, element, weights.dtype), even)
    odd = tl.dot(weights, _widen(words, 1, element, weights.dtype), odd)
    return tl.join(even, odd).reshape(sums.shape)


@triton.jit
def _widen(words: tl.tensor, byte: tl.constexpr, element: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """One byte of each word, exactly. Tensor cores hold two rows in a register, so those go together."""
    mantissa: tl.constexpr = dtype.fp_mantissa_width
    rows = words.to(tl.uint16).reshape(words.shape[0] // 2, 2, words.shape[1])
    first, second = rows.permute(0, 2, 1).split()
    pairs = first.to(tl.uint32) | second.to(tl.uint32) << 16
    if element.is_fp8():
        pairs <<= 8 - 8 * byte
        bits = pairs & 0x80008000 | (pairs & 0x7F007F00) >> 11 - mantissa
        result = _as_floats(bits, dtype) * tl.full([], 2.0 ** (dtype.exponent_bias - 7), dtype)
    else:
        pairs >>= 8 * byte
        # The power of two whose last place counts one. Less the sign's 128, seven bits are the number.
        power: tl.constexpr = (dtype.exponent_bias + mantissa << mantissa) * 0x10001
        result = _as_floats(pairs & 0x7F007F | power, dtype) - _as_floats(pairs & 0x800080 | power, dtype)
    return result


@triton.jit
def _as_floats(pairs: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    halves = tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).to(dtype, bitcast=True)
    return halves.permute(0, 2, 1).reshape(2 * pairs.shape[0], pairs.shape[1])
