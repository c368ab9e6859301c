"""Plans CUDA's kernels, and launches them through the driver on the caller's stream."""

from __future__ import annotations

import ctypes
import functools
import math
import operator
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver

from .. import merge_path
from ..arguments import pack
from ..buffers import Buffer
from ..device import Allocate, Device, Kernel
from ..formats import ITEM_SIZE, position_format
from ..indexing import KeyRows, rank_of_zero
from ..reducers import REDUCERS, Extreme
from ..reductions import Reduction, Segments, States
from ..tables import FEATURE, Table
from ..target import Extent, Tile
from ..values import F32, I64, U64, is_float
from . import atomics, sorting
from .driver import DEFAULT_STREAM, checked, gpu_at, is_capturing, order_streams, record_event
from .ptx import WARP
from .segments import LARGEST_STATE, LONGEST_CHUNK, reduce_segments
from .target import BLOCK, TEAM_BLOCK, WIDEST_ACCESS

MOST_BLOCKS = 1 << 16  # beyond this, threads take several items
MOST_WORDS = 512  # the driver's 4 KB of parameters
ENOUGH_WARPS = 4096  # a smaller problem gets shorter chunks, to fill the device
NARROW = 8
NUMBERS_TO_SORT = 1 << 27


class _Parameters(threading.local):
    def __init__(self) -> None:
        self.words = (ctypes.c_int64 * MOST_WORDS)()
        first = ctypes.addressof(self.words)
        self.pointers = (ctypes.c_int64 * MOST_WORDS)(*range(first, first + 8 * MOST_WORDS, 8))
        self.address = ctypes.addressof(self.pointers)


@functools.cache
def _writer(words: int) -> Callable[..., None]:
    return struct.Struct(f"{words}q").pack_into


_parameters = _Parameters()


def _repays_a_sort(extent: Extent) -> bool:
    """Atomics move a third of what a sorted reduction does, but a sort takes a dozen launches."""
    row = extent.heads * extent.width
    return bool(row >= 32 and extent.batches * extent.edges * row >= NUMBERS_TO_SORT)


