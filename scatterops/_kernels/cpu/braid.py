"""Several chunks of rows that are read in order, side by side. Zen 3 reads a few streams faster than it reads one.

Each strand of the braid takes its rows in the order that it would alone, so the bits are the same.
"""

from __future__ import annotations

import functools

from ..control import Variable, branch, loop, repeat
from ..formats import ITEM_SIZE
from ..merge_path import Chunks
from ..messages import Edge
from ..prefetching import CACHE_LINE
from ..reductions import Reduction, States
from ..tables import FEATURE, Table
from ..values import Value, maximum, minimum, select
from .chunk import Chunk
from .interleaving import InterleavedStates
from .rows import HostRow
from .target import host

STRAND_BITS = 2
STRANDS = 1 << STRAND_BITS
BYTES_AHEAD = 256
NEVER = 1 << 62


class Braid:
    """Every strand takes a row at each step, until the group of one of them ends."""

    def __init__(
        self, reduction: Reduction, offsets: Table, chunks: Chunks, row: HostRow, first: Value, states: States
    ) -> None:
        self.reduction, self.offsets, self.chunks, self.row, self.first = reduction, offsets, chunks, row, first
        self.states = InterleavedStates(reduction, states, STRANDS)
        # What is left of each strand's chunk. `due` has the step at which its group ends, and then the strand's number.
        self.groups, self.begins, self.lasts, self.ends, self.due = (host().local(STRANDS) for _ in range(5))
        self.longest_begin, longest = Variable(0), Variable(0)
        for strand in loop(0, STRANDS):
            chunk = Chunk.at(reduction, offsets, chunks, row, first + strand)
            self.groups[strand], self.begins[strand] = chunk.first, chunk.begin
            self.lasts[strand], self.ends[strand] = chunk.last, chunk.end
            length = chunk.end - chunk.begin
            self.longest_begin.set(select(length > longest.get(), chunk.begin, self.longest_begin.get()))
            longest.set(maximum(longest.get(), length))
        for strand in loop(0, STRANDS):
            self._open(strand, self.groups[strand])

    def _chunk(self, strand: Value) -> Chunk:
        bounds = (table[strand] for table in (self.groups, self.begins, self.lasts, self.ends))
        return Chunk(self.reduction, self.chunks, self.row, self.first + strand, *bounds)

    def _open(self, strand: Value, group: Value) -> None:
        chunk = self._chunk(strand)
        self.groups[strand] = group
        with branch(group < chunk.stop, likely=True) as (going, done):
            with going:
                self.due[strand] = (minimum(self.offsets[group + 1], chunk.end) - chunk.begin) * STRANDS + strand
            with done:  # It goes on with the longest strand's rows, which cost no memory, and its state is ignored.
                self.due[strand], self.begins[strand] = NEVER, self.longest_begin.get()
        for place in self.row.places(is_hot=True):
            self.states.store(strand, place, self.reduction.identity(place.lanes))

    def _step(self, edges: list[Edge]) -> None:
        host().forget_memory()
        tables = [table for table in self.reduction.message.tables if table.per == FEATURE]
        for turn, place in enumerate(self.row.places(is_hot=True)):
            for strand, edge in enumerate(edges):
                for table in tables:
                    if turn * place.lanes * ITEM_SIZE[table.format] % CACHE_LINE == 0:
                        table.prefetch(place, edge.id, BYTES_AHEAD)
                self.states.store(strand, place, self.reduction.step(self.states.load(strand, place), place, edge))

    def _soonest(self) -> Value:
        return functools.reduce(minimum, [self.due[strand] for strand in range(STRANDS)])

    def reduce(self) -> None:
        steps, soonest = Variable(0), Variable(self._soonest())
        for _ in repeat(lambda: soonest.get() < NEVER):
            until, strand = soonest.get() >> STRAND_BITS, soonest.get() & (STRANDS - 1)
            begins = [self.begins[each] for each in range(STRANDS)]
            for step in loop(steps.get(), until):
                self._step([Edge(begin + step) for begin in begins])
            steps.set(maximum(steps.get(), until))
            group, state_at = self.groups[strand], functools.partial(self.states.load, strand)
            chunk = self._chunk(strand)
            chunk.close(state_at, chunk.piece_of(group, self.offsets), is_hot=True)
            self._open(strand, group + 1)
            soonest.set(self._soonest())
