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
from ..tables import FEATURE, GROUP, ROW
from ..target import Extent, Place, Tile
from ..values import I32, I64, Value, clamp, constant, maximum, minimum, select
from . import ptx
from .ptx import WARP
from .target import WARPS, gpu, place_of, split

LONGEST_CHUNK = 256
LOADS_IN_FLIGHT = 4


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

    def edge_at(self, position: Value, group: Value | None = None) -> Edge:
        return Edge(
            self.ids[position].to(I64) if self.ids else self.first_position + position,
            None if group is None else self.first_group + group,
            self.sources[position].to(I64) if self.sources else None,
        )

    def count(self, group: Value) -> Value:
        return (self.starts[group + 1] - self.starts[group]).to(I64)


class _Walk:
    """A team's part of a chunk. Its first group may have begun in another team, so it is kept in `head`."""

    def __init__(self, reduction: Reduction, chunk: _Chunk, place: Place, extent: Extent, first: Value, last: Value):
        self.reduction, self.chunk, self.place, self.extent = reduction, chunk, place, extent
        self.first, self.last = first, last
        self.state, self.head = (Variables(reduction.identity(place.lanes)) for _ in range(2))
        self.group = Variable(first)
        self.group_end = Variable(self._end_of(first))

    def _end_of(self, group: Value) -> Value:
        return select(group < self.last, self.chunk.starts[minimum(group + 1, self.last)], 2**31 - 1)

    def finish(self, state: State, group: Value) -> None:
        row = self.chunk.first_group + group
        self.reduction.finish(state, self.place, row, self.chunk.count(group), self.extent.edges)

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

    def _fetch(self, position: Value, end: Value) -> list[Variable | None]:
        tables = self.reduction.message.tables
        fetched = [
            None
            if copy or table.role == GROUP
            else Variable(constant(0, FORMATS[table.format].stored, self.place.lanes if table.per == FEATURE else 1))
            for table, copy in zip(tables, self.chunk.scalars, strict=True)
        ]
        with when(position < end):
            edge = self.chunk.edge_at(position)
            for table, bits in zip(tables, fetched, strict=True):
                if bits:
                    bits.set(table.fetch(self.place, edge.row_of(table)))
        return fetched

    def run(self, begin: Value, end: Value) -> None:
        for first in loop(begin, end, LOADS_IN_FLIGHT, I32):
            in_flight = [(first + ahead, self._fetch(first + ahead, end)) for ahead in range(LOADS_IN_FLIGHT)]
            for position, fetched in in_flight:
                with when(position < end):
                    self.close_groups_before(position)
                    bits = [
                        copy[position] if copy else loaded and loaded.get()
                        for copy, loaded in zip(self.chunk.scalars, fetched, strict=True)
                    ]
                    edge = self.chunk.edge_at(position, self.group.get())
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
        head, vector = (0, slot) if tile.heads == 1 else divmod(slot, vectors)
        place, is_active = place_of(batch, head, vector, extent, tile), slot < extent.heads * vectors
        share = chunks.length.to(I32) // teams
        (first, begin), (last, end) = chunk.cut(team * share), chunk.cut((team + 1) * share)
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
