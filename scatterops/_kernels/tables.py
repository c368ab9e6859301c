"""An array as a kernel sees it: batches of rows of adjacent features."""

from __future__ import annotations

from typing import Any

from .formats import FORMATS, ITEM_SIZE, decode_pairs, encode_pairs
from .target import FIRST_COLUMN, Place, target
from .values import I64, Value, as_value, vector

# Which row an edge reads: its own, its group's, or its source node's.
EDGE, GROUP, SOURCE = "edge", "group", "source"
# What has a number of its own in that row.
FEATURE, HEAD, ROW = "feature", "head", "row"


class Table:
    """Holds integers on the way to a launch, and `Value`s inside the kernel. Strides are in bytes.

    A `row_stride` of one item is compiled in, and so stays an integer.
    """

    __slots__ = ("address", "batch_stride", "format", "per", "role", "row_stride")

    def __init__(
        self, address: Any, batch_stride: Any, row_stride: Any, format: str, role: str = EDGE, per: str = FEATURE
    ) -> None:
        self.address = address
        self.batch_stride = batch_stride
        self.row_stride = row_stride
        self.format = format
        self.role = role
        self.per = per

    @property
    def is_dense(self) -> bool:
        """Inside a kernel: whether rows are one item apart."""
        return isinstance(self.row_stride, int)

    def as_operand(self, role: str, per: str = FEATURE) -> Table:
        return Table(self.address, self.batch_stride, self.row_stride, self.format, role, per)

    def as_bits(self) -> Table:
        bits = f"uint{8 * ITEM_SIZE[self.format]}"
        return Table(self.address, self.batch_stride, self.row_stride, bits, self.role, self.per)

    def from_column(self, column: int) -> Table:
        address = self.address + column * ITEM_SIZE[self.format]
        return Table(address, self.batch_stride, self.row_stride, self.format, self.role, self.per)

    def from_row(self, row: Value) -> Table:
        address = self.address + row * self.row_stride
        return Table(address, self.batch_stride, self.row_stride, self.format, self.role, self.per)

    def batch(self, number: Value) -> Table:
        return Table(self.address + number * self.batch_stride, 0, self.row_stride, self.format, self.role, self.per)

    def _offset_of(self, place: Place) -> Any:
        return {FEATURE: place.column, HEAD: place.head, ROW: 0}[self.per] * ITEM_SIZE[self.format]

    def address_of(self, place: Place, row: Any) -> Value:
        return self.address + place.batch * self.batch_stride + self._offset_of(place) + row * self.row_stride

    def prefetch(self, place: Place, row: Any, bytes_ahead: Any = 0, level: int | None = None) -> None:
        start = self.address_of(FIRST_COLUMN._replace(batch=place.batch), row)
        target().prefetch(start, self._offset_of(place) + bytes_ahead, level)

    def fetch(self, place: Place, row: Any) -> Value:
        """The stored bits. Decoding waits for them, so a kernel that wants loads in flight does it later."""
        lanes = {FEATURE: place.lanes, HEAD: max(place.lane_heads, default=0) + 1, ROW: 1}[self.per]
        return target().load(self.address_of(place, row), FORMATS[self.format].stored, lanes)

    def fetch_rows(self, place: Place, first: Value, count: int) -> Value:
        """The stored bits of one column of consecutive rows, as lanes."""
        if self.is_dense:
            return target().load(self.address_of(place, first), FORMATS[self.format].stored, count)
        return vector([self.fetch(place, first + row) for row in range(count)])

    def decode(self, bits: Value) -> Value:
        return FORMATS[self.format].decode(bits)

    def load(self, place: Place, row: Any) -> Value:
        bits = self.fetch(place, row)
        if self.per == HEAD and bits.lanes > 1:
            return self.decode(bits).shuffle(place.lane_heads)
        return decode_pairs(self.format, bits) if place.is_paired and bits.lanes > 1 else self.decode(bits)

    def store(self, place: Place, row: Any, value: Value) -> None:
        lanes = place.lanes if self.per == FEATURE else value.lanes
        is_paired = place.is_paired and value.lanes > 1
        bits = encode_pairs(self.format, value) if is_paired else FORMATS[self.format].encode(value)
        self.store_bits(place, row, bits.spread(lanes))

    def store_bits(self, place: Place, row: Any, bits: Value) -> None:
        target().store(self.address_of(place, row), bits)

    def store_rows(self, place: Place, first: Value, values: Value) -> None:
        """Writes one place of consecutive rows, which lie side by side in `values`."""
        bits = FORMATS[self.format].encode(values)
        lanes = bits.lanes if self.is_dense else place.lanes
        for row, lane in enumerate(range(0, bits.lanes, lanes)):
            target().store(self.address_of(place, first + row), bits.shuffle(range(lane, lane + lanes)))

    def __getitem__(self, row: Any) -> Value:
        """An entry of a 1-D table of integers, as int64."""
        return target().load(self.address + row * self.row_stride, self.format).to(I64)

    def __setitem__(self, row: Any, value: Any) -> None:
        target().store(self.address + row * self.row_stride, as_value(value, self.format))
