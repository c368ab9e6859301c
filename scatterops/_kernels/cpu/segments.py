"""The CPU's traversal of edges in group order."""

from __future__ import annotations

from ..control import branch, loop
from ..merge_path import Chunks, find_cuts, finish_split_groups
from ..reductions import Reduction, Segments
from ..target import Extent, Tile
from ..values import Value, maximum, minimum, select
from .accumulator import Accumulator
from .columns import Column
from .target import HostRow, host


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
    state, stop = Accumulator(reduction, segments, row, chunks.carries, tail), minimum(last + 1, extent.groups)
    for group in column.groups_left(offsets, first, last, stop) if column else loop(first, stop):
        low, high = offsets[group], offsets[group + 1]
        if column:
            state[column.place] = column.state_of(maximum(low, begin), minimum(high, end))
        else:
            state.reduce(group, maximum(low, begin), minimum(high, end))
        with branch((low >= begin) & (group < last), likely=True) as (whole, split):
            with whole:
                for place in row.places(state.is_hot):
                    reduction.finish(state[place], place, group, high - low, extent.edges)
            with split:
                for place in row.places():
                    chunks.carries.store(place, select(group < last, head, tail), state[place])
