"""One number for each edge, moved between the caller's order and target order in a pass of its own.

Such a column fits the cache alone. Among scattered rows it does not, and each number would cost a whole line.
"""

from __future__ import annotations

from collections.abc import Iterator

from ..control import runs
from ..device import Device
from ..formats import ITEM_SIZE
from ..prefetching import CACHE_LINE
from ..reductions import Reduction, Segments
from ..tables import EDGE, HEAD, ROW, Table
from ..target import FIRST_COLUMN, Extent
from ..values import Value, minimum
from . import locality
from .target import host
from .tuning import Tuning

TOGETHER = 8
FEWEST_BYTES = 4 << 20  # Fewer bytes of rows share the cache with the weights well enough.
SAMPLE = 4096  # edges


def _runs_of_edges(order: Table, edges: Value, scattered: Table) -> Iterator[list[tuple[Value, Value]]]:
    """Loops over a few positions at a time, each with its edge."""
    for begin, end in host().ranges(edges):
        for run in runs(begin, end, TOGETHER):
            host().follow(order, run[0])
            later = minimum(run[0] + host().tuning.words_ahead * 3 // 2, edges - len(run))
            for ahead in range(len(run)):
                scattered.prefetch(FIRST_COLUMN, order[later + ahead])
            yield [(position, order[position]) for position in run]


def into_order(column: Table, order: Table, ordered: Table, edges: Value) -> None:
    for run in _runs_of_edges(order, edges, column):
        for position, bits in [(position, column[edge]) for position, edge in run]:
            ordered[position] = bits


def out_of_order(ordered: Table, order: Table, column: Table, edges: Value) -> None:
    for run in _runs_of_edges(order, edges, column):
        for edge, bits in [(edge, ordered[position]) for position, edge in run]:
            column[edge] = bits


def is_worthwhile(reduction: Reduction, segments: Segments, extent: Extent, nodes: int, tuning: Tuning) -> bool:
    """Whether `propagate` should copy its weights. An arg, or a gradient through one, needs the order anyway."""
    (x, *factors), numbers = reduction.message.tables, nodes * extent.heads * extent.width
    weights = [table for table in factors if table.role == EDGE]
    return (
        segments.order is not None
        and len(weights) == len(reduction.outputs) == 1
        and all(table.per == ROW for table in factors)
        and (numbers >= locality.LARGE or extent.edges >= locality.LARGE)
        and numbers * ITEM_SIZE[x.format] >= FEWEST_BYTES
        and extent.edges >= tuning.copies_weights_from
        and locality.are_mostly_new(segments.order, extent.edges, SAMPLE, CACHE_LINE // ITEM_SIZE[weights[0].format])
    )


def with_weights_in_order(
    device: Device, reduction: Reduction, segments: Segments, extent: Extent
) -> tuple[Reduction, Segments]:
    x, *factors = reduction.message.operands
    message = reduction.message._replace(operands=[x, *next(factors_by_head(device, factors, segments.order, extent))])
    return reduction._replace(message=message), segments._replace(order=None)


def factors_by_head(device: Device, factors: list[Table], order: Table | None, extent: Extent) -> Iterator[list[Table]]:
    """Each head's factors as columns. With an `order` the weights are copied into it, over those of the last head."""
    edges = extent.edges
    copies = {table: device.column(edges, table.format) for table in factors if order and table.role == EDGE}
    for head in range(extent.heads):
        columns = {table: table.from_column(head) if table.per == HEAD else table for table in factors}
        for table, copy in copies.items():
            device.launch(into_order, edges, columns[table].as_bits(), order, copy.as_bits(), edges)
        yield [copies.get(table, columns[table]).as_operand(table.role, ROW) for table in factors]
