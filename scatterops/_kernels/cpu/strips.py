"""A few very long rows, cut into strips of columns that count as batches, so that every thread has work.

Many rows are faster whole, as one stream. Each column is reduced in the same order either way.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator

from ..formats import ITEM_SIZE
from ..reductions import Reduction
from ..tables import FEATURE, Table
from ..target import Extent

STRIP = 4096  # numbers. A plain state of them stays in the L1 cache.


def can_be_cut(extent: Extent) -> bool:
    return extent.width >= 2 * STRIP and extent.heads == 1 and extent.batches == 1


def _from_strip(table: Table, first: int) -> Table:
    step = STRIP * ITEM_SIZE[table.format] if table.per == FEATURE else 0
    return Table(table.address + first * step, step, table.row_stride, table.format, table.role, table.per)


def as_batches(reduction: Reduction, extent: Extent) -> Iterator[tuple[Reduction, Extent]]:
    """The whole strips, and then a longer one if columns are left over."""
    count, rest = divmod(operator.index(extent.width), STRIP)
    parts = [(0, count - 1, STRIP), (count - 1, 1, STRIP + rest)] if rest else [(0, count, STRIP)]
    message = reduction.message
    for first, batches, width in parts:
        operands = [_from_strip(table, first) for table in message.operands]
        part = message._replace(operands=operands, winners=message.winners and _from_strip(message.winners, first))
        outputs = [_from_strip(table, first) for table in reduction.outputs]
        yield reduction._replace(message=part, outputs=outputs), extent._replace(batches=batches, width=width)
