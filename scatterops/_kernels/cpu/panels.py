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
from ..tables import EDGE, FEATURE, GROUP, SOURCE, Table
from ..target import Extent
from .locality import are_mostly_new, crowd_the_cache
from .reordering import factors_by_head
from .tuning import BEYOND_CACHE, Tuning

PANEL_BYTES = 2 * CACHE_LINE  # in a row
FEWEST_PANELS, FEWEST_READS = 4, 8  # Each panel costs a copy and a pass over the edges.
MANY_READS = 20  # They repay fewer panels, and rows that only crowd the cache.
FEWEST_IN_A_HEAD = 2  # Each head costs a pass over the weights.


def _scattered(message: Message) -> list[Table]:
    """The tables that a panel copies: the features, and the winners of a gradient through a maximum."""
    return [table for table in message.tables if table.role == SOURCE and table.per == FEATURE]


def _column_bytes(message: Message) -> int:
    return sum(ITEM_SIZE[table.format] for table in _scattered(message))


def _can_be_split(message: Message) -> bool:
    factors, winners = message.operands[1:], message.winners
    if winners is None:
        return all(table.per != FEATURE for table in factors)
    # Winners need the order in every pass, so weights would be looked up. Beside bfloat16 they fill no whole panel.
    are_alike = ITEM_SIZE[winners.format] == ITEM_SIZE[message.operands[0].format]
    return are_alike and winners.role == SOURCE and all(table.role != EDGE for table in factors)


def are_worthwhile(reduction: Reduction, segments: Segments, extent: Extent, nodes: int, tuning: Tuning) -> bool:
    assert segments.sources is not None
    message, numbers = reduction.message, extent.heads * extent.width
    if not (crowd_the_cache(nodes * numbers, _column_bytes(message)) and _can_be_split(message)):
        return False
    width, row_bytes = PANEL_BYTES // _column_bytes(message), numbers * _column_bytes(message)
    overflows = numbers >= FEWEST_PANELS * width and nodes * row_bytes >= BEYOND_CACHE
    fills_panels = -extent.width % width * 3 <= extent.width  # The last repeats at most a third of a head.
    reads = max(FEWEST_READS if overflows else MANY_READS, tuning.reads_to_copy_winners if message.winners else 0)
    return (
        extent.width >= FEWEST_IN_A_HEAD * width
        and nodes * PANEL_BYTES <= BEYOND_CACHE
        and (overflows or fills_panels)
        and nodes * reads <= extent.edges
        and are_mostly_new(segments.sources, extent.edges, min(BEYOND_CACHE // row_bytes, nodes) // 2 + 1)
    )


def in_turn(
    device: Device, reduction: Reduction, segments: Segments, extent: Extent, nodes: int
) -> Iterator[tuple[Reduction, Segments, Extent]]:
    """Each panel's part of the reduction. All share one copy, and a head's last is moved back to end with it."""
    message, order = reduction.message, None
    if len(reduction.outputs) == 1 and not message.winners:  # Args and winners need the order in every pass.
        order, segments = segments.order, segments._replace(order=None)
    width, address, copies = PANEL_BYTES // _column_bytes(message), device.aligned_scratch(nodes * PANEL_BYTES), {}
    for table in _scattered(message):
        copies[table] = Table(address, 0, PANEL_BYTES, table.format, SOURCE)
        address += width * ITEM_SIZE[table.format]
    x, *factors = message.operands
    for head, columns in enumerate(factors_by_head(device, factors, order, extent)):
        part = message._replace(operands=[copies[x], *columns], winners=message.winners and copies[message.winners])
        first, last = head * extent.width, (head + 1) * extent.width - width
        for column in (*range(first, last, width), last):
            for table, copy in copies.items():
                source = table.from_column(column).as_operand(GROUP).as_bits()  # A group's row is prefetched.
                mapping = Mapping(Message("product", source.format, [source]), copy.as_bits())
                device.map_edges(mapping, Extent(1, nodes, nodes, 1, width))
            outputs = [output.from_column(column) for output in reduction.outputs]
            yield reduction._replace(message=part, outputs=outputs), segments, extent._replace(heads=1, width=width)
