"""The orders in which one thread covers a row with vectors."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from ..control import loop, unrolled
from ..prefetching import CACHE_LINE
from ..target import Extent, Place, Row, Tile
from ..values import BOOL, Value, constant, minimum

HOT_UNROLL = 4


class HostRow(Row):
    def __init__(self, batch: Any, extent: Extent, tile: Tile) -> None:
        self.batch, self.extent, self.tile = batch, extent, tile

    def heads(self) -> Iterable[Any]:
        return range(self.tile.heads) if self.tile.heads else loop(0, self.extent.heads)

    def runs_of_heads(self) -> Iterator[list[Any]]:
        run, heads = self.tile.heads_abreast, self.extent.heads
        if run == self.tile.heads:
            yield list(range(run))
            return
        for start in loop(0, heads, run):
            first = minimum(start, heads - run)
            yield [first + later for later in range(run)]

    def _place(self, head: Any, number: Any, column: Any = None) -> Place:
        lanes, width = self.tile.lanes, self.extent.width
        repeated = 0 if column is None or lanes == 1 else number * lanes - column
        slot = head * self.tile.vectors_in(width) + number
        first = head * width + (number * lanes - repeated)
        place = Place(self.batch, head, first, lanes, slot, repeated, self.tile.is_paired)
        return _across_heads(place, *self.tile.joined) if self.tile.joined else place

    def _place_within(self, head: Any, number: Value) -> Place:
        """For a vector that may be the head's last."""
        return self._place(head, number, minimum(number * self.tile.lanes, self.extent.width - self.tile.lanes))

    def places_in(self, head: Any, is_hot: bool = False) -> Iterator[Place]:
        lanes, width = self.tile.lanes, self.extent.width
        vectors = self.tile.vectors_in(width)
        if self.tile.vectors == 1:
            yield self._place(head, 0)
        elif self.tile.vectors or (is_hot and lanes > 1):
            for number in range(vectors - 1) if self.tile.vectors else unrolled(0, vectors - 1, HOT_UNROLL):
                yield self._place(head, number)
            yield self._place(head, vectors - 1, width - lanes)
        else:
            for number in loop(0, vectors):
                yield self._place_within(head, number)

    def bands(self) -> Iterator[list[Place]]:
        """Each head in turn, in runs of as many vectors as the tile says."""
        assert self.tile.bands
        (band, last), width = self.tile.bands, self.extent.width
        rest = self.tile.vectors_in(width) - last
        for head in self.heads():
            for first in range(0, rest, band) if self.tile.vectors else loop(0, rest, band):
                yield [self._place(head, first + step) for step in range(band)]
            whole = [self._place(head, rest + step) for step in range(last - 1)]
            yield [*whole, self._place(head, rest + (last - 1), width - self.tile.lanes)]

    def lines(self, item: int) -> Iterator[list[Place]]:
        """A lone head, a cache line's worth at a time. The last line may repeat a vector."""
        vectors, in_line = self.tile.vectors_in(self.extent.width), self._vectors_in_a_line(item)
        for first in loop(0, vectors, in_line):
            yield [self._place_within(0, minimum(first + step, vectors - 1)) for step in range(in_line)]

    def _vectors_in_a_line(self, item: int) -> int:
        return max(CACHE_LINE // (self.tile.lanes * item), 1)

    def places_from_both_ends(self, item: int) -> Iterator[Place]:
        """A cache line's worth from each end by turns, in a row whose numbers have `item` bytes."""
        in_line = self._vectors_in_a_line(item)
        if self.tile.heads and self.tile.vectors:
            yield from from_both_ends(list(self.places()), in_line)
            return
        for head in self.heads():
            if self.tile.vectors:
                yield from from_both_ends(list(self.places_in(head)), in_line)
            else:
                yield from self._loop_from_both_ends(head, in_line)

    def _loop_from_both_ends(self, head: Any, in_line: int) -> Iterator[Place]:
        vectors = self.tile.vectors_in(self.extent.width)
        half = vectors // (2 * in_line) * in_line
        for front in loop(0, half, in_line):
            yield from (self._place(head, front + step) for step in range(in_line))
            yield from (self._place(head, vectors - front - step) for step in range(in_line, 1, -1))
            yield self._place_within(head, vectors - front - 1)
        for number in loop(half, vectors - half):
            yield self._place_within(head, number)

    def total(self, value: Value) -> Value:
        return value

    def is_leader(self) -> Value:
        return constant(True, BOOL)


def _across_heads(place: Place, heads: int, width: int) -> Place:
    """Says which of the true heads each lane is in."""
    first = min(place.slot * place.lanes, heads * width - place.lanes)
    columns, head = range(first, first + place.lanes), first // width
    in_lanes = [*columns[::2], *columns[1::2]] if place.is_paired else columns
    return place._replace(head=head, lane_heads=tuple(column // width - head for column in in_lanes))


def from_both_ends[Part](parts: list[Part], run: int) -> list[Part]:
    if len(parts) < 2 * run:
        return parts
    return parts[:run] + parts[-run:] + from_both_ends(parts[run:-run], run)
