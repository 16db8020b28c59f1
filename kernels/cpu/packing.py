"""Copy a checkpoint's matrices into panels."""

import functools
import math
import mmap
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor

from radixserve.kernels.cpu import code_matmul, float12, hadamard, matmul, pair_matmul, rounding, winograd
from radixserve.kernels.cpu.code_packing import write_codes, write_factors
from radixserve.kernels.cpu.code_tiles import element_of, factor_offsets
from radixserve.kernels.cpu.elements import VECTOR_BYTES
from radixserve.kernels.cpu.equalization import round_up_to_power_of_two, weight_factors
from radixserve.kernels.cpu.functions import ceil_divide, round_up
from radixserve.kernels.cpu.integers import GROUP_STEPS
from radixserve.kernels.cpu.matmul import Weights
from radixserve.kernels.cpu.memory import CACHE_LINE, STREAMS
from radixserve.kernels.cpu.numa import interleave
from radixserve.kernels.cpu.tensors import address, prefer_huge_pages
from radixserve.kernels.cpu.tiles import PLANE_STEPS, PLANES, ROUND, STRIP, multiply_strip, plane_strides
from radixserve.kernels.cpu.vector import LANES
from radixserve.kernels.formats.codes import CodeFormat
from radixserve.kernels.formats.quantize import BITS, BYTES_PER_WEIGHT, GROUP_SIZE, quantize
from radixserve.kernels.formats.rows import Quantized, concatenate
from radixserve.kernels.interface import Precision, Projection, Quantization

_ELEMENTS = {torch.bfloat16: "bfloat16_pairs", torch.float16: "float16", torch.float32: "float32"}
QUADS = "uint8x4"
_SLICE_WEIGHTS = 2**17  # packed at a time, so temporaries are small and stay in the cache
_SLICE_CODES = 2**18
_CACHE_WAY = 4096  # planes start at different places within this, so they fall in different cache sets
_FIRST_REGION_BYTES, _LARGEST_REGION_BYTES = 2**26, 2**28  # what is unused still counts under `ulimit -v`
_FINISHES = {
    None: matmul.ASSIGN,
    "silu": matmul.SILU_GATED,
    "gelu_tanh": matmul.GELU_GATED,
    "geglu": matmul.GEGLU,
    "clamped_swiglu": matmul.CLAMPED_GATED,
    "relu2": matmul.RELU2,
    "relu": matmul.RELU,
    "gelu": matmul.GELU,
    "tanh": matmul.TANH,
}


# A matrix's further fields of `Weights`, and the tensors that those point to.
_Layout = tuple[dict[str, int], tuple[Tensor | None, ...]]
RowReader = Callable[[int, int], Tensor]  # from a start to a stop, with zeros past the matrix's end


@dataclass(frozen=True)
class PackedMatrix:
    weights: Weights
    element: str
    finish: int
    tensors: tuple[Tensor | None, ...]  # own the memory that `weights` points to
    code_format: CodeFormat | None = None  # if it was stored as codes

    @property
    def num_columns(self) -> int:
        return self.weights.outputs * (2 if self.finish >= matmul.SILU_GATED else 1)

    def in_column_order(self, rows: Tensor) -> Tensor:
        """A row for each of the projection's, as its strips have them, with zeros for padding."""
        if self.finish >= matmul.SILU_GATED:
            return _read_gated_rows(rows.chunk(2), 0, self.weights.num_strips * STRIP)
        return _read_rows([rows], 0, self.weights.num_strips * STRIP)

    def look_up_kernel(self) -> int:
        if self.element == QUADS:
            return hadamard.look_up_rotated.address(self.element)
        return (code_matmul.look_up_codes if self.code_format else matmul.look_up).address(self.element)


