"""A strided block of memory on some device, and the arithmetic of its layout."""

from __future__ import annotations

import math
import types
from collections.abc import Sequence
from typing import Any

import numpy as np

from .formats import COMPLEX_PARTS, FORMATS, ITEM_SIZE
from .tables import EDGE, FEATURE, Table

HOST = -1  # the ordinal of the CPU; CUDA devices count from 0
Shape = tuple[int, ...]


def device_name(ordinal: int) -> str:
    return "cpu" if ordinal == HOST else f"cuda:{ordinal}"


class Buffer:
    """`owner` keeps the memory alive. `steps` are the strides in bytes, or None for C order."""

    __slots__ = ("address", "format", "ordinal", "owner", "shape", "steps", "writable")

    def __init__(
        self,
        address: int,
        shape: Shape,
        steps: Shape | None,
        format: str,
        ordinal: int,
        owner: Any,
        writable: bool = True,
    ) -> None:
        self.address = address
        self.shape = shape
        self.steps = steps
        self.format = format
        self.ordinal = ordinal
        self.owner = owner
        self.writable = writable

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def strides(self) -> Shape:
        if self.steps is not None:
            return self.steps
        return tuple(ITEM_SIZE[self.format] * math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))

    @property
    def stored_type(self) -> np.dtype[Any]:
        return np.dtype(FORMATS[self.format].stored if self.format in FORMATS else self.format)

    def restride(
        self, shape: Sequence[int], strides: Sequence[int] | None, offset: int = 0, format: str = ""
    ) -> Buffer:
        steps = None if strides is None else tuple(strides)
        return Buffer(
            self.address + offset, tuple(shape), steps, format or self.format, self.ordinal, self.owner, self.writable
        )

    def split_items(self, format: str) -> Buffer:
        """Each item as a last axis of smaller ones."""
        part = ITEM_SIZE[format]
        strides = None if self.steps is None else (*self.steps, part)
        return self.restride((*self.shape, ITEM_SIZE[self.format] // part), strides, format=format)

    def as_real(self) -> Buffer:
        return self.split_items(COMPLEX_PARTS[self.format]) if self.format in COMPLEX_PARTS else self

    def transposed(self) -> Buffer:
        return self.restride(self.shape[::-1], self.strides[::-1])

    def row(self, number: int) -> Buffer:
        return self.restride(self.shape[1:], self.strides[1:], number * self.strides[0])

    def last_column(self) -> Buffer:
        return self.restride(self.shape[:-1], self.strides[:-1], (self.shape[-1] - 1) * self.strides[-1])

    def without_repeats(self) -> Buffer:
        """With one entry along each axis that was expanded."""
        if self.steps is None:
            return self
        shape = [length if step else 1 for length, step in zip(self.shape, self.steps, strict=True)]
        return self.restride(shape, self.steps)

    def fold(self, start: int = 0, stop: int = 1, role: str = EDGE, per: str = FEATURE) -> Table | None:
        """Axes `start:stop` as rows, those before as batches and those after as features, if the strides allow."""
        shape, steps, item = self.shape, self.steps, ITEM_SIZE[self.format]
        if steps is None or 0 in shape:
            row = item * math.prod(shape[stop:])
            return Table(self.address, row * math.prod(shape[start:stop]), row, self.format, role, per)
        batch_stride = _common_stride(shape[:start], steps[:start], 0)
        row_stride = _common_stride(shape[start:stop], steps[start:stop], 0)
        if batch_stride is None or row_stride is None or _common_stride(shape[stop:], steps[stop:], item) != item:
            return None
        return Table(self.address, batch_stride, row_stride, self.format, role, per)

    def as_numpy(self) -> np.ndarray:
        """The stored bits, without a copy. For device memory only its layout may be used."""
        dtype = self.stored_type
        if not self.size:
            return np.empty(self.shape, dtype)
        interface = {
            "version": 3,
            "data": (self.address, not self.writable),
            "shape": tuple(self.shape),
            "strides": self.steps,
            "typestr": dtype.str,
        }
        return np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=self.owner))

    def overlaps(self, other: Buffer) -> bool:
        if self.ordinal != other.ordinal:
            return False
        if self.steps is None and other.steps is None:  # Asking NumPy would take a third of a small call.
            first, second = (buffer.size * ITEM_SIZE[buffer.format] for buffer in (self, other))
            gap = other.address - self.address
            # One test of both signs, so that a replayed call need not know which comes first.
            return (gap - first) & (-gap - second) < 0 and first > 0 and second > 0
        return np.shares_memory(self.as_numpy(), other.as_numpy())

    def overlaps_itself(self) -> bool:
        if self.steps is None or not self.size:
            return False
        # Two items that overlap first differ along some axis, and can be moved to where one of them is at 0.
        items = self.as_numpy()
        return any(
            np.shares_memory(items[(0,) * axis + (slice(1),)], items[(0,) * axis + (slice(1, None),)])
            for axis in range(items.ndim)
        )


def _common_stride(shape: Shape, strides: Shape, default: int) -> int | None:
    """The one stride that walks these axes in C order, if there is one."""
    common, span = None, 0
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size == 1:
            continue
        if common is None:
            common = stride
        elif stride != span:
            return None
        span = stride * size
    return default if common is None else common
