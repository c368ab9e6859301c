"""Chooses the CPU's kernels for each step of a call, and lays out their work."""

from __future__ import annotations

from collections.abc import Sequence

from ..copying import Axis
from ..edgewise import MAPPING_COST, Mapping
from ..formats import ITEM_SIZE
from ..indexing import KeyRows
from ..merge_path import Chunks
from ..messages import Message
from ..reductions import Occupied, Reduction, Segments, Sources, States
from ..tables import Table
from ..target import Extent, Tile
from ..values import I64
from . import (
    abreast,
    ascent,
    bands,
    bundles,
    bypassing,
    columns,
    dots,
    lookahead,
    occupancy,
    panels,
    reordering,
    repeats,
    riding,
    slicing,
    sorting,
    staging,
    strips,
    tabulating,
    tiling,
    transposing,
)
from .compiler import tuning
from .filling import is_contiguous
from .launching import ITEMS_FOR_A_THREAD, WORTH_THREADS, Launcher
from .locality import LARGE
from .mapping import map_rows
from .ranking import SortedSelection
from .segments import reduce_segments
from .slicing import NARROW, NARROW_REDUCERS
from .winners import write_to_winners

CHUNK_NUMBERS = 65536
SHORTEST_CHUNK, LONGEST_CHUNK = 64, 4096
ROWS_FOR_A_THREAD = 2 * SHORTEST_CHUNK
ENOUGH_CHUNKS, MOST_CHUNKS = 512, 4096  # Each costs two rows of scratch, and a merge.
WORTH_PARTITIONING, MOST_BUCKETS = 1 << 22, 256  # The order of fewer edges stays in the cache.
SPLIT_WIDTH = 2  # Wider rows cost more to read three times than to sort.
SPLIT_TO_SAVE_A_SORT, SPLIT_TO_FILL_LANES = 1 << 12, 1 << 16  # the fewest edges that repay the added launches


def _is_worth_partitioning(edges: int, groups: int) -> bool:
    return edges >= WORTH_PARTITIONING or (edges >= WORTH_THREADS and groups >= tuning().partitions_from)


