"""CUDA's traversal of edges in group order.

A warp takes one chunk of the merge path, and first copies its offsets, edges and weights into shared
memory with coalesced loads. It then splits into teams, each with an equal part of the chunk and with its
lanes across the features: a wide row makes one team of 32, and a single column 32 teams of one. Groups
that span teams are joined by a segmented scan of shuffles, and those that span warps by `merge_path`.
"""

from __future__ import annotations

from ..control import Variable, Variables, branch, loop, repeat, search, when
from ..formats import FORMATS
from ..merge_path import Chunks
from ..messages import Edge
from ..reducers import State
from ..reductions import Reduction, Segments
from ..tables import FEATURE, GROUP, ROW, Table
from ..target import Extent, Place, Tile
from ..values import BITS, I32, I64, U32, Value, clamp, constant, maximum, minimum, select, undefined, vector
from . import ptx
from .ptx import WARP
from .target import BLOCK, WARPS, gpu, place_of, split

LONGEST_CHUNK = 256
LOADS_IN_FLIGHT = 4
LARGEST_STATE = 64  # bytes in a thread. With the widest chunk, a block then has 45 of its 48 KB of shared memory.


def _warp_array(kind: str) -> ptx.Shared:
    return ptx.Shared(kind, WARPS * (LONGEST_CHUNK + 1), ptx.warp_in_block() * (LONGEST_CHUNK + 1))


class _Chunk:
    """A warp's chunk in shared memory. Groups and positions count from its start."""

    def __init__(
        self, reduction: Reduction, segments: Segments, chunks: Chunks, extent: Extent, number: Value, batch: Value
    ):
        offsets, tables = segments.offsets, reduction.message.tables
        self.first_group, self.first_position = chunks.start(number, offsets, extent)
        last_group, last_position = chunks.start(number + 1, offsets, extent)
        # The clamps keep shared memory in bounds when the offsets are bad.
        self.groups = clamp(last_group - self.first_group, 0, chunks.length).to(I32)
        self.edges = clamp(last_position - self.first_position, 0, chunks.length - self.groups).to(I32)
        self.began_earlier = offsets[self.first_group] < self.first_position

        self.starts = _warp_array(I32)
        for group in loop(ptx.lane(), self.groups + 1, WARP, I32):
            self.starts[group] = clamp(offsets[self.first_group + group] - self.first_position, 0, self.edges)

        self.ids = segments.order and _warp_array(segments.order.format)
        self.sources = segments.sources and _warp_array(segments.sources.format)
        self.scalars = [
            _warp_array(FORMATS[table.format].stored) if table.per == ROW and table.role != GROUP else None
            for table in tables
        ]
        for position in loop(ptx.lane(), self.edges, WARP, I32):
            edge = segments.edge_at(self.first_position + position)
            for copy, value in ((self.ids, edge.id), (self.sources, edge.source)):
                if copy:
                    copy[position] = value
            for copy, table in zip(self.scalars, tables, strict=True):
                if copy:
                    copy[position] = table.fetch(Place(batch, 0, 0, 1, 0), edge.row_of(table))
        ptx.sync_warp()

    def cut(self, items: Value) -> tuple[Value, Value]:
        items = minimum(items, self.groups + self.edges)
        group = search(self.groups, lambda group: self.starts[group + 1] + group < items)
        return group, clamp(items - group, 0, self.edges)

    def edge_at(self, first: Value, ahead: int, group: Value | None = None) -> Edge:
        """No number is negative, and saying so shortens an address. Edges that share `first` share most of theirs."""

        def read(copy: ptx.Shared) -> Value:
            return copy[first + ahead].view(f"u{copy.kind}").to(I64)

        edge = read(self.ids) if self.ids else self.first_position + first.to(U32) + ahead
        return Edge(edge, group, read(self.sources) if self.sources else None)

    def count(self, group: Value) -> Value:
        return (self.starts[group + 1] - self.starts[group]).to(I64)


class _Heads:
    """A state for each thread, in shared memory. It is written once, so registers would be wasted on it."""

    def __init__(self, first: State) -> None:
        self.like, thread = first, ptx.special("tid.x")
        self.fields = [ptx.Shared(field.kind, BLOCK * field.lanes, thread) for field in first]
        self.set(first)

    def set(self, state: State) -> None:
        for memory, field in zip(self.fields, state, strict=True):
            for lane, scalar in enumerate(field.scalars()):
                memory[lane * BLOCK] = scalar

    def get(self) -> State:
        pairs = zip(self.fields, self.like, strict=True)
        return tuple(vector([memory[lane * BLOCK] for lane in range(like.lanes)]) for memory, like in pairs)


class _InFlight:
    """A load that may be skipped. Short lanes stay packed in words, or each would take a register."""

    def __init__(self, table: Table, place: Place) -> None:
        self.table, self.place, self.stored = table, place, FORMATS[table.format].stored
        lanes = place.lanes if table.per == FEATURE else 1
        words = lanes * BITS[self.stored] // 32
        self.bits = Variable(undefined(U32, words) if 0 < words < lanes else undefined(self.stored, lanes))

    def start(self, edge: Edge) -> None:
        self.bits.set(self.table.fetch(self.place, edge.row_of(self.table)).view(self.bits.kind))

    def get(self) -> Value:
        return self.bits.get().view(self.stored)


