"""Finds the groups that have more than one edge, in time that does not depend on how many groups there are."""

from __future__ import annotations

from typing import NamedTuple

from ..control import Variable, branch, loop, repeat, runs, when
from ..faults import check_key
from ..indexing import NO_GROUP
from ..reductions import Occupied, Segments
from ..tables import Table
from ..target import FIRST_COLUMN
from ..values import I32, I64, U64, Value, as_value, constant, maximum, minimum, select
from .launching import Launcher
from .sorting import advance
from .target import host

SLOTS_FOR_AN_EDGE = 4
MOST_EDGES = (1 << 31) // SLOTS_FOR_AN_EDGE
GOLDEN = 0x9E3779B97F4A7C15  # 2^64 over the golden ratio
FREE = -1
TOGETHER, CLEARED_TOGETHER = 8, 32
CACHED_EDGES, EDGES_AHEAD = 1 << 15, 16  # The slots of more edges are asked for early.


class Scratch(NamedTuple):
    slots: Table  # a hash table of positions in `Occupied.rows`
    late: Table  # the edges whose first slot was taken
    sharing: Table  # the edges that share a group. Those of one group ascend.
    shared: Table  # the number of that group
    groups: Table  # how many there are


def _hashed(key: Value) -> Value:
    return key.view(U64) * GOLDEN


class _Finder:
    def __init__(self, occupied: Occupied, scratch: Scratch, edges: Value) -> None:
        self.rows, self.segments, self.scratch, self.edges = occupied.rows, occupied.shared, scratch, edges
        self.late_edges, self.sharing_edges, self.shared_groups = Variable(0), Variable(0), Variable(0)

    def slot_of(self, hashed: Value) -> Value:
        return ((hashed >> 32) * (SLOTS_FOR_AN_EDGE * self.edges).view(U64) >> 32).view(I64)

    def claim(self, edges: list[Value]) -> None:
        """Each takes its first slot if that is free. No branch is mispredicted, and no load waits for a store."""
        slots, holders = self.scratch.slots, []
        for edge, slot in [(edge, self.slot_of(_hashed(self.rows[edge]))) for edge in edges]:
            holders.append(slots[slot])
            slots[slot] = minimum(holders[-1].view(U64), edge.view(U64))
        for edge, holder in zip(edges, holders, strict=True):
            self.scratch.late[self.late_edges.get()] = edge
            self.late_edges.add((holder != FREE).to(I64))

    def settle(self, edge: Value) -> None:
        """The slots to try come from a generator of full period, so that no pattern of keys forms a cluster."""
        slots, key = self.scratch.slots, self.rows[edge]
        hashed = Variable(_hashed(key))

        def is_taken_by_another() -> Value:
            holder = slots[self.slot_of(hashed.get())]
            return (holder != FREE) & (self.rows[maximum(holder, 0)] != key)

        for _ in repeat(is_taken_by_another):
            hashed.set(hashed.get() * GOLDEN + 1)
        holder = slots[slot := self.slot_of(hashed.get())]
        with branch(holder == FREE) as (alone, repeated):
            with alone:
                slots[slot] = edge
            with repeated:
                with when(holder < self.edges):  # It was alone until now.
                    group = self.shared_groups.get()
                    self.shared_groups.add(1)
                    slots[slot], self.rows[self.edges + group] = self.edges + group, key
                    self.segments.offsets[group] = 0
                    self._share(holder, group)
                self._share(edge, slots[slot] - self.edges)

    def _share(self, edge: Value, group: Value) -> None:
        position, counts = self.sharing_edges.get(), self.segments.offsets
        self.scratch.sharing[position], self.scratch.shared[position] = edge, group
        self.rows[edge], counts[group] = NO_GROUP, counts[group] + 1
        self.sharing_edges.add(1)

    def sort_shared(self) -> None:
        offsets, order, count = self.segments.offsets, self.segments.order, self.scratch.groups
        assert order
        end, total = Variable(0), self.sharing_edges.get()
        for group in loop(0, self.shared_groups.get()):
            end.add(offsets[group])
            offsets[group] = end.get()
        offsets[self.shared_groups.get()], count[0] = total, self.shared_groups.get()
        for run in runs(1, total + 1, TOGETHER):  # Backwards, so that each offset ends at its group's start.
            edges = [self.scratch.sharing[total - back] for back in run]
            ends = advance(offsets, [self.scratch.shared[total - back] for back in run], -1)
            for edge, after in zip(edges, ends, strict=True):
                order[after - 1] = edge


def _find_repeats(keys: Table, occupied: Occupied, scratch: Scratch, edges: Value, groups: Value, check: bool) -> None:
    for _ in host().each(1):
        finder, rows = _Finder(occupied, scratch, edges), occupied.rows
        for run in runs(0, SLOTS_FOR_AN_EDGE * edges, CLEARED_TOGETHER):
            scratch.slots[run[0]] = constant(FREE, I32, len(run))
        if check:
            for edge in loop(host().sound_until(keys, as_value(0), edges, groups, False), edges):
                check_key(keys, edge, groups)
        for run in runs(0, edges, TOGETHER):
            found = keys.fetch_rows(FIRST_COLUMN, run[0], len(run)).to(I64)
            rows[run[0]] = select(found.below(groups), found, NO_GROUP)
        for run in runs(0, edges, TOGETHER):
            with when(edges > CACHED_EDGES):
                for edge in run:
                    later = rows[minimum(edge + EDGES_AHEAD, edges - 1)]
                    scratch.slots.prefetch(FIRST_COLUMN, finder.slot_of(_hashed(later)), level=1)
            finder.claim(run)
        for position in loop(0, finder.late_edges.get()):
            with when(rows[edge := scratch.late[position]] != NO_GROUP, likely=True):
                finder.settle(edge)
        finder.sort_shared()


def find_occupied(device: Launcher, keys: Table, edges: int, groups: int, check: bool) -> Occupied:
    pairs = edges // 2
    # One allocation, since each takes as long as 500 edges do.
    long, short = edges + pairs + 1, pairs + 1 + (SLOTS_FOR_AN_EDGE + 4) * edges
    rows = Table(device.scratch(8 * long + 4 * short), 0, 8, I64)
    offsets = Table(rows.from_column(long).address, 0, 4, I32)
    order, late, sharing, shared, slots = (offsets.from_column(pairs + 1 + part * edges) for part in range(5))
    scratch = Scratch(slots, late, sharing, shared, rows.from_column(long - 1))
    device.launch(_find_repeats, 0, keys, Occupied(rows, Segments(offsets, order)), scratch, edges, groups, check)
    return Occupied(rows, Segments(offsets, order, groups=device.word_at(scratch.groups.address)))