class Packer:
    """Packs matrices side by side in large mappings, so that huge pages can back even the small ones."""

    def __init__(self, num_threads: int, precision: Precision) -> None:
        self._num_threads, self._precision = num_threads, precision
        self._free, self._region_bytes = torch.empty(0, dtype=torch.uint8), _FIRST_REGION_BYTES
        self._region: mmap.mmap | None = None

    def pack(
        self, projection: Projection, quantization: Quantization | None, for_winograd: bool = False
    ) -> PackedMatrix:
        """The parts must have one format.

        `for_winograd` equalizes a matrix whose type allows it. It can't share rounded inputs, as experts do.
        """
        parts, bias, finish = projection.parts, projection.bias, _FINISHES[projection.gate]
        is_gated = finish >= matmul.SILU_GATED
        columns, read = sum(map(len, parts)), _read_gated_rows if is_gated else _read_rows
        sizes, num_strips = list(map(len, parts)), ceil_divide(columns, STRIP)
        if bias is not None:
            bias = read(bias.float()[:, None].split(sizes), 0, num_strips * STRIP)
        if isinstance(parts[0], Quantized):  # whose padding repeats the first row
            rows = read(torch.arange(columns)[:, None].split(sizes), 0, num_strips * STRIP)[:, 0]
            matrix = concatenate(parts)[rows]
            form, (fields, tensors) = matrix.format, self._pack_codes(matrix)
            element = element_of(form)
        else:
            form, element = None, _element(parts, quantization, self._precision)
            is_equalized = for_winograd and not quantization and _has_bits_to_spare(parts, self._precision)
            factors = weight_factors(parts) if is_equalized else None
            fields, tensors = self._pack_floats(
                functools.partial(read, parts), num_strips, parts[0].shape[1], element, quantization, factors
            )
        weights = Weights(
            num_strips=num_strips,
            inputs=parts[0].shape[1],
            outputs=columns // 2 if is_gated else columns,
            bias=address(bias, torch.float32),
            **fields,
        )
        return PackedMatrix(weights, element, finish, (*tensors, bias), form)

    def _pack_codes(self, matrix: Quantized) -> _Layout:
        form, inputs, num_strips = matrix.format, matrix.shape[1], len(matrix) // STRIP
        assert form is not None
        element, num_groups, piece_bytes = element_of(form), inputs // GROUP_SIZE, factor_offsets(form)[-1]
        planes, plane_bytes = self._allocate_planes(
            ceil_divide(num_strips * num_groups, PLANES), form.bits * CACHE_LINE
        )
        words = planes.view(torch.int16).unflatten(3, (form.bits, -1))
        factors = self._allocate_if(
            True, torch.uint8, num_strips, ceil_divide(inputs, rounding.PIECE_SIZE), piece_bytes
        )
        order = None if matrix.order is None else matrix.order.int()

        def pack_slice(start: int, stop: int) -> None:
            codes, own_factors = matrix[start * STRIP : stop * STRIP].read()
            write_codes(form, codes.contiguous(), words, start * num_groups)
            write_factors(form, list(own_factors), factors[start:stop])

        self._for_each_slice(pack_slice, num_strips, ceil_divide(_SLICE_CODES, inputs * STRIP))
        fields = {
            "data": planes.data_ptr(),
            "plane_bytes": plane_bytes,
            "round_bytes": piece_bytes,
            "scales": factors.data_ptr(),
            "column_scales": 0,
            "depth": num_groups * GROUP_STEPS,
            "block_rows": code_matmul.BLOCK_ROWS,
            "strip_kernel": 0,
            "task_kernel": code_matmul.multiply_codes.address(element),
            "round_kernel": 0 if form.levels == "e4m3" else rounding.round_grouped_pieces.address(),
            "rounded_stride": rounding.GROUPED_PIECE_FLOATS,
            "order": address(order, torch.int32),
        }
        return fields, (planes, factors, order)

    def _pack_floats(
        self,
        read: RowReader,
        num_strips: int,
        inputs: int,
        element: str,
        quantization: Quantization | None,
        factors: Tensor | None,
    ) -> _Layout:
        in_16_bits = self._precision != "float32"
        padding = -inputs % rounding.SPAN_SIZE if in_16_bits else 0
        num_groups = ceil_divide(inputs + padding, rounding.SPAN_SIZE if element == QUADS else GROUP_SIZE)
        depth = num_groups * GROUP_STEPS if quantization or in_16_bits else inputs
        round_bytes = PLANE_STEPS * VECTOR_BYTES[element]
        planes, plane_bytes = self._allocate_planes(num_strips * ceil_divide(depth, ROUND), round_bytes)
        strips = planes.unflatten(2, (num_strips, -1))
        scales = self._allocate_if(bool(quantization), torch.float16, num_strips, num_groups, STRIP)
        column_scales = self._allocate_if(in_16_bits, torch.float32, num_strips, STRIP)
        input_scales = None
        if factors is not None:
            factors = torch.nn.functional.pad(factors, (0, padding), value=1)
            input_scales = 1 / factors

        def pack_slice(start: int, stop: int) -> None:
            rows = read(start * STRIP, stop * STRIP)
            if padding:
                rows = torch.nn.functional.pad(rows, (0, padding))
            if element == QUADS:
                codes, row_scales = quantize(hadamard.rotated(rows), "int8", rounding.SPAN_SIZE)
                scales[start:stop], column_scales[start:stop] = row_scales.unflatten(0, (-1, STRIP)).mT, 1
                rows = (codes.view(torch.uint8) + hadamard.WEIGHT_OFFSET).flatten(1)
            elif quantization:
                codes, row_scales = quantize(rows, quantization)
                scales[start:stop] = row_scales.unflatten(0, (-1, STRIP)).mT
                rows = codes.flatten(1)
                if in_16_bits:
                    # A group's scale is applied in int16 too, as the value of its lowest code.
                    lengths = torch.linalg.vector_norm(codes.float(), dim=2)
                    lengths = lengths.clamp(min=2 ** (BITS[quantization] - 1)) * row_scales
                    column_scales[start:stop] = _int16_scales(lengths).view(-1, STRIP)
            elif in_16_bits:
                rows, row_scales = _to_16_bits(rows, self._precision, factors)
                column_scales[start:stop] = row_scales.view(-1, STRIP)
            _write_strips(rows, element, strips[:, :, start:stop])

        self._for_each_slice(pack_slice, num_strips, ceil_divide(_SLICE_WEIGHTS, inputs * STRIP))
        fields = {
            "data": planes.data_ptr(),
            "plane_bytes": plane_bytes,
            "round_bytes": round_bytes,
            "scales": scales.data_ptr(),
            "column_scales": column_scales.data_ptr(),
            "depth": depth,
            "input_scales": address(input_scales, torch.float32),
            **_kernels(element, inputs, in_16_bits),
        }
        return fields, (planes, scales, column_scales, input_scales)

    def _for_each_slice(self, pack_slice: Callable[[int, int], None], num_strips: int, size: int) -> None:
        def run(start: int) -> None:
            with torch.inference_mode():
                pack_slice(start, min(start + size, num_strips))

        with ThreadPoolExecutor(self._num_threads) as threads:
            list(threads.map(run, range(0, num_strips, size)))

    def _allocate_planes(self, count: int, size: int) -> tuple[Tensor, int]:
        """Bytes [panel of a strip, plane, `count` rounds, `size`], and the room that a plane takes.

        What staggers the planes also lets a tile read a round past their end.
        """
        plane_bytes = round_up(count * size, _CACHE_WAY) + _CACHE_WAY // STREAMS
        strides = *plane_strides(plane_bytes, size), 1
        planes = self._allocate(STREAMS * plane_bytes).as_strided((2, PLANES, count, size), strides)
        return planes, plane_bytes

    def _allocate_if(self, needed: bool, dtype: torch.dtype, *shape: int) -> Tensor:
        """Otherwise an empty tensor, whose address is 0."""
        if not needed:
            return torch.empty(0)
        return self._allocate(math.prod(shape) * dtype.itemsize).view(dtype).view(shape)

    def _allocate(self, size: int) -> Tensor:
        """A mapping takes memory only where it is written, and lasts as long as any tensor in it."""
        taken = round_up(size, CACHE_LINE)
        if taken > len(self._free):
            self._begin_region(max(taken, self._region_bytes))
        result, self._free = self._free[:size], self._free[taken:]
        return result

    def _begin_region(self, size: int) -> None:
        unused = len(self._free) // mmap.PAGESIZE * mmap.PAGESIZE
        if self._region and unused:  # give back the rest of its last huge page
            self._region.madvise(mmap.MADV_DONTNEED, len(self._region) - unused)
        size = round_up(size, mmap.PAGESIZE)
        self._region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        # Each mapping's last huge page gets split, so later mappings are larger.
        self._region_bytes = min(2 * self._region_bytes, _LARGEST_REGION_BYTES)
        self._free = torch.frombuffer(self._region, dtype=torch.uint8)
        prefer_huge_pages(self._free)
        interleave(self._free)


