"""The inner loops of products in 16 bits, which take two inputs to a lane and so run at twice float32's rate.

Products in int8 take four inputs to a lane, in the same tiles.

Weights lie as in `tiles`, with a vector of [16 columns, 2] for each step. A tile multiplies some rows of one
piece of the activations by a strip. Narrower weights are widened to int16 on their way from memory, and a
tall tile leaves them so for the tiles below it.
"""

from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from radixserve.kernels.cpu.compiler import CPU_FEATURES, HAS_AVX512
from radixserve.kernels.cpu.elements import VECTOR_BYTES, emit_load
from radixserve.kernels.cpu.instructions import INT32, INT64, call_external
from radixserve.kernels.cpu.integers import (
    GROUP_STEPS,
    PAIRS_IR,
    emit_load_pairs,
    emit_multiply_add_pairs,
    emit_multiply_add_quads,
    emit_multiply_high,
)
from radixserve.kernels.cpu.memory import CACHE_LINE, STREAMS, Floats, emit_move, emit_prefetch
from radixserve.kernels.cpu.rounding import (
    GROUP_SCALES,
    GROUP_SUMS,
    GROUPED_PIECE_FLOATS,
    PIECE_FLOATS,
    PIECE_STEPS,
    SPAN_SCALES,
    SPAN_STEPS,
)
from radixserve.kernels.cpu.tiles import PLANE_STEPS, PLANES, ROUND, STRIP, Prefetch, Strip
from radixserve.kernels.cpu.vector import FLOATS_IR, LANES, WORDS_IR, emit_multiply_add, shuffle, splat

