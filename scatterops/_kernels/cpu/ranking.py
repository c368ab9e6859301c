"""A short group's quantile on the CPU. Its keys are sorted on the stack by networks, so each lane sorts a column."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from ..control import loop, when
from ..prefetching import CACHE_LINE
from ..selection import LONG_GROUP, Selection
from ..tables import Table
from ..values import BITS, Value, constant, maximum, minimum, select
from .target import host

FEW, BLOCK = (4, 8), 16  # keys that are sorted in registers
Pairs = Iterator[tuple[int, int]]


def _merging(wires: range) -> Pairs:
    """Batcher's comparisons for a power of two of keys, each half of which is sorted."""
    if len(wires) == 2:
        yield wires[0], wires[1]
        return
    yield from _merging(wires[::2])
    yield from _merging(wires[1::2])
    yield from zip(wires[1:-1:2], wires[2::2], strict=True)


def _sorting(wires: range) -> Pairs:
    if half := len(wires) // 2:
        yield from _sorting(wires[:half])
        yield from _sorting(wires[half:])
        yield from _merging(wires)


def _exchanged(keys: list[Value], pairs: Pairs) -> list[Value]:
    """A lone key is spread over a vector, whose minimum is one instruction."""
    wires = [key.spread(4) if key.lanes == 1 else key for key in keys]
    for low, high in pairs:
        wires[low], wires[high] = minimum(wires[low], wires[high]), maximum(wires[low], wires[high])
    return [wire.shuffle(range(keys[0].lanes)) for wire in wires]


class SortedSelection(Selection):
    most_lanes = 16

    def neighbours(self, rank: Value) -> tuple[Value, Value, Value]:
        row_bytes, count = self.place.lanes * BITS[self.kind] // 8, self.end - self.begin
        stack = host().local((LONG_GROUP * row_bytes + CACHE_LINE) // 8)
        ordered = Table((stack.address + CACHE_LINE - 1) & -CACHE_LINE, 0, row_bytes, self.kind)
        place = self.place._replace(batch=0, column=0)

        def keep(rows: Iterable[Value | int], keys: list[Value]) -> None:
            for row, key in zip(rows, keys, strict=True):
                ordered.store(place, row, key)

        for fewer, size in zip((0, *FEW), FEW, strict=False):
            with when((count > fewer) & (count <= size)):
                keep(range(size), self._sorted_from(self.begin, size, present=fewer + 1))
        with when(count > FEW[-1]):
            for first in loop(0, count, BLOCK):
                keep([first + row for row in range(BLOCK)], self._sorted_from(self.begin + first, BLOCK, present=1))
            for low in loop(0, count - BLOCK, BLOCK):  # It takes the smaller half of a merge with each later block.
                for high in loop(low + BLOCK, count, BLOCK):
                    rows = [first + row for first in (low, high) for row in range(BLOCK)]
                    keep(rows, _exchanged([ordered.load(place, row) for row in rows], _merging(range(2 * BLOCK))))
        with when(count == 0):
            keep([0], [constant(0, self.kind)])
        last = maximum(count - 1, 0)
        has_nan = self.value_of(ordered.load(place, 0)).is_nan() | self.value_of(ordered.load(place, last)).is_nan()
        return ordered.load(place, rank), ordered.load(place, minimum(rank + 1, last)), has_nan

    def _sorted_from(self, first: Value, size: int, present: int) -> list[Value]:
        """At least `present` keys are left. The largest key fills in for those that the group lacks."""
        keys = [self.key_at(first + row) for row in range(present)]
        for position in (first + row for row in range(present, size)):
            keys.append(select(position < self.end, self.key_at(minimum(position, self.end - 1)), self.sign - 1))
        return _exchanged(keys, _sorting(range(size)))