class _Walk:
    """A team's part of a chunk. Its first group may have begun in another team, so it is kept in `head`."""

    def __init__(self, reduction: Reduction, chunk: _Chunk, place: Place, extent: Extent, first: Value, last: Value):
        self.reduction, self.chunk, self.place, self.extent = reduction, chunk, place, extent
        self.first, self.last = first, last
        self.state, self.head = Variables(reduction.identity(place.lanes)), _Heads(reduction.identity(place.lanes))
        self.group = Variable(first)
        self.group_end = Variable(self._end_of(first))

    def _end_of(self, group: Value) -> Value:
        return select(group < self.last, self.chunk.starts[minimum(group + 1, self.last)], 2**31 - 1)

    def _row_of(self, group: Value) -> Value:
        return self.chunk.first_group + group.to(U32)

    def finish(self, state: State, group: Value) -> None:
        self.reduction.finish(state, self.place, self._row_of(group), self.chunk.count(group), self.extent.edges)

    def close_groups_before(self, position: Value) -> None:
        for _ in repeat(lambda: self.group_end.get() <= position):
            with branch(self.group.get() == self.first) as (is_first, is_whole):
                with is_first:
                    self.head.set(self.state.get())
                with is_whole:
                    self.finish(self.state.get(), self.group.get())
            self.state.set(self.reduction.identity(self.place.lanes))
            self.group.add(1)
            self.group_end.set(self._end_of(self.group.get()))

    def _fetch(self, first: Value, ahead: int, end: Value) -> list[_InFlight | None]:
        tables = zip(self.reduction.message.tables, self.chunk.scalars, strict=True)
        loads = [None if copy or table.role == GROUP else _InFlight(table, self.place) for table, copy in tables]
        with when(first + ahead < end):
            edge = self.chunk.edge_at(first, ahead)
            for load in filter(None, loads):
                load.start(edge)
        return loads

    def run(self, begin: Value, end: Value) -> None:
        for first in loop(begin, end, LOADS_IN_FLIGHT, I32):
            in_flight = [self._fetch(first, ahead, end) for ahead in range(LOADS_IN_FLIGHT)]
            for ahead, loads in enumerate(in_flight):
                with when((position := first + ahead) < end):
                    self.close_groups_before(position)
                    pairs = zip(self.chunk.scalars, loads, strict=True)
                    bits = [copy[position] if copy else load and load.get() for copy, load in pairs]
                    edge = self.chunk.edge_at(first, ahead, self._row_of(self.group.get()))
                    self.state.set(self.reduction.step(self.state.get(), self.place, edge, bits))
        self.close_groups_before(self.chunk.edges)


def _scan_tails(reduction: Reduction, tail: State, group: Value, team: int) -> State:
    """Merges each team's unfinished state with those of the earlier teams that end in the same group."""
    distance = team
    while distance < WARP:
        earlier = tuple(ptx.shuffle("up", field, distance) for field in tail)
        joins = (ptx.shuffle("up", group, distance) == group) & (ptx.lane() >= distance)
        tail = tuple(select(joins, a, b) for a, b in zip(reduction.merge(earlier, tail), tail, strict=True))
        distance *= 2
    return tail


def reduce_segments(reduction: Reduction, segments: Segments, chunks: Chunks, extent: Extent, tile: Tile) -> None:
    teams, vectors = WARP // tile.team, tile.vectors_in(extent.width)
    strips = (extent.heads * vectors + (tile.team - 1)) // tile.team
    team, rank = divmod(ptx.lane(), tile.team)
    for item in gpu().each_by_warp(extent.batches * chunks.count * strips):
        task, strip = divmod(item, strips)
        batch, number = split(task, chunks.count)
        chunk = _Chunk(reduction, segments, chunks, extent, number, batch)

        slot = strip * tile.team + rank
        head, number_in_head = (0, slot) if tile.heads == 1 else divmod(slot, vectors)
        place, is_active = place_of(batch, head, number_in_head, extent, tile), slot < extent.heads * vectors
        share = chunks.length.to(I32) // teams
        first, begin = chunk.cut(team * share) if teams > 1 else (constant(0, I32), constant(0, I32))
        last, end = (
            select(team == teams - 1, whole, ptx.shuffle("down", own, tile.team % WARP))
            for own, whole in ((first, chunk.groups), (begin, chunk.edges))
        )
        walk = _Walk(reduction, chunk, place, extent, first, maximum(first, last))
        with when(is_active):
            walk.run(begin, end)

        tail, opening = _scan_tails(reduction, walk.state.get(), last, tile.team), walk.head.get()
        if teams > 1:
            joined = reduction.merge(tuple(ptx.shuffle("up", field, tile.team) for field in tail), opening)
            opening = tuple(select(team > 0, a, b) for a, b in zip(joined, opening, strict=True))
        with when(is_active & (first < last)), branch((first == 0) & chunk.began_earlier) as (continues, is_whole):
            with continues:
                chunks.carries.store(place, chunks.head(batch, number), opening)
            with is_whole:
                walk.finish(opening, first)
        with when(is_active & (team == teams - 1)):
            chunks.carries.store(place, chunks.tail(batch, number), tail)
