"""NumPy arrays, with ml_dtypes for bfloat16 and FP8."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._kernels.buffers import HOST, Buffer, Shape
from .._kernels.formats import FP8_LARGEST
from .._primitives.backend import Array
from .._primitives.primitive import Primitive
from .base import Framework, Sketch
from .compiling import is_compiling, uncompiled
from .recycling import RECYCLER, WORTH_RECYCLING, Block
from .registry import FRAMEWORKS, framework_named
from .running import run

ALIGNMENT = 64  # a cache line, and what JAX needs to adopt a buffer
WORTH_ALIGNING = 1 << 16


@functools.cache
def dtype_named(format: str) -> np.dtype[Any]:
    is_extension = format == "bfloat16" or format in FP8_LARGEST
    return np.dtype(getattr(importlib.import_module("ml_dtypes"), format) if is_extension else format)


@functools.cache
def name_of(dtype: np.dtype[Any]) -> str:
    return dtype.name


class _Base(Block):
    @classmethod
    def allocate(cls, size: int) -> Block:
        memory = np.empty(size, np.uint8)
        return cls(memory, memory.ctypes.data, size)

    def is_unaltered(self) -> bool:
        memory = self.memory
        is_same = (memory.ctypes.data, memory.shape, memory.dtype) == (self.address, (self.size,), np.uint8)
        return is_same and memory.flags.writeable


def aligned_bytes(size: int) -> Array:
    padded = size + ALIGNMENT
    memory = np.empty(padded, np.uint8) if padded < WORTH_RECYCLING else RECYCLER.provide(_Base, padded)
    skipped = -memory.ctypes.data % ALIGNMENT
    return memory[skipped : skipped + size]


def _empty(shape: Shape, dtype: np.dtype[Any]) -> Array:
    size = math.prod(shape) * dtype.itemsize
    if size < WORTH_ALIGNING:
        return np.empty(shape, dtype)
    try:
        # A row that straddles cache lines costs one more to read.
        return aligned_bytes(size).view(dtype).reshape(shape)
    except (MemoryError, ValueError):
        raise MemoryError(f"cannot allocate {size:,} bytes for a {dtype} array of shape {shape}") from None


class NumPy(Framework):
    name = "numpy"
    array_type = np.ndarray

    def format_of(self, array: Array) -> str:
        if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
            return "of a masked array: fill it or compress it first"
        return name_of(array.dtype)

    def plain(self, array: Array) -> Array:
        if array.dtype.isnative:
            return array
        copy = array.astype(array.dtype.newbyteorder("="))
        copy.flags.writeable = array.flags.writeable
        return copy

    def view(self, array: Array) -> Buffer:
        array = self.plain(array)
        flags = array.flags
        steps = None if flags.c_contiguous else array.strides
        return Buffer(array.ctypes.data, array.shape, steps, name_of(array.dtype), HOST, array, flags.writeable)

    def sketch(self, arrays: Sequence[Array], has_out: bool) -> Sketch | None:
        if is_compiling():
            return None
        layouts: list[Any] = [HOST]
        numbers: list[int] = []
        for array in arrays:
            if array is None:
                layouts.append(None)
                continue
            if type(array) is not np.ndarray or not (shape := array.shape) or not (dtype := array.dtype).isnative:
                return None
            flags = array.flags
            steps = None if flags.c_contiguous else array.strides
            if steps and has_out:
                return None
            layouts += dtype, shape[1:], steps, flags.writeable
            numbers += shape[0], array.ctypes.data
        return layouts, numbers, None

    def allocate(self, shape: Shape, format: str, ordinal: int) -> Buffer:
        array = _empty(shape, dtype_named(format))
        return Buffer(array.ctypes.data, shape, None, format, HOST, array)

    def allocator(self, shape: Shape, format: str, ordinal: int) -> tuple[Callable[..., Array], tuple[Any, ...], str]:
        return _empty, (shape, dtype_named(format)), "ctypes.data"

    def call(
        self, primitive: Primitive, arrays: Sequence[Array], options: Sequence[Any], out: Array = None
    ) -> list[Array]:
        return (uncompiled(run) if is_compiling() else run)(self, primitive, arrays, options, out)

    def end_of(self, index: Array, last_only: bool = False) -> Any:
        return (uncompiled(Framework.end_of) if is_compiling() else Framework.end_of)(self, index, last_only)

    def address_of(self, array: Array) -> int:
        return array.ctypes.data

    def device_of(self, array: Array) -> Any:
        return "cpu"

    def on(self, ordinal: int) -> Framework:
        return self if ordinal == HOST else framework_named("numba")


NUMPY = NumPy()
FRAMEWORKS.append(NUMPY)