def _chunk_length(items: int, row_numbers: int, is_across: bool) -> int:
    longest = LONGEST_CHUNK * (4 if is_across else 1)  # Lanes across the edges keep each sum as short.
    length = min(max(CHUNK_NUMBERS // row_numbers, SHORTEST_CHUNK), longest)
    if items <= length:
        return length
    return max(min(max(length, items // ENOUGH_CHUNKS), longest), items // MOST_CHUNKS)


class HostDevice(Launcher):
    selection = SortedSelection

    def tile(self, extent: Extent, tables: Sequence[Table], work: str, cost: int, most_lanes: int = 16) -> Tile:
        return tiling.plain(extent, work, cost, most_lanes)

    def tile_for_edges(self, message: Message, out: Table, extent: Extent, cost: int) -> Tile:
        return tiling.for_edges(message, out, extent, cost)

    def copy_along(self, axes: list[Axis], source: int, out: int, kind: str) -> None:
        if plane := transposing.plane_of(axes, ITEM_SIZE[kind]):
            transposing.copy(self, Table(source, 0, 0, kind), Table(out, 0, 0, kind), plane)
        else:
            super().copy_along(axes, source, out, kind)

    def separates_batches(self, table: Table, rows: int, extent: Extent) -> bool:
        return transposing.repays_separating(table, rows, extent)

    def divides_by_group(self, extent: Extent, format: str) -> bool:
        return extent.width <= NARROW or (ITEM_SIZE[format] < 4 and 4 * extent.groups <= extent.edges)

    def splits_exponentials(self, extent: Extent, segments: Segments | None) -> bool:
        """It must save a sort, or fill lanes that one pass leaves idle: those of short or scattered groups."""
        batches, edges, groups, _, width = extent
        if segments is None:
            return width <= SPLIT_WIDTH and edges >= width * width * groups and batches * edges >= SPLIT_TO_SAVE_A_SORT
        if width > 1 or not SPLIT_TO_FILL_LANES <= batches * edges < LARGE:
            return False
        return edges <= 16 * groups if segments.order is None else edges >= groups

    def write_to_winners(self, source: Table, winners: Table, out: Table, extent: Extent, is_sorted: bool) -> bool:
        if not is_contiguous(out, extent.edges, extent):
            return False
        # Wide rows gain only where each edge would read a scattered row of winners, and groups are long.
        if extent.width >= NARROW and (is_sorted or 8 * extent.groups > extent.edges):
            return False
        self.launch(write_to_winners, extent.batches * (extent.edges + extent.groups), source, winners, out, extent)
        return True

    def finds_ascending(self, keys: Table, extent: Extent, reducer: str) -> bool:
        index = keys.address, keys.row_stride, keys.format, extent.edges
        return ascent.is_worth_knowing(extent, reducer) and self.ascends(*index)

    def as_exact_as_unsorted(self, reduction: Reduction, extent: Extent) -> Reduction:
        return ascent.as_exact_as_unsorted(reduction, extent)

    def takes_key_rows(self, batch: Extent, reducer: str, joins: bool) -> bool:
        is_narrow = batch.width <= NARROW and reducer in NARROW_REDUCERS
        return is_narrow and not (joins and occupancy.repays_flattening(batch))

    def ignores_order(self, reduction: Reduction, extent: Extent) -> bool:
        return slicing.suits_few_groups(reduction, extent, has_order=True)

    def skips_empty_groups(self, reduction: Reduction, extent: Extent) -> bool:
        return occupancy.is_worthwhile(reduction, extent)

    def find_occupied(self, keys: Table, extent: Extent, check: bool) -> Occupied:
        return repeats.find_occupied(self, keys, extent.edges, extent.groups, check)

    def reduce_occupied(self, reduction: Reduction, occupied: Occupied, extent: Extent) -> None:
        occupancy.reduce(self, reduction, occupied, extent)

    def reduce(self, reduction: Reduction, segments: Segments, extent: Extent, check: bool) -> None:
        numbers = extent.heads * extent.width
        if strips.can_be_cut(extent) and extent.edges + extent.groups < ROWS_FOR_A_THREAD * self.thread_count():
            for part, part_extent in strips.as_batches(reduction, extent):
                self._reduce(part, segments, part_extent, check, numbers)
        else:
            self._reduce(reduction, segments, extent, check, numbers)

    def reduce_sources(self, reduction: Reduction, segments: Segments, extent: Extent, nodes: int) -> None:
        if panels.are_worthwhile(reduction, segments, extent, nodes, tuning()):
            for part in panels.in_turn(self, reduction, segments, extent, nodes):
                self._reduce(*part, False, extent.heads * extent.width, is_panel=True)
            return
        if reordering.is_worthwhile(reduction, segments, extent, nodes, tuning()):
            reduction, segments = reordering.with_weights_in_order(self, reduction, segments, extent)
        self.reduce(reduction, segments, extent, check=False)

    def takes_dots(self, reduction: Reduction, segments: Segments, extent: Extent, nodes: int) -> bool:
        return riding.is_worthwhile(reduction, segments, extent, nodes, tuning())

    def reduce_with_dots(
        self, reduction: Reduction, segments: Segments, extent: Extent, nodes: int, dots: Message, out: Table
    ) -> None:
        results, order = out, segments.order
        if extent.heads == 1 and riding.scatters_beyond_cache(reduction, segments, extent, nodes, tuning()):
            reduction, segments = reordering.with_weights_in_order(self, reduction, segments, extent)
            results = self.column(extent.edges, out.format).as_operand(out.role, out.per)
        tile = self.tile_for_edges(dots, out, extent, MAPPING_COST)
        rider = riding.Rider(dots, results, tiling.with_fixed_row(extent, tile), tile)
        self._reduce(reduction, segments, extent, False, extent.heads * extent.width, rider=rider)
        if results is not out:
            self.launch(reordering.out_of_order, extent.edges, results.as_bits(), order, out.as_bits(), extent.edges)

    def reduce_sources_unsorted(self, reduction: Reduction, targets: Table, sources: Sources, extent: Extent) -> bool:
        return extent.heads == 1 and tabulating.reduce_if_suited(self, reduction, targets, extent, False, None, sources)

    def map_tiled(self, mapping: Mapping, extent: Extent, tile: Tile) -> None:
        extent = tiling.with_fixed_row(extent, tile)
        if abreast.edges_abreast(mapping, tile, tuning()) > 1:
            self.launch_rows(abreast.map_abreast, extent.edges, extent, tile, mapping, extent, tile)
            return
        middle = mapping.out.address + extent.edges // 2 * mapping.out.row_stride
        is_large = bypassing.is_large(mapping.out, extent.edges, extent, tuning())
        may_bypass = self.is_present(middle) if is_large else 0
        self.launch_rows(map_rows, extent.edges, extent, tile, mapping, extent, tile, may_bypass)

    def map_graph(self, mapping: Mapping, extent: Extent, by_target: Segments | None, nodes: int) -> None:
        dots.map_in_best_order(self, mapping, extent, by_target, nodes)

    def _reduce(
        self,
        reduction: Reduction,
        segments: Segments,
        extent: Extent,
        check: bool,
        whole_row: int,
        is_panel: bool = False,
        rider: riding.Rider | None = None,
    ) -> None:
        """The cuts, and so the bits, follow the numbers in a whole row, of which `extent` may be a part."""
        tile = tiling.for_reduction(reduction, extent)
        if tile.joined:
            extent = extent._replace(heads=1, width=extent.heads * extent.width)
        items = extent.edges + extent.groups
        across = columns.tile_across(reduction, segments, extent)
        if across and staging.is_needed(reduction.message, segments):
            length = staging.chunk_length(reduction.message)
        else:
            length = _chunk_length(items, whole_row, across is not None)
        count = 1 if items <= length else -(-items // length)  # A constant spares a replayed call the arithmetic.
        row_bytes = reduction.state_bytes(extent, tile)
        bundled = bundles.ALONE if bundles.are_possible(reduction, segments, tile, tuning()) else None
        if bundled and bundles.are_worthwhile(reduction, segments, extent, count, self.thread_count()):
            size = bundles.size_for(segments)
            count = (count + size - 1) & -size
            states = self.aligned_scratch(extent.batches * count * row_bytes)
            bundled = bundles.Bundles(size, States.at(states, size * row_bytes))
        cuts = self.scratch(8 * (count + 1) + 2 * extent.batches * count * row_bytes + 64)
        carries = States.at((cuts + 8 * (count + 1) + 63) & -64, row_bytes)
        chunks = Chunks(count, length, Table(cuts, 0, 8, I64), carries)
        is_far = lookahead.fetches_far(reduction, segments, extent, tuning())
        tile = bands.cut(tile, reduction, segments, extent, tuning())
        extent = tiling.with_fixed_row(extent, tile)
        arguments = reduction, segments, chunks, extent, tile, check, across, bundled, is_panel, is_far, rider
        self.launch_rows(reduce_segments, items, extent, tile, *arguments)

    def reduce_unsorted(
        self, reduction: Reduction, keys: Table, extent: Extent, check: bool, stable: bool, key_rows: KeyRows | None
    ) -> bool:
        return tabulating.reduce_if_suited(self, reduction, keys, extent, check, key_rows)

    def permute(self, values: Table, order: Table, out: Table, count: int) -> None:
        self.launch(reordering.into_order, count, values, order, out, count)

    def find_offsets(self, keys: Table, offsets: Table, edges: int, groups: int, check: bool) -> None:
        self.launch(sorting.find_offsets, edges + groups, keys, offsets, edges, groups, check)

    def sort(self, keys: Table, offsets: Table, order: Table, edges: int, groups: int, check: bool) -> None:
        shift, partition = 0, None
        is_worthwhile = _is_worth_partitioning(edges, groups)
        while is_worthwhile and edges < 1 << (62 - shift) and groups >= MOST_BUCKETS << shift:
            shift += 1
        buckets = groups // (1 << shift) + 1
        if shift:
            partition = sorting.Partition(shift, self.column(buckets, I64), self.column(edges, I64))
        slices = 1
        if edges >= max(WORTH_THREADS, buckets):
            slices = min(self.thread_count(), 2 * edges // buckets, edges // ITEMS_FOR_A_THREAD)
        slice_bytes = (buckets + sorting.CURSOR_GAP) * ITEM_SIZE[order.format]
        cursors = Table(self.scratch(slices * slice_bytes), slice_bytes, ITEM_SIZE[order.format], order.format)
        counting = sorting.Counting(edges, groups, slices, cursors, self.column(slices, I64))
        arguments = keys, offsets, order, counting, partition, check
        self.launch(sorting.counting_sort, edges if slices > 1 else 0, *arguments)
