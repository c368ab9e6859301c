"""From an index to offsets and an order, on CUDA: a stable radix sort over just the bits that a group needs.

It never waits for the device, and it is the same for every array library.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from ..control import Variable, loop, search, when
from ..faults import check_key
from ..indexing import check_index, rank_of_zero
from ..tables import Table
from ..values import I32, I64, U32, U64, Value, as_value, maximum, minimum, select
from . import ptx
from .ptx import WARP
from .target import WARPS, gpu

DIGIT_BITS = 8
DIGITS = 1 << DIGIT_BITS
RUN = 1024  # keys for one warp


class Pass(NamedTuple):
    keys: Table
    edges: Any
    groups: Any
    shift: Any
    runs: Any
    starts: Table  # for each digit and run: how many keys, and later how many in the earlier runs
    totals: Table  # for each digit

    def key_at(self, position: Value, check: bool = False) -> Value:
        """An edge with no group sorts last."""
        key = check_key(self.keys, position, self.groups) if check else self.keys[position]
        return minimum(key.view(U64), self.groups).view(I64)


def _rank_run(step: Pass, run: Value, cursors: ptx.Shared, check: bool) -> Iterator[tuple[Value, Value, Value]]:
    """Yields each position with its key and its digit's cursor, which it advances. Equal digits keep their order."""
    for first in loop(run * RUN, minimum((run + 1) * RUN, step.edges), WARP):
        position = first + ptx.lane()
        is_present = position < step.edges
        key = step.key_at(minimum(position, step.edges - 1), check)
        digit = (key >> step.shift).to(I32) & (DIGITS - 1)
        peers = ptx.peers(select(is_present, digit, -1))
        before = ptx.count_bits(peers & ((as_value(1, U32) << ptx.lane()) - 1))
        ptx.sync_warp()
        cursor = cursors[digit]
        ptx.sync_warp()
        with when(is_present):
            with when(before == 0):
                cursors[digit] = cursor + ptx.count_bits(peers)
            yield position, key, cursor + before
    ptx.sync_warp()


def _cursors(step: Pass) -> ptx.Shared:
    return ptx.Shared(step.starts.format, WARPS * DIGITS, ptx.warp_in_block() * DIGITS)


def _sum_before(value: Value, running: Variable) -> Value:
    """An exclusive scan over the warp, which continues from `running` and adds to it."""
    inclusive = value
    for step in range(5):
        inclusive += select(ptx.lane() >= 1 << step, ptx.shuffle("up", inclusive, 1 << step), 0)
    before = running.get() + inclusive - value
    running.add(ptx.shuffle("idx", inclusive, WARP - 1))
    return before


def count_digits(step: Pass, check: bool) -> None:
    counts = _cursors(step)
    for run in gpu().each_by_warp(step.runs):
        for digit in loop(ptx.lane(), DIGITS, WARP):
            counts[digit] = 0
        for _ in _rank_run(step, run, counts, check):
            pass
        for digit in loop(ptx.lane(), DIGITS, WARP):
            step.starts[digit * step.runs + run] = counts[digit]


def scan_digits(step: Pass) -> None:
    for digit in gpu().each_by_warp(DIGITS):
        running = Variable(as_value(0, step.starts.format))
        for first in loop(0, step.runs, WARP):
            run, count = first + ptx.lane(), Variable(as_value(0, running.kind))
            with when(run < step.runs):
                count.set(step.starts[digit * step.runs + run])
            before = _sum_before(count.get(), running)
            with when(run < step.runs):
                step.starts[digit * step.runs + run] = before
        with when(ptx.lane() == 0):
            step.totals[digit] = running.get()


def move_by_digit(step: Pass, order: Table | None, new_keys: Table, new_order: Table) -> None:
    cursors = _cursors(step)
    for run in gpu().each_by_warp(step.runs):
        running = Variable(as_value(0, cursors.kind))
        for first in loop(0, DIGITS, WARP):
            digit = first + ptx.lane()
            lower_digits = _sum_before(step.totals[digit].to(cursors.kind), running)
            cursors[digit] = lower_digits + step.starts[digit * step.runs + run]
        for position, key, slot in _rank_run(step, run, cursors, check=False):
            new_keys[slot] = key
            new_order[slot] = position if order is None else order[position]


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
