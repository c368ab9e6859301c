"""The gradient of a min, max or quantile where few of its numbers are not zero: each group writes to its winners."""

from __future__ import annotations

from ..control import when
from ..tables import Table
from ..target import Extent, Tile
from ..values import I64, constant
from .filling import fill
from .target import host


def write_to_winners(source: Table, winners: Table, out: Table, extent: Extent) -> None:
    """The items of `out` are all adjacent."""
    fill(out, extent.batches * extent.edges * extent.width, constant(0, out.format))
    for group, row in host().rows(extent.groups, extent, Tile(lanes=1, heads=1)):
        for place in row.places():
            edge = winners.load(place, group).to(I64)
            with when(edge.below(extent.edges), likely=True):
                out.store(place, edge, source.load(place, group))
