"""The inner loops of products with a checkpoint's own codes, generated for each `CodeFormat`.

A panel's group of 32 inputs takes `bits` vectors of int16. Each lane of them is a string of 16 codes, one for
each step, from the lowest bit on. Groups are numbered through the whole matrix, and go round the four planes
of their panel. The factors of a piece of a strip lie together, each as [spans, STRIP].

A few rows multiply the codes as they are unpacked. For more, a piece is unpacked once into the nearest cache.
The sums within a span are exact, and spans are added from first to last, so both ways give the same bits.
"""

import functools
import hashlib
from collections.abc import Callable
from itertools import accumulate, product
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from radixserve.kernels.cpu.compiler import HAS_AVX512, READS_ONE_STREAM
from radixserve.kernels.cpu.elements import emit_load
from radixserve.kernels.cpu.instructions import INT64
from radixserve.kernels.cpu.integers import GROUP_STEPS, PAIRS_IR, emit_look_up, emit_multiply_add_pairs
from radixserve.kernels.cpu.memory import CACHE_LINE, Bytes, Floats, Stored, emit_move, emit_prefetch
from radixserve.kernels.cpu.rounding import (
    GROUP_SCALES,
    GROUP_SUMS,
    GROUPED_PIECE_FLOATS,
    HALF_SUMS,
    PIECE_GROUPS,
    PIECE_SIZE,
)
from radixserve.kernels.cpu.tiles import ONE_STREAM_AHEAD, PLANES, STRIP, WIDE_ROWS, plane_strides
from radixserve.kernels.cpu.vector import FLOATS_IR, LANES, WORDS_IR, emit_multiply_add, shuffle, splat
from radixserve.kernels.formats.codes import LEVEL_TABLES, CodeFormat
from radixserve.kernels.formats.quantize import GROUP_SIZE

TALLEST = max(WIDE_ROWS, 4)  # on AVX2 a taller tile spills its sums
# Up to DIRECT_ROWS multiply the codes as they are unpacked. Each tile unpacks them again, so they are tall.
DIRECT_ROWS, TALLEST_DIRECT = (16, 8) if HAS_AVX512 else (TALLEST, TALLEST)
# A group's vectors in an unpacked panel: its steps, then the scale and the offset of each half.
_GROUP_VECTORS = GROUP_STEPS + 4
_VECTOR_BYTES = 4 * LANES
UNPACKED_FLOATS = 2 * PIECE_GROUPS * _GROUP_VECTORS * LANES
_GROUPS_AHEAD = 5  # how far codes are prefetched
_HALVES_IR = ir.VectorType(ir.HalfType(), LANES)
_FP8_SCALE = 256.0  # of E4M3's bits, when they are read as those of float16

_FORMATS: dict[str, CodeFormat] = {}
_Sums = dict[tuple[int, int], Any]  # by row and panel


class Piece(NamedTuple):
    data: Stored
    plane_bytes: int
    first_group: int
    num_groups: int
    factors: Bytes
    unpacked: Floats


class Tile(NamedTuple):
    """sums += x @ piece."""

    x: Floats  # rounded, but for FP8
    x_stride: int
    height: int
    sums: Floats  # [height, STRIP]


def element_of(form: CodeFormat) -> str:
    """The name by which kernels are compiled for a format."""
    name = f"codes{form.bits}_{hashlib.sha256(repr(form).encode()).hexdigest()[:8]}"
    _FORMATS[name] = form
    return name


