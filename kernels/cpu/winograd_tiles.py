"""A tile that multiplies by Winograd's inner product, once another has widened the weights."""

from collections.abc import Sequence
from typing import Any

from numba import types
from numba.core import cgutils

from radixserve.kernels.cpu.elements import emit_load
from radixserve.kernels.cpu.instructions import INT64, instruction
from radixserve.kernels.cpu.integers import PAIRS_IR, emit_load_pairs, emit_multiply_add_pairs
from radixserve.kernels.cpu.memory import emit_move
from radixserve.kernels.cpu.pair_tiles import Tile, TileEmitter, emit_place_of, unpack_tile
from radixserve.kernels.cpu.rounding import PIECE_SPANS, ROW_TERMS, SPAN_STEPS
from radixserve.kernels.cpu.tiles import ROUND, STRIP
from radixserve.kernels.cpu.vector import FLOATS_IR, LANES, WORDS_IR
from radixserve.kernels.cpu.winograd import RUN

WINOGRAD_ROWS = 8  # a taller tile stalls at the end of each span, and a lower one loads more
COLUMN_TERM_FLOATS = PIECE_SPANS * STRIP
_PANELS = (0, 1)


def _emit_step(builder: Any, tile: Tile, index: Any, step: int) -> list[Any]:
    places = (emit_place_of(builder, "int16x2", tile.widened, index, step, panel) for panel in _PANELS)
    return [emit_load_pairs(builder, "int16x2", place) for place in places]


def _emit_terms_of(builder: Any, column_terms: Any, span: Any, panel: int) -> Any:
    return emit_move(builder, column_terms, (span, 4 * STRIP), (panel, 4 * LANES))


@instruction(types.void, None, None)
def store_column_terms(builder: Any, value: Any, column_terms: Any) -> None:
    """The wa * wb of each span that a tile has widened, as int32."""
    tile, rounds = unpack_tile(builder, value), SPAN_STEPS // ROUND
    with cgutils.for_range(builder, builder.udiv(tile.num_steps, INT64(SPAN_STEPS))) as span:
        terms = [FLOATS_IR(0.0) for _ in _PANELS]
        for step in range(0, SPAN_STEPS, RUN):
            index = builder.add(builder.mul(span.index, INT64(rounds)), INT64(step // ROUND))
            firsts, seconds = (_emit_step(builder, tile, index, step % ROUND + each) for each in range(2))
            terms = [
                emit_multiply_add_pairs(builder, *each) for each in zip(firsts, seconds, terms, strict=True)
            ]
        for panel in _PANELS:
            place = _emit_terms_of(builder, column_terms, span.index, panel)
            builder.store(terms[panel], builder.bitcast(place, FLOATS_IR.as_pointer()))


class _WinogradEmitter(TileEmitter):
    """A span's sums start from the row's term, and lose the column's at its end. On the way they may wrap."""

    def __init__(self, builder: Any, tile: Tile, column_terms: Any) -> None:
        super().__init__(builder, "int16x2", tile, WINOGRAD_ROWS, _PANELS)
        self.column_terms = column_terms

    def _first_sums(self, row: int, span: Any) -> Any:
        return self._factor(row, (ROW_TERMS, 4), (span, 4))

    def _round(self, index: Any, _: Any) -> None:
        for start in range(0, ROUND, RUN):
            firsts, seconds = (self._weights(index, step) for step in (start, start + 1))
            for row in range(self.height):
                first, second = (self._pairs(row, index, step) for step in (start, start + 1))
                for panel in _PANELS:
                    add = self.builder.add
                    self._accumulate(row, panel, add(first, seconds[panel]), add(second, firsts[panel]))
            for step in range(start + 2, start + RUN):
                weights = self._weights(index, step)
                for row in range(self.height):
                    pairs = self._pairs(row, index, step)
                    for panel in _PANELS:
                        self._accumulate(row, panel, pairs, weights[panel])

    def _weights(self, index: Any, step: int) -> list[Any]:
        self._prefetch(index, step)
        return _emit_step(self.builder, self.tile, index, step)

    def _fetched_offsets(self, step: int) -> Sequence[int]:
        """Many tiles share the fetching of a piece."""
        return () if step % 2 else (0,)

    def _pairs(self, row: int, index: Any, step: int) -> Any:
        return self.builder.bitcast(self._factor(row, (index, 4 * ROUND), (step, 4)), PAIRS_IR)

    def _accumulate(self, row: int, panel: int, a: Any, b: Any) -> None:
        held = self.sums[row, panel]
        self.builder.store(emit_multiply_add_pairs(self.builder, a, b, self.builder.load(held)), held)

    def _end_span(self, span: Any) -> None:
        builder = self.builder
        for (_, panel), held in self.sums.items():
            terms = emit_load(builder, "float32", _emit_terms_of(builder, self.column_terms, span, panel))
            words = (builder.bitcast(each, WORDS_IR) for each in (builder.load(held), terms))
            builder.store(builder.bitcast(builder.sub(*words), FLOATS_IR), held)
        super()._end_span(span)


@instruction(types.void, None, None)
def multiply_winograd_tile(builder: Any, value: Any, column_terms: Any) -> None:
    """Of `WINOGRAD_ROWS`, and the widened weights."""
    _WinogradEmitter(builder, unpack_tile(builder, value), column_terms).emit()
