"""Rows whose state overflows the registers: a few rows at a time, and of those one band of columns after another.

A band's state about fits the registers, and goes to scratch only if its group goes on. Each column takes its rows in
the order that it would alone, so the bits are the same.
"""

from __future__ import annotations

import operator

from ..control import Variable, Variables, branch, loop, repeat, when
from ..formats import ITEM_SIZE
from ..messages import Edge
from ..prefetching import CACHE_LINE, Prefetch, prefetch_scattered
from ..reducers import REDUCERS, LogSumExp, State
from ..reductions import Reduction, Segments
from ..tables import EDGE, FEATURE, Table
from ..target import FIRST_COLUMN, Extent, Place, Tile
from ..values import BOOL, I64, U64, Value, clamp, constant, is_float, minimum, select
from .accumulator import settle_if_crowded
from .chunk import Chunk, Piece
from .lookahead import STRETCH_BYTES, fanned
from .riding import Rider
from .target import host
from .tuning import BEYOND_CACHE, Tuning

ROWS = 16
BYTES_AHEAD, FEWEST_AHEAD, MOST_AHEAD = 8192, 8, 32  # the last two in rows
BAND_BYTES = 256  # of state: half the registers. The last band takes up to half as much again, to leave no thin one.
LONGEST_SCATTERED, LONGEST_STREAMED = 4 << 10, 16 << 10  # bytes. Longer rows leave the cache before their turn.
TURN_BYTES = 2 * CACHE_LINE  # that are asked of one stream, before the next has its turn


def _pay(tile: Tile, reduction: Reduction, segments: Segments, extent: Extent) -> bool:
    """The processor itself fetches a plain stream best. Exponentials need a whole row to hide their latency."""
    message, reducer = reduction.message, REDUCERS[reduction.reducer]
    is_scattered, is_decoded = bool(segments.scattered(message.tables)), ITEM_SIZE[message.tables[0].format] < 4
    if not is_float(message.work) or isinstance(reducer, LogSumExp):
        return False
    if reduction.row_bytes(extent) > (LONGEST_SCATTERED if is_scattered else LONGEST_STREAMED):
        return False
    if tile.unrolled_lanes:  # Only a state of several fields spills enough.
        return reducer.cost > 1 and tile.vectors * reduction.vector_bytes(tile) >= 2 * BAND_BYTES
    return message.winners is None if is_decoded else reducer.cost > 1 or is_scattered


def cut(tile: Tile, reduction: Reduction, segments: Segments, extent: Extent, tuning: Tuning) -> Tile:
    """The tile with bands, where they pay."""
    vector_bytes = reduction.vector_bytes(tile)
    if not (tuning.takes_bands and vector_bytes and _pay(tile, reduction, segments, extent)):
        return tile
    vectors = tile.vectors_in(operator.index(extent.width))
    # Of a variance's four fields, the count is shared, and the origin seldom changes.
    band = BAND_BYTES * (2 if REDUCERS[reduction.reducer].counts_edges else 1) // vector_bytes
    whole_bands = max((vectors - band // 2 - 1) // band, 0)
    return tile._replace(bands=(band, vectors - whole_bands * band)) if 2 * vectors >= band else tile


class Bands:
    def __init__(self, chunk: Chunk, segments: Segments, rider: Rider | None) -> None:
        self.chunk, self.segments, self.rider = chunk, segments, rider
        self.reduction, self.row = chunk.reduction, chunk.row
        tables = chunk.reduction.message.tables
        self.rows_ahead = clamp(BYTES_AHEAD // self.reduction.row_bytes(self.row.extent), FEWEST_AHEAD, MOST_AHEAD)
        self.scattered = segments.scattered(tables)
        self.streamed = [t for t in tables if t.role == EDGE and t.per == FEATURE and t not in self.scattered]

    def reduce(self, piece: Piece) -> None:
        position, goes_on = Variable(piece.begin), Variable(constant(True, BOOL))
        for _ in repeat(goes_on.get):
            begin = position.get()
            end = minimum(begin + ROWS, piece.end)
            self._add(piece, begin, end)
            if self.rider:
                for at in loop(begin, end):
                    later = self._later_edge(at) if self.segments.order else None
                    self.rider.write(self.segments.edge_at(at, piece.group), later)
            position.set(end)
            goes_on.set(end < piece.end)

    def _later_edge(self, position: Value) -> Edge:
        return self.segments.edge_near(position + self.rows_ahead, self.row.extent)

    def _add(self, piece: Piece, begin: Value, end: Value) -> None:
        reduction, row, scratch, tail = self.reduction, self.row, self.chunk.chunks.carries, self.chunk.tail
        for at in loop(begin, end):  # Asked for together, several rows' pages are looked up at once.
            wide = prefetch_scattered(self.scattered, row.batch, self._later_edge(at), row.extent, row.tile).tables
        cursors = [Variable(table.address_of(FIRST_COLUMN._replace(batch=row.batch), begin)) for table in self.streamed]
        for band in row.bands():
            registers = [Variables(reduction.identity(place.lanes)) for place in band]
            with when(begin > piece.begin):
                for place, state in zip(band, registers, strict=True):
                    state.set(scratch.load(reduction, place, tail))
            for at in loop(begin, end):
                for table, cursor in zip(self.streamed, cursors, strict=True):
                    self._stream(table, cursor, band, at)
                edge, places = self.segments.edge_at(at, piece.group), Prefetch(wide, self._later_edge(at)).during(band)
                for place, state in zip(places, registers, strict=True):
                    state.set(reduction.step(self._with_shared_count(state.get(), at - piece.begin), place, edge))
                    settle_if_crowded(state.get(), len(band))
            self._put_away(piece, end, band, registers)

    def _with_shared_count(self, state: State, count: Value) -> State:
        """One register then counts for all the vectors, and leaves room for a wider band to hide a division."""
        if not REDUCERS[self.reduction.reducer].counts_edges:
            return state
        return count.to(state[0].kind).spread(state[0].lanes), *state[1:]

    def _put_away(self, piece: Piece, end: Value, band: list[Place], registers: list[Variables]) -> None:
        states = {id(place): state.get() for place, state in zip(band, registers, strict=True)}
        with branch(end < piece.end) as (going, done):
            with going:
                for place in band:
                    self.chunk.chunks.carries.store(place, self.chunk.tail, states[id(place)])
            with done:
                self.chunk.close(lambda place: states[id(place)], piece, is_hot=False, band=band)

    def _stream(self, table: Table, cursor: Variable, band: list[Place], position: Value) -> None:
        """`cursor` moves as if whole rows were read, so a large dense table is asked for in the order of its memory."""
        extent, item = self.row.extent, ITEM_SIZE[table.format]
        is_dense = table.row_stride == extent.heads * extent.width * item
        fans_out = is_dense & (extent.batches * extent.edges * table.row_stride >= BEYOND_CACHE)
        near, size = table.address_of(band[0], position + self.rows_ahead), len(band) * self.row.tile.lanes * item
        for offset in range(0, size, TURN_BYTES):
            turn = (cursor.get() + offset).view(U64) // TURN_BYTES
            far = fanned(turn, STRETCH_BYTES // TURN_BYTES).view(I64) * TURN_BYTES
            for line in range(0, TURN_BYTES, CACHE_LINE):
                host().prefetch(select(fans_out, far, near + offset), line)
        cursor.add(size)
