"""The CPU's traversal of edges in group order."""

from __future__ import annotations

import functools
from collections.abc import Callable

from ..control import Variables, branch, loop
from ..edgewise import prefetch
from ..formats import ITEM_SIZE
from ..merge_path import Chunks, find_cuts, finish_split_groups
from ..messages import Edge
from ..reducers import REDUCERS, State
from ..reductions import Reduction, Segments, States
from ..tables import EDGE, SOURCE
from ..target import Extent, Place, Tile
from ..values import I32, U32, Value, clamp, lane_numbers, maximum, minimum, select
from .target import HostRow, host

BYTES_AHEAD = 4096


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
        _reduce_chunk(
            reduction,
            segments,
            chunks,
            chunk,
            HostRow(batch, extent, tile),
            functools.partial(_accumulate_column, across.lanes) if across else _accumulate,
        )
    finish_split_groups(reduction, segments.offsets, chunks, extent, tile, 1)


def _reduce_chunk(
    reduction: Reduction,
    segments: Segments,
    chunks: Chunks,
    chunk: Value,
    row: HostRow,
    accumulate: Callable[..., None],
) -> None:
    offsets, extent = segments.offsets, row.extent
    first, begin = chunks.start(chunk, offsets, extent)
    last, end = chunks.start(chunk + 1, offsets, extent)
    head, tail = chunks.head(row.batch, chunk), chunks.tail(row.batch, chunk)
    state = _Accumulator(reduction, row.tile, chunks.carries, tail)
    for group in loop(first, minimum(last + 1, extent.groups)):
        low, high = offsets[group], offsets[group + 1]
        accumulate(reduction, segments, row, state, group, maximum(low, begin), minimum(high, end))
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
    distance = clamp(BYTES_AHEAD // row_bytes, 8, 32)
    scattered = [t for t in tables if t.role == SOURCE or (t.role == EDGE and segments.order is not None)]
    for place in row.places():
        state[place] = reduction.identity(tile.lanes)
    for position in loop(begin, end):
        edge = segments.edge_at(position, group)
        prefetch(scattered, row.batch, segments.edge_at(minimum(position + distance, extent.edges - 1)), extent, tile)
        for place in row.places(is_hot=REDUCERS[reduction.reducer].cost <= 2):
            state[place] = reduction.step(state[place], place, edge)


def _accumulate_column(
    count: int,
    reduction: Reduction,
    segments: Segments,
    row: HostRow,
    state: _Accumulator,
    group: Value,
    begin: Value,
    end: Value,
) -> None:
    """Most groups fit one masked step, so there is no loop whose length would be mispredicted."""
    (place,) = row.places()

    def step(before: State, first: Value) -> State:
        bits = [table.fetch_rows(place, first, count) for table in reduction.message.tables]
        edges = first.to(reduction.position) + lane_numbers(count)
        return reduction.step(before, place._replace(lanes=count), Edge(edges), bits)

    # The masked step takes what whole ones leave over, from a window that stays inside the array.
    leftover = begin + ((end - begin - 1) & (count - 1)) + 1
    window, nothing = minimum(begin, row.extent.edges - count), reduction.identity(count)
    lane = lane_numbers(count) - (begin - window).to(I32)
    is_member = lane.view(U32) < (minimum(leftover, end) - begin).to(U32)
    lanes = Variables([select(is_member, a, b) for a, b in zip(step(nothing, window), nothing, strict=True)])
    for first in loop(leftover, end, count):
        lanes.set(step(lanes.get(), first))
    total = lanes.get()
    while total[0].lanes > 1:
        low, high = zip(*(field.halves() for field in total), strict=True)
        total = reduction.merge(low, high)
    state[place] = total
