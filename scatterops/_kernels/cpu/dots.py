"""The order in which `edge_dot` takes a large graph's edges. Each edge's sum, and so its bits, are the same in any."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..control import Variable, loop, runs, share, when
from ..device import Device
from ..edgewise import Mapping
from ..formats import ITEM_SIZE, position_format
from ..indexing import Span, expand_offsets
from ..reductions import Segments
from ..tables import EDGE, HEAD, Table
from ..target import Extent
from ..values import I64, Value, minimum
from . import locality, threads
from .reordering import out_of_order
from .sorting import TOGETHER, advance
from .target import host

SHORTEST_ROW, FEWEST_READS = 256, 4  # Its bytes must outweigh a scattered write of the result.
NEAR_CACHE = 1 << 20  # bytes
BLOCK_SIZES = (10 << 20, 3), (20 << 20, 1)  # the most bytes, and the fewest edges in a block for a row at the other end
FEWEST_BLOCKS, MOST_BLOCKS, FEWEST_READS_IN_BLOCKS = 3, 128, 8


class Blocks(NamedTuple):
    """Runs of 2^`shift` nodes at one end of the edges, whose rows fit the cache."""

    shift: Any
    count: Any


def map_in_best_order(device: Device, mapping: Mapping, extent: Extent, by_target: Segments | None, nodes: int) -> None:
    """`nodes` counts the sources."""
    if mapping.out.per != HEAD or _row_bytes(mapping, extent) < SHORTEST_ROW:
        device.map_edges(mapping, extent)
    elif not (by_target and by_target.order and favours_target_order(mapping, extent)):
        device.map_edges(_by_blocks(device, mapping, extent, nodes), extent)
    else:
        mapping = _by_target(device, mapping, extent, by_target)
        _map_reordered(device, _by_blocks(device, mapping, extent, nodes), extent)


def _map_reordered(device: Device, mapping: Mapping, extent: Extent) -> None:
    """A single column of results is scattered afterwards, unless winners need each edge's id."""
    if extent.heads > 1 or mapping.message.winners:
        device.map_edges(mapping, extent)
        return
    ordered = device.column(extent.edges, mapping.out.format).as_operand(EDGE, HEAD)
    device.map_edges(mapping._replace(out=ordered, order=None), extent)
    device.launch(out_of_order, extent.edges, ordered.as_bits(), mapping.order, mapping.out.as_bits(), extent.edges)


def _row_bytes(mapping: Mapping, extent: Extent) -> int:
    return extent.heads * extent.width * ITEM_SIZE[mapping.message.operands[1].format]


def _ends(mapping: Mapping) -> tuple[Table, Table]:
    assert mapping.sources is not None
    assert mapping.keys is not None
    return mapping.sources, mapping.keys


def favours_target_order(mapping: Mapping, extent: Extent) -> bool:
    """An edge then reads one scattered row and not two. Edges that are in order by source do so already."""
    near_rows = NEAR_CACHE // _row_bytes(mapping, extent) + 2
    return (
        extent.groups * extent.heads * extent.width >= locality.LARGE
        and FEWEST_READS * extent.groups <= extent.edges
        and all(locality.are_mostly_new(end, extent.edges, near_rows) for end in _ends(mapping))
    )


def _by_target(device: Device, mapping: Mapping, extent: Extent, by_target: Segments) -> Mapping:
    ascending = device.column(extent.edges, position_format(extent.groups))
    device.launch(expand_offsets, extent.edges, by_target.offsets, ascending, Span(1, extent.edges, extent.groups, 1))
    return mapping._replace(keys=ascending, sources=by_target.sources, order=by_target.order)


def end_to_block(mapping: Mapping, extent: Extent, nodes: int) -> tuple[int, Blocks] | None:
    """The end that is scattered while the other is not, if any: 0 for the sources and 1 for the targets."""
    ends, counts, numbers = _ends(mapping), (nodes, extent.groups), extent.heads * extent.width
    for end, rows in enumerate(mapping.message.operands):
        row_bytes = numbers * ITEM_SIZE[rows.format]
        if (
            locality.crowd_the_cache(counts[end] * numbers, ITEM_SIZE[rows.format])
            and FEWEST_READS_IN_BLOCKS * counts[end] <= extent.edges
            and (blocks := _blocks(counts[end], row_bytes, extent.edges // counts[1 - end]))
            and not locality.are_mostly_new(ends[1 - end], extent.edges, NEAR_CACHE // row_bytes + 2)
            and locality.are_mostly_new(ends[end], extent.edges, 1 << blocks.shift)
        ):
            return end, blocks
    return None


def _blocks(nodes: int, row_bytes: int, degree: int) -> Blocks | None:
    """Each block costs a pass over the other end's rows, each of which has `degree` edges to repay that."""
    for most_bytes, fewest_edges in BLOCK_SIZES:
        shift = max(most_bytes // row_bytes, 1).bit_length() - 1
        count = (nodes - 1) // (1 << shift) + 1
        if FEWEST_BLOCKS <= count <= min(degree // fewest_edges, MOST_BLOCKS):
            return Blocks(shift, count)
    return None


def _by_blocks(device: Device, mapping: Mapping, extent: Extent, nodes: int) -> Mapping:
    """The same mapping, where blocks would gain nothing."""
    if not (chosen := end_to_block(mapping, extent, nodes)):
        return mapping
    (end, blocks), ends, edges, slices = chosen, _ends(mapping), extent.edges, threads.thread_count()
    moved = [device.column(edges, position_format(edges)) for _ in range(3)]  # The edges outnumber either end's nodes.
    row_bytes = MOST_BLOCKS * ITEM_SIZE[I64]
    sizes = Table(device.scratch(slices * row_bytes), row_bytes, ITEM_SIZE[I64], I64)
    device.launch(partition, edges, ends, bool(end), mapping.order, moved, blocks, sizes, slices, edges)
    return mapping._replace(sources=moved[0], keys=moved[1], order=moved[2])


def partition(
    ends: list[Table],
    is_by_target: bool,
    order: Table | None,
    moved: list[Table],
    blocks: Blocks,
    sizes: Table,
    slices: Value,
    edges: Value,
) -> None:
    """Moves each edge's ends and id to its block, stably. Unlike a sort, it leaves nothing to be looked up."""

    def blocks_of(run: list[Value]) -> list[Value]:
        return [minimum(ends[is_by_target][position] >> blocks.shift, blocks.count - 1) for position in run]

    cursors = host().local(MOST_BLOCKS)
    for part in host().each(slices):
        for block in loop(0, blocks.count):
            cursors[block] = 0
        for run in runs(*share(edges, part, slices), TOGETHER):
            advance(cursors, blocks_of(run), 1)
        for block in loop(0, blocks.count):
            sizes.batch(part)[block] = cursors[block]

    for part in host().each(slices):
        start = Variable(0)
        for block in loop(0, blocks.count):
            for other in loop(0, slices):
                with when(other == part):
                    cursors[block] = start.get()
                start.add(sizes.batch(other)[block])
        for run in runs(*share(edges, part, slices), TOGETHER):
            entries = [(ends[0][at], ends[1][at], order[at] if order else at) for at in run]
            for slot, entry in zip(advance(cursors, blocks_of(run), 1), entries, strict=True):
                for column, number in zip(moved, entry, strict=True):
                    column[minimum(slot, edges - 1)] = number
