"""What scatterops needs of an array library."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._kernels import indexing
from .._kernels.buffers import HOST, Buffer, Shape
from .._kernels.cpu.planning import ReplayingDevice
from .._kernels.device import Device
from .._kernels.replay import Replaying
from .._primitives.backend import Array, Backend
from .registry import framework_of
from .running import run

# Takes a primitive, its arrays, its options and a function that computes its outputs, and records that for their
# gradients. Any `out` comes first, and the function is then also given an array in the same memory to write to.
Differentiate = Callable[..., list[Array]]
# The layouts of a call's arrays, the length and the address of each in turn, and the way to any gradients.
# The layouts follow the device's ordinal and what else a plan depends on. Each is None, or four entries: the type, the
# shape of a row, the steps and a flag.
Sketch = tuple[list[Any], list[int], Differentiate | None]


@functools.cache
def cuda_module(name: str) -> Any:
    """Imported on demand, so that a CPU user needs no CUDA package."""
    return importlib.import_module(f"scatterops._kernels.cuda.{name}")


class Framework(Backend):
    """As a backend, it runs the kernels at once."""

    name: str
    array_type: type
    runs_at_once = True
    reproducible = False
    pools_captures = False

    def format_of(self, array: Array) -> str:
        """The name of the array's type, which may be one that is not supported."""
        raise NotImplementedError

    def view(self, array: Array) -> Buffer:
        raise NotImplementedError

    def allocate(self, shape: Shape, format: str, ordinal: int) -> Buffer:
        raise NotImplementedError

    def deliver(self, buffer: Buffer) -> Array:
        """The library's array for a buffer that `allocate` made."""
        return buffer.owner

    def stream_of(self, array: Array) -> int:
        """The CUDA stream that the library is using for the array."""
        return 0

    def share(self, array: Array, device: Device) -> None:
        device.share(self.stream_of(array))

    def plain(self, array: Array) -> Array:
        """The array, or a copy where its memory does not simply hold its values."""
        return array

    def address_of(self, array: Array) -> int:
        """Where a real array of a library that `torch.compile` accepts lies. It is 0 for any other."""
        return 0

    def device_of(self, array: Array) -> Any:
        return array.device

    def backend(self, *arrays: Array) -> Backend:
        return self

    def sketch(self, arrays: Sequence[Array], has_out: bool) -> Sketch | None:
        """For a call that can be replayed: each array is None or plainly in one device's memory, and nothing traces it.

        With an `out` they must be contiguous, since only NumPy can tell whether strided arrays overlap.
        """
        return None

    def allocator(self, shape: Shape, format: str, ordinal: int) -> tuple[Callable[..., Array], tuple[Any, ...], str]:
        """For plans: what makes an array, its arguments, and its address as code."""
        raise NotImplementedError

    def view_for_other(self, array: Array, name: str) -> Buffer:
        """The view for a call whose result belongs to another library."""
        return self.view(array)

    def will_write(self, array: Array) -> None:
        """Raises if the array cannot be an output."""

    def open(self, array: Array, ordinal: int) -> Replaying:
        if ordinal == HOST:
            return ReplayingDevice(HOST, self.allocate)
        device = cuda_module("planning").ReplayingDevice(
            ordinal, self.allocate, self.stream_of(array), self.reproducible, self.pools_captures
        )
        self.share(array, device)
        return device

    call = run

    def _read(self, array: Array, read: Any) -> Any:
        owner = framework_of(array)
        buffer = owner.view(array)
        device = owner.open(array, buffer.ordinal)
        try:
            return read(device, buffer)
        finally:
            device.close()

    def end_of(self, index: Array, last_only: bool = False) -> Any:
        def read(device: Device, buffer: Buffer) -> int:
            if not buffer.size:
                return -1
            if last_only:
                buffer = buffer.last_column()
            return device.largest(buffer.without_repeats())

        return self._read(index, read)

    def reads_at_once(self, array: Array) -> bool:
        return self.view(array).ordinal == HOST

    def is_ascending(self, index: Array) -> bool:
        keys, device = self.view(index), ReplayingDevice(HOST, self.allocate)
        return not keys.size or device.ascends(keys.address, keys.strides[0], keys.format, keys.size)

    def is_capturing(self, array: Array) -> bool:
        return self._read(array, lambda device, _: device.is_capturing())

    def contiguous(self, array: Array) -> Buffer:
        return self._read(array, Device.contiguous)

    def to_host(self, array: Array) -> np.ndarray:
        """The stored bits."""
        return self._read(array, lambda device, buffer: device.to_host(buffer))

    def from_host(self, bits: np.ndarray, format: str, ordinal: int) -> Array:
        buffer = self.allocate(bits.shape, format, ordinal)
        device = self.open(buffer.owner, ordinal)
        try:
            device.from_host(bits, buffer)
        finally:
            device.close()
        return self.deliver(buffer)

    def scalar(self, number: float, format: str, like: Array) -> Array:
        """Written by a kernel, since a copy from the host would wait."""
        bits = int(np.array(number, format).view(format.replace("float", "int")))

        def write(device: Device, _: Buffer) -> Buffer:
            scalar = device.empty((), format)
            device.launch(indexing.count_up, 1, device.table(scalar).as_bits(), 1, bits, 0)
            return scalar

        return self.deliver(self._read(like, write))

    def move(self, array: Array, device: Any) -> Array:
        """The array on another device: in this library if it can be there."""
        ordinal = ordinal_named(device)
        if ordinal == self.view(array).ordinal:
            return array
        return self.on(ordinal).from_host(self.to_host(array), self.format_of(array), ordinal)

    def on(self, ordinal: int) -> Framework:
        return self

    def marker(self, array: Array) -> Any:
        """What a pickle keeps, so that `restore` can put an array back on its device."""
        return self.view(array).ordinal

    def restore(self, bits: np.ndarray, marker: Any) -> Array:
        return self.on(marker).from_host(bits, bits.dtype.name, marker)


def ordinal_named(device: Any) -> int:
    """From "cpu", "cuda", "cuda:1", a number, or the device object of torch, CuPy or JAX."""
    if getattr(device, "platform", str(device).partition(":")[0]) == "cpu":
        return HOST
    if str(device) == "cuda":
        return cuda_module("driver").ordinal_of(0)
    number = str(getattr(device, "id", device)).removeprefix("cuda:")
    if not number.isdigit():
        raise ValueError(f'device must be "cpu", "cuda" or "cuda:N", not {device!r}')
    if int(number) >= (count := cuda_module("driver").device_count()):
        raise ValueError(f"there is no device cuda:{number}: the number of GPUs is {count}")
    return int(number)
