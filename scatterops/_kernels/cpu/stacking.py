"""Batches of one column that share an index, taken four at a time as the lanes of one row.

One key and one visit to a table of states then serve them all. Each lane gets the sum that its batch would alone.
"""

from __future__ import annotations

from typing import Any

from ..indexing import KeyRows
from ..reductions import Reduction
from ..tables import Table
from ..target import FIRST_COLUMN, Extent, Place, Tile
from ..values import Value, vector
from .transposing import turned

HEIGHT = 4  # Eight gain a quarter more where groups are few, and lose as much where they are many.
FEWEST_STACKS = 8  # Each is one thread's work. Counting the threads would let them change the bits of a NaN.
TILE = Tile(HEIGHT, 1, 1)


def is_possible(reduction: Reduction, extent: Extent, key_rows: KeyRows | None) -> bool:
    sharing = key_rows.repeats if key_rows else extent.batches
    return len(reduction.message.tables) == 1 and extent.heads * extent.width == 1 and not sharing & (HEIGHT - 1)


def in_stacks(extent: Extent, key_rows: KeyRows | None) -> tuple[Extent, KeyRows | None]:
    key_rows = key_rows and key_rows._replace(repeats=key_rows.repeats // HEIGHT)
    return extent._replace(batches=extent.batches // HEIGHT, width=HEIGHT), key_rows


class Stacked(Table):
    """Inside a kernel. A place's batch counts stacks, and its lanes are their batches."""

    @classmethod
    def of(cls, table: Table) -> Table:
        return cls(table.address, table.batch_stride, table.row_stride, table.format, table.role, table.per)

    def columns(self, stack: Value) -> list[Table]:
        return [self.batch(stack * HEIGHT + lane) for lane in range(HEIGHT)]

    def fetch(self, place: Place, row: Any) -> Value:
        return vector([column.fetch(FIRST_COLUMN, row) for column in self.columns(place.batch)])

    def fetch_square(self, place: Place, first: Value) -> list[Value]:
        """As many consecutive rows as there are lanes."""
        return turned([column.fetch_rows(FIRST_COLUMN, first, HEIGHT) for column in self.columns(place.batch)])

    def store_bits(self, place: Place, row: Any, bits: Value) -> None:
        for column, lane in zip(self.columns(place.batch), bits.scalars(), strict=True):
            column.store_bits(FIRST_COLUMN, row, lane)


def stacked(reduction: Reduction) -> Reduction:
    message = reduction.message._replace(operands=[*map(Stacked.of, reduction.message.operands)])
    return reduction._replace(message=message, outputs=[*map(Stacked.of, reduction.outputs)])
