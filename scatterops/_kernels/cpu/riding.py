"""Dot products that ride on a reduction, which has just fetched the scattered row that each of them needs.

So both gradients of a weighted `propagate` take one pass. Each has the bits that it gets alone.
"""

from __future__ import annotations

from typing import NamedTuple

from ..edgewise import write_sums
from ..messages import Edge, Message
from ..prefetching import Prefetch
from ..reductions import Reduction, Segments
from ..tables import Table
from ..target import FIRST_COLUMN, Extent, Tile
from . import panels, ragged, reordering, strips
from .rows import HostRow
from .tuning import BEYOND_CACHE, Tuning

MANY_EDGES = 1 << 21  # Their weights and results fill half the cache.
SHORTEST_BEYOND_CACHE = 128  # bytes in a row. A shorter one costs less to fetch again than its result to scatter.


class Rider(NamedTuple):
    message: Message
    out: Table
    extent: Extent
    tile: Tile

    def write(self, edge: Edge, later: Edge | None) -> None:
        """`later` is an edge whose result to ask for, where the results are scattered."""
        if later:
            self.out.prefetch(FIRST_COLUMN, later.id)
        write_sums(self.message, self.out, HostRow(0, self.extent, self.tile), edge, self.tile, Prefetch([], edge))


def scatters_beyond_cache(reduction: Reduction, segments: Segments, extent: Extent, nodes: int, tuning: Tuning) -> bool:
    """Whether weights and results that are reached through the order would miss the cache."""
    return segments.order is not None and (
        extent.edges >= MANY_EDGES
        or nodes * reduction.row_bytes(extent) >= BEYOND_CACHE
        or reordering.is_worthwhile(reduction, segments, extent, nodes, tuning)
    )


def is_worthwhile(reduction: Reduction, segments: Segments, extent: Extent, nodes: int, tuning: Tuning) -> bool:
    """Only the plain loop over whole rows takes a rider, and rows that are read many times gain more from panels."""
    row_bytes = reduction.row_bytes(extent)
    if row_bytes <= ragged.WIDEST_ROW or strips.can_be_cut(extent):
        return False
    if extent.edges >= panels.MANY_READS * nodes and panels.are_worthwhile(reduction, segments, extent, nodes, tuning):
        return False
    return row_bytes >= SHORTEST_BEYOND_CACHE or not scatters_beyond_cache(reduction, segments, extent, nodes, tuning)
