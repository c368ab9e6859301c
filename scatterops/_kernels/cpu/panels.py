"""Long source rows, a few columns at a time.

Many edges read each source row, but all the rows overflow the cache. A copy of some of their columns fits, so each
number comes from memory once and not once an edge. Every column is summed in the same order either way.
"""

from __future__ import annotations

from collections.abc import Iterator

from .. import indexing
from ..device import Device
from ..edgewise import Mapping
from ..formats import ITEM_SIZE
from ..messages import Message
from ..prefetching import CACHE_LINE
from ..reductions import Reduction, Segments
from ..tables import EDGE, GROUP, ROW, Table
from ..target import Extent
from .accumulator import BEYOND_CACHE
from .locality import are_mostly_new

PANEL_BYTES = 2 * CACHE_LINE  # in a row
FEWEST_PANELS, FEWEST_READS = 4, 8  # Each panel costs a copy and a pass over the edges.


def are_worthwhile(reduction: Reduction, segments: Segments, extent: Extent, nodes: int) -> bool:
    assert segments.sources is not None
    x, *factors = reduction.message.tables
    row_bytes = extent.width * ITEM_SIZE[x.format]
    return (
        row_bytes >= FEWEST_PANELS * PANEL_BYTES
        and extent.heads == 1
        and all(table.per == ROW for table in factors)
        and nodes * PANEL_BYTES <= BEYOND_CACHE <= nodes * row_bytes
        and FEWEST_READS * nodes <= extent.edges
        and are_mostly_new(segments.sources, extent.edges, BEYOND_CACHE // 2 // row_bytes + 1)
    )


def with_weights_in_order(
    device: Device, reduction: Reduction, segments: Segments, edges: int
) -> tuple[Reduction, Segments]:
    """Or every pass would look each weight up again. An arg still needs the order."""
    if segments.order is None or len(reduction.outputs) > 1:
        return reduction, segments
    operands = list(reduction.message.operands)
    for number, table in enumerate(operands):
        if table.role == EDGE:
            copy = operands[number] = device.column(edges, table.format).as_operand(EDGE, ROW)
            device.launch(indexing.permute, edges, table.as_bits(), segments.order, copy.as_bits(), edges)
    return reduction._replace(message=reduction.message._replace(operands=operands)), segments._replace(order=None)


def in_turn(device: Device, reduction: Reduction, extent: Extent, nodes: int) -> Iterator[tuple[Reduction, Extent]]:
    """Each panel's part of the reduction. All share one copy, and the last is moved back to end with the row."""
    x, *factors = reduction.message.operands
    width = PANEL_BYTES // ITEM_SIZE[x.format]
    panel = Table(device.aligned_scratch(nodes * PANEL_BYTES), 0, PANEL_BYTES, x.format, x.role)
    message = reduction.message._replace(operands=[panel, *factors])
    for column in (*range(0, extent.width - width, width), extent.width - width):
        source = x.from_column(column).as_operand(GROUP).as_bits()  # A group's row is prefetched.
        copy = Mapping(Message("product", source.format, [source]), panel.as_bits())
        device.map_edges(copy, Extent(1, nodes, nodes, 1, width))
        outputs = [output.from_column(column) for output in reduction.outputs]
        yield reduction._replace(message=message, outputs=outputs), extent._replace(width=width)
