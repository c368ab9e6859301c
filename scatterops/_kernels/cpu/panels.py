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
from ..tables import EDGE, FEATURE, GROUP, HEAD, ROW, Table
from ..target import Extent
from .accumulator import BEYOND_CACHE
from .locality import are_mostly_new

PANEL_BYTES = 2 * CACHE_LINE  # in a row
FEWEST_PANELS, FEWEST_READS = 4, 8  # Each panel costs a copy and a pass over the edges.
FEWEST_IN_A_HEAD = 2  # Each head costs a pass over the weights.


def are_worthwhile(reduction: Reduction, segments: Segments, extent: Extent, nodes: int) -> bool:
    assert segments.sources is not None
    x, *factors = reduction.message.tables
    head_bytes = extent.width * ITEM_SIZE[x.format]
    row_bytes = extent.heads * head_bytes
    return (
        row_bytes >= FEWEST_PANELS * PANEL_BYTES
        and head_bytes >= FEWEST_IN_A_HEAD * PANEL_BYTES
        and all(table.per != FEATURE for table in factors)
        and nodes * PANEL_BYTES <= BEYOND_CACHE <= nodes * row_bytes
        and FEWEST_READS * nodes <= extent.edges
        and are_mostly_new(segments.sources, extent.edges, BEYOND_CACHE // 2 // row_bytes + 1)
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
    for head, columns in enumerate(_factors_by_head(device, factors, order, extent)):
        message = reduction.message._replace(operands=[panel, *columns])
        first, last = head * extent.width, (head + 1) * extent.width - width
        for column in (*range(first, last, width), last):
            source = x.from_column(column).as_operand(GROUP).as_bits()  # A group's row is prefetched.
            copy = Mapping(Message("product", source.format, [source]), panel.as_bits())
            device.map_edges(copy, Extent(1, nodes, nodes, 1, width))
            outputs = [output.from_column(column) for output in reduction.outputs]
            yield reduction._replace(message=message, outputs=outputs), segments, extent._replace(heads=1, width=width)


def _factors_by_head(
    device: Device, factors: list[Table], order: Table | None, extent: Extent
) -> Iterator[list[Table]]:
    """With an `order` the weights are copied into it, or every pass would look each one up again."""
    edges = extent.edges
    copies = {table: device.column(edges, table.format) for table in factors if order and table.role == EDGE}
    for head in range(extent.heads):
        columns = {table: table.from_column(head) if table.per == HEAD else table for table in factors}
        for table, copy in copies.items():
            device.launch(indexing.permute, edges, columns[table].as_bits(), order, copy.as_bits(), edges)
        yield [copies.get(table, columns[table]).as_operand(table.role, ROW) for table in factors]
