"""Long scattered rows, eight at a time and a cache line of each in turn. Zen 3 then looks up eight pages at once.

A slab runs across the ends of groups with no branch. It keeps the state after each of its rows, and groups are
finished from those. Each column takes its rows in the order that it would alone, so the bits are the same.
"""

from __future__ import annotations

import functools

from ..control import Variable, loop, repeat, when
from ..formats import ITEM_SIZE
from ..messages import Edge
from ..prefetching import CACHE_LINE
from ..reducers import State
from ..reductions import Segments, States
from ..target import FIRST_COLUMN, Place
from ..values import I64, Value, as_value, blend, maximum, minimum, select
from .chunk import Chunk
from .interleaving import InterleavedStates
from .target import host

ROWS = 8
BYTES_AHEAD = 384  # in each row


class Slabs:
    def __init__(self, chunk: Chunk, segments: Segments, states: States) -> None:
        self.chunk, self.segments, self.reduction, self.row = chunk, segments, chunk.reduction, chunk.row
        self.states = InterleavedStates(chunk.reduction, states, ROWS)
        (self.features,) = chunk.reduction.message.tables
        # Where this slab's rows start. Then the next one's less a row's lines, so that a prefetch runs on into them.
        self.leads = host().local(2 * ROWS)

    def _masked(self, state: State, mask: Value) -> State:
        """The state if `mask` is -1, and the identity if it is 0. `select` would be a branch."""
        identity = self.reduction.identity(state[0].lanes)
        return tuple(blend(mask, field, nothing) for field, nothing in zip(state, identity, strict=True))

    def _edges(self, begin: Value, end: Value) -> list[Edge]:
        """A short slab repeats its last row."""
        return [self.segments.edge_at(minimum(begin + number, end - 1)) for number in range(ROWS)]

    def _add(self, begin: Value, end: Value, openings: Value) -> None:
        """`openings` has a bit for each row that is the first of its group."""
        extent, item = self.row.extent, ITEM_SIZE[self.features.format]
        edges, row_bytes = self._edges(begin, end), (extent.width * item + (CACHE_LINE - 1)) & -CACHE_LINE
        for number, edge in enumerate([*edges, *self._edges(end, extent.edges)]):
            start = self.features.address_of(FIRST_COLUMN._replace(batch=self.row.batch), edge.id)
            self.leads[number] = start - number // ROWS * row_bytes
        masks = [((openings >> number) & 1) - 1 for number in range(ROWS)]
        for line in self.row.lines(item):
            ahead = line[0].slot * line[0].lanes * item + BYTES_AHEAD
            first_lead = select(ahead < row_bytes, as_value(0), ROWS)
            states = [self.states.load(ROWS - 1, place) for place in line]
            for number, edge in enumerate(edges):
                host().prefetch(self.leads[first_lead + number], ahead)
                for turn, place in enumerate(line):
                    states[turn] = self.reduction.step(self._masked(states[turn], masks[number]), place, edge)
                    self.states.store(number, place, states[turn])

    def _end_of(self, group: Value) -> Value:
        return self.chunk.end_of(group, self.segments.offsets)

    def _state_after(self, number: Value, mask: Value, place: Place) -> State:
        return self._masked(self.states.load(number, place), mask)

    def _close(self, group: Value, begin: Value) -> None:
        """A group that ends in the slab from `begin`, or has no row in it."""
        piece = self.chunk.piece_of(group, self.segments.offsets)
        has_rows = piece.end > maximum(piece.begin, begin)
        state_at = functools.partial(self._state_after, (piece.end - 1 - begin) & (ROWS - 1), -has_rows.to(I64))
        self.chunk.close(state_at, piece, is_hot=True)

    def reduce(self) -> None:
        chunk = self.chunk
        group, position, openings = Variable(chunk.first), Variable(chunk.begin), Variable(1)
        for _ in repeat(lambda: group.get() < chunk.stop):
            first, begin = group.get(), position.get()
            position.set(minimum(begin + ROWS, chunk.end))
            for _ in repeat(lambda: (group.get() < chunk.stop) & (self._end_of(group.get()) <= position.get())):
                openings.set(openings.get() | 1 << (self._end_of(group.get()) - begin))
                group.add(1)
            with when(begin < position.get()):
                self._add(begin, position.get(), openings.get())
            for ended in loop(first, group.get()):
                self._close(ended, begin)
            openings.set(openings.get() >> ROWS)  # A group that ended with the slab opens the next.
