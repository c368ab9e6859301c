"""Decides when one task takes several chunks together: a stream's as a braid, and those of scattered rows in slabs."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..formats import ITEM_SIZE
from ..reducers import REDUCERS
from ..reductions import Reduction, Segments, States
from ..target import Extent, Tile
from .braid import STRANDS
from .slabs import ROWS
from .tuning import BEYOND_CACHE, Tuning

BRAIDED_ROW = 96  # the fewest bytes
LONG_ROW = 512  # bytes. Beside such a row it costs little to interrupt a braid, unless the row is decoded.
SHORTEST_IN_SLABS, LONGEST_IN_SLABS = 768, 4096  # bytes. The states of longer rows overflow the L1 cache.
TASKS_FOR_A_THREAD = 16


class Bundles(NamedTuple):
    """One kernel serves every size, so whether it bundles is an argument."""

    size: Any  # chunks in a task, which must divide their number
    states: States  # a row for each task, as long as `size` ordinary ones


ALONE = Bundles(1, States.at(0, 0))


def size_for(segments: Segments) -> int:
    return STRANDS if segments.order is None else ROWS


def are_possible(reduction: Reduction, segments: Segments, tile: Tile, tuning: Tuning) -> bool:
    """Both keep their states in scratch, which costs too much beside short rows, or most decoding."""
    tables, cost = reduction.message.tables, REDUCERS[reduction.reducer].cost
    if tile.heads != 1 or not reduction.message.reads_floats_by_edge:
        return False
    item = ITEM_SIZE[tables[0].format]
    if segments.order is not None:
        return tuning.takes_slabs and cost <= 2 and len(tables) == 1 and item >= 4 and not tile.vectors
    is_short = tile.vectors > 0 and (tile.is_paired or tile.vectors * tile.lanes * item < BRAIDED_ROW)
    return tuning.braids and cost == 1 and (item >= 4 or tile.is_paired) and not is_short


def are_worthwhile(reduction: Reduction, segments: Segments, extent: Extent, chunks: int, threads: int) -> bool:
    """The input must overflow the cache, and leave tasks enough. Short groups would interrupt a braid too often."""
    item = ITEM_SIZE[reduction.message.tables[0].format]
    row_bytes = extent.width * item
    suits_braid = extent.edges > (1 if row_bytes >= LONG_ROW and item >= 4 else 4) * extent.groups
    suits_slabs = SHORTEST_IN_SLABS <= row_bytes <= LONGEST_IN_SLABS
    return (
        extent.batches * extent.edges * row_bytes >= BEYOND_CACHE
        and (suits_braid if segments.order is None else suits_slabs)
        and chunks >= size_for(segments) * TASKS_FOR_A_THREAD * threads
    )
