"""The CPU's inner loop: the rows of one group, reduced into one row of state."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from ..control import Variable, Variables, branch, runs, when
from ..formats import ITEM_SIZE
from ..messages import Edge
from ..prefetching import Prefetch, far_rows_ahead, follow_edges, prefetch_scattered, scattered_rows_ahead
from ..reducers import REDUCERS, State
from ..reductions import Reduction, Segments
from ..tables import EDGE, ROW, SOURCE
from ..target import FIRST_COLUMN, Extent, Place
from ..values import BOOL, I64, Value, call, constant, minimum
from .chunk import Chunk
from .target import host
from .tuning import BEYOND_CACHE, Tuning

STRETCH_BYTES = 16 << 10  # at most, and over half of that
LONG_ROWS_TOGETHER = 2  # Scattered rows share a pass over a state in scratch.
PAGES_TOGETHER = 8
LED_ROW, LED_SOURCE_ROW = 256, 512  # bytes. Source rows are read again and again, so many are in the cache.
BRIEF_ROW = 128  # bytes. Asking for such a row takes as many instructions as adding it.
NEAR_ROW, NEAR_TABLE = 1024, 2 << 30  # bytes. From either on, rows that are read once lose by being fetched far.
SHORT_ROW = 64  # numbers. Beside them, 16 registers have room for a whole message.


def fetches_far(reduction: Reduction, segments: Segments, extent: Extent, tuning: Tuning) -> bool:
    """It is compiled in. In a kernel with both ways, a huge `src` can take nearly twice as long."""
    rows = reduction.message.tables[0]
    if not (tuning.fetches_far and segments.scattered(reduction.message.tables)):
        return False
    row_bytes = extent.heads * extent.width * ITEM_SIZE[rows.format]
    return bool(
        rows.role != EDGE or row_bytes <= BRIEF_ROW or (row_bytes < NEAR_ROW and extent.edges * row_bytes < NEAR_TABLE)
    )


class Accumulator:
    """The state is in registers if the row's loops are unrolled, and otherwise in a row of scratch."""

    def __init__(self, chunk: Chunk, segments: Segments, is_far: bool) -> None:
        reduction, row, tuning = chunk.reduction, chunk.row, host().tuning
        self.reduction, self.segments, self.row = reduction, segments, row
        self.scratch, self.scratch_row = chunk.chunks.carries, chunk.tail
        extent, tile, tables = row.extent, row.tile, reduction.message.tables
        self.registers = [Variables(reduction.identity(tile.lanes)) for _ in range(tile.heads * tile.vectors)]
        self.is_hot = REDUCERS[reduction.reducer].cost <= 2
        self.scattered = segments.scattered(tables)
        streamed = [t for t in tables if t.role == EDGE]
        if tuning.streams_unaided:
            streamed = [t for t in streamed if ITEM_SIZE[t.format] < 4 or 0 < tile.vectors <= 2]
        self.streamed = streamed if tile.lanes >= 8 and not self.scattered else []
        is_long = not 0 < len(self.registers) * tile.lanes <= SHORT_ROW
        self.finds_pages = tuning.finds_pages and self.scattered and self.is_hot and is_long
        item = ITEM_SIZE[tables[0].format]
        row_bytes = extent.heads * extent.width * item
        if is_far:
            self.rows_ahead = far_rows_ahead(row_bytes)
        elif self.scattered:
            self.rows_ahead = scattered_rows_ahead(row_bytes, 8, 32) * tuning.cache_level
        else:
            self.rows_ahead = (tuning.bytes_ahead if item >= 4 else tuning.bytes_ahead_to_decode) // row_bytes + 1
        head_bytes = tile.vectors * tile.lanes * item or math.inf
        self.is_brief = not is_long and tile.heads * head_bytes <= BRIEF_ROW
        self.brief_rows_ahead = Variable(self.rows_ahead)
        self.cache_level = 1 if is_far else None
        fans_out = tuning.fans_out_from is not None and head_bytes >= tuning.fans_out_from
        self.may_fan_out = fans_out and self.streamed and self.is_hot and item > 1
        # The processor follows a row only as fast as it is read, so there must be little work for each byte.
        shortest = LED_SOURCE_ROW if tables[0].role == SOURCE else LED_ROW
        is_led = self.is_hot and item >= 4 and head_bytes * (tile.heads or 2) >= shortest  # A loop has 2 or more.
        self.leading_lines = tuning.leading_lines if is_led else None
        self.is_beyond_cache = extent.batches * extent.edges * row_bytes >= BEYOND_CACHE
        self.stretch = 1 << (63 - call("llvm.ctlz.i64", I64, STRETCH_BYTES // row_bytes | 1, constant(True, BOOL)))

    def __getitem__(self, place: Place) -> State:
        if self.registers:
            return self.registers[place.slot].get()
        return self.scratch.load(self.reduction, place, self.scratch_row)

    def __setitem__(self, place: Place, state: State) -> None:
        if self.registers:
            self.registers[place.slot].set(state)
        else:
            self.scratch.store(place, self.scratch_row, state)

    def _places_to_read(self) -> Iterator[Place]:
        if self.scattered and self.is_hot and self.row.tile.lanes > 1 and host().overruns_rows:
            return self.row.places_from_both_ends(ITEM_SIZE[self.scattered[0].format])
        return self.row.places(self.is_hot)

    def _later_edge(self, position: Value) -> Edge:
        return self.segments.edge_at(minimum(position + self.rows_ahead, self.row.extent.edges - 1))

    def _later_brief_edge(self, position: Value) -> Edge:
        return self.segments.edge_at(position + self.brief_rows_ahead.get())

    def _look_no_further(self, end: Value) -> None:
        """Keeps a group's later edges in range, which takes that bound out of its loop."""
        edges = self.row.extent.edges
        with when(end > edges - self.rows_ahead, likely=False):
            self.brief_rows_ahead.set(edges - end)

    def _ahead_of(self, position: Value) -> Prefetch:
        if self.scattered:
            later = self._later_brief_edge(position) if self.is_brief else self._later_edge(position)
            row, choices = self.row, (self.leading_lines, self.cache_level)
            return prefetch_scattered(self.scattered, row.batch, later, row.extent, row.tile, *choices)
        return Prefetch(self.streamed, Edge(position + self.rows_ahead))

    def _fanned_out(self, position: Value) -> Prefetch:
        """Asks for the next four stretches of rows by turns, which memory serves as four streams."""
        last = 4 * self.stretch - 1
        later = (position | last) + 1 + (position & 3) * self.stretch + ((position & last) >> 2)
        return Prefetch(self.streamed, Edge(later))

    def _find_pages(self, run: list[Value]) -> None:
        """Even a prefetch waits for the page tables. Long rows would wait one by one, so several ask at once."""
        first, table = FIRST_COLUMN._replace(batch=self.row.batch), self.scattered[0]
        with when((run[0] & (PAGES_TOGETHER - 1)) < len(run)):
            for ahead in range(PAGES_TOGETHER // 2, PAGES_TOGETHER * 3 // 2):
                table.prefetch(first, self._later_edge(run[0] + ahead).row_of(table))

    def _factors(self, edge: Edge) -> list[Value | None]:
        """The numbers that serve a whole row. LLVM would load them again after each store to scratch."""
        first, tables = FIRST_COLUMN._replace(batch=self.row.batch), self.reduction.message.tables
        return [table.fetch(first, edge.row_of(table)) if table.per == ROW else None for table in tables]

    def reduce(self, group: Value, begin: Value, end: Value) -> None:
        """Leaves the state of positions `begin:end`."""
        for place in self.row.places(self.is_hot):
            self[place] = self.reduction.identity(place.lanes)
        if self.scattered and self.is_brief:
            self._look_no_further(end)
        if not self.may_fan_out:
            self._add(group, begin, end, self._ahead_of)
            return
        with branch(self.is_beyond_cache) as (far, near):
            with far:
                self._add(group, begin, end, self._fanned_out)
            with near:
                self._add(group, begin, end, self._ahead_of)

    def _add(self, group: Value, begin: Value, end: Value, ahead_of: Callable[[Value], Prefetch]) -> None:
        segments = self.segments
        for run in runs(begin, end, LONG_ROWS_TOGETHER if self.scattered and self.is_hot and not self.registers else 1):
            if not self.streamed:
                follow_edges(self.reduction.message, segments.order, [segments.sources], self.row.batch, run[0])
            if self.finds_pages:
                self._find_pages(run)
            edges, places = [segments.edge_at(position, group) for position in run], self._places_to_read()
            for position in run:
                places = ahead_of(position).during(places)
            factors = [self._factors(edge) for edge in edges]
            for place in places:
                state = self[place]
                for edge, fetched in zip(edges, factors, strict=True):
                    state = self.reduction.step(state, place, edge, fetched)
                if len(self.registers) * len(state) * place.lanes > SHORT_ROW:
                    for field in state:
                        host().settle(field)
                self[place] = state
