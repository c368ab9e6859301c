"""From an index to offsets and an order, on CUDA: a stable radix sort over just the bits that a group needs.

It never waits for the device, and it is the same for every array library.
"""

from __future__ import annotations

import functools
import operator
from typing import Any, NamedTuple

from ..control import Variable, loop, search, share, when
from ..faults import check_key
from ..indexing import check_index, rank_of_zero
from ..tables import Table
from ..values import BITS, I32, I64, U32, U64, Value, as_value, maximum, minimum, select
from . import ptx
from .ptx import WARP
from .target import TEAM_BLOCK, gpu

DIGIT_BITS = 8
DIGITS = 1 << DIGIT_BITS  # A block has a thread for each.
KEYS_IN_A_THREAD = 8  # Twice as many take registers that leave room for only one block on a multiprocessor.
RUN = KEYS_IN_A_THREAD * TEAM_BLOCK  # keys for one block
WARPS = TEAM_BLOCK // WARP


class Pass(NamedTuple):
    keys: Table
    edges: Any
    groups: Any
    shift: Any
    runs: Any
    starts: Table  # for each digit and run: how many keys, and later how many in the earlier runs
    totals: Table  # for each digit

    def length_of(self, run: Value) -> Value:
        return minimum(self.edges - run * RUN, RUN).to(I32)

    def read(self, table: Table, run: Value) -> list[Value]:
        """At this thread's places. Those past the end of the last run repeat its last entry."""
        table, last = table.from_row(run * RUN), self.length_of(run) - 1
        return [table[minimum(place, last).to(U32).to(I64)] for place in _places()]

    def group_of(self, key: Value) -> Value:
        """An edge with no group sorts last."""
        return minimum(key.view(U64), self.groups).view(I64)

    def digit_of(self, group: Value) -> Value:
        return (group >> self.shift.to(group.kind)).to(I32) & (DIGITS - 1)


def _places() -> list[Value]:
    """This thread's in a run. A warp has consecutive ones."""
    first = ptx.warp_in_block() * (KEYS_IN_A_THREAD * WARP) + ptx.lane()
    return [first + turn * WARP for turn in range(KEYS_IN_A_THREAD)]


def _sum_before(value: Value) -> Value:
    """An exclusive scan over the block."""
    inclusive, totals = value, ptx.Shared(value.kind, WARPS)
    for step in range(5):
        inclusive += select(ptx.lane() >= 1 << step, ptx.shuffle("up", inclusive, 1 << step), 0)
    with when(ptx.lane() == WARP - 1):
        totals[ptx.warp_in_block()] = inclusive
    ptx.sync_block()
    for warp in range(WARPS - 1):
        inclusive += select(ptx.warp_in_block() > warp, totals[warp], 0)
    ptx.sync_block()
    return inclusive - value


def count_digits(step: Pass, check: bool) -> None:
    counts = ptx.Shared(I32, DIGITS)
    for run, team in gpu().each_by_team(step.runs):
        keys, length = step.read(step.keys, run), step.length_of(run)
        counts[team.rank] = 0
        ptx.sync_block()
        for place, key in zip(_places(), keys, strict=True):
            with when(place < length):
                counts.increment(step.digit_of(step.group_of(key)))
        ptx.sync_block()
        step.starts[team.rank * step.runs + run] = counts[team.rank]
        if check:
            with when(~functools.reduce(operator.and_, (key.below(step.groups) for key in keys)), likely=False):
                for place in loop(_places()[0], minimum(_places()[-1] + 1, length), WARP):
                    check_key(step.keys, run * RUN + place, step.groups)


def scan_digits(step: Pass) -> None:
    for digit, team in gpu().each_by_team(DIGITS):
        starts, own = step.starts.from_row(digit * step.runs), share(step.runs, team.rank, as_value(team.size))
        total = Variable(0)
        for run in loop(*own):
            total.add(starts[run])
        total.set(_sum_before(total.get()))
        for run in loop(*own):
            count, starts[run] = starts[run], total.get()
            total.add(count)
        with when(team.rank == team.size - 1):
            step.totals[digit] = total.get()


