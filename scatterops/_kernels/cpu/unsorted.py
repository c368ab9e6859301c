"""Narrow rows, reduced in the caller's order: for them a sort would cost more than the reduction.

Each slice of the edges has a table of states to itself, and the tables are merged in order. The number
of slices depends on the input alone, and so do the bits.
"""

from __future__ import annotations

from typing import Any

from ..control import Variable, Variables, loop, when
from ..faults import check_key
from ..messages import Edge
from ..reducers import REDUCERS
from ..reductions import Reduction, States
from ..tables import Table
from ..target import Extent, Tile
from ..values import I64, Value, as_value, minimum
from .target import HostRow, host

EDGES_AHEAD = 24
COUNT_BYTES = 8  # at the end of each row of states, for the reducers that need it


def reduce_unsorted(
    reduction: Reduction, keys: Table, states: States, slices: Value, extent: Extent, tile: Tile, check: bool
) -> None:
    counted = REDUCERS[reduction.reducer].needs_count
    counts = Table(states.address_of(1) - COUNT_BYTES, 0, states.rows.row_stride, I64)

    for task in host().each(extent.batches * slices):
        batch, part = divmod(task, slices)
        row, first = HostRow(batch, extent, tile), task * extent.groups
        for group in loop(first, first + extent.groups):
            for place in row.places():
                states.store(place, group, reduction.identity(tile.lanes))
            if counted:
                counts[group] = 0
        for edge in loop(extent.edges * part // slices, extent.edges * (part + 1) // slices):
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
        first = output.batch * slices * extent.groups + group
        count: Any = Variable(as_value(0))
        if counted:
            for part in loop(0, slices):
                count.add(counts[first + part * extent.groups])
        for place in output.places():
            merged = Variables(states.load(reduction, place, first))
            for part in loop(1, slices):
                merged.set(reduction.merge(merged.get(), states.load(reduction, place, first + part * extent.groups)))
            reduction.finish(merged.get(), place, group, count.get(), extent.edges)
