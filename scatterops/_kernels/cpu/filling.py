"""Gives every number of an output one value."""

from __future__ import annotations

from ..control import runs
from ..formats import ITEM_SIZE
from ..tables import Table
from ..target import FIRST_COLUMN, Extent
from ..values import Value
from .target import host

LANES = 16


def is_contiguous(out: Table, rows: int, extent: Extent) -> bool:
    row_bytes = extent.width * ITEM_SIZE[out.format]
    return out.row_stride == row_bytes and (extent.batches == 1 or out.batch_stride == rows * row_bytes)


def fill(out: Table, count: Value, value: Value) -> None:
    """A parallel loop over a contiguous table."""
    items = Table(out.address, 0, ITEM_SIZE[out.format], out.format)
    for begin, end in host().ranges(count):
        for run in runs(begin, end, LANES):
            items.store(FIRST_COLUMN._replace(lanes=len(run)), run[0], value)
