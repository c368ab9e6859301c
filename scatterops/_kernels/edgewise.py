"""The second traversal, for both devices: one message for each edge, written whole or summed over each head."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

from .control import Variable, branch, loop, when
from .formats import ITEM_SIZE
from .indexing import check_index
from .messages import Edge, Message
from .tables import EDGE, FEATURE, HEAD, Table
from .target import FIRST_COLUMN, Extent, Place, Row, Tile, target
from .values import Value, constant, minimum, select

CACHE_LINE = 64
LONG_ROW = 512  # bytes
EDGES_AHEAD = 16


def prefetch(tables: list[Table], batch: Any, edge: Edge, extent: Extent, tile: Tile) -> None:
    """Asks for the rows that a later edge will read. The hardware fetches most of a long row better by itself."""
    for table in tables:
        first, item = table.address_of(FIRST_COLUMN._replace(batch=batch), edge.row_of(table)), ITEM_SIZE[table.format]
        target().prefetch(first)
        size, known_size = extent.heads * extent.width * item, tile.heads * tile.vectors * tile.lanes * item
        if table.per != FEATURE or 0 < known_size <= 16:
            continue
        lines: Iterable[Any]
        if known_size:
            lines = range(CACHE_LINE, known_size if known_size <= LONG_ROW else LONG_ROW // 2, CACHE_LINE)
        else:
            lines = loop(CACHE_LINE, select(size <= LONG_ROW, size, LONG_ROW // 2), CACHE_LINE)
        for line in lines:
            target().prefetch(first + line)
        target().prefetch(first + (size - 1))  # A row need not start a line.


def map_edges(
    message: Message,
    out: Table,
    keys: Table | None,
    sources: Table | None,
    extent: Extent,
    tile: Tile,
    check: bool,
    absent: float,
) -> None:
    """An edge with no group gets `absent`. Without `keys`, each edge is its own group."""

    def edge_at(position: Value) -> Edge:
        return Edge(
            position, position if keys is None else keys[position], None if sources is None else sources[position]
        )

    if check and keys is not None:  # First, so that a refused call on the CPU writes nothing.
        check_index(keys, extent.edges, extent.groups, ascending=False)
    for position, row in target().rows(extent.edges, extent, tile):
        edge, later = edge_at(position), edge_at(minimum(position + EDGES_AHEAD, extent.edges - 1))
        if tile.lanes > 1 and target().prefetches:
            prefetch([table for table in message.tables if table.role != EDGE], row.batch, later, extent, tile)
        with branch(edge.group.below(extent.groups), likely=True) as (grouped, alone):
            with grouped:
                (_write_sums if out.per == HEAD else _write_whole)(message, out, row, edge, tile)
            with alone:
                for place in row.places():
                    out.store(place, position, constant(absent, message.work))


def _write_whole(message: Message, out: Table, row: Row, edge: Edge, tile: Tile) -> None:
    for place in row.places(is_hot=True):
        out.store(place, edge.id, message.value(place, edge))


def _write_sums(message: Message, out: Table, row: Row, edge: Edge, tile: Tile) -> None:
    for head in row.heads():
        sums = Variable(constant(0, message.work, tile.lanes))
        for place in row.places_in(head, is_hot=True):
            sums.add(select(place.fresh(), message.value(place, edge), 0))
        total = row.total(sums.get().fold(operator.add))
        with when(row.is_leader()):
            out.store(Place(row.batch, head, 0, 1, 0), edge.id, total)