class CudaDevice(Device):
    def __init__(
        self, ordinal: int, allocate: Allocate, stream: int, reproducible: bool = False, pools_captures: bool = False
    ) -> None:
        """`pools_captures` says that the allocator itself sets aside the memory of a captured graph."""
        super().__init__(ordinal, allocate)
        self.gpu = gpu_at(ordinal)
        self.stream = stream or DEFAULT_STREAM
        self.reproducible, self.pools_captures = reproducible, pools_captures
        self.other_streams: set[int] = set()
        self.borrows = False
        if self.gpu.record[0]:
            self.gpu.synchronize()
        if self.gpu.borrowed:
            self.gpu.return_borrowed()
        self.gpu.push()

    def is_capturing(self) -> bool:
        return is_capturing(self.stream)

    def share(self, stream: int, keep_alive: bool = False) -> None:
        self.borrows |= keep_alive
        stream = stream or DEFAULT_STREAM
        if stream == self.stream or stream in self.other_streams:
            return
        if not self.is_capturing() or is_capturing(stream):  # A graph cannot wait for what is outside it.
            self.other_streams.add(stream)
            order_streams(stream, self.stream)

    def close(self) -> None:
        try:
            # Their owners may read, overwrite or free the shared arrays next.
            for stream in self.other_streams:
                order_streams(self.stream, stream)
            if (self.borrows or not self.pools_captures) and self.is_capturing():
                self.gpu.captured.append(self.held)
            elif self.borrows:
                self.gpu.borrowed.append((record_event(self.stream), self.held))
        finally:
            self.gpu.pop()

    def _launch(self, kernel: Kernel, blocks: int, threads: int, arguments: Sequence[Any]) -> None:
        if not blocks:
            return
        words = [self.gpu.record_address]
        function = self.gpu.function(kernel, pack(arguments, words), len(words))
        self.start(function, min(blocks, MOST_BLOCKS), threads, words)

    def start(self, function: Any, blocks: int, threads: int, words: Sequence[int]) -> None:
        _writer(len(words))(_parameters.words, 0, *words)
        checked(driver.cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, self.stream, _parameters.address, 0))

    def clear(self, address: int, size: int) -> None:
        checked(driver.cuMemsetD8Async(address, 0, size, self.stream))

    def launch(self, kernel: Kernel, items: int, *arguments: Any) -> None:
        self._launch(kernel, -(-items // BLOCK), BLOCK, arguments)

    def launch_teams(self, kernel: Kernel, items: int, *arguments: Any) -> None:
        self._launch(kernel, items, TEAM_BLOCK, arguments)

    def items_in_head(self, extent: Extent, tile: Tile) -> int:
        return tile.team

    def is_aligned(self, buffer: Buffer) -> bool:
        return _alignment(ITEM_SIZE[buffer.format], buffer.address, *(buffer.steps or ())) == ITEM_SIZE[buffer.format]

    def tile(self, extent: Extent, tables: Sequence[Table], work: str, cost: int, most_lanes: int = 16) -> Tile:
        lanes = math.gcd(extent.width, WIDEST_ACCESS // ITEM_SIZE[tables[0].format], most_lanes, 16 if cost == 1 else 8)
        for table in tables:
            if table.per == FEATURE:
                strides = table.row_stride, table.batch_stride if extent.batches > 1 else 0
                if (alignment := _alignment(WIDEST_ACCESS, table.address, *strides)) < WIDEST_ACCESS:
                    lanes = min(lanes, alignment // ITEM_SIZE[table.format])
        return Tile(lanes, int(extent.heads == 1), 0, _team(extent.width // lanes))

    def _reduction_tile(self, reduction: Reduction, extent: Extent, most_lanes: int = 16) -> Tile:
        tables = [*reduction.message.tables, *reduction.outputs]
        lane_bytes = max(reduction.state_bytes(Extent(1, 1, 1, 1, 1), Tile(lanes=1)), 1)
        most_lanes = min(most_lanes, LARGEST_STATE // lane_bytes)
        return self.tile(extent, tables, reduction.message.work, REDUCERS[reduction.reducer].cost, most_lanes)

    def reduce(self, reduction: Reduction, segments: Segments, extent: Extent, check: bool) -> None:
        tile = self._reduction_tile(reduction, extent)
        vectors = extent.heads * extent.width // tile.lanes
        across_heads = tile._replace(team=_team(vectors))
        strips = extent.batches * -(-vectors // across_heads.team)
        items = extent.edges + extent.groups
        length = WARP * min(max(items * strips // (ENOUGH_WARPS * WARP), 2), LONGEST_CHUNK // WARP)
        count = -(-items // length)

        row_bytes = reduction.state_bytes(extent, tile)
        carry_bytes = -(-2 * extent.batches * count * row_bytes // 8) * 8
        memory = self.scratch(carry_bytes + 8 * (count + 1))
        chunks = merge_path.Chunks(count, length, Table(memory + carry_bytes, 0, 8, I64), States.at(memory, row_bytes))

        self.launch(
            merge_path.find_cuts, max(count, extent.groups * check) + 1, segments.offsets, chunks, extent, check
        )
        self.launch(reduce_segments, strips * count * WARP, reduction, segments, chunks, extent, across_heads)
        span = 1
        while 4 * span * merge_path.FAN_IN <= count:
            runs = count // (span * merge_path.FAN_IN)
            self.launch_rows(merge_path.merge_tails, runs, extent, tile, reduction, chunks, extent, tile, span)
            span *= merge_path.FAN_IN
        if count > 1:
            arguments = reduction, segments.offsets, chunks, extent, tile, span
            self.launch_rows(merge_path.finish_split_groups, count, extent, tile, *arguments)

    def _zeros(self, extent: Extent, format: str) -> Table:
        buffer = self.empty((extent.batches, extent.groups, extent.width), format)
        self.clear(buffer.address, buffer.size * ITEM_SIZE[format])
        return self.table(buffer, 1, 2)

    def reduce_unsorted(
        self, reduction: Reduction, keys: Table, extent: Extent, check: bool, stable: bool, key_rows: KeyRows | None
    ) -> bool:
        reducer, work = reduction.reducer, reduction.message.work
        may_vary = REDUCERS[reducer].is_sum and is_float(work) and not (stable or self.reproducible)
        if reducer == "count" or (may_vary and not _repays_a_sort(extent)):
            self._add_atomically(reduction, keys, extent, check)
            return True
        if (
            isinstance(REDUCERS[reducer], Extreme)
            and work == F32
            and extent.width < NARROW
            and extent.edges < 2**32 - 1
        ):
            ranks, tile = self._zeros(extent, U64), self._reduction_tile(reduction, extent, most_lanes=1)
            self.launch_rows(
                atomics.rank_edges, extent.edges, extent, tile, reduction, keys, ranks, extent, tile, check
            )
            self.launch_rows(atomics.finish_ranks, extent.groups, extent, tile, reduction, ranks, extent, tile)
            return True
        return False

    def _add_atomically(self, reduction: Reduction, keys: Table, extent: Extent, check: bool) -> None:
        out, work = reduction.outputs[0], reduction.message.work
        is_in_place = reduction.reducer == "sum" and out.format == work
        sums = out if is_in_place else None if reduction.reducer == "count" else self._zeros(extent, work)
        counts = None if reduction.reducer == "sum" else self._zeros(extent._replace(batches=1, width=1), I64)
        tile = self._reduction_tile(reduction, extent)
        if is_in_place and not reduction.joins:
            self.launch_rows(atomics.clear, extent.groups, extent, tile, out, extent, tile)
        self.launch_rows(
            atomics.add_edges, extent.edges, extent, tile, reduction, keys, sums, counts, extent, tile, check
        )
        if not is_in_place:
            self.launch_rows(atomics.finish_sums, extent.groups, extent, tile, reduction, sums, counts, extent, tile)

    def find_offsets(self, keys: Table, offsets: Table, edges: int, groups: int, check: bool) -> None:
        self.launch(sorting.find_offsets, max(edges * check, groups + 1), keys, offsets, edges, groups, check)

    def sort(self, keys: Table, offsets: Table, order: Table, edges: int, groups: int, check: bool) -> None:
        passes, runs = 1, -(-edges // sorting.RUN)
        while groups >= sorting.DIGITS**passes:
            passes += 1
        starts, totals = self.column(sorting.DIGITS * runs, order.format), self.column(sorting.DIGITS, order.format)
        key_copies = [self.column(edges, position_format(groups)) for _ in range(min(passes, 2))]
        orders = [order, self.column(edges * (passes > 1), order.format)]
        previous = None
        for number in range(passes if edges else 0):
            step = sorting.Pass(keys, edges, groups, number * sorting.DIGIT_BITS, runs, starts, totals)
            keys, moved = key_copies[number % 2], orders[(passes - 1 - number) % 2]
            self.launch_teams(sorting.count_digits, runs, step, check and number == 0)
            self.launch_teams(sorting.scan_digits, sorting.DIGITS, step)
            self.launch_teams(sorting.move_by_digit, runs, step, previous, keys, moved)
            previous = moved
        self.find_offsets(keys, offsets, edges, groups, check=False)

    def largest(self, index: Buffer) -> int:
        ranked = self.empty((1,), U64)
        self.clear(ranked.address, 8)
        keys = self.table(index, 0, len(index.shape))
        self.launch(sorting.find_largest, -(-index.size // 16), keys, index.size, self.table(ranked))
        return self.word_at(ranked.address) - rank_of_zero(index.format)

    def word_at(self, address: int) -> int:
        return int(self.to_host(Buffer(address, (), None, U64, self.ordinal, None)))

    def to_host(self, buffer: Buffer) -> np.ndarray:
        bits = np.empty(buffer.shape, buffer.stored_type)
        if bits.size:
            dense = buffer if buffer.steps is None else self.contiguous(buffer)
            checked(driver.cuMemcpyDtoHAsync(bits.ctypes.data, dense.address, bits.nbytes, self.stream))
            checked(driver.cuStreamSynchronize(self.stream))
        return bits

    def from_host(self, bits: np.ndarray, out: Buffer) -> None:
        if bits.size:
            dense = np.asarray(bits, order="C")
            checked(driver.cuMemcpyHtoDAsync(out.address, dense.ctypes.data, dense.nbytes, self.stream))
            checked(driver.cuStreamSynchronize(self.stream))


def _alignment(most: int, *numbers: int) -> int:
    """The greatest power of two that divides all. It asks for their low bits alone, so a plan serves other numbers."""
    return math.gcd(most, *(number & (most - 1) for number in numbers))


def _team(vectors: int) -> int:
    return 1 << operator.index(min(max(vectors, 1), WARP) - 1).bit_length()
