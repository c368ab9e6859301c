"""Maps several short rows side by side in one vector, with the bits that each would get alone."""

from __future__ import annotations

import contextlib

from ..control import Variable, loop, repeat, when
from ..edgewise import Mapping, map_one_by_one
from ..formats import ITEM_SIZE
from ..messages import Edge
from ..prefetching import CACHE_LINE, FAR_ROWS, prefetch_scattered
from ..tables import EDGE, FEATURE, Table
from ..target import Extent, Place, Tile
from ..values import F64, Value, concatenate, minimum
from .rows import HostRow
from .target import host
from .tuning import Tuning

EDGES_AHEAD = 32


def edges_abreast(mapping: Mapping, tile: Tile, tuning: Tuning) -> int:
    """An exponential is a long chain of steps, and several vectors of it take little longer than one lane."""
    if mapping.out.per != FEATURE or mapping.order or tile.heads != 1 or tile.vectors != 1:
        return 1
    if not mapping.message.has_exponential:
        return 8 if tile.lanes == 1 else 1
    if tile.lanes > 4 and not (tuning.fetches_far and tile.lanes % 8 == 0):  # Longer rows ask for lines in bursts.
        return 1
    return (16 if tile.lanes <= 2 else 8 if tile.lanes <= 8 else 4) >> (mapping.message.work == F64)


def map_abreast(mapping: Mapping, extent: Extent, tile: Tile) -> None:
    for begin, end, row in host().row_ranges(extent.edges, extent, tile):
        own = mapping.in_batch(row.batch, extent)
        left = _map_side_by_side(own, row, begin, end)
        map_one_by_one(own, ((edge, row) for edge in loop(left, end)), extent, tile)


def _map_side_by_side(mapping: Mapping, row: HostRow, begin: Value, end: Value) -> Value:
    """Until the last few edges, or one with no group. Gives where it stopped."""
    count, extent = edges_abreast(mapping, row.tile, host().tuning), row.extent
    position, stop = Variable(begin), Variable(end)
    for _ in repeat(lambda: position.get() + count <= stop.get()):
        first, edges = position.get(), []
        stop.set(first)
        if host().follows_edges or row.tile.lanes == 1:
            mapping.follow(row.batch, first)
        if mapping.message.has_exponential:
            _prefetch(mapping, row, first, count)
        with contextlib.ExitStack() as all_grouped:
            for ahead in range(count):
                edges.append(mapping.edge_at(first + ahead))
                all_grouped.enter_context(when(edges[-1].group.below(extent.groups), likely=True))
            _write(mapping, row, edges)
            position.add(count)
            stop.set(end)
    return position.get()


def _prefetch(mapping: Mapping, row: HostRow, first: Value, count: int) -> None:
    tables, (place,), is_far = mapping.message.tables, row.places(), host().fetches_far
    scattered = [table for table in tables if table.role != EDGE]
    start = minimum(first + (FAR_ROWS if is_far else EDGES_AHEAD), row.extent.edges - count)
    for ahead in range(count):
        later = mapping.edge_at(start + ahead)
        rest = prefetch_scattered(scattered, row.batch, later, row.extent, row.tile, level=1 if is_far else None)
        list(rest.during([place]))
    for table in tables:
        if table.role == EDGE and is_far and place.lanes >= 4:
            for line in range(0, count * place.lanes * ITEM_SIZE[table.format], CACHE_LINE):
                table.prefetch(place, first, host().tuning.short_rows_bytes_ahead + line, level=1)


def _fetch(table: Table, place: Place, edges: list[Edge]) -> Value:
    if table.role == EDGE and place.lanes == 1:
        return table.fetch_rows(place, edges[0].id, len(edges))
    return concatenate([table.fetch(place, edge.row_of(table)).spread(place.lanes) for edge in edges])


def _write(mapping: Mapping, row: HostRow, edges: list[Edge]) -> None:
    message, (place,) = mapping.message, row.places()
    ids = concatenate([edge.id.spread(place.lanes) for edge in edges])
    fetched = [_fetch(table, place, edges) for table in message.tables]
    mapping.out.store_rows(place, edges[0].id, message.value(place._replace(lanes=ids.lanes), Edge(ids), fetched))
