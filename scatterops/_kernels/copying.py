"""A copy between any two layouts, for both devices."""

from __future__ import annotations

from typing import Any, NamedTuple

from .buffers import Buffer
from .control import loop, when
from .tables import Table
from .target import Extent, Tile, target
from .values import Value, minimum

ROWS_TOGETHER = 256  # Their lines stay in the cache from one column to the next.


class Axis(NamedTuple):
    size: Any
    source_stride: Any
    out_stride: Any


def merge_axes(source: Buffer, out: Buffer) -> list[Axis]:
    """The fewest axes that describe both layouts."""
    axes: list[Axis] = []
    for axis in map(Axis, out.shape, source.strides, out.strides):
        if axis.size == 1:
            continue
        if axes and axes[-1][1:] == (axis.size * axis.source_stride, axis.size * axis.out_stride):
            axis = axis._replace(size=axes.pop().size * axis.size)
        axes.append(axis)
    return axes


def addresses_at(number: Value, axes: list[Axis], source: Value, out: Value) -> tuple[Value, Value]:
    """Of the position with this number, where the last axis counts fastest."""
    for depth, axis in reversed(list(enumerate(axes))):
        number, position = divmod(number, axis.size) if depth else (number, number)
        source, out = source + position * axis.source_stride, out + position * axis.out_stride
    return source, out


def copy_strided(
    source: Table, out: Table, outer: list[Axis], inner: Axis, extent: Extent, tile: Tile, repeats: bool
) -> None:
    """`repeats` says that the source has one item for the whole inner axis."""
    for number, row in target().rows(extent.edges, extent, tile):
        source_row, out_row = addresses_at(number, outer, source.address, out.address)
        for place in row.places():
            value = target().load(
                source_row + place.column * inner.source_stride, out.format, 1 if repeats else tile.lanes
            )
            target().store(out_row + place.column * inner.out_stride, value.spread(tile.lanes))


def copy_chosen_rows(whole: Table, part: Table, rows: Table, count: Value, width: Value, is_back: bool) -> None:
    """Row r of `part` stands for row `rows[r]` of `whole`, unless that is negative. Each column is a batch."""
    runs = (count + (ROWS_TOGETHER - 1)) // ROWS_TOGETHER
    for task in target().each(runs * width):
        run, column = divmod(task, width)
        for number in loop(run * ROWS_TOGETHER, minimum((run + 1) * ROWS_TOGETHER, count)):
            with when((row := rows[number]) >= 0, likely=True):
                if is_back:
                    whole.batch(column)[row] = part.batch(column)[number]
                else:
                    part.batch(column)[number] = whole.batch(column)[row]
