"""Whether the rows that a graph's edges read in turn stay in the cache, judged from a sample of the edges."""

from __future__ import annotations

import numpy as np

from ..buffers import HOST, Buffer
from ..formats import ITEM_SIZE
from ..messages import Message
from ..tables import HEAD, Table
from ..target import Extent
from .accumulator import BEYOND_CACHE

LARGE = BEYOND_CACHE // 8  # items. Only a call with so large an array may look, since a replayed plan cannot.
NEAR_CACHE = 1 << 20  # bytes
SHORTEST_ROW, FEWEST_READS = 256, 4  # Its bytes must outweigh a scattered write of the result.


def are_mostly_new(nodes: Table, edges: int, count: int) -> bool:
    """Whether a run of edges seldom repeats a node. If it does, as in a mesh or a batch, whole rows stay cached."""
    entries = Buffer(nodes.address, (edges,), (nodes.row_stride,), nodes.format, HOST, None).as_numpy()
    run = np.sort(entries[edges // 2 :][:count])
    return bool(2 * np.count_nonzero(np.diff(run)) >= count)


def favours_target_order(message: Message, out: Table, extent: Extent, targets: Table, sources: Table) -> bool:
    """A dot product then reads one scattered row and not two. Edges that are in order by source do so already."""
    numbers = extent.heads * extent.width
    row_bytes = numbers * ITEM_SIZE[message.operands[1].format]
    return (
        out.per == HEAD
        and row_bytes >= SHORTEST_ROW
        and extent.groups * numbers >= LARGE
        and FEWEST_READS * extent.groups <= extent.edges
        and all(are_mostly_new(ends, extent.edges, NEAR_CACHE // row_bytes + 2) for ends in (sources, targets))
    )
