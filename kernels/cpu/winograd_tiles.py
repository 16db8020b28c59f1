"""Tiles that multiply by Winograd's inner product. A piece's first also widens the weights for the others."""

from collections.abc import Sequence
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from radixserve.kernels.cpu.elements import emit_load
from radixserve.kernels.cpu.instructions import INT64, instruction
from radixserve.kernels.cpu.integers import PAIRS_IR, emit_load_pairs, emit_multiply_add_pairs
from radixserve.kernels.cpu.memory import emit_move
from radixserve.kernels.cpu.pair_tiles import Tile, TileEmitter, emit_place_of, strip_element, unpack_tile
from radixserve.kernels.cpu.rounding import PIECE_SPANS, ROW_TERMS, SPAN_STEPS
from radixserve.kernels.cpu.tiles import ROUND, STRIP
from radixserve.kernels.cpu.vector import FLOATS_IR, LANES, WORDS_IR
from radixserve.kernels.cpu.winograd import RUN

WINOGRAD_ROWS = 8  # a taller tile stalls at the end of each span, and a lower one loads more
COLUMN_TERM_FLOATS = PIECE_SPANS * STRIP
_PANELS = (0, 1)
_SPAN_ROUNDS, _LAST_STEP = SPAN_STEPS // ROUND, ROUND - 1


def _emit_terms_of(builder: Any, column_terms: Any, span: Any, panel: int) -> Any:
    return emit_move(builder, column_terms, (span, 4 * STRIP), (panel, 4 * LANES))


class _WinogradEmitter(TileEmitter):
    """A span's sums start from the row's term, and lose the column's at its end. On the way they may wrap.

    Each round's last step waits for the span's end, to give the multipliers work while the sums are scaled.
    """

    def __init__(self, builder: Any, tile: Tile, column_terms: Any) -> None:
        super().__init__(builder, "int16x2", tile, WINOGRAD_ROWS, _PANELS)
        self.column_terms = column_terms

    def _first_sums(self, row: int, span: Any) -> Any:
        return self._factor(row, (ROW_TERMS, 4), (span, 4))

    def _round(self, index: Any, _: Any) -> None:
        for start in range(0, ROUND, RUN):
            self._added_steps(index, start, self._weights(index, start), self._weights(index, start + 1))
            for step in range(start + 2, start + RUN):
                weights = self._weights(index, step)  # also prefetches and widens, so every step calls it
                if step != _LAST_STEP:
                    for row in range(self.height):
                        self._plain_step(row, index, step, weights)

    def _plain_step(self, row: int, index: Any, step: int, weights: list[Any]) -> None:
        pairs = self._pairs(row, index, step)
        for panel in _PANELS:
            self._accumulate(self.sums[row, panel], pairs, weights[panel])

    def _added_steps(self, index: Any, start: int, firsts: list[Any], seconds: list[Any]) -> None:
        add = self.builder.add
        for row in range(self.height):
            first, second = (self._pairs(row, index, step) for step in (start, start + 1))
            for panel in _PANELS:
                self._accumulate(
                    self.sums[row, panel], add(first, seconds[panel]), add(second, firsts[panel])
                )

    def _weights(self, index: Any, step: int) -> list[Any]:
        self._prefetch(index, step)
        return self._load_widened(index, step)

    def _load_widened(self, index: Any, step: int) -> list[Any]:
        places = (self._widened_place(index, step, panel) for panel in _PANELS)
        return [emit_load_pairs(self.builder, "int16x2", place) for place in places]

    def _fetched_offsets(self, step: int) -> Sequence[int]:
        """A line a step is enough, as no tile has over two thirds of the rows, and so of the fetching."""
        return (0,)

    def _pairs(self, row: int, index: Any, step: int) -> Any:
        return self.builder.bitcast(self._factor(row, (index, 4 * ROUND), (step, 4)), PAIRS_IR)

    def _accumulate(self, held: Any, a: Any, b: Any) -> None:
        self.builder.store(emit_multiply_add_pairs(self.builder, a, b, self.builder.load(held)), held)

    def _end_span(self, span: Any) -> None:
        builder, first = self.builder, self.builder.mul(span, INT64(_SPAN_ROUNDS))
        rounds = [builder.add(first, INT64(each)) for each in range(_SPAN_ROUNDS)]
        last_weights = [self._load_widened(index, _LAST_STEP) for index in rounds]
        places = (_emit_terms_of(builder, self.column_terms, span, panel) for panel in _PANELS)
        terms = [emit_load(builder, "float32", place) for place in places]
        for row in range(self.height):
            for index, weights in zip(rounds, last_weights, strict=True):
                self._plain_step(row, index, _LAST_STEP, weights)
            for panel in _PANELS:
                held = self.sums[row, panel]
                words = (builder.bitcast(each, WORDS_IR) for each in (builder.load(held), terms[panel]))
                builder.store(builder.bitcast(builder.sub(*words), FLOATS_IR), held)
            self._end_row(row, span, self._weight_scales(span))


class _WideningEmitter(_WinogradEmitter):
    """Widens a round ahead, so that its products never wait. It sums the columns' terms as it goes."""

    def __init__(self, builder: Any, stored: str, tile: Tile, column_terms: Any) -> None:
        super().__init__(builder, tile, column_terms)
        self.stored = stored
        self.terms = [cgutils.alloca_once_value(builder, FLOATS_IR(0.0)) for _ in _PANELS]
        for step in range(ROUND):
            self._widen(INT64(0), step)

    def _widen(self, index: Any, step: int) -> None:
        for panel in _PANELS:
            source = emit_place_of(self.builder, self.stored, self.tile.strip, index, step, panel)
            self._store_widened(emit_load_pairs(self.builder, self.stored, source), index, step, panel)

    def _weights(self, index: Any, step: int) -> list[Any]:
        weights = super()._weights(index, step)
        self._widen(self.builder.add(index, INT64(1)), step)
        return weights

    def _added_steps(self, index: Any, start: int, firsts: list[Any], seconds: list[Any]) -> None:
        for panel in _PANELS:
            self._accumulate(self.terms[panel], firsts[panel], seconds[panel])
        super()._added_steps(index, start, firsts, seconds)

    def _end_span(self, span: Any) -> None:
        builder = self.builder
        for panel, held in enumerate(self.terms):
            place = _emit_terms_of(builder, self.column_terms, span, panel)
            builder.store(builder.load(held), builder.bitcast(place, FLOATS_IR.as_pointer()))
            builder.store(FLOATS_IR(0.0), held)
        super()._end_span(span)


def _multiply_widening_tile(_: Any, tile_type: Any, terms_type: Any) -> Any:
    """Of `WINOGRAD_ROWS`. The matrix and `widened` must both have room for a round past the piece."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        _WideningEmitter(builder, strip_element(tile_type), unpack_tile(builder, values[0]), values[1]).emit()

    return types.void(tile_type, terms_type), emit


multiply_widening_tile = intrinsic(_multiply_widening_tile)


@instruction(types.void, None, None)
def multiply_winograd_tile(builder: Any, value: Any, column_terms: Any) -> None:
    """Of `WINOGRAD_ROWS`, with the weights and the terms that a widening tile has left."""
    _WinogradEmitter(builder, unpack_tile(builder, value), column_terms).emit()
