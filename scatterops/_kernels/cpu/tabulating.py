"""Lays out the tables of states for a reduction that skips the sort, and launches it."""

from __future__ import annotations

from ..device import Device
from ..indexing import KeyRows
from ..reducers import REDUCERS
from ..reductions import Reduction, Sources, States
from ..tables import Table
from ..target import Extent
from . import banking, slicing, stacking, tiling, unsorted
from .launching import ITEMS_FOR_A_THREAD
from .slicing import NARROW, NARROW_REDUCERS


def reduce_if_suited(
    device: Device,
    reduction: Reduction,
    keys: Table,
    extent: Extent,
    check: bool,
    key_rows: KeyRows | None,
    sources: Sources | None = None,
) -> bool:
    batch_items = (extent.edges + extent.groups) * extent.width
    is_small, is_large = batch_items <= ITEMS_FOR_A_THREAD, extent.batches * batch_items > ITEMS_FOR_A_THREAD
    has_few_groups = not is_small and slicing.suits_few_groups(reduction, extent)
    if reduction.reducer not in NARROW_REDUCERS or not (extent.width <= NARROW or is_small or has_few_groups):
        return False
    reduction, is_banked = banking.kept_from_stalling(reduction, extent, is_large, has_few_groups)
    count_slices = slicing.for_few_groups if has_few_groups else slicing.for_narrow_rows
    slices = 1 if is_small else count_slices(extent)  # Saying so spares a small call's replay the arithmetic.

    tile = tiling.plain(extent, reduction.message.work, 2 * REDUCERS[reduction.reducer].cost)
    row_bytes, items = unsorted.row_bytes(reduction, extent, tile), extent.edges + extent.groups
    is_in_place = is_large and slices == 1 and unsorted.is_laid_out_as_states(reduction, extent, row_bytes)
    is_stacked = (
        is_large
        and stacking.is_possible(reduction, extent, key_rows)
        and not (is_in_place and extent.groups > 4 * extent.edges)  # Finishing would then cost more than it saves.
        and extent.batches * slices >= stacking.HEIGHT * stacking.FEWEST_STACKS
    )
    if is_stacked:
        (extent, key_rows), tile, is_in_place = stacking.in_stacks(extent, key_rows), stacking.TILE, False
        row_bytes, items = unsorted.row_bytes(reduction, extent, tile), items * stacking.HEIGHT
    may_be_refused = check and device.checks_before_writing
    finishes_early = is_large and slices == 1 and extent.batches > 1 and not (is_in_place or may_be_refused)

    rows = extent.batches * slices * unsorted.rows_in_slice(extent.groups, slices)
    table = reduction.outputs[0].address if is_in_place else device.aligned_scratch(rows * row_bytes)
    banks = banking.Banks.allocate(device, extent, slices, row_bytes, has_few_groups) if is_banked else None
    extent = tiling.with_fixed_row(extent, tile)
    arguments = reduction, keys, key_rows, sources, States.at(table, row_bytes), banks, slices, extent, tile, check
    device.launch_rows(unsorted.reduce_unsorted, items, extent, tile, *arguments, is_stacked, finishes_early)
    return True
