"""The CPU's traversal of edges in group order."""

from __future__ import annotations

import contextlib

from ..control import loop, when
from ..merge_path import Chunks, find_cuts, finish_split_groups
from ..messages import Edge
from ..prefetching import Prefetch
from ..reductions import Reduction, Segments, States
from ..target import Extent, Tile
from ..values import Value, as_value, minimum
from . import staging
from .accumulator import Accumulator
from .bands import Bands
from .braid import Braid
from .bundles import Bundles
from .chunk import Chunk
from .columns import Column
from .riding import Rider
from .rows import HostRow
from .slabs import Slabs
from .target import host

GROUPS_AHEAD = 4


def reduce_segments(
    reduction: Reduction,
    segments: Segments,
    chunks: Chunks,
    extent: Extent,
    tile: Tile,
    check: bool,
    across: Tile | None,
    bundles: Bundles | None,
    is_panel: bool,
    is_far: bool,
    rider: Rider | None,
) -> None:
    """`across` lays the lanes across the edges, for a single column."""
    offsets = segments.offsets
    if segments.groups is not None:
        extent = extent._replace(groups=segments.groups)
    find_cuts(offsets, chunks, extent, check)
    size = as_value(bundles.size if bundles else 1)
    for task in host().each(extent.batches * chunks.count // size):
        batch, first = divmod(task * size, chunks.count)
        row = HostRow(batch, extent, tile)
        if bundles:
            with when(size > 1):
                states = States.at(bundles.states.address_of(task), 0)
                if segments.order is None:
                    Braid(reduction, offsets, chunks, row, first, states).reduce()
                else:
                    for number in loop(first, first + size):
                        Slabs(Chunk.at(reduction, offsets, chunks, row, number), segments, states).reduce()
        with when(size == 1):
            chunk = Chunk.at(reduction, offsets, chunks, row, first)
            if across:
                _reduce_column(chunk, segments, across.lanes)
            else:
                _reduce_rows(chunk, segments, is_panel, is_far, rider)
    finish_split_groups(reduction, offsets, chunks, extent, tile, 1)


def _prefetch_outputs(chunk: Chunk, row: Value) -> None:
    """For rows that lie too far apart for the processor to foresee."""
    list(Prefetch(chunk.reduction.outputs, Edge(row, row)).during(chunk.row.places()))


def _reduce_column(chunk: Chunk, segments: Segments, lanes: int) -> None:
    if staging.is_needed(chunk.reduction.message, segments):
        chunk = chunk._replace(reduction=staging.staged(chunk, segments))
    column = Column(chunk.reduction, chunk.row, lanes)
    for group in column.groups_left(segments.offsets, chunk.first, chunk.last, chunk.stop):
        piece = chunk.piece_of(group, segments.offsets)
        state = column.state_of(piece.begin, piece.end)
        chunk.close(lambda _: state, piece, is_hot=False)  # noqa: B023


def _reduce_rows(chunk: Chunk, segments: Segments, is_panel: bool, is_far: bool, rider: Rider | None) -> None:
    rows = Bands(chunk, segments, rider) if chunk.row.tile.bands else Accumulator(chunk, segments, is_far, rider)
    for piece in chunk.pieces(segments.offsets):
        if is_panel:
            bypasses = chunk.bypasses_cache()
            with contextlib.nullcontext() if bypasses is None else when(~bypasses):
                _prefetch_outputs(chunk, piece.group + GROUPS_AHEAD)
        if written := chunk.reduction.output_rows:
            _prefetch_outputs(chunk, written[minimum(piece.group + GROUPS_AHEAD, chunk.row.extent.groups - 1)])
        rows.reduce(piece)
