"""Reductions over an unsorted index that cost less than a sort: float sums, and narrow minima and maxima."""

from __future__ import annotations

from ..control import Variables, when
from ..faults import check_key
from ..messages import Edge
from ..reductions import Reduction
from ..tables import Table
from ..target import Extent, Tile
from ..values import I32, U32, U64, Value, as_value, constant, select
from . import ptx
from .target import gpu


def clear(table: Table, extent: Extent, tile: Tile) -> None:
    for group, row in gpu().rows(extent.groups, extent, tile):
        for place in row.places():
            table.store(place, group, constant(0, table.format))


def add_edges(
    reduction: Reduction, keys: Table, sums: Table | None, counts: Table | None, extent: Extent, tile: Tile, check: bool
) -> None:
    for edge, row in gpu().rows(extent.edges, extent, tile):
        key = check_key(keys, edge, extent.groups) if check else keys[edge]
        with when(key.below(extent.groups)):
            if sums:
                for place in row.places():
                    value = reduction.message.value(place, Edge(edge, key))
                    ptx.add_atomically(sums.address_of(place, key), value, has_vectors=gpu().capability >= (9, 0))
            if counts:
                with when(row.is_leader() & (row.batch == 0)):
                    ptx.add_atomically(counts.address + key * counts.row_stride, as_value(1))


def finish_sums(reduction: Reduction, sums: Table | None, counts: Table | None, extent: Extent, tile: Tile) -> None:
    for group, row in gpu().rows(extent.groups, extent, tile):
        for place in row.places():
            state = (sums.load(place, group),) if sums else ()
            reduction.finish(state, place, group, counts[group] if counts else as_value(0), extent.edges)


def _rank(value: Value, edge: Value, largest: bool) -> Value:
    """Orders as the float32 does, with NaN on top, and then prefers the first edge. 0 is left for no edge."""
    bits = select(value == 0, 0, value if largest else -value).view(I32)
    ordered = select(value.is_nan(), -1, bits ^ ((bits >> 31) | -(2**31)))
    return ordered.view(U32).to(U64) << 32 | ~edge.to(U32)


def rank_edges(reduction: Reduction, keys: Table, ranks: Table, extent: Extent, tile: Tile, check: bool) -> None:
    for edge, row in gpu().rows(extent.edges, extent, tile):
        key = check_key(keys, edge, extent.groups) if check else keys[edge]
        with when(key.below(extent.groups)):
            for place in row.places():
                rank = _rank(reduction.message.value(place, Edge(edge, key)), edge, reduction.reducer.endswith("max"))
                # Most edges of a hub lose, and a stale read only costs an atomic that changes nothing.
                with when(rank > ranks.load(place, key)):
                    ptx.raise_atomically(ranks.address_of(place, key), rank)


def finish_ranks(reduction: Reduction, ranks: Table, extent: Extent, tile: Tile) -> None:
    for group, row in gpu().rows(extent.groups, extent, tile):
        for place in row.places():
            rank, state = ranks.load(place, group), Variables(reduction.identity(1))
            with when(rank != 0):
                state.set(reduction.step(state.get(), place, Edge(as_value(~rank.to(U32)), group)))
            reduction.finish(state.get(), place, group, as_value(rank != 0), extent.edges)