# The tallest keeps its sums in 24 of AVX-512's 32 registers, or a panel at a time in 8 of AVX2's 16.
HEIGHTS = (12, 8, 6, 4, 3, 2, 1) if HAS_AVX512 else (4, 2, 1)
_WIDE_ROWS = 12 if HAS_AVX512 else 2  # tiles up to this height take both panels at once
TALL_ROWS = 8 if HAS_AVX512 else 4  # from this height on, a tile leaves its weights widened
_FETCHING_ROWS = 6 if HAS_AVX512 else 4  # and from this one, it fetches the rows below it
WIDE_BYTES = VECTOR_BYTES["int16x2"]
_CODE_BITS = {"int8_pairs": 8, "int4_pairs": 4}
_GROUP_ROUNDS = INT64(GROUP_STEPS // ROUND)
_ByPanel = dict[int, Any]


class Tile(NamedTuple):
    """sums += x @ strip, for the spans of one piece."""

    x: Floats  # [height, the floats of a piece]
    height: int  # one of `HEIGHTS`
    strip: Strip  # from the piece's first step on
    num_steps: int  # in whole spans
    column_scales: Floats  # [STRIP]
    sums: Floats  # [height, STRIP], in units of the columns' scales
    ahead: Prefetch
    widened: Strip  # where a tall tile leaves narrower weights as int16


def _emit_bfloat16_step(builder: Any, factors: Any, pairs: Any, sums: Any) -> Any:
    factors, pairs = (builder.bitcast(vector, WORDS_IR) for vector in (factors, pairs))
    if "avx512bf16" in CPU_FEATURES:
        signature = ir.FunctionType(FLOATS_IR, [FLOATS_IR, WORDS_IR, WORDS_IR])
        return builder.asm(signature, "vdpbf16ps $3, $2, $0", "=v,0,v,v", [sums, factors, pairs], True)
    for widen, operand in ((builder.and_, -(2**16)), (builder.shl, 16)):  # in that instruction's order
        a, b = (builder.bitcast(widen(vector, WORDS_IR(operand)), FLOATS_IR) for vector in (factors, pairs))
        sums = emit_multiply_add(builder, a, b, sums)
    return sums


_STEPS = {"bfloat16x2": _emit_bfloat16_step, "uint8x4": emit_multiply_add_quads}


def _emit_scales_of(builder: Any, strip: Strip, group: Any) -> Any:
    """Where they are. Those of the next piece are fetched."""
    scales = emit_move(builder, strip.scales, (group, 2 * STRIP))
    emit_prefetch(builder, emit_move(builder, scales, (PIECE_STEPS // GROUP_STEPS, 2 * STRIP)))
    return scales


def _emit_multipliers(
    builder: Any, element: str, strip: Strip, group: Any, column_scales: _ByPanel
) -> _ByPanel:
    """For each panel, the int16 that the lowest code of this group stands for, negated, in pairs."""
    scales, multipliers = _emit_scales_of(builder, strip, group), {}
    for panel, own_scales in column_scales.items():
        ratio = builder.fdiv(FLOATS_IR(2.0 ** (_CODE_BITS[element] - 1)), own_scales)
        exact = builder.fmul(emit_load(builder, "float16", scales, panel), ratio)
        rounded = builder.fptosi(call_external(builder, f"llvm.rint.v{LANES}f32", FLOATS_IR, exact), WORDS_IR)
        halves = builder.bitcast(rounded, PAIRS_IR)
        multipliers[panel] = shuffle(builder, halves, halves, (lane & -2 for lane in range(2 * LANES)))
    return multipliers


def emit_place_of(builder: Any, element: str, strip: Strip, index: Any, step: int, panel: int) -> Any:
    """Of a panel's vector for one step of round `index`."""
    plane, within = divmod(step, PLANE_STEPS)
    terms = (panel, strip.panel_stride), (plane, strip.plane_stride), (index, strip.round_stride)
    return emit_move(builder, strip.data, *terms, (within, VECTOR_BYTES[element]))


def _emit_weights(builder: Any, element: str, place: Any, multiplier: Any) -> Any:
    vector = emit_load_pairs(builder, element, place)
    if element not in _CODE_BITS:
        return vector
    return emit_multiply_high(builder, builder.shl(vector, PAIRS_IR(16 - _CODE_BITS[element])), multiplier)


class TileEmitter:
    """Unrolls a round, which LLVM wouldn't by itself. A whole span would overflow the micro-op cache."""

    row_bytes, row_scales, span_steps = 4 * PIECE_FLOATS, SPAN_SCALES, SPAN_STEPS

    def __init__(self, builder: Any, element: str, tile: Tile, height: int, panels: Sequence[int]) -> None:
        self.builder, self.element, self.tile, self.height = builder, element, tile, height
        self.panels, self.round_bytes = panels, PLANE_STEPS * VECTOR_BYTES[element]
        self.column_scales = {
            panel: emit_load(builder, "float32", tile.column_scales, panel) for panel in panels
        }
        self.sums = {
            (row, panel): cgutils.alloca_once_value(builder, self._first_sums(row, INT64(0)))
            for row, panel in product(range(height), panels)
        }

    def emit(self) -> None:
        builder, strip, has_codes = self.builder, self.tile.strip, self.element in _CODE_BITS
        turn_steps = GROUP_STEPS if has_codes else ROUND
        turns = self.span_steps // turn_steps  # of the loop, in a span
        with cgutils.for_range(builder, builder.udiv(self.tile.num_steps, INT64(turn_steps))) as turn:
            if has_codes:
                multipliers = _emit_multipliers(builder, self.element, strip, turn.index, self.column_scales)
                with cgutils.for_range(builder, _GROUP_ROUNDS) as within:
                    self._round(
                        builder.add(builder.mul(turn.index, _GROUP_ROUNDS), within.index), multipliers
                    )
            else:
                self._round(turn.index, {})
            is_last = builder.icmp_signed("==", builder.urem(turn.index, INT64(turns)), INT64(turns - 1))
            with builder.if_then(is_last):
                self._end_span(builder.udiv(turn.index, INT64(turns)))

    def _factor(self, row: int, *terms: tuple[Any, Any]) -> Any:
        return splat(
            self.builder,
            self.builder.load(emit_move(self.builder, self.tile.x, (row, self.row_bytes), *terms)),
        )

    def _round(self, index: Any, multipliers: _ByPanel) -> None:
        builder = self.builder
        add = _STEPS.get(self.element, emit_multiply_add_pairs)
        sums = {place: builder.load(held) for place, held in self.sums.items()}
        for step in range(ROUND):
            if step // PLANES in self.panels:  # each panel fetches its own planes
                self._prefetch(index, step)
            vectors = {}
            for panel in self.panels:
                place = emit_place_of(builder, self.element, self.tile.strip, index, step, panel)
                vectors[panel] = _emit_weights(builder, self.element, place, multipliers.get(panel))
                if self.height >= TALL_ROWS and VECTOR_BYTES[self.element] < WIDE_BYTES:
                    self._store_widened(vectors[panel], index, step, panel)
            for row in range(self.height):
                factor = self._factor(row, (index, 4 * ROUND), (step, 4))
                for panel, vector in vectors.items():
                    sums[row, panel] = add(builder, factor, vector, sums[row, panel])
        for place, held in self.sums.items():
            builder.store(sums[place], held)

    def _widened_place(self, index: Any, step: int, panel: int) -> Any:
        return emit_place_of(self.builder, "int16x2", self.tile.widened, index, step, panel)

    def _store_widened(self, vector: Any, index: Any, step: int, panel: int) -> None:
        place = self._widened_place(index, step, panel)
        self.builder.store(vector, self.builder.bitcast(place, PAIRS_IR.as_pointer()))

    def _prefetch(self, index: Any, step: int) -> None:
        """A round has as many steps as there are streams. It also fetches its share of the next rows."""
        ahead = self.tile.ahead
        line = emit_move(self.builder, ahead.start, (step % STREAMS, ahead.stride), (index, ahead.step))
        for offset in self._fetched_offsets(step):
            emit_prefetch(self.builder, emit_move(self.builder, line, (offset, 1)))
        share = self.row_bytes * self.height * ROUND // PIECE_STEPS
        if self.height >= _FETCHING_ROWS and step * CACHE_LINE < share:
            rows = emit_move(
                self.builder, self.tile.x, (self.height, self.row_bytes), (index, share), (step, CACHE_LINE)
            )
            emit_prefetch(self.builder, rows)

    def _fetched_offsets(self, step: int) -> Sequence[int]:
        return range(0, self.round_bytes, CACHE_LINE)

    def _end_span(self, span: Any) -> None:
        weight_scales = self._weight_scales(span)
        for row in range(self.height):
            self._end_row(row, span, weight_scales)

    def _end_row(self, row: int, span: Any, weight_scales: _ByPanel) -> None:
        builder, is_float = self.builder, self.element == "bfloat16x2"
        totals = builder.bitcast(self.tile.sums, FLOATS_IR.as_pointer())
        scale = FLOATS_IR(1.0) if is_float else self._factor(row, (self.row_scales, 4), (span, 4))
        next_sums = self._first_sums(row, builder.add(span, INT64(1)))
        for panel in self.panels:
            partial, total = (
                builder.load(self.sums[row, panel]),
                builder.gep(totals, [INT32(2 * row + panel)]),
            )
            if not is_float:
                partial = builder.sitofp(builder.bitcast(partial, WORDS_IR), FLOATS_IR)
            partial = builder.fmul(partial, weight_scales[panel])
            builder.store(emit_multiply_add(builder, partial, scale, builder.load(total)), total)
            builder.store(next_sums, self.sums[row, panel])

    def _first_sums(self, row: int, span: Any) -> Any:
        return FLOATS_IR(0.0)

    def _weight_scales(self, span: Any) -> _ByPanel:
        return dict.fromkeys(self.panels, FLOATS_IR(1.0))


class _QuadEmitter(TileEmitter):
    """For int8 activations, as `hadamard` rounds them."""

    row_bytes, row_scales, span_steps = 4 * GROUPED_PIECE_FLOATS, GROUP_SCALES, GROUP_STEPS

    def _first_sums(self, row: int, span: Any) -> Any:
        return self._factor(row, (GROUP_SUMS, 4), (span, 4))

    def _weight_scales(self, span: Any) -> _ByPanel:
        scales = _emit_scales_of(self.builder, self.tile.strip, span)
        return {panel: emit_load(self.builder, "float16", scales, panel) for panel in self.panels}


def unpack_tile(builder: Any, value: Any) -> Tile:
    tile = Tile._make(cgutils.unpack_tuple(builder, value))
    strip, ahead, widened = (
        cgutils.unpack_tuple(builder, each) for each in (tile.strip, tile.ahead, tile.widened)
    )
    return tile._replace(strip=Strip(*strip), ahead=Prefetch(*ahead), widened=Strip(*widened))


def strip_element(tile_type: Any) -> str:
    return str(tile_type[Tile._fields.index("strip")][0].element)


def _multiply_tile(_: Any, tile_type: Any) -> Any:
    element = strip_element(tile_type)
    emitter = _QuadEmitter if element == "uint8x4" else TileEmitter

    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        tile = unpack_tile(builder, values[0])
        for height in HEIGHTS:
            with builder.if_then(builder.icmp_signed("==", tile.height, INT64(height))):
                for panels in [(0, 1)] if height <= _WIDE_ROWS else [(0,), (1,)]:
                    emitter(builder, element, tile, height, panels).emit()

    return types.void(tile_type), emit


multiply_tile = intrinsic(_multiply_tile)
