"""Which rows a reduction on the CPU asks for before their turn, and how far ahead."""

from __future__ import annotations

import math

from ..control import Variable, when
from ..formats import ITEM_SIZE
from ..messages import Edge
from ..prefetching import (
    CACHE_LINE,
    FAR_ROWS,
    Prefetch,
    far_rows_ahead,
    follow_edges,
    prefetch_scattered,
    scattered_rows_ahead,
)
from ..reductions import Reduction, Segments
from ..tables import EDGE, SOURCE, Table
from ..target import FIRST_COLUMN, Extent
from ..values import BOOL, I64, Value, call, constant, select
from .rows import HostRow
from .target import host
from .tuning import BEYOND_CACHE, Tuning

STRETCH_BYTES = 16 << 10  # at most, and over half of that
PAGES_TOGETHER = 8
LED_ROW, LED_SOURCE_ROW = 256, 512  # bytes. Source rows are read again and again, so many are in the cache.
BRIEF_ROW = 128  # bytes. Asking for such a row takes as many instructions as adding it.
NEAR_ROW = 1024  # bytes. From there on, rows that are read once lose by being fetched far.
CACHED_ROWS = 10 << 20  # bytes
FAR_STREAMED_ROWS = range(17, 512)  # bytes in a row that is read in order, and gains by being fetched far
SHORT_ROW = 64  # numbers. Beside them, 16 registers have room for a whole message.


def fetches_far(reduction: Reduction, segments: Segments, extent: Extent, tuning: Tuning) -> bool:
    """It is compiled in. In a kernel with both ways, a huge `src` can take nearly twice as long."""
    rows = reduction.message.tables[0]
    if not (tuning.fetches_far and segments.scattered(reduction.message.tables)):
        return False
    return bool(rows.role != EDGE or reduction.row_bytes(extent) < NEAR_ROW)


def _most_far_rows(table: Table, extent: Extent, row_bytes: Value) -> Value:
    """Memory is twice as far away as L3. Sources are taken to be as many as the groups."""
    rows = extent.edges if table.role == EDGE else extent.groups
    from_memory = select(row_bytes <= CACHE_LINE // 2, 2 * FAR_ROWS, FAR_ROWS)
    return select(rows * row_bytes < CACHED_ROWS, FAR_ROWS // 2, from_memory)


def fanned(number: Value, stretch: Value | int) -> Value:
    """Visits the next four stretches by turns, which memory serves as four streams. `stretch` is a power of two."""
    last = 4 * stretch - 1
    return (number | last) + 1 + (number & 3) * stretch + ((number & last) >> 2)


class Lookahead:
    """Serves one chunk. `is_hot` is as in `Row.places_in`."""

    def __init__(self, reduction: Reduction, segments: Segments, row: HostRow, is_hot: bool, is_far: bool) -> None:
        self.message, self.segments, self.row = reduction.message, segments, row
        extent, tile, tables, tuning = row.extent, row.tile, reduction.message.tables, host().tuning
        self.scattered = segments.scattered(tables)
        streamed = [t for t in tables if t.role == EDGE]
        if tuning.streams_unaided:
            streamed = [t for t in streamed if ITEM_SIZE[t.format] < 4 or 0 < tile.vectors <= 2]
        item = ITEM_SIZE[tables[0].format]
        streams_far = tuning.fetches_far and not self.scattered and tile.unrolled_lanes * item in FAR_STREAMED_ROWS
        self.streamed = streamed if streams_far or (tile.lanes >= 8 and not self.scattered) else []
        is_long = not 0 < tile.unrolled_lanes <= SHORT_ROW
        self.finds_pages = tuning.finds_pages and self.scattered and is_long
        row_bytes = reduction.row_bytes(extent)
        if is_far:
            self.rows_ahead = far_rows_ahead(row_bytes, _most_far_rows(tables[0], extent, row_bytes))
        elif self.scattered:
            self.rows_ahead = scattered_rows_ahead(row_bytes, 8, 32) * tuning.cache_level
        elif streams_far:
            self.rows_ahead = tuning.short_rows_bytes_ahead // row_bytes + 1
        else:
            self.rows_ahead = (tuning.bytes_ahead if item >= 4 else tuning.bytes_ahead_to_decode) // row_bytes + 1
        head_bytes = tile.vectors * tile.lanes * item or math.inf
        is_brief = self.scattered and not is_long and tile.heads * head_bytes <= BRIEF_ROW
        self.brief_rows_ahead = Variable(self.rows_ahead) if is_brief else None
        self.cache_level = 1 if is_far or streams_far else None
        fans_out = tuning.fans_out_from is not None and head_bytes >= tuning.fans_out_from
        self.may_fan_out = fans_out and self.streamed and is_hot and item > 1
        # The processor follows a row only as fast as it is read, so there must be little work for each byte.
        shortest = LED_SOURCE_ROW if tables[0].role == SOURCE else LED_ROW
        is_led = is_hot and item >= 4 and head_bytes * (tile.heads or 2) >= shortest  # A loop has 2 or more.
        self.leading_lines = tuning.leading_lines if is_led else None
        is_beyond_cache = extent.batches * extent.edges * row_bytes >= BEYOND_CACHE
        self.repays_fanning_out = is_beyond_cache & (extent.edges > tuning.fans_out_over * extent.groups)
        self.stretch = 1 << (63 - call("llvm.ctlz.i64", I64, STRETCH_BYTES // row_bytes | 1, constant(True, BOOL)))

    def open_group(self, end: Value) -> None:
        """Takes two jobs out of the group's loop: following the edges, and keeping later ones in range."""
        if host().fetches_far and self.segments.order and self.segments.sources:
            follow_edges(self.message, self.segments.order, [self.segments.sources], self.row.batch, end)
        if self.brief_rows_ahead:
            edges = self.row.extent.edges
            with when(end > edges - self.rows_ahead, likely=False):
                self.brief_rows_ahead.set(edges - end)

    def open_run(self, run: list[Value]) -> None:
        if host().follows_edges and not self.streamed:
            follow_edges(self.message, self.segments.order, [self.segments.sources], self.row.batch, run[0])
        if self.finds_pages:
            self._find_pages(run)

    def in_order(self, position: Value) -> Prefetch:
        if self.scattered:
            row, choices = self.row, (self.leading_lines, self.cache_level)
            later = self._later_edge(position)
            return prefetch_scattered(self.scattered, row.batch, later, row.extent, row.tile, *choices)
        return Prefetch(self.streamed, Edge(position + self.rows_ahead), self.cache_level)

    def fanned_out(self, position: Value) -> Prefetch:
        return Prefetch(self.streamed, Edge(fanned(position, self.stretch)))

    def _later_edge(self, position: Value) -> Edge:
        if self.brief_rows_ahead:
            return self.segments.edge_at(position + self.brief_rows_ahead.get())
        return self.segments.edge_near(position + self.rows_ahead, self.row.extent)

    def _find_pages(self, run: list[Value]) -> None:
        """Even a prefetch waits for the page tables. Long rows would wait one by one, so several ask at once."""
        first, table = FIRST_COLUMN._replace(batch=self.row.batch), self.scattered[0]
        with when((run[0] & (PAGES_TOGETHER - 1)) < len(run)):
            for ahead in range(PAGES_TOGETHER // 2, PAGES_TOGETHER * 3 // 2):
                table.prefetch(first, self._later_edge(run[0] + ahead).row_of(table))
