"""Starts a kernel on one of the CPU's threads or on all, and gives it memory."""

from __future__ import annotations

import ctypes
import functools
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..arguments import pack
from ..buffers import Buffer, Shape
from ..device import Device, Kernel
from ..faults import raise_fault
from ..formats import ITEM_SIZE
from ..indexing import rank_of_zero
from ..tables import Table
from ..values import I64
from . import ascent, pages, threads
from .compiler import Compiled, compiled, tuning
from .largest import KEYS_IN_AN_ITEM, find_largest
from .target import FIRST_ARGUMENT, ZEROED_WORDS

ITEMS_FOR_A_THREAD = 16384  # less than this is done before another thread has woken
WORTH_THREADS = 2 * ITEMS_FOR_A_THREAD
CLAIMS_FOR_A_THREAD = 3
SMALL_SCRATCH = 4096
_Block = ctypes.c_char * SMALL_SCRATCH


@functools.cache
def job_layout(arguments: int) -> tuple[Any, Callable[..., None]]:
    words = FIRST_ARGUMENT + arguments
    return ctypes.c_int64 * words, struct.Struct(f"{words - ZEROED_WORDS}q").pack_into


def job_header(claims: int) -> tuple[int, int, int]:
    """Where to write in a job, and the words that come before a kernel's arguments."""
    return 8 * ZEROED_WORDS, threads.YIELD_ADDRESS, claims


class Launcher(Device):
    free = room = 0  # what is left of the last small block of scratch
    judged: tuple[Any, bool] = None, False  # what `ascends` found in this call, and of which index

    def thread_count(self) -> int:
        return threads.thread_count()

    def launch(self, kernel: Kernel, items: int, *arguments: Any) -> None:
        words: list[int] = []
        self.start(compiled(kernel, pack(arguments, words), tuning()), items, words)

    def start(self, kernel: Compiled, items: int, words: Sequence[int]) -> None:
        job_type, write = job_layout(len(words))
        if items >= WORTH_THREADS and (count := self.thread_count()) > 1:
            # libgomp replaces its threads when the size of the team changes, so it is all of them or one.
            job = job_type()
            write(job, *job_header(count * CLAIMS_FOR_A_THREAD), *words)
            threads.run(kernel, job, count, self.held)
            if not job[0]:
                return
            # One thread alone finds the first fault, so that the message is the same on every run.
        job = job_type()
        write(job, *job_header(1), *words)
        kernel.call(job)
        if job[0]:
            raise_fault(job)

    def launch_teams(self, kernel: Kernel, items: int, *arguments: Any) -> None:
        self.launch(kernel, items * ITEMS_FOR_A_THREAD // 8, *arguments)

    def empty(self, shape: Shape, format: str) -> Buffer:
        pages.keep_in_heap((math.prod(shape) * ITEM_SIZE[format]).bit_length())
        return super().empty(shape, format)

    def scratch(self, size: int) -> int:
        if size > self.room:
            if size > SMALL_SCRATCH:
                return super().scratch(size)
            block = _Block()
            self.held.append(block)
            self.free, self.room = ctypes.addressof(block), SMALL_SCRATCH
        address, taken = self.free, size + 15 & -16
        self.free, self.room = address + taken, self.room - taken
        return address

    def release(self) -> None:
        self.held, self.room = [], 0

    def is_present(self, address: int) -> int:
        return int(pages.is_present(address))

    def largest(self, index: Buffer) -> int:
        ranked, keys = self.scratch(8), self.table(index, 0, len(index.shape))
        self.launch(find_largest, index.size // KEYS_IN_AN_ITEM, keys, index.size, ranked)
        return self.word_at(ranked) - rank_of_zero(index.format)

    def ascends(self, address: int, stride: int, format: str, edges: int) -> bool:
        """Of an index that is not empty. A call scans it once, however many plans ask."""
        if not ascent.is_possible(address, stride, format, edges):
            return False
        if self.judged[0] != (index := (address, stride, format, edges)):
            keys, found = Table(address, 0, stride, format), self.column(1, I64)
            self.launch(ascent.find_descent, edges // KEYS_IN_AN_ITEM, keys, edges, found)
            self.judged = index, not self.word_at(found.address)
        return self.judged[1]

    def word_at(self, address: int) -> int:
        return ctypes.c_uint64.from_address(address).value

    def to_host(self, buffer: Buffer) -> np.ndarray:
        return buffer.as_numpy()

    def from_host(self, bits: np.ndarray, out: Buffer) -> None:
        out.as_numpy()[...] = bits
