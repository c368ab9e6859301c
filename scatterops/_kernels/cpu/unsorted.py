"""Narrow rows, reduced in the caller's order: for them a sort would cost more than the reduction.

Each slice of the edges has a table of states to itself, and the tables are merged in order. The number
of slices depends on the input alone, and so do the bits.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ..control import Variable, Variables, loop, runs, unrolled, when
from ..faults import Fault, require
from ..formats import ITEM_SIZE
from ..indexing import KeyRows, first_key
from ..messages import Edge
from ..reducers import REDUCERS
from ..reductions import Reduction, States
from ..tables import EDGE, Table
from ..target import Extent, Tile
from ..values import Value, minimum
from .rows import HostRow
from .target import host

EDGES_AHEAD = 48
CACHED_BYTES = 256 << 10  # A smaller table needs no prefetch.
ROWS_APART = 64  # between slices, or threads with few groups would write to the same cache lines


def row_bytes(reduction: Reduction, extent: Extent, tile: Tile) -> int:
    """A row of states ends in its group's count, if the reducer needs that."""
    return reduction.state_bytes(extent, tile) + ITEM_SIZE[reduction.position] * REDUCERS[reduction.reducer].needs_count


def rows_in_slice(groups: Any, slices: Any) -> Any:
    return groups + (slices - 1) * ROWS_APART


class _Totals:
    """Rows of states, of which the `first` is that of group 0."""

    def __init__(self, reduction: Reduction, states: States, row: HostRow, first: Value) -> None:
        extent, tile = row.extent, row.tile
        # A stride that is compiled in saves a multiplication for each edge. The start keeps the passed one, or LLVM
        # would factor the stride out and add `first` to every key.
        stride = states.rows.row_stride
        if tile.heads and tile.vectors:
            stride = row_bytes(reduction, extent._replace(heads=tile.heads), tile)
        self.reduction, self.row, self.states = reduction, row, States.at(states.address_of(first), stride)
        end, self.run_length = self.states.address_of(1), 4 if tile == Tile(1, 1, 1) else 1
        counts = Table(end - ITEM_SIZE[reduction.position], 0, stride, reduction.position)
        self.counts = counts if REDUCERS[reduction.reducer].needs_count else None

    def clear(self) -> None:
        for group in unrolled(0, self.row.extent.groups, self.run_length):
            for place in self.row.places():
                self.states.store(place, group, self.reduction.identity(place.lanes))
            if self.counts:
                self.counts[group] = 0

    def _fetch(self, edge: Value) -> list[Value | None]:
        if self.run_length == 1:
            return []
        (place,) = self.row.places()
        return [table.fetch(place, edge) if table.role == EDGE else None for table in self.reduction.message.tables]

    def add(self, keys: Table, first: Any, edges: list[Value], check: bool) -> None:
        """All loads come before the stores, so that none waits to learn where a store goes."""
        groups, reduction = self.row.extent.groups, self.reduction
        for edge, key, bits in [(edge, keys[first + edge], self._fetch(edge)) for edge in edges]:
            if check:
                require(key.below(groups), Fault.INDEX, keys, first + edge, key, groups)
            with when(key.below(groups), likely=True):
                for place in self.row.places():
                    state = self.states.load(reduction, place, key)
                    self.states.store(place, key, reduction.step(state, place, Edge(edge, key), bits))
                if self.counts:
                    self.counts[key] = self.counts[key] + 1

    def finish(self, group: Value, slices: Value) -> None:
        def later_slices() -> Iterator[Any]:
            with when(slices > 1):  # Two is the usual number, and needs no loop.
                yield 1
                with when(slices > 2, likely=False):
                    yield from loop(2, slices)

        extent, reduction, stride = self.row.extent, self.reduction, rows_in_slice(self.row.extent.groups, slices)
        count = Variable(self.counts[group] if self.counts else 0)
        if self.counts:
            for part in later_slices():
                count.add(self.counts[group + part * stride])
        for place in self.row.places():
            merged = Variables(self.states.load(reduction, place, group))
            for part in later_slices():
                later = self.states.load(reduction, place, group + part * stride)
                merged.set(reduction.merge(merged.get(), later))
            reduction.finish(merged.get(), place, group, count.get(), extent.edges)


def reduce_unsorted(
    reduction: Reduction,
    keys: Table,
    key_rows: KeyRows | None,
    states: States,
    slices: Value,
    extent: Extent,
    tile: Tile,
    check: bool,
) -> None:
    stride = rows_in_slice(extent.groups, slices)
    for task in host().each(extent.batches * slices):
        batch, part = divmod(task, slices)
        totals = _Totals(reduction, states, HostRow(batch, extent, tile), task * stride)
        totals.clear()
        first = first_key(key_rows, batch, extent)
        for run in runs(extent.edges * part // slices, extent.edges * (part + 1) // slices, totals.run_length):
            with when(extent.groups * states.rows.row_stride > CACHED_BYTES):
                later = minimum(run[0] + EDGES_AHEAD, extent.edges - len(run))
                for ahead in range(len(run)):
                    host().prefetch(totals.states.address_of(keys[first + later + ahead]), level=1)
            host().follow(keys, first + run[0])
            for table in reduction.message.tables:
                if table.role == EDGE:
                    host().follow(table, run[0], batch)
            totals.add(keys, first, run, check)

    for group, row in host().rows(extent.groups, extent, tile):
        totals = _Totals(reduction, states, row, row.batch * slices * stride)
        totals.finish(group, slices)
