"""Gives every number of an output one value."""

from __future__ import annotations

from ..control import branch, runs
from ..formats import FORMATS, ITEM_SIZE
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
    is_zero = FORMATS[out.format].encode(value).view(items.as_bits().format) == 0
    for begin, end in host().ranges(count):
        with branch(is_zero) as (zero, other):
            with zero:
                host().clear(items.from_row(begin).address, (end - begin) * items.row_stride)
            with other:
                for run in runs(begin, end, LANES):
                    items.store(FIRST_COLUMN._replace(lanes=len(run)), run[0], value)
