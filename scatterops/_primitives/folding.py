"""Folds any shapes and any index into batches x edges x features, with one table of keys or offsets."""

from __future__ import annotations

import copy
import math

from .._kernels import indexing
from .._kernels.buffers import Buffer, Shape
from .._kernels.device import Device
from .._kernels.edgewise import Mapping
from .._kernels.formats import ITEM_SIZE, position_format
from .._kernels.indexing import KeyRows, Span
from .._kernels.messages import Message
from .._kernels.reductions import Occupied, Reduction, Segments
from .._kernels.tables import EDGE, GROUP, ROW, Table
from .._kernels.target import Extent, Tile
from .._kernels.values import I64

# What is known of a grouping.
ANY_ORDER = "any_order"  # an unchecked index
STABLE = "stable"  # the same, but a float sum must not depend on the order of atomics
SORTED = "sorted"  # an unchecked index that must ascend
OFFSETS = "offsets"  # unchecked offsets
CHECKED = "checked"  # the arrays of a `Groups`


class Folding:
    """Axes `start:stop` become the edges. They are `dim` alone, unless the index varies along other axes too.

    A caller that needs just one plain `reduce`, or the gather that is its transpose, names its `reducer`, and says
    whether an `out` joins it. Then an index that varies along earlier axes may stay as it is, as `key_rows`.
    Without `groups_edges` the caller only reads each edge's group, and so gains nothing from an index that ascends.
    """

    def __init__(
        self,
        device: Device,
        shape: Shape,
        index: Buffer | None,
        indptr: Buffer | None,
        order: Buffer | None,
        kind: str,
        dim: int,
        size: int,
        *,
        reducer: str = "",
        joins: bool = False,
        groups_edges: bool = True,
    ) -> None:
        self.device, self.kind = device, kind
        self.start, self.stop = dim, dim + 1
        self.is_unchecked = kind != CHECKED
        self.happens_to_ascend = False
        self.span: Span | None = None
        self.keys: Table | None = None
        self.key_rows: KeyRows | None = None
        self.segments: Segments | None = None
        edges = shape[dim]
        if indptr is not None and indptr.shape[-1]:
            self._take_offsets(shape, indptr, order, dim, size)
        if index is not None and index.shape == (edges,):
            self.keys = device.table(index)
        elif index is not None:
            self._take_index(shape, index, dim, size, reducer, joins)
        if self.span:
            edges, size = (self.span.outer * length * self.span.inner for length in (edges, size))
        self.extent = Extent(math.prod(shape[: self.start]), edges, size, 1, math.prod(shape[self.stop :]))
        may_ascend = groups_edges and kind in (ANY_ORDER, STABLE) and not (self.span or self.key_rows)
        if may_ascend and self.keys and device.finds_ascending(self.keys, self.extent, reducer):
            self.kind, self.happens_to_ascend = SORTED, True
            self.sorted_segments()

    def _broadcast(self, array: Buffer, shape: Shape, dim: int) -> Buffer:
        """The array over just the axes that it varies along, which become the span."""
        first = dim if len(array.shape) == 1 else 0
        strides, varying = [0] * len(shape), [dim]
        for axis, (length, stride) in enumerate(zip(array.shape, array.strides, strict=True), start=first):
            if length == 0 or (length > 1 and stride):
                strides[axis] = stride
                varying.append(axis)
        self.start, self.stop = min(varying), max(varying) + 1
        return array.restride(shape[self.start : self.stop], strides[self.start : self.stop])

    def _take_index(self, shape: Shape, index: Buffer, dim: int, size: int, reducer: str, joins: bool) -> None:
        index = self._broadcast(index, shape, dim)
        is_by_rows = self.start < dim == self.stop - 1 and self.kind != SORTED and size and math.prod(shape)
        batch = Extent(1, shape[dim], size, 1, math.prod(shape[self.stop :]))
        if is_by_rows and self.device.takes_key_rows(batch, reducer, joins):
            self._take_key_rows(index, dim)
            return
        self.keys = self.device.table(index, 0, len(index.shape))
        if len(index.shape) > 1:
            outer, inner = math.prod(shape[self.start : dim]), math.prod(shape[dim + 1 : self.stop])
            self.span, self.is_unchecked = Span(outer, shape[dim], size, inner), False
            if outer * size * inner >= 2**56:
                raise MemoryError(f"an output of length {size} is too large to allocate")
            table, self.keys = self.keys, self.device.column(index.size, position_format(outer * size * inner))
            self.device.launch(indexing.flatten_index, index.size, table, self.keys, self.span, self.kind == SORTED)

    def _take_key_rows(self, index: Buffer, dim: int) -> None:
        axes = max(axis for axis, stride in enumerate(index.strides[:-1]) if stride) + 1
        rows = index.restride((*index.shape[:axes], index.shape[-1]), (*index.strides[:axes], index.strides[-1]))
        self.start, self.keys = dim, self.device.table(rows, 0, axes + 1)
        self.key_rows = KeyRows(math.prod(index.shape[:axes]), math.prod(index.shape[axes:-1]))

    def _take_offsets(self, shape: Shape, indptr: Buffer, order: Buffer | None, dim: int, size: int) -> None:
        if len(indptr.shape) > 1:
            indptr = self._broadcast(indptr, (*shape[:dim], size + 1), dim)
        offsets = self.device.table(indptr, 0, len(indptr.shape))
        if len(indptr.shape) == 1:
            self.segments = Segments(offsets, None if order is None else self.device.table(order))
        else:  # Rows that belong to no group may lie between the batches, so these go by way of keys.
            self.span = Span(math.prod(indptr.shape[:-1]), shape[dim], size, 1)
            self._expand_offsets(offsets, self.span)

    def _expand_offsets(self, offsets: Table, span: Span) -> None:
        self._check_offsets(offsets, span)
        self.keys = self.device.column(span.outer * span.edges, position_format(span.outer * span.groups))
        self.device.launch(indexing.expand_offsets, span.outer * span.edges, offsets, self.keys, span)

    def _check_offsets(self, offsets: Table, span: Span) -> None:
        if self.is_unchecked:
            self.device.launch(indexing.check_offsets, span.outer * (span.groups + 1), offsets, span)
            self.is_unchecked = False

    def _check_keys(self) -> None:
        if self.keys and self.is_unchecked:
            entries = self.extent.edges * (self.key_rows.count if self.key_rows else 1)
            arguments = self.keys, entries, self.extent.groups, self.kind == SORTED
            self.device.launch(indexing.check_index, entries, *arguments)
            self.is_unchecked = False

    def _own_span(self) -> Span:
        return Span(1, self.extent.edges, self.extent.groups, 1)

    def is_idle(self, rows: int) -> bool:
        """Whether an output of this many rows is empty. The index is checked all the same."""
        if self.extent.batches and rows and self.extent.width:
            return False
        if self.segments:
            self._check_offsets(self.segments.offsets, self._own_span())
        else:
            self._check_keys()
        return True

    def table(self, buffer: Buffer, role: str = EDGE) -> Table:
        return self.device.table(buffer, self.start, self.stop, role)

    def operand(self, buffer: Buffer, role: str = EDGE) -> Table:
        """A table that is only read, and so may be a copy in a faster layout."""
        table, rows = self.table(buffer, role), self.extent.edges if role == EDGE else self.extent.groups
        if buffer.steps is not None and self.device.separates_batches(table, rows, self.extent):
            return self.table(self.device.contiguous(buffer), role)
        return table

    def writable(self, out: Buffer) -> Buffer:
        """`out`, or if a kernel cannot write its layout, a buffer to copy from afterwards."""
        fits = out.steps is None or out.fold(self.start, self.stop)
        return out if fits and self.device.is_aligned(out) else self.device.empty(out.shape, out.format)

    def group_rows(self, format: str, count: int = 1) -> list[Table]:
        """Scratch tables of the output's shape. Their rows are interleaved, since an edge reads them together."""
        batches, _, groups, _, width = self.extent
        memory = self.device.empty((batches, groups, count, width), format)
        batch, row, field, item = memory.strides
        return [
            self.device.table(
                memory.restride((batches, groups, width), (batch, row, item), number * field), 1, 2, GROUP
            )
            for number in range(count)
        ]

    def edge_rows(self, format: str) -> Table:
        """A scratch table of the source's shape."""
        batches, edges, _, _, width = self.extent
        return self.device.table(self.device.empty((batches, edges, width), format), 1, 2)

    def in_group_order(self) -> Folding:
        """The same groups, for rows that were put in their order."""
        offsets, ordered = self.sorted_segments().offsets, copy.copy(self)
        ordered.keys, ordered.segments = None, Segments(offsets)
        return ordered

    def sorted_segments(self) -> Segments:
        if self.segments is None:
            assert self.keys is not None
            device, (_, edges, groups, _, _) = self.device, self.extent
            offsets = device.column(groups + 1, position_format(edges))
            self.segments = Segments(offsets, None if self.kind == SORTED else device.column(edges, offsets.format))
            if self.segments.order is None:
                device.find_offsets(self.keys, offsets, edges, groups, self.is_unchecked)
            else:
                device.sort(self.keys, offsets, self.segments.order, edges, groups, self.is_unchecked)
            self.is_unchecked = False
        return self.segments

    def checked_segments(self) -> Segments:
        segments = self.sorted_segments()
        self._check_offsets(segments.offsets, self._own_span())
        return segments

    def reduce(
        self, message: Message, reducer: str, outputs: list[Table], joins: bool = False, extent: Extent | None = None
    ) -> None:
        extent = extent or self.extent
        reduction = Reduction(message, reducer, outputs, joins, position_format(extent.edges))
        if self.skips_empty_groups(reduction, extent):
            self.device.reduce_occupied(reduction, self.occupied(extent), extent)
        else:
            self._traverse(reduction, extent)

    def skips_empty_groups(self, reduction: Reduction, extent: Extent) -> bool:
        return self.keys is not None and self.key_rows is None and self.device.skips_empty_groups(reduction, extent)

    def occupied(self, extent: Extent) -> Occupied:
        assert self.keys is not None
        if self.kind == SORTED:
            self._check_keys()
        occupied = self.device.find_occupied(self.keys, extent, self.is_unchecked)
        self.is_unchecked = False
        return occupied

    def _traverse(self, reduction: Reduction, extent: Extent) -> None:
        known = self.segments
        if self.device.checks_before_writing and extent.batches > (self.key_rows.count if self.key_rows else 1):
            self._check_keys()  # That costs little where batches share them, and lets each be written when it is done.
        if not (
            (known is None or (known.order is not None and self.device.ignores_order(reduction, extent)))
            and self.keys is not None
            and self.kind != SORTED
            and self.device.reduce_unsorted(
                reduction, self.keys, extent, self.is_unchecked, self.kind != ANY_ORDER, self.key_rows
            )
        ):
            segments = self.sorted_segments()
            if reduction.reducer == "count":  # It reads no edge.
                segments = segments._replace(order=None)
            if self.happens_to_ascend:
                reduction = self.device.as_exact_as_unsorted(reduction, extent)
            self.device.reduce(reduction, segments, extent, self.is_unchecked)
        self.is_unchecked = False

    def map_edges(self, message: Message, out: Table, absent: float = 0.0) -> None:
        if self.keys is None and self.segments is not None:
            self._expand_offsets(self.segments.offsets, self._own_span())
        if self.device.checks_before_writing:
            self._check_keys()
        mapping = Mapping(message, out, self.keys, None, self.is_unchecked, absent, self.key_rows)
        self.device.map_edges(mapping, self.extent)

    def copy_to_edges(self, source: Table, out: Table, winners: Table | None) -> None:
        """Bits need no decoding, and formats of one size share a kernel."""
        source, out, (batches, edges, _, _, width) = source.as_bits(), out.as_bits(), self.extent
        is_column = batches == 1 and width == 1 and out.row_stride == ITEM_SIZE[out.format]
        is_sorted = self.kind == SORTED if self.segments is None else self.segments.order is None
        if self.keys is None and is_column and winners is None:  # That takes no longer than finding the keys.
            offsets = self.checked_segments().offsets
            self.device.launch(indexing.expand_offsets, edges, offsets, out, self._own_span(), source)
        elif winners is None or not self.device.write_to_winners(source, winners, out, self.extent, is_sorted):
            self.map_edges(Message("product", out.format, [source], winners), out)

    def per_group(self, message: Message, format: str) -> Table:
        """A message whose operands are all read at the group, computed once for each."""
        (rows,) = self.group_rows(format)
        self.device.map_edges(Mapping(message, rows), self.extent._replace(edges=self.extent.groups))
        return rows

    def counts(self) -> Table:
        """The size of each group, as an operand."""
        if self.key_rows:
            return self._counts_in_batches(self.key_rows).as_operand(GROUP, ROW)
        groups = self.extent.groups
        counts = self.device.column(groups, position_format(self.extent.edges))
        if self.segments or self.kind == SORTED:
            self.device.launch(indexing.differences, groups, self.checked_segments().offsets, counts, groups)
        elif groups:
            self._count_keys(counts, batches=1)
        return counts.as_operand(GROUP, ROW)

    def _count_keys(self, counts: Table, batches: int) -> None:
        unread = Message("product", I64, [Table(counts.address, 0, 0, I64)])
        self.reduce(unread, "count", [counts], extent=self.extent._replace(batches=batches, width=1))

    def _counts_in_batches(self, rows: KeyRows) -> Table:
        """Each row of keys is counted once, and that is copied to the batches that it serves."""
        device, (batches, edges, groups, _, _), distinct = self.device, self.extent, copy.copy(self)
        distinct.key_rows, counts = KeyRows(rows.count, 1), device.empty((rows.count, groups), position_format(edges))
        distinct._count_keys(device.table(counts, 1, 2), rows.count)
        self.is_unchecked = False
        row, item = counts.strides
        shape = batches // (rows.count * rows.repeats), rows.count, rows.repeats, groups
        return device.table(counts.restride(shape, (0, row, 0, item)), 3, 4)

    def winners(self, positions: Buffer | None) -> Table | None:
        """Positions along `dim`, as an operand that names folded edges."""
        if positions is None:
            return None
        table = self.table(positions, GROUP)
        return self._convert(table, self.group_rows(I64)[0], flatten=True) if self.span else table

    def positions(self, out: Buffer) -> Table:
        """Where a kernel writes edges that `deliver_positions` is to leave in `out`."""
        return self.group_rows(I64)[0] if self.span else self.table(out)

    def deliver_positions(self, edges: Table, out: Buffer) -> None:
        if self.span:
            self._convert(edges, self.table(out), flatten=False)

    def _convert(self, old: Table, new: Table, flatten: bool) -> Table:
        extent, tile = self.extent, Tile(lanes=1, heads=1)
        arguments = old, new, self.span, extent, tile, flatten
        self.device.launch_rows(indexing.convert_positions, extent.groups, extent, tile, *arguments)
        return new
