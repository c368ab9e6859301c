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
LONG_ROW = 512  # bytes. Beside such a row it costs little to interrupt a braid.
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
    """Both keep their states in scratch, which costs too much beside short rows, decoding or an arg."""
    message, cost = reduction.message, REDUCERS[reduction.reducer].cost
    item = ITEM_SIZE[message.tables[0].format]
    if tile.heads != 1 or not message.reads_floats_by_edge or item < 4 or cost > 1:
        return False
    if segments.order is not None:
        return tuning.takes_slabs and len(message.tables) == 1 and not tile.vectors
    return tuning.braids and not 0 < tile.unrolled_lanes * item < BRAIDED_ROW


def are_worthwhile(reduction: Reduction, segments: Segments, extent: Extent, chunks: int, threads: int) -> bool:
    """The input must overflow the cache, and leave tasks enough. Short groups would interrupt a braid too often."""
    row_bytes = extent.width * ITEM_SIZE[reduction.message.tables[0].format]
    suits_braid = extent.edges > (1 if row_bytes >= LONG_ROW else 4) * extent.groups
    suits_slabs = SHORTEST_IN_SLABS <= row_bytes <= LONGEST_IN_SLABS
    return (
        extent.batches * extent.edges * row_bytes >= BEYOND_CACHE
        and (suits_braid if segments.order is None else suits_slabs)
        and chunks >= size_for(segments) * TASKS_FOR_A_THREAD * threads
    )
