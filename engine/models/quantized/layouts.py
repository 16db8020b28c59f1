"""How each kind of quantized folder stores a matrix. Each maps onto `CodeFormat` with its values intact."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from radixserve.engine.types.errors import StartupError
from radixserve.kernels.formats.codes import CodeFormat, Codes, Factor, Levels, centred, split_bytes
from radixserve.kernels.formats.rows import Quantized

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # the place in a word of each of its eight outputs
_MXFP4_GROUP = 32

Shape = tuple[int | None, ...]  # None stands for any size
ReadRows = Callable[[Tensor], Tensor]


class Stored(Protocol):
    """A checkpoint's tensors as they lie in its files."""

    def __contains__(self, name: str) -> bool: ...

    def __call__(self, name: str, shape: Shape | None, *dtypes: torch.dtype) -> Tensor:
        """Checked to have that shape, if there is one, and one of those types."""


@dataclass(frozen=True)
class QuantizedFolder:
    config: Mapping[str, Any]  # the `quantization_config`

    @staticmethod
    def is_mark(stored_name: str) -> bool:
        """Whether only a quantized matrix has such a tensor."""
        return stored_name.endswith(("weight_scale", "weight_scale_inv", "qweight"))

    def holds(self, stored: Container[str], name: str) -> bool:
        """Whether the matrix of this name is quantized. Those on an ignore list are plain floats."""
        marks = (
            f"{name}_scale",
            f"{name}_scale_inv",
            f"{name}_scales",
            f"{name.removesuffix('weight')}qweight",
        )
        return any(mark in stored for mark in marks)

    def read(self, stored: Stored, name: str, shape: tuple[int, ...], transposed: bool) -> Quantized:
        """`shape` ends in the outputs and the inputs, though a `transposed` matrix has them the other way."""
        module = name.removesuffix("weight")
        if f"{name}_scales" in stored:
            return _read_mxfp4(stored, name, shape)
        if f"{module}qweight" in stored:
            read = _read_awq if self.config["quant_method"] == "awq" else self._read_gptq
            return read(stored, module, *shape)
        if f"{name}_packed" in stored:
            return _read_packed(stored, name, *shape)
        return self._read_bytes(stored, name, shape, transposed)

    def _read_gptq(self, stored: Stored, module: str, outputs: int, inputs: int) -> Quantized:
        words = stored(f"{module}qweight", (None, outputs), torch.int32)
        bits = _count_bits(f"{module}qweight", len(words), inputs)
        scales = stored(f"{module}scales", (None, outputs), *_FLOATS)
        zeros = stored(f"{module}qzeros", (len(scales), outputs * bits // 32), torch.int32)
        if "gptq_v2" in (self.config.get("checkpoint_format"), self.config.get("format")):
            zeros = _split_words(zeros, bits)
        elif bits == 3:  # version 1 stores them less one
            zeros = (_split_words(zeros, bits) + 1) % 8
        else:  # which was taken from whole words, so a zero borrows from its neighbour
            zeros = _split_words(zeros + sum(1 << start for start in range(0, 32, bits)), bits)
        groups = _read_groups(stored, f"{module}g_idx", inputs)
        return _integers(
            module, lambda rows: _split_words(words[:, rows].T, bits), bits, inputs, scales.T, zeros.T, groups
        )

    def _read_bytes(self, stored: Stored, name: str, shape: tuple[int, ...], transposed: bool) -> Quantized:
        """FP8 or int8, with a scale for the whole matrix, or for each output, group or block."""
        *stack, outputs, inputs = shape
        values = stored(
            name, (*stack, inputs, outputs) if transposed else shape, torch.float8_e4m3fn, torch.int8
        )
        scale_name = f"{name}_scale" if f"{name}_scale" in stored else f"{name}_scale_inv"
        scales, block = stored(scale_name, None, *_FLOATS), self._block()
        if scales.dim() < len(shape):
            scales = (
                scales.reshape(*stack, -1, 1)
                if scales.numel() > 1
                else scales.reshape(()).expand(*stack, 1, 1)
            )
        elif transposed:
            scales, block = scales.mT, block[::-1]
        grid = scales.shape[-2:]
        if grid != (-(-outputs // block[0]), -(-inputs // block[1])):
            if scales.shape[:-2] != tuple(stack) or grid[0] not in (1, outputs) or inputs % grid[1]:
                raise StartupError(
                    f"{scale_name} has shape {tuple(scales.shape)}, which fits no part of {shape}"
                )
            block = outputs // grid[0], inputs // grid[1]
        codes = (values.mT if transposed else values).view(torch.uint8).reshape(-1, outputs, inputs)
        by_band = scales.reshape(-1, *grid)
        levels: Levels = "signed" if values.dtype == torch.int8 else "e4m3"
        factors = [
            (lambda rows: by_band[rows // outputs, rows % outputs // block[0]], scales.dtype, block[1])
        ]
        if f"{name}_zero_point" in stored:
            zeros = stored(f"{name}_zero_point", None, values.dtype).reshape(by_band.shape).view(torch.int8)
            if zeros.any():
                factors += [
                    (lambda rows: zeros[rows // outputs, rows % outputs // block[0]], torch.int8, block[1])
                ]
        offset = (0, 1) if len(factors) > 1 else ()
        return _matrix(
            shape, 8, levels, lambda rows: codes[rows // outputs, rows % outputs], factors, offset=offset
        )

    def _block(self) -> Sequence[int]:
        groups = (self.config.get("config_groups") or {}).values()
        blocks = [(each.get("weights") or {}).get("block_structure") for each in groups]
        match next(filter(None, [self.config.get("weight_block_size"), *blocks]), [128, 128]):
            case [int(height), int(width)] if height > 0 and width > 0:
                return height, width
            case other:
                raise StartupError(f"unsupported model: its weight_block_size is {other!r}")


def _read_awq(stored: Stored, module: str, outputs: int, inputs: int) -> Quantized:
    words = stored(f"{module}qweight", (inputs, outputs // 8), torch.int32)
    scales = stored(f"{module}scales", (None, outputs), *_FLOATS)
    zeros = stored(f"{module}qzeros", (len(scales), outputs // 8), torch.int32)

    def nibbles(packed: Tensor, rows: Tensor) -> Tensor:
        return (packed[:, rows // 8] >> 4 * torch.tensor(_AWQ_NIBBLES).int()[rows % 8] & 15).byte().T

    return _integers(
        module, lambda rows: nibbles(words, rows), 4, inputs, scales.T, nibbles(zeros, torch.arange(outputs))
    )


def _read_packed(stored: Stored, name: str, outputs: int, inputs: int) -> Quantized:
    """Of compressed-tensors: integers in words, or four-bit floats in bytes."""
    packed = stored(f"{name}_packed", (outputs, None), torch.int32, torch.uint8)
    if f"{name}_shape" in stored:
        stored(f"{name}_shape", (2,), torch.int64, torch.int32)
    if packed.dtype == torch.uint8:
        return _read_fp4(stored, name, outputs, inputs)
    bits = _count_bits(f"{name}_packed", packed.shape[1], inputs)
    scales = stored(f"{name}_scale", (outputs, None), *_FLOATS)
    zeros = torch.full(scales.shape, 1 << bits - 1, dtype=torch.uint8)
    if f"{name}_zero_point" in stored:
        words = stored(f"{name}_zero_point", (-(-outputs * bits // 32), scales.shape[1]), torch.int32)
        zeros = _split_words(words.T, bits)[:, :outputs].T
    groups = _read_groups(stored, f"{name}_g_idx", inputs)
    return _integers(
        name, lambda rows: _split_words(packed[rows], bits)[:, :inputs], bits, inputs, scales, zeros, groups
    )


def _read_fp4(stored: Stored, name: str, outputs: int, inputs: int) -> Quantized:
    packed = stored(f"{name}_packed", (outputs, inputs // 2), torch.uint8)
    if f"{name}_global_scale" not in stored:
        return _mxfp4(
            (outputs, inputs), packed, stored(f"{name}_scale", (outputs, inputs // _MXFP4_GROUP), torch.uint8)
        )
    scales = stored(f"{name}_scale", (outputs, inputs // 16), torch.float8_e4m3fn).view(torch.uint8)
    overall = 0.5 / stored(f"{name}_global_scale", (1,), torch.float32)
    factors = [
        (lambda rows: scales[rows].view(torch.float8_e4m3fn).half(), torch.float16, 16),
        (lambda rows: overall.expand(len(rows), 1), torch.float32, inputs),
    ]
    return _matrix(
        (outputs, inputs), 4, "e2m1", lambda rows: split_bytes(packed[rows], 4), factors, scale=(0, 1)
    )


def _read_mxfp4(stored: Stored, name: str, shape: tuple[int, ...]) -> Quantized:
    """gpt-oss's stacked experts, whose codes run along the inputs although its floats don't."""
    grid = (*shape[:-1], shape[-1] // _MXFP4_GROUP)
    blocks = stored(f"{name}_blocks", (*grid, _MXFP4_GROUP // 2), torch.uint8)
    return _mxfp4(
        shape, blocks.view(-1, shape[-1] // 2), stored(f"{name}_scales", grid, torch.uint8).view(-1, grid[-1])
    )


def _mxfp4(shape: tuple[int, ...], packed: Tensor, exponents: Tensor) -> Quantized:
    factors = [(lambda rows: halved_powers(exponents[rows]), torch.bfloat16, _MXFP4_GROUP)]
    return _matrix(shape, 4, "e2m1", lambda rows: split_bytes(packed[rows], 4), factors)


def halved_powers(exponents: Tensor) -> Tensor:
    """MXFP4's scales, for levels that are doubled. bfloat16 holds them exactly."""
    return (exponents.double() - 128).exp2().bfloat16()


def _integers(
    name: str,
    read_codes: ReadRows,
    bits: int,
    inputs: int,
    scales: Tensor,
    zeros: Tensor,
    groups: Tensor | None = None,
) -> Quantized:
    """Unsigned codes less a zero point. `groups` has that of each input, if they aren't simply runs."""
    span, order = -(-inputs // scales.shape[1]), None
    if groups is not None:
        span, order = max(1, int((groups == 0).sum())), groups.argsort(stable=True)
    is_even = (
        torch.equal(groups[order], torch.arange(inputs) // span) if groups is not None else inputs % span == 0
    )
    if not is_even or scales.shape[1] != -(-inputs // span):
        raise StartupError(
            f"the {inputs} inputs of {name.rstrip('.')} don't divide into its {scales.shape[1]} groups"
        )
    order = None if order is None or torch.equal(order, torch.arange(inputs)) else order
    is_symmetric = bool((zeros == 1 << bits - 1).all())

    def read(rows: Tensor) -> Tensor:
        codes = read_codes(rows) if order is None else read_codes(rows)[:, order]
        return centred(codes, bits) if is_symmetric else codes

    shape, factors = (len(scales), inputs), [(scales.__getitem__, scales.dtype, span)]
    if is_symmetric:
        return _matrix(shape, bits, "signed", read, factors, order=order)
    factors += [(zeros.__getitem__, torch.uint8, span)]
    return _matrix(shape, bits, "unsigned", read, factors, offset=(0, 1), order=order)


def _matrix(
    shape: tuple[int, ...],
    bits: int,
    levels: Levels,
    read_codes: ReadRows,
    factors: Sequence[tuple[ReadRows, torch.dtype, int]],
    scale: tuple[int, ...] = (0,),
    offset: tuple[int, ...] = (),
    order: Tensor | None = None,
) -> Quantized:
    kinds = tuple(Factor(str(dtype).removeprefix("torch."), span) for _, dtype, span in factors)
    form = CodeFormat(bits, levels, kinds, scale, offset)
    return Quantized.of(
        shape, form, lambda rows: Codes(read_codes(rows), [read(rows) for read, _, _ in factors]), order
    )


def _read_groups(stored: Stored, name: str, inputs: int) -> Tensor | None:
    return stored(name, (inputs,), torch.int32, torch.int64).long() if name in stored else None


def _count_bits(name: str, num_words: int, inputs: int) -> int:
    for bits in range(2, 9):
        if num_words == -(-inputs * bits // 32):
            return bits
    raise StartupError(
        f"{name} has {num_words} words for {inputs} inputs, which fits no width from 2 to 8 bits"
    )


def _split_words(words: Tensor, bits: int) -> Tensor:
    """The fields of int32 [rows, n], each row of which is one string of bits from the lowest on."""
    octets = words.contiguous().view(torch.uint8)
    if 8 % bits == 0:
        return split_bytes(octets, bits)
    starts = torch.arange(0, 8 * octets.shape[1] - bits + 1, bits)
    pairs = octets[:, starts // 8].short() | octets[:, (starts + bits - 1) // 8].short() << 8
    return (pairs >> (starts % 8).short()).byte() & (1 << bits) - 1
