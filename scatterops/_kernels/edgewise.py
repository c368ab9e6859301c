"""The second primitive, for both devices: one message for each edge, written whole or summed over each head."""

from __future__ import annotations

import operator

from .control import Variable, branch, when
from .formats import ITEM_SIZE
from .indexing import check_index
from .messages import Edge, Message
from .tables import EDGE, FEATURE, HEAD, Table
from .target import Extent, Place, Row, Tile, target
from .values import Value, constant, minimum, select

CACHE_LINE = 64
EDGES_AHEAD = 16


def prefetch(tables: list[Table], place: Place, edge: Edge, tile: Tile) -> None:
    """Asks for what a later edge will read at this place, once for each cache line where that is known."""
    for table in tables:
        address = table.address_of(place, edge.row_of(table))
        vector_bytes = place.lanes * ITEM_SIZE[table.format]
        if not isinstance(place.slot, int):
            target().prefetch(address)
        elif table.per != FEATURE:
            if place.slot == 0:
                target().prefetch(address)
        else:
            if place.slot * vector_bytes % CACHE_LINE == 0:
                target().prefetch(address)
            if place.slot + 1 == tile.heads * tile.vectors and (place.slot + 1) * vector_bytes > 16:
                target().prefetch(address + (vector_bytes - 1))  # A row need not start a line.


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
        with branch(edge.group.below(extent.groups), likely=True) as (grouped, alone):
            with grouped:
                (_write_sums if out.per == HEAD else _write_whole)(message, out, row, edge, later, tile)
            with alone:
                for place in row.places():
                    out.store(place, position, constant(absent, message.work))


def _value(message: Message, place: Place, edge: Edge, later: Edge, tile: Tile) -> Value:
    if tile.lanes > 1:
        prefetch([table for table in message.tables if table.role != EDGE], place, later, tile)
    return message.value(place, edge)


def _write_whole(message: Message, out: Table, row: Row, edge: Edge, later: Edge, tile: Tile) -> None:
    for place in row.places():
        out.store(place, edge.id, _value(message, place, edge, later, tile))


def _write_sums(message: Message, out: Table, row: Row, edge: Edge, later: Edge, tile: Tile) -> None:
    for head in row.heads():
        sums = Variable(constant(0, message.work, tile.lanes))
        for place in row.places_in(head):
            sums.add(select(place.fresh(), _value(message, place, edge, later, tile), 0))
        total = row.total(sums.get().fold(operator.add))
        with when(row.is_leader()):
            out.store(Place(row.batch, head, 0, 1, 0), edge.id, total)
