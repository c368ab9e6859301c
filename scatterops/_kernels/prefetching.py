"""Asks the CPU for the rows that a later edge will read."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from .formats import ITEM_SIZE
from .messages import Edge, Message
from .tables import EDGE, FEATURE, HEAD, ROW, Table
from .target import FIRST_COLUMN, Extent, Place, Tile, target
from .values import Value, clamp, minimum

CACHE_LINE = 64
SCATTERED_BYTES_AHEAD, MOST_BYTES_AHEAD = 4096, 16384
FAR_ROWS, FAR_BYTES = 128, 12288


def scattered_rows_ahead(row_bytes: Value, fewest: int, most: int) -> Value:
    """Very long rows get fewer than `fewest`, or they would leave the cache again before their turn."""
    return minimum(clamp(SCATTERED_BYTES_AHEAD // row_bytes, fewest, most), MOST_BYTES_AHEAD // row_bytes + 1)


def far_rows_ahead(row_bytes: Value, most: Any = FAR_ROWS) -> Value:
    """For a processor that `fetches_far`. They fill at most a quarter of its L1."""
    return minimum(FAR_BYTES // row_bytes + 1, most)


class Prefetch(NamedTuple):
    """A row's lines are asked for one by one, between the steps of the present row. A burst would stall them."""

    tables: list[Table]
    later: Edge
    level: int | None = None  # of the cache, if not the processor's usual one

    def during(self, places: Iterable[Place], first_turn: int = 0) -> Iterator[Place]:
        for turn, place in enumerate(places, first_turn):
            for table in self.tables:
                if turn * place.lanes * ITEM_SIZE[table.format] % CACHE_LINE == 0:
                    table.prefetch(place, self.later.row_of(table), level=self.level)
            yield place


def prefetch_scattered(
    tables: list[Table],
    batch: Any,
    later: Edge,
    extent: Extent,
    tile: Tile,
    leading_lines: int | None = None,
    level: int | None = None,
) -> Prefetch:
    """Asks for the end of each row, since a row need not start a line, and gives what is left to ask for.

    With `leading_lines` it asks for the start, and leaves the rest to the processor.
    """
    wide, first = [], FIRST_COLUMN._replace(batch=batch)
    for table in tables:
        row, item = later.row_of(table), ITEM_SIZE[table.format]
        if table.per == HEAD:
            for head in (0, (tile.joined[0] if tile.joined else extent.heads) - 1):
                table.prefetch(first._replace(head=head), row, level=level)
        elif table.per == ROW or 0 < tile.unrolled_lanes * item <= 16:
            table.prefetch(first, row, level=level)
        elif leading_lines:
            for line in range(leading_lines):
                table.prefetch(first, row, line * CACHE_LINE, level)
        else:
            table.prefetch(first, row, extent.heads * extent.width * item - 1, level)
            wide.append(table)
    return Prefetch(wide, later, level)


def follow_edges(message: Message, order: Table | None, ends: list[Table | None], batch: Any, position: Any) -> None:
    """Asks for what comes later in the tables that are read in order, a few bytes an edge."""
    in_order = [order] if order else [table for table in message.tables if table.role == EDGE]
    for table in filter(None, [*ends, *in_order]):
        target().follow(table, position, batch)


def forestall_overrun(tables: list[Table], batch: Any, edge: Edge, extent: Extent) -> None:
    """For rows that must be read in order, to keep a sum's bits. Their ends go first, which hides that order."""
    for table in tables:
        if table.per == FEATURE and target().overruns_rows and not target().fetches_far:
            last = extent.heads * extent.width * ITEM_SIZE[table.format] - 1
            table.prefetch(FIRST_COLUMN._replace(batch=batch), edge.row_of(table), last, level=1)
