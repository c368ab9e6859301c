"""Decides which wide rows skip the sort, and how many slices unsorted edges are cut into. Both set a sum's bits."""

from __future__ import annotations

from ..formats import ITEM_SIZE
from ..reductions import Reduction
from ..target import Extent

NARROW = 8  # Wider rows are worth sorting, unless their groups are few.
NARROW_REDUCERS = frozenset(
    {"sum", "mean", "integer_mean", "count", "min", "max", "argmin", "argmax", "mul", "mul_slope"}
)
WIDEST = 128
STREAMED = 28 << 20  # bytes of rows. Fewer stay in the cache, where their order matters little.
CACHED_NUMBERS, CACHED_GROUPS = 1 << 16, 1 << 19  # in a table of wide rows, and in one of a single column
NUMBERS_FOR_A_SLICE, EDGES_FOR_A_SLICE = 1 << 17, 1 << 15  # of wide rows, and of narrow ones
MOST_SLICES = 16


def is_streamed(reduction: Reduction, extent: Extent) -> bool:
    return extent.batches * extent.edges * extent.width * ITEM_SIZE[reduction.message.tables[0].format] >= STREAMED


def has_few_groups(extent: Extent) -> bool:
    """A sort can use every thread and each table only one, so there must be edges enough for eight tables."""
    _, edges, groups, _, width = extent
    return NARROW <= width <= WIDEST and 0 < groups * width <= min(CACHED_NUMBERS, edges // 4)


def suits_few_groups(reduction: Reduction, extent: Extent, has_order: bool = False) -> bool:
    """Cached rows gain only the sort's time, which batches share."""
    saves_a_sort = extent.width > NARROW and extent.batches == 1 and not has_order
    return has_few_groups(extent) and (is_streamed(reduction, extent) or saves_a_sort)


def for_few_groups(extent: Extent) -> int:
    """The tables hold at most two numbers an edge. An even count keeps two threads equally busy."""
    afforded = 2 * extent.edges // (extent.groups * extent.width)
    wanted = extent.edges * extent.width // NUMBERS_FOR_A_SLICE
    return max(min(afforded, wanted, MOST_SLICES // extent.batches) // 2 * 2, 2)


def for_narrow_rows(extent: Extent) -> int:
    """Each costs a pass over the groups, so it needs several edges for each. A column in the cache needs fewer."""
    edges = extent.edges // extent.batches
    shares = edges // max(extent.groups, EDGES_FOR_A_SLICE)
    is_cached_column = extent.width == 1 and extent.groups <= CACHED_GROUPS
    worth_two = max(extent.groups * (1 if is_cached_column else 2), 2 * EDGES_FOR_A_SLICE)
    return min(max(shares // 4, 2), MOST_SLICES) if edges >= worth_two else 1
