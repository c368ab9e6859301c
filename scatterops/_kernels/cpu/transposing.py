"""A copy in which one axis is adjacent in the source, and another in the output. Small squares turn in registers."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from ..control import loop
from ..copying import Axis, addresses_at
from ..device import Device
from ..formats import ITEM_SIZE
from ..tables import Table
from ..target import Extent, Tile
from ..values import Value, concatenate, minimum
from .target import host

VECTOR_BYTES = 16  # x86 shuffles a longer one in parts of this size.
BLOCK_BYTES = 256  # along each side
SHORTEST_ROW, FEWEST_BYTES = 32, 2 << 20  # of batches worth separating


class Plane(NamedTuple):
    """The two axes, and all others."""

    read: Axis
    written: Axis
    others: list[Axis]


def plane_of(axes: list[Axis], item: int) -> Plane | None:
    """A source that repeats along the written axis is better spread than turned."""
    read = next((axis for axis in axes if axis.source_stride == item), None)
    written = next((axis for axis in axes if axis.out_stride == item), None)
    if read is None or written is None or read is written or written.source_stride == 0:
        return None
    return Plane(read, written, [axis for axis in axes if axis is not read and axis is not written])


def repays_separating(table: Table, rows: int, extent: Extent) -> bool:
    """For batches of one column that lie side by side. In place, each would read the cache lines of them all."""
    item = ITEM_SIZE[table.format]
    return (
        extent.width == 1
        and table.batch_stride == item
        and SHORTEST_ROW <= extent.batches * item <= abs(table.row_stride)  # A copy of rows that overlap would swell.
        and extent.batches * item * rows >= FEWEST_BYTES
        and rows <= extent.edges
    )


def copy(device: Device, source: Table, out: Table, plane: Plane) -> None:
    (read, written, others), side = plane, VECTOR_BYTES // ITEM_SIZE[out.format]
    while side > min(read.size, written.size):
        side //= 2
    # Rows that lie far apart evict each other, so it walks along those, and finishes each of their lines at once.
    walks_source = abs(written.source_stride) > abs(read.out_stride)
    vectors = math.prod(axis.size for axis in (read, written, *others)) // side
    device.launch(transpose, vectors, source, out, plane, Tile(side), walks_source)


def turned(rows: list[Value]) -> list[Value]:
    half = len(rows) // 2
    for _ in range(half.bit_length()):
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [row for pair in pairs for row in concatenate(pair).interleaved().halves()]
    return rows


def transpose(source: Table, out: Table, plane: Plane, square: Tile, walks_source: bool) -> None:
    (read, written, others), side, item = plane, square.lanes, ITEM_SIZE[out.format]
    length = BLOCK_BYTES // item

    def starts(axis: Axis, block: Value) -> Iterator[Value]:
        """The last square is moved back to end with the axis."""
        for start in loop(block * length, minimum((block + 1) * length, axis.size), side):
            yield minimum(start, axis.size - side)

    tall, wide = ((axis.size + length - 1) // length for axis in (read, written))
    for task in host().each(math.prod((axis.size for axis in others), start=tall * wide)):
        rest, right = divmod(task, wide)
        rest, down = divmod(rest, tall)
        source_plane, out_plane = addresses_at(rest, others, source.address, out.address)
        if walks_source:
            corners = ((row, column) for column in starts(written, right) for row in starts(read, down))
        else:
            corners = ((row, column) for row in starts(read, down) for column in starts(written, right))
        for row, column in corners:
            loads = [source_plane + (column + step) * written.source_stride + row * item for step in range(side)]
            stores = [out_plane + (row + step) * read.out_stride + column * item for step in range(side)]
            vectors = turned([host().load(address, out.format, side) for address in loads])
            for address in loads if walks_source else stores:
                host().prefetch(address, BLOCK_BYTES)
            for address, vector in zip(stores, vectors, strict=True):
                host().store(address, vector)
