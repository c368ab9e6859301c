"""Numba's CUDA device arrays."""

from __future__ import annotations

from typing import Any

from .._kernels.buffers import HOST, Buffer, Shape, device_name
from .._kernels.device import Device
from .._primitives.backend import Array
from .base import Framework, cuda_module
from .numpy import NUMPY, dtype_named, name_of
from .registry import FRAMEWORKS

cuda = cuda_module("compiler").numba_cuda()


class Numba(Framework):
    name = "numba"
    array_type = cuda.devicearray.DeviceNDArray

    def __init__(self, stream: Any = 0) -> None:
        self.stream = stream

    def backend(self, *arrays: Array) -> Framework:
        """Results are bound to the stream of the first array, so that Numba's copies wait for them."""
        return Numba(arrays[0].stream) if arrays[0].stream else self

    def format_of(self, array: Array) -> str:
        return name_of(array.dtype) if array.dtype.isnative else array.dtype.str

    def view(self, array: Array) -> Buffer:
        # Its array interface omits the strides of a broadcast array, as if it were contiguous.
        address = array.__cuda_array_interface__["data"][0]
        ordinal = cuda_module("driver").ordinal_of(address)
        return Buffer(address, array.shape, array.strides, name_of(array.dtype), ordinal, array)

    def allocate(self, shape: Shape, format: str, ordinal: int) -> Buffer:
        with cuda.gpus[ordinal]:
            array = cuda.device_array(shape, dtype_named(format), stream=self.stream)
        return Buffer(array.__cuda_array_interface__["data"][0], shape, None, format, ordinal, array)

    def stream_of(self, array: Array) -> int:
        return int(array.stream)

    def share(self, array: Array, device: Device) -> None:
        """A memory manager plugin may reuse freed memory at once, so the call's arrays are kept until it is done."""
        device.share(self.stream_of(array), keep_alive=True)

    def device_of(self, array: Array) -> Any:
        return device_name(self.view(array).ordinal)

    def on(self, ordinal: int) -> Framework:
        return NUMPY if ordinal == HOST else self


FRAMEWORKS.append(Numba())
