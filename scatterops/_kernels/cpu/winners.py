"""The gradient of a min, max or quantile where few of its numbers are not zero: each group writes to its winners."""

from __future__ import annotations

from ..control import runs, when
from ..formats import ITEM_SIZE
from ..tables import Table
from ..target import Extent, Tile
from ..values import I64, constant
from .target import host

CLEARED_LANES = 16


def write_to_winners(source: Table, winners: Table, out: Table, extent: Extent) -> None:
    """The items of `out` are all adjacent."""
    items = Table(out.address, 0, ITEM_SIZE[out.format], out.format)
    for begin, end in host().ranges(extent.batches * extent.edges * extent.width):
        for run in runs(begin, end, CLEARED_LANES):
            items[run[0]] = constant(0, out.format, len(run))
    for group, row in host().rows(extent.groups, extent, Tile(lanes=1, heads=1)):
        for place in row.places():
            edge = winners.load(place, group).to(I64)
            with when(edge.below(extent.edges), likely=True):
                out.store(place, edge, source.load(place, group))
