"""The CPU's traversal of edges in group order."""

from __future__ import annotations

from ..control import Variables, branch, loop, runs
from ..formats import ITEM_SIZE
from ..merge_path import Chunks, find_cuts, finish_split_groups
from ..messages import Edge
from ..prefetching import Prefetch, prefetch_scattered
from ..reducers import REDUCERS, State
from ..reductions import Reduction, Segments, States
from ..tables import EDGE, SOURCE
from ..target import Extent, Place, Tile
from ..values import Value, clamp, maximum, minimum, select
from .columns import Column
from .target import HostRow, host

SCATTERED_BYTES_AHEAD, STREAMED_BYTES_AHEAD = 4096, 1024
LONG_ROWS_TOGETHER = 4  # Memory serves several scattered rows at once faster than one after another.


class _Accumulator:
    """The state of one output row: in registers if its loops are unrolled, and otherwise in a row of scratch."""

    def __init__(self, reduction: Reduction, tile: Tile, scratch: States, scratch_row: Value) -> None:
        self.reduction, self.scratch, self.scratch_row = reduction, scratch, scratch_row
        self.registers = [Variables(reduction.identity(tile.lanes)) for _ in range(tile.heads * tile.vectors)]

    def __getitem__(self, place: Place) -> State:
        if self.registers:
            return self.registers[place.slot].get()
        return self.scratch.load(self.reduction, place, self.scratch_row)

    def __setitem__(self, place: Place, state: State) -> None:
        if self.registers:
            self.registers[place.slot].set(state)
        else:
            self.scratch.store(place, self.scratch_row, state)


def reduce_segments(
    reduction: Reduction,
    segments: Segments,
    chunks: Chunks,
    extent: Extent,
    tile: Tile,
    check: bool,
    across: Tile | None,
) -> None:
    """`across` lays the lanes across the edges, for a single column that is read in order."""
    find_cuts(segments.offsets, chunks, extent, check)
    for task in host().each(extent.batches * chunks.count):
        batch, chunk = divmod(task, chunks.count)
        row = HostRow(batch, extent, tile)
        _reduce_chunk(reduction, segments, chunks, chunk, row, across and Column(reduction, row, across.lanes))
    finish_split_groups(reduction, segments.offsets, chunks, extent, tile, 1)


def _reduce_chunk(
    reduction: Reduction, segments: Segments, chunks: Chunks, chunk: Value, row: HostRow, column: Column | None
) -> None:
    offsets, extent = segments.offsets, row.extent
    first, begin = chunks.start(chunk, offsets, extent)
    last, end = chunks.start(chunk + 1, offsets, extent)
    head, tail = chunks.head(row.batch, chunk), chunks.tail(row.batch, chunk)
    state, stop = _Accumulator(reduction, row.tile, chunks.carries, tail), minimum(last + 1, extent.groups)
    for group in column.groups_left(offsets, first, last, stop) if column else loop(first, stop):
        low, high = offsets[group], offsets[group + 1]
        if column:
            state[column.place] = column.state_of(maximum(low, begin), minimum(high, end))
        else:
            _accumulate(reduction, segments, row, state, group, maximum(low, begin), minimum(high, end))
        with branch((low >= begin) & (group < last), likely=True) as (whole, split):
            with whole:
                for place in row.places():
                    reduction.finish(state[place], place, group, high - low, extent.edges)
            with split:
                for place in row.places():
                    chunks.carries.store(place, select(group < last, head, tail), state[place])


def _accumulate(
    reduction: Reduction, segments: Segments, row: HostRow, state: _Accumulator, group: Value, begin: Value, end: Value
) -> None:
    extent, tile, tables = row.extent, row.tile, reduction.message.tables
    row_bytes = extent.heads * extent.width * ITEM_SIZE[tables[0].format]
    scattered = [t for t in tables if t.role == SOURCE or (t.role == EDGE and segments.order is not None)]
    is_hot = REDUCERS[reduction.reducer].cost <= 2

    def ahead_of(position: Value) -> Prefetch:
        if scattered:
            later = minimum(position + clamp(SCATTERED_BYTES_AHEAD // row_bytes, 8, 32), extent.edges - 1)
            return prefetch_scattered(scattered, row.batch, segments.edge_at(later), extent, tile)
        # The hardware keeps ahead of a stream by itself, unless decoding or short rows fill its window with work.
        streamed = [t for t in tables if t.role == EDGE and (ITEM_SIZE[t.format] < 4 or 0 < tile.vectors <= 2)]
        return Prefetch(streamed if tile.lanes >= 8 else [], Edge(position + STREAMED_BYTES_AHEAD // row_bytes + 1))

    for place in row.places():
        state[place] = reduction.identity(tile.lanes)
    for run in runs(begin, end, LONG_ROWS_TOGETHER if scattered and is_hot and not state.registers else 1):
        edges, places = [segments.edge_at(position, group) for position in run], row.places(is_hot)
        for position in run:
            places = ahead_of(position).during(places)
        for place in places:
            stepped = state[place]
            for edge in edges:
                stepped = reduction.step(stepped, place, edge)
            state[place] = stepped