def _is_rotated(quantization: Quantization | None, precision: Precision) -> bool:
    return quantization == precision == "int8"


def _has_bits_to_spare(parts: Sequence[Tensor], precision: Precision) -> bool:
    """bfloat16 fills only 8 of an int16's bits."""
    return precision.startswith("int") and all(part.dtype == torch.bfloat16 for part in parts)


def _element(parts: Sequence[Tensor], quantization: Quantization | None, precision: Precision) -> str:
    for part in parts:
        if part.dtype not in _ELEMENTS:
            raise ValueError(f"weights must be bfloat16, float16 or float32, not {part.dtype}")
    if quantization:
        return QUADS if _is_rotated(quantization, precision) else f"{quantization}_pairs"
    dtype = functools.reduce(torch.promote_types, (part.dtype for part in parts))
    if float12.applies(dtype, precision):
        return "float12_pairs"
    if precision == "float32":
        return _ELEMENTS[dtype]
    return "bfloat16x2" if precision == "bfloat16" else "int16x2"


def bytes_per_weight(
    dtype: torch.dtype, precision: Precision, quantization: Quantization | None = None
) -> float:
    """Of a matrix of floats, once it is packed."""
    if _is_rotated(quantization, precision):
        return 1 + 2 / rounding.SPAN_SIZE
    if quantization:
        return BYTES_PER_WEIGHT[quantization]
    if float12.applies(dtype, precision):
        return VECTOR_BYTES["float12_pairs"] / (2 * LANES)
    return dtype.itemsize if precision == "float32" else 2


