"""The memory limit of a call on the CPU: the time to move its bytes, with no arithmetic and no checks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from scatterops._frameworks.numpy import NUMPY
from scatterops._frameworks.recycling import RECYCLER, WORTH_RECYCLING
from scatterops._frameworks.torch.allocation import host_tensor
from scatterops._kernels.buffers import HOST
from scatterops._kernels.control import Variable, loop, runs
from scatterops._kernels.cpu.compiler import tuning
from scatterops._kernels.cpu.device import HostDevice
from scatterops._kernels.cpu.rows import from_both_ends
from scatterops._kernels.cpu.target import host
from scatterops._kernels.device import Kernel
from scatterops._kernels.prefetching import CACHE_LINE
from scatterops._kernels.tables import Table
from scatterops._kernels.values import I64, U8, Value, constant, minimum

from .graphs import Workload
from .timing import best_in_turn

LIMIT = "the memory limit"
ROWS_AT_ONCE, ROWS_AHEAD, STREAMS = 8, 16, 4
FAR_ROWS, FAR_BYTES = 128, 16384  # The limit keeps its own, so that a change to a kernel cannot lower it.
CACHED_BYTES = 10 << 20
Read = Callable[[], Any]


def _touch_rows(rows: Table, order: Table, count: Value, sink: Table, asks_for_all: bool) -> None:
    """Reads one byte of each cache line. It uses our own threads, since another pool would compete with torch's.

    `asks_for_all` prefetches each line of a row, and not just the first.
    """
    for begin, end in host().ranges(count):
        seen, ahead = Variable(0), ROWS_AHEAD * (2 if asks_for_all else 1)
        for run in runs(begin, end, ROWS_AT_ONCE):
            host().follow(order, run[0])
            firsts = [rows.address + order[position] * rows.row_stride for position in run]
            laters = [rows.address + order[minimum(at + ahead, end - 1)] * rows.row_stride for at in run]
            for later in laters:
                host().prefetch(later + (rows.row_stride - 1 if asks_for_all else 0))
            for line in loop(0, rows.row_stride, CACHE_LINE):
                for first, later in zip(firsts, laters, strict=True):
                    if asks_for_all:
                        host().prefetch(later + line)
                    seen.add(host().load(first + line, U8))
        sink[0] = seen.get()


def _touch_far_rows(rows: Table, order: Table, count: Value, sink: Table, row: range, is_cached: bool) -> None:
    """The same, fetching into L1 from far ahead. A row's bytes are compiled in, to leave no loop."""
    lines = from_both_ends(sorted({*row[::CACHE_LINE], row[-1]}, reverse=True), 1)
    ahead = min(FAR_BYTES // len(row), FAR_ROWS >> is_cached)
    for begin, end in host().ranges(count):
        seen = Variable(0)
        for position in loop(begin, end):
            host().follow(order, position)
            now, later = (rows.address + order[at] * len(row) for at in (position, minimum(position + ahead, end - 1)))
            for line in lines:
                host().prefetch(later, line, level=1)
                seen.add(host().load(now + line, U8))
        sink[0] = seen.get()


def _touch_streams(memory: Table, size: Value, sink: Table) -> None:
    """Reads one byte of each cache line, as several streams, which Zen 3 and Skylake read faster than one."""
    for begin, end in host().ranges(size // (STREAMS * CACHE_LINE)):
        seen, length = Variable(0), (end - begin) * CACHE_LINE
        first = memory.address + begin * STREAMS * CACHE_LINE
        for line in loop(first, first + length, CACHE_LINE):
            for stream in range(STREAMS):
                seen.add(host().load(line + stream * length, U8))
        sink[0] = seen.get()


def _fill_uncached(memory: Table, size: Value) -> None:
    for line in host().each(size // CACHE_LINE):
        host().store_uncached(memory.address + line * CACHE_LINE, constant(1, I64, CACHE_LINE // 8))


def fill(array: torch.Tensor) -> torch.Tensor:
    """The fastest way that we know on this processor, for pages that are present."""
    if tuning().bypasses_from is None:
        return array.fill_(1)
    HostDevice(HOST, NUMPY.allocate).launch(_fill_uncached, len(array), Table(array.data_ptr(), 0, 1, U8), array.nbytes)
    return array


def plain_read(array: torch.Tensor) -> Read:
    return array.view(-1).view(torch.uint8)[: array.nbytes & -4].view(torch.float32).sum


def _launching(kernel: Kernel, array: torch.Tensor, order: torch.Tensor | None, *options: Any) -> Read:
    def touch() -> None:
        device, rows = HostDevice(HOST, NUMPY.allocate), Table(array.data_ptr(), 0, array[0].nbytes, U8)
        sink = device.column(1, I64)
        if order is None:
            device.launch(kernel, len(array), rows, array.nbytes, sink)
        else:
            device.launch(kernel, len(order), rows, Table(order.data_ptr(), 0, 8, I64), len(order), sink, *options)

    return touch


def read_as_streams(array: torch.Tensor) -> Read:
    return _launching(_touch_streams, array, None)


def read(array: torch.Tensor, order: torch.Tensor | None = None) -> Read:
    """Straight through, or row by row in the given order. Which way is fastest depends on the processor and the row."""
    if order is None:
        ways = {"plain": plain_read(array), "streams": read_as_streams(array)}
    else:
        ways = {
            "first lines": _launching(_touch_rows, array, order, False),
            "all lines": _launching(_touch_rows, array, order, True),
            "far": _launching(_touch_far_rows, array, order, range(array[0].nbytes), array.nbytes < CACHED_BYTES),
        }
    times = best_in_turn(ways, "cpu", rounds=2)
    return ways[min(times, key=times.__getitem__)]


def _gradient(words: int) -> torch.Tensor:
    if 4 * words >= WORTH_RECYCLING:
        RECYCLER.make_room()
    return torch.from_numpy(np.empty(words, np.int32)).fill_(1)


def moving(reads: Sequence[Read], results: Sequence[torch.Tensor]) -> Callable[[], Any]:
    """It gets memory as a call does: recycled for the result, and fresh huge pages for the gradients that follow it."""
    result, *gradients = (array.nbytes // 4 for array in results)

    def move() -> Any:
        for one_read in reads:
            one_read()
        filled = fill(host_tensor((result,), torch.int32))
        return [filled, *map(_gradient, gradients)]

    return move


def propagating(workload: Workload, x: torch.Tensor, weight: torch.Tensor, backward: bool) -> Callable[[], Any]:
    """For edges in random order, whose weights are scattered too. `x` also stands for the gradient of the result."""
    reads = [read(x, workload.sources[workload.order]), read(weight, workload.order)]
    if not backward:
        return moving(reads, [x])
    by_source = workload.sources.argsort(stable=True)
    return moving([*reads, read(x, workload.targets[by_source]), read(weight, by_source), read(x)], [x, x, weight])
