"""CuPy arrays."""

from __future__ import annotations

import cupy

from .._kernels.buffers import HOST, Buffer, Shape
from .._primitives.backend import Array
from .base import Framework
from .numpy import NUMPY, dtype_named, name_of
from .registry import FRAMEWORKS


class CuPy(Framework):
    name = "cupy"
    array_type = cupy.ndarray

    def format_of(self, array: Array) -> str:
        return name_of(array.dtype)

    def view(self, array: Array) -> Buffer:
        steps = None if array.flags.c_contiguous else array.strides
        return Buffer(array.data.ptr, array.shape, steps, name_of(array.dtype), array.device.id, array)

    def allocate(self, shape: Shape, format: str, ordinal: int) -> Buffer:
        with cupy.cuda.Device(ordinal):
            array = cupy.empty(shape, dtype_named(format))
        return Buffer(array.data.ptr, shape, None, format, ordinal, array)

    def stream_of(self, array: Array) -> int:
        with array.device:  # Each device has a current stream of its own.
            return cupy.cuda.get_current_stream().ptr

    def on(self, ordinal: int) -> Framework:
        return NUMPY if ordinal == HOST else self


FRAMEWORKS.append(CuPy())
