"""A single column that is read in order. Its lanes lie across the edges, and across groups that are short."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..control import Variable, Variables, loop, repeat, when
from ..messages import Edge
from ..reducers import REDUCERS, ExtremeWithArg, State
from ..reductions import Reduction, Segments
from ..tables import GROUP, Table
from ..target import FIRST_COLUMN, Extent, Tile
from ..values import (
    BOOL,
    I32,
    I64,
    U8,
    U32,
    Value,
    call,
    concatenate,
    constant,
    lane_numbers,
    minimum,
    select,
)
from .rows import HostRow
from .target import host

BLOCK = 8  # groups that are finished together: a bit for each fills a byte
EDGES_IN_A_LINE = 16
FEWEST_LANES, MOST_LANES = 4, 16


def tile_across(reduction: Reduction, segments: Segments, extent: Extent) -> Tile | None:
    """Lanes that most groups fit, if `Column` takes the reduction. They set the order of a sum, so all CPUs agree."""
    if extent.heads * extent.width > 1 or reduction.output_rows is not None:
        return None
    # A lane knows its position, but neither its group nor, where an order lies between, its edge.
    needs_edge = isinstance(REDUCERS[reduction.reducer], ExtremeWithArg) and segments.order is not None
    if needs_edge or any(table.role == GROUP for table in reduction.message.tables):
        return None
    lanes = FEWEST_LANES if extent.edges <= FEWEST_LANES * extent.groups else MOST_LANES
    return Tile(lanes) if extent.edges >= lanes else None


class Column:
    """Most groups fit one masked step of `lanes` edges, so there is no loop whose length would be mispredicted."""

    def __init__(self, reduction: Reduction, row: HostRow, lanes: int) -> None:
        self.reduction, self.lanes, self.edges = reduction, lanes, row.extent.edges
        (self.place,) = row.places()

    def _step(self, before: State, firsts: Sequence[Value]) -> State:
        """Takes in `lanes` edges from each of `firsts`, side by side. The processor does not foresee such loads."""
        for first in firsts[:: EDGES_IN_A_LINE // self.lanes]:
            for table in self.reduction.message.tables:
                table.prefetch(self.place, first, host().tuning.short_rows_bytes_ahead, level=1)
        bits = [
            concatenate([table.fetch_rows(self.place, first, self.lanes) for first in firsts])
            for table in self.reduction.message.tables
        ]
        edges = concatenate([first.to(self.reduction.position) + lane_numbers(self.lanes) for first in firsts])
        return self.reduction.step(before, self.place._replace(lanes=edges.lanes), Edge(edges), bits)

    def _masked_step(self, firsts: Sequence[Value], is_member: Value) -> State:
        nothing = self.reduction.identity(is_member.lanes)
        return tuple(select(is_member, a, b) for a, b in zip(self._step(nothing, firsts), nothing, strict=True))

    def _fold(self, state: State, groups: int) -> State:
        """Merges each group's lanes into one, half against half."""
        half = self.lanes // 2
        while half:
            low = [2 * half * group + lane for group in range(groups) for lane in range(half)]
            sides = (tuple(field.shuffle([lane + shift for lane in low]) for field in state) for shift in (0, half))
            state, half = self.reduction.merge(*sides), half // 2
        return state

    def state_of(self, begin: Value, end: Value) -> State:
        # The masked step takes what whole ones leave over, from a window that stays inside the array.
        leftover, window = begin + ((end - begin - 1) & (self.lanes - 1)) + 1, minimum(begin, self.edges - self.lanes)
        lane = lane_numbers(self.lanes) - (begin - window).to(I32)
        state = Variables(self._masked_step([window], lane.view(U32) < (minimum(leftover, end) - begin).to(U32)))
        for first in loop(leftover, end, self.lanes):
            state.set(self._step(state.get(), [first]))
        return self._fold(state.get(), 1)

    def _finish_block(self, offsets: Table, first: Value) -> Value:
        """Writes the outputs of a block of whole groups, and gives a bit for each that was too long to be right."""
        host().follow(offsets, first)
        starts, ends = (offsets.fetch_rows(FIRST_COLUMN, first + shift, BLOCK).to(I32) for shift in (0, 1))
        counts, firsts = ends - starts, [offsets[first + group] for group in range(BLOCK)]
        lanes = concatenate([lane_numbers(self.lanes)] * BLOCK)
        is_member = lanes < counts.shuffle([group for group in range(BLOCK) for _ in range(self.lanes)])
        state = self._fold(self._masked_step(firsts, is_member), BLOCK)
        self.reduction.finish(state, self.place._replace(lanes=BLOCK), first, counts, self.edges)
        return (counts > self.lanes).view(U8)

    def groups_left(self, offsets: Table, first: Value, last: Value, stop: Value) -> Iterator[Value]:
        """Loops over `first:stop`, less the short groups strictly between `first` and `last`, which it finishes."""
        if self.reduction.joins or not all(output.is_dense for output in self.reduction.outputs):
            yield from loop(first, stop)
            return
        base = Variable(first)
        for _ in repeat(lambda: base.get() < stop):
            start, pending = base.get(), Variable(1)
            base.add(1)
            # The whole block lies in one chunk, so 32 bits hold its counts.
            with (
                when((start > first) & (start + BLOCK <= last)),
                when(offsets[start + BLOCK] + self.lanes <= self.edges),
            ):
                pending.set(self._finish_block(offsets, start))
                base.set(start + BLOCK)
            for _ in repeat(lambda: pending.get() != 0):  # noqa: B023
                yield start + call("llvm.cttz.i64", I64, pending.get(), constant(True, BOOL))
                pending.set(pending.get() & (pending.get() - 1))