def _rank_in_warp(digit: Value, counts: ptx.Shared) -> Value:
    """How many of the warp's earlier keys have this digit. `counts` has them for its earlier turns."""
    peers, cursor = ptx.peers(digit, DIGIT_BITS), ptx.warp_in_block() * DIGITS + digit
    before, earlier = ptx.count_bits(peers & ((as_value(1, U32) << ptx.lane()) - 1)), counts[cursor]
    ptx.sync_warp()
    with when(before == 0):
        counts[cursor] = earlier + ptx.count_bits(peers)
    ptx.sync_warp()
    return earlier + before


def _slots_in_run(digits: list[Value], own_digit: Value) -> tuple[list[Value], Value]:
    """Where a stable sort of the block's keys puts each, and the first of this thread's digit."""
    counts = ptx.Shared(I32, WARPS * DIGITS)
    for warp in range(WARPS):
        counts[warp * DIGITS + own_digit] = 0
    ptx.sync_block()
    ranks = [_rank_in_warp(digit, counts) for digit in digits]
    ptx.sync_block()
    in_warps = [counts[warp * DIGITS + own_digit] for warp in range(WARPS)]
    first = cursor = _sum_before(functools.reduce(operator.add, in_warps))
    for warp, count in enumerate(in_warps):
        counts[warp * DIGITS + own_digit] = cursor
        cursor += count
    ptx.sync_block()
    return [
        counts[ptx.warp_in_block() * DIGITS + digit] + rank for digit, rank in zip(digits, ranks, strict=True)
    ], first


def _own_slots() -> list[Value]:
    """This thread's in a sorted run. Neighbouring threads have neighbouring ones."""
    return [ptx.special("tid.x") + first for first in range(0, RUN, TEAM_BLOCK)]


def _exchange(values: list[Value], slots: list[Value], memory: ptx.Shared) -> list[Value]:
    """Puts each value in its slot, and gives those in this thread's own."""
    for value, slot in zip(values, slots, strict=True):
        memory[slot] = value
    ptx.sync_block()
    found = [memory[slot] for slot in _own_slots()]
    ptx.sync_block()
    return found


def move_by_digit(step: Pass, order: Table | None, new_keys: Table, new_order: Table) -> None:
    """Each run is sorted in shared memory first, so that neighbouring threads write to neighbouring places."""
    memory = ptx.Shared(max(new_keys.format, new_order.format, key=BITS.__getitem__), RUN)
    shifts = ptx.Shared(new_order.format, DIGITS)  # from a slot in the run to one in the output
    for run, team in gpu().each_by_team(step.runs):
        length = step.length_of(run)
        keys = [
            select(place < length, step.group_of(key).to(new_keys.format), -1)
            for place, key in zip(_places(), step.read(step.keys, run), strict=True)
        ]
        start = _sum_before(step.totals[team.rank].to(shifts.kind)) + step.starts[team.rank * step.runs + run]
        slots, first = _slots_in_run([*map(step.digit_of, keys)], team.rank)
        shifts[team.rank] = start - first
        destinations = []
        for slot, key in zip(_own_slots(), _exchange(keys, slots, memory), strict=True):
            destinations.append(shifts[step.digit_of(key)] + slot)
            with when(slot < length):
                new_keys[destinations[-1].to(I64)] = key
        edges = [run * RUN + place for place in _places()] if order is None else step.read(order, run)
        for slot, destination, edge in zip(_own_slots(), destinations, _exchange(edges, slots, memory), strict=True):
            with when(slot < length):
                new_order[destination.to(I64)] = edge


def find_offsets(keys: Table, offsets: Table, edges: Value, groups: Value, check: bool) -> None:
    """A search for each group takes the same time on every graph, and gives rising offsets even for a bad index."""
    if check:
        check_index(keys, edges, groups, ascending=True)
    for group in gpu().each(groups + 1):
        offsets[group] = search(edges, lambda edge: keys[edge] < group)  # noqa: B023


def find_largest(keys: Table, edges: Value, ranked: Table) -> None:
    """Leaves the largest key in `ranked`, with its top bit flipped if it is signed."""
    best = Variable(as_value(0, U64))
    for edge in gpu().each(edges):
        best.set(maximum(best.get(), keys[edge].view(U64) ^ rank_of_zero(keys.format)))
    in_warp = ptx.combine_lanes(best.get(), maximum)
    with when(ptx.lane() == 0):
        ptx.raise_atomically(ranked.address, in_warp)
