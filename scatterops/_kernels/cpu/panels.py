"""Long source rows, a few columns at a time.

Many edges read each source row, but all the rows overflow the cache. A copy of some of their columns fits, so each
number comes from memory once and not once an edge. Every column is summed in the same order either way.
"""

from __future__ import annotations

from collections.abc import Iterator

from ..device import Device
from ..edgewise import Mapping
from ..formats import ITEM_SIZE
from ..messages import Message
from ..prefetching import CACHE_LINE
from ..reductions import Reduction, Segments
from ..tables import FEATURE, GROUP, Table
from ..target import Extent
from .accumulator import BEYOND_CACHE
from .locality import are_mostly_new, crowd_the_cache
from .reordering import factors_by_head

PANEL_BYTES = 2 * CACHE_LINE  # in a row
FEWEST_PANELS, FEWEST_READS = 4, 8  # Each panel costs a copy and a pass over the edges.
MANY_READS = 20  # They repay fewer panels, and rows that only crowd the cache.
FEWEST_IN_A_HEAD = 2  # Each head costs a pass over the weights.


def are_worthwhile(reduction: Reduction, segments: Segments, extent: Extent, nodes: int) -> bool:
    assert segments.sources is not None
    x, *factors = reduction.message.tables
    head_bytes = extent.width * ITEM_SIZE[x.format]
    row_bytes = extent.heads * head_bytes
    if head_bytes < FEWEST_IN_A_HEAD * PANEL_BYTES or any(table.per == FEATURE for table in factors):
        return False
    overflows = (
        row_bytes >= FEWEST_PANELS * PANEL_BYTES
        and nodes * row_bytes >= BEYOND_CACHE
        and FEWEST_READS * nodes <= extent.edges
    )
    crowds = (
        -head_bytes % PANEL_BYTES * 3 <= head_bytes  # The last panel repeats so much of the one before.
        and crowd_the_cache(nodes, extent, x.format)
        and MANY_READS * nodes <= extent.edges
    )
    return (
        (overflows or crowds)
        and nodes * PANEL_BYTES <= BEYOND_CACHE
        and are_mostly_new(segments.sources, extent.edges, min(BEYOND_CACHE // row_bytes, nodes) // 2 + 1)
    )


def in_turn(
    device: Device, reduction: Reduction, segments: Segments, extent: Extent, nodes: int
) -> Iterator[tuple[Reduction, Segments, Extent]]:
    """Each panel's part of the reduction. All share one copy, and a head's last is moved back to end with it."""
    x, *factors = reduction.message.operands
    order = None
    if len(reduction.outputs) == 1:  # An arg needs the order in every pass.
        order, segments = segments.order, segments._replace(order=None)
    width = PANEL_BYTES // ITEM_SIZE[x.format]
    panel = Table(device.aligned_scratch(nodes * PANEL_BYTES), 0, PANEL_BYTES, x.format, x.role)
    for head, columns in enumerate(factors_by_head(device, factors, order, extent)):
        message = reduction.message._replace(operands=[panel, *columns])
        first, last = head * extent.width, (head + 1) * extent.width - width
        for column in (*range(first, last, width), last):
            source = x.from_column(column).as_operand(GROUP).as_bits()  # A group's row is prefetched.
            copy = Mapping(Message("product", source.format, [source]), panel.as_bits())
            device.map_edges(copy, Extent(1, nodes, nodes, 1, width))
            outputs = [output.from_column(column) for output in reduction.outputs]
            yield reduction._replace(message=message, outputs=outputs), segments, extent._replace(heads=1, width=width)
