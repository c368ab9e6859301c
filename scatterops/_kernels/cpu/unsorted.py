"""Narrow rows, reduced in the caller's order: for them a sort would cost more than the reduction.

Each slice of the edges has a table of states to itself, and the tables are merged in order. The number
of slices depends on the input alone, and so do the bits.
"""

from __future__ import annotations

from ..control import Variable, Variables, loop, unrolled, when
from ..faults import check_key
from ..formats import ITEM_SIZE
from ..messages import Edge
from ..reducers import REDUCERS
from ..reductions import Reduction, States
from ..tables import Table
from ..target import Extent, Tile
from ..values import Value, minimum
from .target import HostRow, host

EDGES_AHEAD = 24


def row_bytes(reduction: Reduction, extent: Extent, tile: Tile) -> int:
    """A row of states ends in its group's count, if the reducer needs that."""
    return reduction.state_bytes(extent, tile) + ITEM_SIZE[reduction.position] * REDUCERS[reduction.reducer].needs_count


def reduce_unsorted(
    reduction: Reduction, keys: Table, states: States, slices: Value, extent: Extent, tile: Tile, check: bool
) -> None:
    counted = REDUCERS[reduction.reducer].needs_count
    if tile.heads and tile.vectors:  # A stride that is compiled in saves a multiplication for each edge.
        states = States.at(states.rows.address, row_bytes(reduction, extent._replace(heads=tile.heads), tile))
    times = 4 if tile == Tile(1, 1, 1) else 1
    counts = Table(states.address_of(1) - ITEM_SIZE[reduction.position], 0, states.rows.row_stride, reduction.position)

    for task in host().each(extent.batches * slices):
        batch, part = divmod(task, slices)
        row, first = HostRow(batch, extent, tile), task * extent.groups
        for group in unrolled(first, first + extent.groups, times):
            for place in row.places():
                states.store(place, group, reduction.identity(tile.lanes))
            if counted:
                counts[group] = 0
        for edge in unrolled(extent.edges * part // slices, extent.edges * (part + 1) // slices, times):
            key = check_key(keys, edge, extent.groups) if check else keys[edge]
            if tile.lanes > 1:
                later = keys[minimum(edge + EDGES_AHEAD, extent.edges - 1)]
                host().prefetch(states.address_of(first + later))
            with when(key.below(extent.groups), likely=True):
                for place in row.places():
                    state = states.load(reduction, place, first + key)
                    states.store(place, first + key, reduction.step(state, place, Edge(edge, key)))
                if counted:
                    counts[first + key] = counts[first + key] + 1

    for group, output in host().rows(extent.groups, extent, tile):
        first, count = output.batch * slices * extent.groups + group, Variable(0)
        if counted:
            for part in loop(0, slices):
                count.add(counts[first + part * extent.groups])
        for place in output.places():
            merged = Variables(states.load(reduction, place, first))
            for part in loop(1, slices):
                merged.set(reduction.merge(merged.get(), states.load(reduction, place, first + part * extent.groups)))
            reduction.finish(merged.get(), place, group, count.get(), extent.edges)
