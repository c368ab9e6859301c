"""A small call costs mostly Python. When its shapes repeat, its launches are planned once and then replayed.

Planning runs the ordinary code on made-up addresses, each of which says which array it points into.
"""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

from ..arguments import address_positions, pack
from ..buffers import HOST, Buffer, Shape
from ..device import Kernel
from ..faults import RECORD_WORDS, raise_fault
from ..formats import ITEM_SIZE
from . import threads
from .compiler import compiled
from .device import HostDevice, is_parallel
from .target import ZEROED_WORDS

LARGEST_SCRATCH = 1 << 16
_REGION_BITS = 48
_SCRATCH_REGION = 0
Layout = tuple[Shape, str]


class _TooLarge(Exception):
    pass


class Plan:
    """The arrays must be contiguous, and have the shapes and formats that it was made for."""

    def __init__(
        self, outputs: Sequence[Layout], launches: list[tuple[Any, list[int], list[int]]], scratch: int
    ) -> None:
        self.outputs, self.scratch = outputs, ctypes.c_int64 * (scratch // 8)
        self.launches = []
        for call, words, positions in launches:
            job_type = ctypes.c_int64 * (ZEROED_WORDS + len(words))
            template = struct.pack(f"{8 * ZEROED_WORDS}x{len(words)}q", *words)
            addresses = [(ZEROED_WORDS + at, *divmod(words[at], 1 << _REGION_BITS)) for at in positions]
            self.launches.append((call, job_type.from_buffer_copy, template, addresses))

    def run(self, addresses: list[int]) -> None:
        """Takes the addresses of the inputs that are present, and then of the outputs."""
        scratch = self.scratch()
        regions = [ctypes.addressof(scratch), *addresses]
        for call, copy, template, pointers in self.launches:
            job = copy(template)
            for word, region, offset in pointers:
                job[word] = regions[region] + offset
            call(job)
            if job[0]:
                raise_fault(job[:RECORD_WORDS])


class _Planner(HostDevice):
    def __init__(self) -> None:
        super().__init__(HOST, self._in_scratch)
        self.launches: list[tuple[Any, list[int], list[int]]] = []
        self.scratch_used, self.regions = 0, _SCRATCH_REGION

    def _in_scratch(self, shape: Shape, format: str, ordinal: int) -> Buffer:
        return Buffer(self.scratch(math.prod(shape) * ITEM_SIZE[format]), shape, None, format, ordinal, None)

    def scratch(self, size: int) -> int:
        address, self.scratch_used = self.scratch_used, self.scratch_used + (size + 63 & -64)
        if self.scratch_used > LARGEST_SCRATCH:
            raise _TooLarge
        return address

    def argument(self, shape: Shape, format: str) -> Buffer:
        self.regions += 1
        return Buffer(self.regions << _REGION_BITS, shape, None, format, HOST, None)

    def launch(self, kernel: Kernel, items: int, *arguments: Any) -> None:
        if is_parallel(items):
            raise _TooLarge
        words = [threads.YIELD_ADDRESS, 1]
        first, signature = len(words), pack(arguments, words)
        self.launches.append((compiled(kernel, signature).call, words, list(address_positions(signature, first))))


def plan(
    outputs_of: Callable[..., Any], run: Callable[..., None], inputs: Sequence[Layout | None], options: Sequence[Any]
) -> Plan | None:
    """None for a call that needs threads or much memory, where a plan would save nothing."""
    planner = _Planner()
    buffers = [layout and planner.argument(tuple(layout[0]), layout[1]) for layout in inputs]
    outputs = outputs_of(*buffers, *options)
    try:
        run(planner, [planner.argument(*layout) for layout in outputs], *buffers, *options)
    except _TooLarge:
        return None
    return Plan(outputs, planner.launches, planner.scratch_used)
