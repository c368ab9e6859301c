"""Arrays of libraries that we do not know, and the minimal array that their results come back in."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .._kernels import dlpack
from .._kernels.buffers import HOST, Buffer, Shape, device_name
from .._kernels.device import Device
from .._kernels.formats import ITEM_SIZE
from .._primitives.backend import Array
from .base import Framework, cuda_module
from .numpy import aligned_bytes
from .registry import FRAMEWORKS, framework_named


class DLPackArray:
    """Pass it to your library's `from_dlpack`, which takes it without a copy."""

    def __init__(self, buffer: Buffer, stream: int | None = None) -> None:
        self._buffer, self._stream = buffer, stream
        self.shape, self.dtype, self.device = buffer.shape, buffer.format, device_name(buffer.ordinal)

    def __repr__(self) -> str:
        return f"DLPackArray(shape={self.shape}, dtype={self.dtype}, device={self.device})"

    def __dlpack_device__(self) -> tuple[int, int]:
        return (dlpack.CPU, 0) if self._buffer.ordinal == HOST else (dlpack.CUDA, self._buffer.ordinal)

    def __dlpack__(
        self, *, stream: int | None = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("this array is exported only in place, on its own device")
        if self._buffer.ordinal != HOST and stream != -1:  # -1 asks for no ordering.
            device = DLPACK.open(self, self._buffer.ordinal)
            device.share(stream or 0)
            device.close()
        return dlpack.write(self._buffer, max_version)


def wrap(producer: Any, name: str) -> DLPackArray:
    if hasattr(producer, "__dlpack__"):
        return DLPackArray(dlpack.read(producer))
    interface = getattr(producer, "__cuda_array_interface__", None)
    if interface is None:
        raise TypeError(
            f"{name} must be an array of NumPy, torch, CuPy, JAX or a DLPack producer, not {type(producer).__name__}"
        )
    if interface.get("mask") is not None:
        raise TypeError(f"{name} is a masked array: fill it or compress it first")
    (address, is_read_only), steps, dtype = interface["data"], interface.get("strides"), np.dtype(interface["typestr"])
    ordinal, format = cuda_module("driver").ordinal_of(address), dtype.name if dtype.isnative else dtype.str
    buffer = Buffer(
        address,
        tuple(map(int, interface["shape"])),
        steps and tuple(map(int, steps)),
        format,
        ordinal,
        producer,
        not is_read_only,
    )
    return DLPackArray(buffer, interface.get("stream"))


class DLPack(Framework):
    name = "dlpack"
    array_type: type = DLPackArray

    def format_of(self, array: Array) -> str:
        return array.dtype

    def view(self, array: Array) -> Buffer:
        return array._buffer

    def share(self, array: Array, device: Device) -> None:
        """Nothing says that its allocator follows a stream, so the array is kept until the kernels are done."""
        device.share(getattr(array, "_stream", None) or 0, keep_alive=True)

    def allocate(self, shape: Shape, format: str, ordinal: int) -> Buffer:
        size = math.prod(shape) * ITEM_SIZE[format]
        if ordinal != HOST:
            return framework_named("numba").allocate((size,), "uint8", ordinal).restride(shape, None, format=format)
        memory = aligned_bytes(size)
        return Buffer(memory.ctypes.data, shape, None, format, HOST, memory)

    def deliver(self, buffer: Buffer) -> Array:
        return DLPackArray(buffer)


DLPACK = DLPack()
FRAMEWORKS.append(DLPACK)
