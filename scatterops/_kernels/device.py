"""Where one call runs: its processor, its allocator and, on CUDA, its stream."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from .buffers import HOST, Buffer, Shape
from .copying import Axis, copy_strided, merge_axes
from .edgewise import MAPPING_COST, Mapping, map_edges
from .formats import ITEM_SIZE
from .indexing import KeyRows, copy_checked, permute
from .messages import Message
from .prefetching import CACHE_LINE
from .reductions import Occupied, Reduction, Segments, Sources
from .selection import Selection
from .tables import EDGE, FEATURE, Table
from .target import Extent, Tile

Allocate = Callable[[Shape, str, int], Buffer]  # from a shape, a format and a device's ordinal
Kernel = Callable[..., None]


class Operation(Protocol):
    """What a device needs to know of a primitive."""

    name: str
    lengths: tuple[int, ...]  # which options are lengths
    free_axes: int  # how many of an array's first axes change from batch to batch

    @property
    def outputs(self) -> Callable[..., list[tuple[Shape, str]]]: ...

    @property
    def run(self) -> Callable[..., None]: ...


class Device(abc.ABC):
    """Lives for one call, and keeps every buffer of that call alive until `close`."""

    checks_before_writing = False  # A gather then reads its index twice, which costs narrow rows up to 1.8 times.
    selection = Selection  # of a short group's quantile
    end: int | None = None  # of the index, once a plan has read it

    def __init__(self, ordinal: int, allocate: Allocate) -> None:
        self.ordinal = ordinal
        self.allocate = allocate
        self.held: list[Any] = []

    @abc.abstractmethod
    def launch(self, kernel: Kernel, items: int, *arguments: Any) -> None:
        """Runs a kernel with threads enough for `items` vectors of work."""

    @abc.abstractmethod
    def launch_teams(self, kernel: Kernel, items: int, *arguments: Any) -> None:
        """Runs a kernel that uses `each_by_team` over `items`."""

    @abc.abstractmethod
    def tile(self, extent: Extent, tables: Sequence[Table], work: str, cost: int, most_lanes: int = 16) -> Tile:
        """How to cover rows of these tables, the first of which has the features. See `Reducer.cost`."""

    @abc.abstractmethod
    def reduce(self, reduction: Reduction, segments: Segments, extent: Extent, check: bool) -> None: ...

    @abc.abstractmethod
    def reduce_unsorted(
        self, reduction: Reduction, keys: Table, extent: Extent, check: bool, stable: bool, key_rows: KeyRows | None
    ) -> bool:
        """Reduces without a sort, and says so, where that is faster. `stable` demands the same bits on every run."""

    @abc.abstractmethod
    def find_offsets(self, keys: Table, offsets: Table, edges: int, groups: int, check: bool) -> None:
        """Where each group starts in an ascending index."""

    @abc.abstractmethod
    def sort(self, keys: Table, offsets: Table, order: Table, edges: int, groups: int, check: bool) -> None:
        """A stable sort. Edges with no group come after the last offset."""

    @abc.abstractmethod
    def largest(self, index: Buffer) -> int:
        """The largest entry of an index that is not empty. This waits for the device."""

    @abc.abstractmethod
    def word_at(self, address: int) -> int:
        """64 bits, unsigned. This waits for the device."""

    @abc.abstractmethod
    def to_host(self, buffer: Buffer) -> np.ndarray:
        """The stored bits. This waits for the device."""

    @abc.abstractmethod
    def from_host(self, bits: np.ndarray, out: Buffer) -> None: ...

    def perform(
        self, operation: Operation, buffers: Sequence[Buffer | None], options: Sequence[Any], out: Buffer | None = None
    ) -> list[Buffer]:
        """Computes the outputs. It allocates all but an `out`, which is the first."""
        outs = [] if out is None else [out]
        outs += [self.empty(shape, format) for shape, format in operation.outputs(*buffers, *options)[len(outs) :]]
        self.checks_before_writing = out is not None and self.ordinal == HOST  # A refused call leaves it as it was.
        operation.run(self, outs, *buffers, *options)
        return outs

    def reduce_sources(self, reduction: Reduction, segments: Segments, extent: Extent, nodes: int) -> None:
        """Over checked segments, where the first operand has a row for each of `nodes` sources."""
        self.reduce(reduction, segments, extent, check=False)

    def reduce_sources_unsorted(self, reduction: Reduction, targets: Table, sources: Sources, extent: Extent) -> bool:
        """The same without a sort, and says so, where that is faster and gives the same bits on every run."""
        return False

    def takes_dots(self, reduction: Reduction, segments: Segments, extent: Extent, nodes: int) -> bool:
        """Whether `reduce_with_dots` beats `reduce_sources` and then `map_graph`."""
        return False

    def reduce_with_dots(
        self, reduction: Reduction, segments: Segments, extent: Extent, nodes: int, dots: Message, out: Table
    ) -> None:
        """A weighted `reduce_sources` that also writes to `out` each edge's `dots`, summed over each head."""
        raise NotImplementedError

    def map_graph(self, mapping: Mapping, extent: Extent, by_target: Segments | None, nodes: int) -> None:
        """Over checked edges from `nodes` sources, reading both ends. `by_target` is their sort, if at hand."""
        self.map_edges(mapping, extent)

    def copy_checked(self, ends: list[Table], copies: list[Table], edges: int, sizes: list[int]) -> None:
        self.launch(copy_checked, edges, ends, copies, edges, sizes)

    def permute(self, values: Table, order: Table, out: Table, count: int) -> None:
        self.launch(permute, count, values, order, out, count)

    def share(self, stream: int, keep_alive: bool = False) -> None:  # noqa: B027
        """Orders this call with the stream of an array, before and after."""

    def is_capturing(self) -> bool:
        """Whether launches are being recorded in a CUDA graph, and not run."""
        return False

    def close(self) -> None:  # noqa: B027
        """Ends the call."""

    def is_aligned(self, buffer: Buffer) -> bool:
        return True

    def separates_batches(self, table: Table, rows: int, extent: Extent) -> bool:
        """Whether they are so interleaved in memory that a contiguous copy repays itself."""
        return False

    def divides_by_group(self, extent: Extent, format: str) -> bool:
        """Whether a mean's gradient is worth a pass over the groups, to save each edge a division and a rounding."""
        return False

    def splits_exponentials(self, extent: Extent, segments: Segments | None) -> bool:
        """Whether a sum of exponentials is faster in several passes, which keep them all in scratch."""
        return False

    def write_to_winners(self, source: Table, winners: Table, out: Table, extent: Extent, is_sorted: bool) -> bool:
        """Clears `out` and gives each winning edge its group's bits, and says so, where that beats asking each edge."""
        return False

    def finds_ascending(self, keys: Table, extent: Extent, reducer: str) -> bool:
        """Whether a plain index happens to ascend. False where asking would wait, or would not repay itself."""
        return False

    def as_exact_as_unsorted(self, reduction: Reduction, extent: Extent) -> Reduction:
        """The reduction to run over an index that `finds_ascending`."""
        return reduction

    def takes_key_rows(self, batch: Extent, reducer: str, joins: bool) -> bool:
        """Whether `reduce_unsorted` would take keys of several rows. Otherwise it gets none."""
        return False

    def ignores_order(self, reduction: Reduction, extent: Extent) -> bool:
        """Whether `reduce_unsorted` beats reading the rows in an order that is known already."""
        return False

    def skips_empty_groups(self, reduction: Reduction, extent: Extent) -> bool:
        """Whether so many are empty that it pays to find the rest."""
        return False

    def find_occupied(self, keys: Table, extent: Extent, check: bool) -> Occupied:
        raise NotImplementedError

    def reduce_occupied(self, reduction: Reduction, occupied: Occupied, extent: Extent) -> None:
        raise NotImplementedError

    def tile_for_edges(self, message: Message, out: Table, extent: Extent, cost: int) -> Tile:
        return self.tile(extent, [*message.tables, out], message.work, cost)

    def empty(self, shape: Shape, format: str) -> Buffer:
        buffer = self.allocate(shape, format, self.ordinal)
        self.held.append(buffer)
        return buffer

    def scratch(self, size: int) -> int:
        """The address of `size` bytes."""
        return self.empty((size,), "uint8").address

    def release(self) -> None:
        """Frees the scratch of a plan's kernels."""
        self.held = []

    def aligned_scratch(self, size: int) -> int:
        """The same, from the start of a cache line."""
        return (self.scratch(size + CACHE_LINE) + (CACHE_LINE - 1)) & -CACHE_LINE

    def column(self, count: int, format: str) -> Table:
        """A 1-D table in scratch memory."""
        return Table(self.scratch(count * ITEM_SIZE[format]), 0, ITEM_SIZE[format], format)

    def table(self, buffer: Buffer, start: int = 0, stop: int = 1, role: str = EDGE, per: str = FEATURE) -> Table:
        """`Buffer.fold`, from a copy where a kernel cannot read the layout."""
        table = buffer.fold(start, stop, role, per) if self.is_aligned(buffer) else None
        return table or self.table(self.contiguous(buffer), start, stop, role, per)

    def contiguous(self, buffer: Buffer) -> Buffer:
        copy = self.empty(buffer.shape, buffer.format)
        self.copy(buffer, copy)
        return copy

    def copy(self, source: Buffer, out: Buffer) -> None:
        if not out.size:
            return
        is_aligned = self.is_aligned(source) and self.is_aligned(out)
        item = ITEM_SIZE[out.as_real().format] if is_aligned else 1
        kind = f"uint{8 * item}"
        axes = merge_axes(source.split_items(kind), out.split_items(kind))
        self.copy_along(axes, source.address, out.address, kind)

    def copy_along(self, axes: list[Axis], source: int, out: int, kind: str) -> None:
        item = ITEM_SIZE[kind]
        *outer, inner = axes if len(axes) > 1 else [*axes, Axis(1, item, item)]
        extent = Extent(1, math.prod(axis.size for axis in outer), 0, 1, inner.size)
        # Vectors need adjacent items, and whatever alignment all the other strides leave.
        strides = math.gcd(*(stride for axis in outer for stride in axis[1:]))
        tables = [Table(address, 0, strides, kind) for address in (source, out)]
        is_dense = inner.out_stride == item and inner.source_stride in (0, item)
        tile = self.tile(extent, tables, kind, cost=32, most_lanes=16 if is_dense else 1)
        arguments = *tables, outer, inner, extent, tile, inner.source_stride == 0
        self.launch_rows(copy_strided, extent.edges, extent, tile, *arguments)

    def launch_rows(self, kernel: Kernel, rows: int, extent: Extent, tile: Tile, *arguments: Any) -> None:
        """Runs a kernel that uses `Target.rows`."""
        self.launch(kernel, extent.batches * rows * extent.heads * self.items_in_head(extent, tile), *arguments)

    def items_in_head(self, extent: Extent, tile: Tile) -> int:
        return tile.vectors_in(extent.width)

    def map_edges(self, mapping: Mapping, extent: Extent) -> None:
        self.map_tiled(mapping, extent, self.tile_for_edges(mapping.message, mapping.out, extent, MAPPING_COST))

    def map_tiled(self, mapping: Mapping, extent: Extent, tile: Tile) -> None:
        self.launch_rows(map_edges, extent.edges, extent, tile, mapping, extent, tile)
