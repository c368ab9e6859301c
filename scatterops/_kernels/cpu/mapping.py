"""The CPU's traversal of edges one by one, with the choices that each range of them makes as it runs."""

from __future__ import annotations

from collections.abc import Iterator

from ..control import Variable, loop, when
from ..edgewise import Mapping, map_one_by_one
from ..formats import ITEM_SIZE
from ..prefetching import CACHE_LINE
from ..tables import GROUP
from ..target import Extent, Row, Tile
from ..values import BOOL, Value, constant, minimum
from . import bypassing
from .target import host

WIDEST_ROW = 32  # bytes. Asking for such a row takes about as long as copying it.
CACHED_TABLES = 4  # Reads overlap so well that they may miss the cache more often than totals may.
SAMPLES, SAMPLED_EDGES = 4, 32
STRETCH = 32  # edges


def _needs_prefetching(mapping: Mapping, extent: Extent, tile: Tile, begin: Value, end: Value) -> Value | None:
    """Narrow rows do not if they are few, or come nearly in order. None where they always do."""
    column_bytes = sum(ITEM_SIZE[table.format] for table in mapping.message.tables if table.role == GROUP)
    is_narrow = 0 < tile.unrolled_lanes * column_bytes <= WIDEST_ROW
    if mapping.sources or mapping.order or mapping.message.has_exponential or not is_narrow:
        return None
    table_bytes = extent.groups * extent.heads * extent.width * column_bytes
    is_scattered, step = Variable(constant(False, BOOL)), (end - begin - SAMPLED_EDGES) // SAMPLES
    with when(table_bytes > CACHED_TABLES * host().tuning.cached_table_bytes):
        is_scattered.set(step <= 0)
        with when(step > 0):
            for sample in loop(0, SAMPLES):
                first, last = (mapping.edge_at(begin + sample * step + later).group for later in (0, SAMPLED_EDGES))
                is_scattered.set(is_scattered.get() | ~(last - first).below(2 * SAMPLED_EDGES))
    return is_scattered.get()


def _edges_in_turn(mapping: Mapping, row: Row, begin: Value, end: Value) -> Iterator[tuple[Value, Row]]:
    """Asks for their ends a stretch at a time. Reading one late would hold up the prefetch of its row."""
    for first in loop(begin, end, STRETCH):
        for table in filter(None, [*mapping.ends, mapping.order]):
            for line in range(0, STRETCH, CACHE_LINE // ITEM_SIZE[table.format]):
                host().follow(table, first + line)
        for edge in loop(first, minimum(first + STRETCH, end)):
            yield edge, row


def map_rows(mapping: Mapping, extent: Extent, tile: Tile, may_bypass: Value) -> None:
    """`may_bypass` says that the output is large, and not in fresh pages."""
    bypasses = bypassing.suits_mapping(mapping, extent, tile, may_bypass)
    for begin, end, row in host().row_ranges(extent.edges, extent, tile):
        own = mapping.in_batch(row.batch, extent)
        prefetches = _needs_prefetching(own, extent, tile, begin, end)
        for (out,) in bypassing.each_way([mapping.out], bypasses):
            map_one_by_one(own._replace(out=out), _edges_in_turn(own, row, begin, end), extent, tile, prefetches)
