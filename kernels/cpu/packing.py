"""Copy a checkpoint's matrices into panels."""

import contextlib
import functools
import mmap
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor

from radixserve.kernels.cpu.elements import VECTOR_BYTES
from radixserve.kernels.cpu.functions import ceil_divide, round_up
from radixserve.kernels.cpu.matmul import Weights, multiply
from radixserve.kernels.cpu.memory import CACHE_LINE
from radixserve.kernels.cpu.tiles import SCALE_BYTES, STRIP
from radixserve.kernels.cpu.vector import LANES
from radixserve.kernels.interface import Quantization
from radixserve.kernels.quantize import GROUP_SIZE, quantize

_ELEMENTS = {torch.bfloat16: "bfloat16_pairs", torch.float16: "float16", torch.float32: "float32"}
_SLICE_WEIGHTS = 2**17  # packed at a time, so temporaries are small and stay in the cache
_REGION_BYTES = 2**26

RowReader = Callable[[int, int], Tensor]  # gives rows start to stop - 1, with zeros past the end


@dataclass(frozen=True)
class PackedMatrix:
    weights: Weights
    element: str
    tensors: tuple[Tensor | None, ...]  # own the memory that `weights` points to


class Packer:
    """Packs matrices side by side in large mappings, so that huge pages can back even the small ones."""

    def __init__(self, num_threads: int) -> None:
        self._num_threads = num_threads
        self._free = torch.empty(0, dtype=torch.uint8)

    def stacked(
        self, parts: Sequence[Tensor], quantization: Quantization | None, bias: Tensor | None = None
    ) -> PackedMatrix:
        """One matrix with the outputs of `parts` end to end."""
        outputs = sum(len(part) for part in parts)
        return self._pack(functools.partial(_read_rows, parts), parts, outputs, outputs, quantization, bias)

    def gated(self, gate: Tensor, up: Tensor, quantization: Quantization | None) -> PackedMatrix:
        """One matrix whose panels come from `gate` and `up` in turn."""

        def read(start: int, stop: int) -> Tensor:
            halves = [_read_rows([part], start // 2, stop // 2) for part in (gate, up)]
            return torch.stack([half.unflatten(0, (-1, LANES)) for half in halves], 1).flatten(0, 2)

        return self._pack(read, (gate, up), 2 * len(gate), len(gate), quantization, None)

    def _pack(
        self,
        read: RowReader,
        parts: Sequence[Tensor],
        columns: int,
        outputs: int,
        quantization: Quantization | None,
        bias: Tensor | None,
    ) -> PackedMatrix:
        element = _element(parts, quantization)
        inputs, num_strips = parts[0].shape[1], ceil_divide(columns, STRIP)
        panel_bytes = inputs * VECTOR_BYTES[element]
        if quantization:
            panel_bytes = ceil_divide(inputs, GROUP_SIZE) * (SCALE_BYTES + GROUP_SIZE * VECTOR_BYTES[element])
        panels = self._allocate(2 * num_strips * panel_bytes).view(2 * num_strips, panel_bytes)
        slice_rows = round_up(ceil_divide(_SLICE_WEIGHTS, inputs), STRIP)

        def pack_slice(start: int) -> None:
            stop = min(start + slice_rows, num_strips * STRIP)
            with torch.inference_mode():
                _write_panels(read(start, stop), panels[start // LANES : stop // LANES], quantization)

        with ThreadPoolExecutor(self._num_threads) as threads:
            list(threads.map(pack_slice, range(0, num_strips * STRIP, slice_rows)))
        if bias is not None:
            bias = torch.cat([bias.float(), torch.zeros(STRIP, dtype=torch.float32)])
        weights = Weights(
            panels=panels.data_ptr(),
            panel_stride=panel_bytes // VECTOR_BYTES[element],
            num_strips=num_strips,
            inputs=inputs,
            outputs=outputs,
            bias=0 if bias is None else bias.data_ptr(),
            kernel=multiply.address(element),
        )
        return PackedMatrix(weights, element, (panels, bias))

    def _allocate(self, size: int) -> Tensor:
        """A mapping takes memory only where it is written, and lasts as long as any tensor in it."""
        free, taken = self._free, round_up(size, CACHE_LINE)
        if taken > len(free):
            region = mmap.mmap(-1, max(taken, _REGION_BYTES), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            with contextlib.suppress(AttributeError, OSError):  # the system has no huge pages
                region.madvise(mmap.MADV_HUGEPAGE)
            free = torch.frombuffer(region, dtype=torch.uint8)
        self._free = free[taken:]
        return free[:size]


def _element(parts: Sequence[Tensor], quantization: Quantization | None) -> str:
    for part in parts:
        if part.dtype not in _ELEMENTS:
            raise ValueError(f"weights must be bfloat16, float16 or float32, not {part.dtype}")
    return quantization or _ELEMENTS[functools.reduce(torch.promote_types, (part.dtype for part in parts))]


def _read_rows(parts: Sequence[Tensor], start: int, stop: int) -> Tensor:
    """`torch.cat` widens parts of different types to one that holds them all exactly."""
    pieces = []
    for part in parts:
        pieces.append(part[max(start, 0) : max(stop, 0)])
        start, stop = start - len(part), stop - len(part)
    padding = parts[0].new_zeros(max(stop, 0) - max(start, 0), parts[0].shape[1])
    return torch.cat([*pieces, padding])


def _write_panels(rows: Tensor, panels: Tensor, quantization: Quantization | None) -> None:
    count = len(panels)
    if quantization is None:
        columns = rows.view(count, LANES, -1)
        if rows.dtype == torch.bfloat16:
            columns = columns.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
        panels.view(rows.dtype).view(count, -1, LANES).copy_(columns.mT)
        return
    codes, scales = quantize(rows, quantization)
    codes = codes.view(count, LANES, -1, GROUP_SIZE)
    if quantization == "int4":
        low, high = codes.chunk(2, 1)
        codes = (low & 15) | (high << 4)
    groups = panels.view(count, scales.shape[1], -1)
    groups[..., :SCALE_BYTES].view(torch.float16).copy_(scales.view(count, LANES, -1).mT)
    groups[..., SCALE_BYTES:].view(torch.int8).unflatten(2, (GROUP_SIZE, -1)).copy_(codes.permute(0, 2, 3, 1))
