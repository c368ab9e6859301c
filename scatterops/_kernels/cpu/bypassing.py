"""Writes the output of a large call around the cache. An ordinary store first reads its line from memory.

Such a call would push its own output out of the cache anyway. One kernel has both ways, and serves every size.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from typing import Any

from ..control import branch, when
from ..edgewise import Mapping
from ..formats import ITEM_SIZE
from ..prefetching import CACHE_LINE
from ..reducers import REDUCERS
from ..reductions import Reduction
from ..tables import EDGE, FEATURE, Table
from ..target import Extent, Place, Tile
from ..values import Value, select
from .target import UNCACHED_BYTES, host
from .tuning import Tuning


class _Uncached(Table):
    def store_bits(self, place: Place, row: Any, bits: Value) -> None:
        """Repeated lanes are left out, since their line may have gone to memory already."""
        address, item = self.address_of(place, row), ITEM_SIZE[self.format]
        if not isinstance(place.repeated, Value):
            host().store_uncached(address, bits)
            return
        for first in range(0, bits.lanes, lanes := UNCACHED_BYTES // item):
            with when(place.repeated <= first):
                host().store_uncached(address + first * item, bits.shuffle(range(first, first + lanes)))


def is_large(out: Table, rows: Any, extent: Extent, tuning: Tuning) -> Any:
    """`rows` is how many the call moves in each batch."""
    return tuning.bypasses_from is not None and extent.batches * rows * out.row_stride >= tuning.bypasses_from


def _is_aligned(outs: list[Table], extent: Extent, tile: Tile) -> Value | None:
    """None where it never is. Part of a line is slow to write, unless the next row ends it."""
    is_in_vectors = all(out.per == FEATURE and tile.lanes * ITEM_SIZE[out.format] % UNCACHED_BYTES == 0 for out in outs)
    if host().bypasses_from is None or not is_in_vectors:
        return None
    faults = []
    for out in outs:
        head_bytes = extent.width * ITEM_SIZE[out.format]
        grain = select(extent.heads * head_bytes == out.row_stride, UNCACHED_BYTES, CACHE_LINE)
        faults.append((out.address | out.batch_stride | out.row_stride | head_bytes) & (grain - 1))
    return functools.reduce(operator.or_, faults) == 0


def suits_reduction(reduction: Reduction, extent: Extent, tile: Tile) -> Value | None:
    """None where no size would. Source rows are read again and again, and are taken to be as many as the groups."""
    if reduction.joins or REDUCERS[reduction.reducer].cost > 2:
        return None
    if (is_aligned := _is_aligned(reduction.outputs, extent, tile)) is None:
        return None
    rows_read = extent.edges if reduction.message.tables[0].role == EDGE else extent.groups
    out = reduction.outputs[0]
    fills_lines = out.row_stride >= CACHE_LINE  # A line that waits for several groups is sent to memory in parts.
    return is_aligned & fills_lines & is_large(out, rows_read + extent.groups, extent, host().tuning)


def suits_mapping(mapping: Mapping, extent: Extent, tile: Tile, may_bypass: Value) -> Value | None:
    """None where no size would. Exponentials are too slow to gain."""
    if mapping.order or mapping.message.has_exponential:
        return None
    is_aligned = _is_aligned([mapping.out], extent, tile)
    return None if is_aligned is None else is_aligned & (may_bypass != 0)


def each_way(outs: list[Table], bypasses: Value | None) -> Iterator[list[Table]]:
    """The tables to write to, in each branch."""
    if bypasses is None:
        yield outs
        return
    with branch(bypasses) as (around, through):
        with around:
            yield [_Uncached(out.address, out.batch_stride, out.row_stride, out.format) for out in outs]
        with through:
            yield outs
