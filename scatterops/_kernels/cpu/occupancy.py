"""Few edges among many groups. A lone edge goes straight to its output, and only shared groups are reduced.

So adding a batch to a large `out` takes time for the batch alone, and still rounds each output once.
"""

from __future__ import annotations

from ..control import runs, when
from ..device import Device
from ..formats import ITEM_SIZE
from ..messages import Edge
from ..prefetching import prefetch_scattered, scattered_rows_ahead
from ..reducers import REDUCERS
from ..reductions import Occupied, Reduction
from ..tables import EDGE, Table
from ..target import Extent, Tile
from ..values import as_value, maximum, minimum
from . import tiling
from .filling import fill, is_contiguous
from .repeats import MOST_EDGES
from .slicing import NARROW, NARROW_REDUCERS
from .target import host

FEWEST_GROUPS = 1 << 14
CACHED_EDGES = 1 << 18
GROUPS_FOR_A_ROW, GROUPS_FOR_A_COLUMN = 8, 16  # for each edge. A column's rows are one number.
TOGETHER = 8


def _filled(reduction: Reduction) -> list[Table]:
    """The outputs that empty groups write to. An `out` that joins stays as it is."""
    return reduction.outputs[reduction.joins :]


def leaves_empty_groups(reduction: Reduction) -> bool:
    """Whether there is nothing to write for them."""
    return reduction.reducer in NARROW_REDUCERS and not _filled(reduction)


def _groups_to_repay_an_edge(extent: Extent) -> int:
    """Finding the repeats takes one thread 4 to 7 ns an edge, and more once its table leaves the cache."""
    groups = GROUPS_FOR_A_COLUMN if extent.width == 1 else GROUPS_FOR_A_ROW
    return groups * (1 if extent.edges <= CACHED_EDGES else 2)


def repays_flattening(batch: Extent) -> bool:
    """Only one index for all the batches can be searched. So it must be sparse enough for any `is_worthwhile`."""
    return batch.groups >= batch.edges * 2 * GROUPS_FOR_A_COLUMN


def is_worthwhile(reduction: Reduction, extent: Extent) -> bool:
    """Without an `out`, wide rows and a sum that is its own table take no longer than filling the output does."""
    if extent.groups < FEWEST_GROUPS or reduction.reducer not in NARROW_REDUCERS or extent.edges > MOST_EDGES:
        return False
    is_plain_sum = reduction.reducer == "sum" and reduction.outputs[0].format == reduction.message.work
    is_own_table = is_plain_sum and extent.width in (1, 2, 4, 8)  # Asking the tile would give each CPU its own bits.
    return (
        extent.groups >= extent.edges * _groups_to_repay_an_edge(extent)
        and (reduction.joins or not (extent.width > NARROW or is_own_table))
        and all(table.role == EDGE for table in reduction.message.tables)
        and all(is_contiguous(out, extent.groups, extent) for out in _filled(reduction))
    )


def _fill_as_empty(reduction: Reduction, extent: Extent) -> None:
    values = REDUCERS[reduction.reducer].finish(reduction.identity(1), as_value(0), None, extent.edges)
    for out, value in zip(_filled(reduction), values[reduction.joins :], strict=True):
        fill(out, extent.batches * extent.groups * extent.width, value)


def _finish_lone_edges(reduction: Reduction, rows: Table, extent: Extent, tile: Tile) -> None:
    row_bytes = extent.heads * extent.width * ITEM_SIZE[reduction.outputs[0].format]
    ahead = scattered_rows_ahead(row_bytes, 8, 32)
    is_short = tile.vectors == 1 and REDUCERS[reduction.reducer].cost <= 2
    for begin, end, row in host().row_ranges(extent.edges, extent, tile):
        for run in runs(begin, end, TOGETHER if is_short else 1):
            first = minimum(run[0] + ahead, extent.edges - len(run))
            later = [maximum(rows[first + step], 0) for step in range(len(run))]
            prefetches = [prefetch_scattered(reduction.outputs, row.batch, Edge(at, at), extent, tile) for at in later]
            for edge, group, prefetch in zip(run, [rows[edge] for edge in run], prefetches, strict=True):
                with when(group >= 0, likely=True):
                    for place in prefetch.during(row.places()):
                        state = reduction.step(reduction.identity(place.lanes), place, Edge(edge))
                        reduction.finish(state, place, group, as_value(1), extent.edges)


def reduce(device: Device, reduction: Reduction, occupied: Occupied, extent: Extent) -> None:
    if _filled(reduction):
        device.launch(_fill_as_empty, extent.batches * extent.groups * extent.width // 8, reduction, extent)
    tile = tiling.plain(extent, reduction.message.work, 2 * REDUCERS[reduction.reducer].cost)
    device.launch_rows(_finish_lone_edges, extent.edges, extent, tile, reduction, occupied.rows, extent, tile)
    shared = reduction._replace(output_rows=occupied.rows.from_column(extent.edges))
    device.reduce(shared, occupied.shared, extent._replace(groups=extent.edges // 2), check=False)