def factor_offsets(form: CodeFormat) -> list[int]:
    """Where each starts among a piece's bytes, and where they end."""
    sizes = (PIECE_SIZE // span * STRIP * getattr(torch, dtype).itemsize for dtype, span in form.factors)
    return [0, *accumulate(sizes)]


class _Emitter:
    def __init__(self, builder: Any, form: CodeFormat, piece: Piece) -> None:
        self.builder, self.form, self.piece = builder, form, piece
        self.is_fp8 = form.levels == "e4m3"
        self.num_spans = 2 if min(span for _, span in form.factors) < GROUP_SIZE else 1  # in a group

    def unpack(self) -> None:
        with cgutils.for_range(self.builder, self.piece.num_groups) as group:
            for panel in range(2):
                vectors = [self._levels(group.index, panel, step) for step in range(GROUP_STEPS)]
                for span in range(self.num_spans):
                    vectors += self._scale_and_offset(group.index, panel, span)
                for index, vector in enumerate(vectors):
                    if vector is not None:
                        self.builder.store(vector, self._unpacked(group.index, panel, index, vector.type))

    def multiply(self, tile: Tile, height: int, is_direct: bool) -> None:
        read_factors = self._scale_and_offset if is_direct else self._unpacked_factors
        for panels in [(0, 1)] if HAS_AVX512 or height <= WIDE_ROWS else [(0,), (1,)]:
            with cgutils.for_range(self.builder, self.piece.num_groups) as group:
                self._prefetch_factors(group.index)
                for span in range(self.num_spans):
                    sums = self._span_sums(tile, height, is_direct, panels, group.index, span)
                    factors = {panel: read_factors(group.index, panel, span) for panel in panels}
                    self._add_span(tile, sums, factors, group.index, span)

    def widen(self, column: Any, result: Any) -> None:
        """One column of the unpacked piece, as floats."""
        builder = self.builder
        panel, own = builder.udiv(column, INT64(LANES)), builder.urem(column, INT64(LANES))
        with cgutils.for_range(builder, self.piece.num_groups) as group:
            for index in range(GROUP_SIZE):
                pairs = builder.load(self._unpacked(group.index, panel, index // 2, PAIRS_IR))
                scale, offset = self._unpacked_factors(
                    group.index, panel, index * self.num_spans // GROUP_SIZE
                )
                value = builder.fmul(self._member(pairs, index % 2), scale)
                value = value if offset is None else builder.fsub(value, offset)
                target = emit_move(builder, result, (group.index, 4 * GROUP_SIZE), (index, 4))
                builder.store(builder.extract_element(value, own), target)

    def _factor(self, tile: Tile, row: int, *terms: tuple[Any, int]) -> Any:
        """One word of a row, in every lane. The terms count bytes."""
        stride = tile.x_stride if self.is_fp8 else GROUPED_PIECE_FLOATS
        place = emit_move(self.builder, tile.x, (4 * row, stride), *terms)
        return splat(self.builder, self.builder.load(place))

    def _span_sums(
        self, tile: Tile, height: int, is_direct: bool, panels: tuple[int, ...], group: Any, span: int
    ) -> _Sums:
        builder, sums = self.builder, dict.fromkeys(product(range(height), panels), FLOATS_IR(0.0))
        add = emit_multiply_add if self.is_fp8 else emit_multiply_add_pairs
        words = 2 if self.is_fp8 else 1  # a step takes two floats of a row, or one pair of int16
        for step in range(span * GROUP_STEPS // self.num_spans, (span + 1) * GROUP_STEPS // self.num_spans):
            pairs = {}
            for panel in panels:
                self._prefetch_codes(group, panel, step)
                if is_direct:
                    pairs[panel] = self._levels(group, panel, step)
                else:
                    pairs[panel] = builder.load(self._unpacked(group, panel, step, PAIRS_IR))
            for member, row in product(range(words), range(height)):
                x = self._factor(tile, row, (group, 4 * words * GROUP_STEPS), (words * step + member, 4))
                for panel, own in pairs.items():
                    vector = self._member(own, member) if self.is_fp8 else own
                    sums[row, panel] = add(builder, x, vector, sums[row, panel])
        return sums

    def _add_span(self, tile: Tile, sums: _Sums, factors: dict[int, Any], group: Any, span: int) -> None:
        """`factors` has each panel's scale and offset."""
        builder, x_sums = self.builder, GROUP_SUMS if self.num_spans == 1 else HALF_SUMS + span
        for (row, panel), partial in sums.items():
            scale, offset = factors[panel]
            if not self.is_fp8:
                partial = builder.sitofp(builder.bitcast(partial, WORDS_IR), FLOATS_IR)
                scale = builder.fmul(scale, self._factor(tile, row, (group, 4), (GROUP_SCALES, 4)))
            place = emit_move(builder, tile.sums, (2 * row + panel, _VECTOR_BYTES))
            place = builder.bitcast(place, FLOATS_IR.as_pointer())
            total = emit_multiply_add(builder, partial, scale, builder.load(place))
            if offset is not None:
                x_sum = self._factor(tile, row, (group, 4 * self.num_spans), (x_sums, 4))
                total = emit_multiply_add(builder, builder.fneg(offset), x_sum, total)
            builder.store(total, place)

    def _move(self, place: tuple[Any, Any, Any], round_bytes: int) -> Any:
        """To a panel, a plane and a round of so many bytes."""
        strides: tuple[Any, ...] = plane_strides(0, round_bytes)
        if not READS_ONE_STREAM:
            plane_bytes = self.piece.plane_bytes
            strides = self.builder.mul(plane_bytes, INT64(PLANES)), plane_bytes, round_bytes
        return emit_move(self.builder, self.piece.data, *zip(place, strides, strict=True))

    def _words(self, group: Any, panel: int) -> Any:
        builder, piece = self.builder, self.piece
        number = builder.add(piece.first_group, group)
        place = panel, builder.urem(number, INT64(PLANES)), builder.udiv(number, INT64(PLANES))
        words = self._move(place, self.form.bits * _VECTOR_BYTES)
        return builder.bitcast(words, PAIRS_IR.as_pointer())

    def _levels(self, group: Any, panel: int, step: int) -> Any:
        """A step's pairs as int16, or for FP8 as the bits of float16."""
        builder, bits, levels = self.builder, self.form.bits, self.form.levels

        def word(index: int) -> Any:
            return builder.load(builder.gep(self._words(group, panel), [INT64(index)]), align=1)

        last, end = divmod((step + 1) * bits - 1, 16)
        on_top = builder.shl(word(last), PAIRS_IR(15 - end))
        if end + 1 < bits:  # the code begins in the word before
            on_top = builder.or_(on_top, builder.lshr(word(last - 1), PAIRS_IR(end + 1)))
        if levels in LEVEL_TABLES:
            return emit_look_up(builder, LEVEL_TABLES[levels], builder.lshr(on_top, PAIRS_IR(4)))
        if self.is_fp8:
            return builder.and_(builder.ashr(on_top, PAIRS_IR(1)), PAIRS_IR(0xBF80 - 2**16))
        return (builder.ashr if levels == "signed" else builder.lshr)(on_top, PAIRS_IR(16 - bits))

    def _member(self, pairs: Any, member: int) -> Any:
        """The first or second of each pair, as floats. FP8 has all the first ones before the second."""
        builder = self.builder
        if not self.is_fp8:
            return builder.sitofp(shuffle(builder, pairs, pairs, range(member, 2 * LANES, 2)), FLOATS_IR)
        own = shuffle(builder, pairs, pairs, range(member * LANES, (member + 1) * LANES))
        return builder.fpext(builder.bitcast(own, _HALVES_IR), FLOATS_IR)

    def _scale_and_offset(self, group: Any, panel: int, span: int) -> tuple[Any, Any]:
        builder, form, offsets = self.builder, self.form, factor_offsets(self.form)
        start = builder.add(builder.mul(group, INT64(GROUP_SIZE)), INT64(span * GROUP_SIZE // 2))

        def load(index: int) -> Any:
            dtype, length = form.factors[index]
            row = builder.udiv(start, INT64(length)), STRIP * getattr(torch, dtype).itemsize
            return emit_load(
                builder, dtype, emit_move(builder, self.piece.factors, (offsets[index], 1), row), panel
            )

        scale = functools.reduce(
            builder.fmul, [*map(load, form.scale), *[FLOATS_IR(_FP8_SCALE)] * self.is_fp8]
        )
        return scale, functools.reduce(builder.fmul, map(load, form.offset)) if form.offset else None

    def _unpacked(self, group: Any, panel: Any, index: int, kind: Any) -> Any:
        group_bytes = _GROUP_VECTORS * _VECTOR_BYTES
        terms = (panel, PIECE_GROUPS * group_bytes), (group, group_bytes), (index, _VECTOR_BYTES)
        return self.builder.bitcast(emit_move(self.builder, self.piece.unpacked, *terms), kind.as_pointer())

    def _unpacked_factors(self, group: Any, panel: Any, span: int) -> tuple[Any, Any]:
        scale, offset = (
            self._unpacked(group, panel, GROUP_STEPS + 2 * span + i, FLOATS_IR) for i in range(2)
        )
        return self.builder.load(scale), self.builder.load(offset) if self.form.offset else None

    def _prefetch_codes(self, group: Any, panel: int, step: int) -> None:
        """Spread through a group, as its lines in one burst are a fifth slower."""
        prefetch = self._prefetch_stream if READS_ONE_STREAM else self._prefetch_planes
        prefetch(self.builder.add(self.piece.first_group, group), panel, step)

    def _prefetch_stream(self, number: Any, panel: int, step: int) -> None:
        """In the order of their addresses, which memory serves fastest. The panels take turns."""
        bits = self.form.bits
        turn, rest = divmod(step * bits, GROUP_STEPS)
        if rest < bits:
            group_bytes = 2 * bits * _VECTOR_BYTES
            ahead = max(ONE_STREAM_AHEAD, PIECE_GROUPS * group_bytes) + (2 * turn + panel) * CACHE_LINE
            line = emit_move(self.builder, self.piece.data, (number, group_bytes), (ahead, 1))
            emit_prefetch(self.builder, line)

    def _prefetch_planes(self, number: Any, panel: int, step: int) -> None:
        """From each plane in turn."""
        share = self.form.bits * _VECTOR_BYTES // PLANES  # of each plane, for a group
        turn, rest = divmod(step * PLANES * -(-share // CACHE_LINE), GROUP_STEPS)
        if not rest:
            line = self._move((panel, turn % PLANES, number), share)
            ahead = _GROUPS_AHEAD * share + turn // PLANES * CACHE_LINE
            emit_prefetch(self.builder, emit_move(self.builder, line, (ahead, 1)))

    def _prefetch_factors(self, group: Any) -> None:
        """The group's share of the next piece's."""
        builder, size = self.builder, factor_offsets(self.form)[-1]
        for offset in range(size, size + size // PIECE_GROUPS, CACHE_LINE):
            emit_prefetch(
                builder, emit_move(builder, self.piece.factors, (group, size // PIECE_GROUPS), (offset, 1))
            )


def _on_piece(emit: Callable[..., None]) -> Any:
    """An instruction whose first operand is a `Piece`, which `emit` gets as an emitter."""

    @functools.wraps(emit)
    def define(_: Any, *operands: Any) -> Any:
        form = _FORMATS[operands[0][0].element]

        def lower(context: Any, builder: Any, _: Any, values: Any) -> None:
            emit(
                builder,
                _Emitter(builder, form, Piece._make(cgutils.unpack_tuple(builder, values[0]))),
                *values[1:],
            )

        return types.void(*operands), lower

    return intrinsic(define)


@_on_piece
def unpack(builder: Any, emitter: _Emitter) -> None:
    emitter.unpack()


@_on_piece
def widen_column(builder: Any, emitter: _Emitter, column: Any, result: Any) -> None:
    emitter.widen(column, result)


def _emit_tiles(builder: Any, emitter: _Emitter, packed: Any, heights: range, is_direct: bool) -> None:
    tile = Tile._make(cgutils.unpack_tuple(builder, packed))
    for height in heights:
        with builder.if_then(builder.icmp_signed("==", tile.height, INT64(height))):
            emitter.multiply(tile, height, is_direct)


@_on_piece
def multiply_directly(builder: Any, emitter: _Emitter, tile: Any) -> None:
    _emit_tiles(builder, emitter, tile, range(1, TALLEST_DIRECT + 1), is_direct=True)


@_on_piece
def multiply_unpacked(builder: Any, emitter: _Emitter, tile: Any) -> None:
    """Of several tiles, `tile_height` makes none lower than half the tallest."""
    _emit_tiles(builder, emitter, tile, range((TALLEST + 1) // 2, TALLEST + 1), is_direct=False)