def _kernels(element: str, inputs: int, in_16_bits: bool) -> dict[str, int]:
    """The fields of `Weights` that say how to multiply by them."""
    if in_16_bits:
        rounded, stride = "bfloat16" if element == "bfloat16x2" else "int16", rounding.PIECE_FLOATS
        round_kernel = rounding.round_pieces
        if element == QUADS:
            round_kernel, rounded, stride = hadamard.round_rotated, "int8", rounding.GROUPED_PIECE_FLOATS
        return {
            "block_rows": pair_matmul.BLOCK_ROWS,
            "strip_kernel": 0,
            "task_kernel": pair_matmul.multiply_pairs.address(element),
            "round_kernel": round_kernel.address(rounded),
            "rounded_stride": stride,
        }
    return {
        "block_rows": matmul.BLOCK_ROWS,
        "strip_kernel": multiply_strip.address(element),
        "task_kernel": matmul.multiply.address(),
        "round_kernel": rounding.round_groups.address() if element.startswith("int") else 0,
        "rounded_stride": rounding.grouped_floats(inputs),
    }


def _to_16_bits(rows: Tensor, precision: Precision, factors: Tensor | None) -> tuple[Tensor, Tensor]:
    """The rows, and the scale of each. With factors, they are equalized and fit Winograd's headroom."""
    if precision == "bfloat16":
        return rows.bfloat16(), torch.ones(len(rows))
    rows = rows.to(torch.float32, copy=True) if factors is None else rows * factors
    scales = _int16_scales(torch.linalg.vector_norm(rows.unflatten(1, (-1, GROUP_SIZE)), dim=2))
    if factors is not None:
        largest = winograd.largest_added(rows.unflatten(1, (-1, rounding.SPAN_SIZE)))
        scales = scales.maximum(round_up_to_power_of_two(largest / winograd.HEADROOM))
    return rows.mul_(1 / scales).round_().to(torch.int16), scales


def _int16_scales(group_norms: Tensor) -> Tensor:
    """Powers of two, by which all but the smallest of a 16-bit checkpoint's weights stay exact."""
    spans = group_norms.unflatten(1, (-1, rounding.SPAN_SIZE // GROUP_SIZE))
    largest: Tensor = torch.linalg.vector_norm(spans, dim=2).amax(1, keepdim=True)
    return round_up_to_power_of_two(largest.clamp(min=1e-18) / rounding.LARGEST_WEIGHT_NORM)


def _read_rows(parts: Sequence[Tensor], start: int, stop: int) -> Tensor:
    """With zeros past the end. `torch.cat` widens parts of different types to one that holds them exactly."""
    pieces = []
    for part in parts:
        pieces.append(part[max(start, 0) : max(stop, 0)])
        start, stop = start - len(part), stop - len(part)
    padding = parts[0].new_zeros(max(stop, 0) - max(start, 0), parts[0].shape[1])
    return torch.cat([*pieces, padding])


def _read_gated_rows(parts: Sequence[Tensor], start: int, stop: int) -> Tensor:
    """Panels come from the two parts in turn."""
    halves = [_read_rows([part], start // 2, stop // 2) for part in parts]
    return torch.stack([half.unflatten(0, (-1, LANES)) for half in halves], 1).flatten(0, 2)


def _write_strips(rows: Tensor, element: str, strips: Tensor) -> None:
    """Write whole strips of rows into bytes [panel of a strip, plane, strip, round, bytes]."""
    if padding := -rows.shape[1] % ROUND:
        rows = torch.nn.functional.pad(rows, (0, padding))
    panels = rows.unflatten(0, (-1, 2, LANES))
    low, high = panels.chunk(2, 2)
    if element == "int8_pairs":
        panels = panels.view(torch.int16)
    elif element.endswith(("x2", "x4")) or element == "float12_pairs":
        panels = panels.view(torch.int32)
    elif element == "int4_pairs":
        panels = ((low & 15) | (high << 4)).view(torch.int16)
    elif element == "bfloat16_pairs":
        panels = (low.view(torch.int16).int() & 0xFFFF) | (high.view(torch.int16).int() << 16)
    source = panels.unflatten(3, (-1, PLANES, PLANE_STEPS)).permute(1, 4, 0, 3, 5, 2)
    if element == "float12_pairs":
        source = float12.narrow(source.contiguous().view(torch.int16))
    strips.view(source.dtype).unflatten(4, (PLANE_STEPS, -1)).copy_(source)


def products_of(matrix: PackedMatrix | tuple[PackedMatrix, ...]) -> tuple[PackedMatrix, ...]:
    """A projection whose parts differ in format is several products, whose results lie end to end."""
    return matrix if isinstance(matrix, tuple) else (matrix,)
