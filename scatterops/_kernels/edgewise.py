"""The second traversal, for both devices: one message for each edge, written whole or summed over each head."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

from .control import Variable, branch, when
from .faults import check_key
from .formats import ITEM_SIZE
from .indexing import KeyRows, first_key
from .messages import Edge, Message
from .prefetching import (
    Prefetch,
    far_rows_ahead,
    follow_edges,
    forestall_overrun,
    prefetch_scattered,
    scattered_rows_ahead,
)
from .tables import EDGE, HEAD, Table
from .target import FIRST_COLUMN, Extent, Place, Row, Tile, target
from .values import Value, constant, fold_each, maximum, minimum, select

MAPPING_COST = 4  # as in `Reducer.cost`


class Mapping(NamedTuple):
    """What to write for each edge, and where to find its ends."""

    message: Message
    out: Table
    keys: Table | None = None  # Without them, each edge is its own group.
    sources: Table | None = None
    check: bool = False
    absent: float = 0.0  # what an edge with no group gets
    key_rows: KeyRows | None = None
    order: Table | None = None  # each position's edge, where `keys` and `sources` have been reordered
    keys_before: Value | None = None  # how many keys come before this batch's row: see `in_batch`

    def in_batch(self, batch: Any, extent: Extent) -> Mapping:
        """Finds the batch's row of keys. LLVM would leave that division inside the loop over its edges."""
        return self._replace(keys_before=first_key(self.key_rows, batch, extent)) if self.key_rows else self

    def key_position(self, position: Value) -> Value:
        assert (self.key_rows is None) == (self.keys_before is None)
        return position if self.keys_before is None else self.keys_before + position

    def edge_at(self, position: Value) -> Edge:
        keys, order, sources = self.keys, self.order, self.sources
        group = position if keys is None else keys[self.key_position(position)]
        return Edge(
            position if order is None else order[position], group, None if sources is None else sources[position]
        )

    @property
    def ends(self) -> list[Table | None]:
        """The tables of nodes that have an entry for each position."""
        return [None if self.key_rows else self.keys, self.sources]

    def follow(self, batch: Any, position: Value) -> None:
        follow_edges(self.message, self.order, self.ends, batch, position)


def map_edges(mapping: Mapping, extent: Extent, tile: Tile) -> None:
    map_one_by_one(mapping, target().rows(extent.edges, extent, tile), extent, tile)


def map_one_by_one(
    mapping: Mapping, rows: Iterable[tuple[Value, Row]], extent: Extent, tile: Tile, prefetches: Value | None = None
) -> None:
    """`prefetches` lets a kernel over narrow rows decide that as it runs."""
    message, out = mapping.message, mapping.out
    row_bytes = maximum(extent.heads * extent.width * ITEM_SIZE[message.tables[0].format], 1)
    is_far = target().fetches_far
    edges_ahead = far_rows_ahead(row_bytes) if is_far else scattered_rows_ahead(row_bytes, 16, 64)
    scattered = [table for table in message.tables if table.role != EDGE and tile.lanes > 1 and target().prefetches]

    def ahead_of(position: Value, row: Row) -> Prefetch:
        later = mapping.edge_at(minimum(position + edges_ahead, extent.edges - 1))
        if mapping.order is not None:
            out.prefetch(FIRST_COLUMN, later.id)
        return prefetch_scattered(scattered, row.batch, later, extent, tile, level=1 if is_far else None)

    for position, row in rows:
        edge = mapping.edge_at(position)
        if target().follows_edges:
            mapping.follow(row.batch, position)
        if prefetches is None:
            ahead = ahead_of(position, row)
        else:
            with when(prefetches, likely=False):
                list(ahead_of(position, row).during(row.places()))
            ahead = Prefetch([], edge)
        with branch(edge.group.below(extent.groups), likely=True) as (grouped, alone):
            with grouped:
                if out.per == HEAD:
                    forestall_overrun(scattered, row.batch, edge, extent)
                    write_sums(message, out, row, edge, tile, ahead)
                else:
                    _write_whole(message, out, row, edge, ahead)
            with alone:
                if mapping.check and mapping.keys is not None:
                    check_key(mapping.keys, mapping.key_position(position), extent.groups)
                for place in row.places():
                    out.store(place, edge.id, constant(mapping.absent, message.work))


def _write_whole(message: Message, out: Table, row: Row, edge: Edge, ahead: Prefetch) -> None:
    for place in ahead.during(row.places(is_hot=True)):
        out.store(place, edge.id, message.value(place, edge))


def write_sums(message: Message, out: Table, row: Row, edge: Edge, tile: Tile, ahead: Prefetch) -> None:
    for heads in row.runs_of_heads():
        partials = []
        for number, head in enumerate(heads):
            sums = Variable(constant(0, message.work, tile.lanes))
            for place in ahead.during(row.places_in(head, is_hot=True), first_turn=number * tile.vectors):
                sums.set(select(place.fresh(), message.added_to(sums.get(), place, edge), sums.get()))
            partials.append(sums.get())
        totals = row.total(fold_each(partials, operator.add))
        with when(row.is_leader()):
            out.store(Place(row.batch, heads[0], 0, 1, 0), edge.id, totals)
