"""What a process keeps for each GPU: its primary context, its loaded kernels and its fault record."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import threading
from collections.abc import Iterator
from typing import Any

from cuda.bindings import driver

from .. import cache
from ..device import Kernel
from ..faults import RECORD_WORDS, raise_fault
from . import compiler
from .toolchain import Version

DEFAULT_STREAM = 1  # the legacy one, by the name that the driver, DLPack and the array interface share
_Attribute = driver.CUdevice_attribute


def checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"the CUDA driver reported {result[0].name}")
    return result[-1]


def driver_version() -> Version:
    major, rest = divmod(checked(driver.cuDriverGetVersion()), 1000)
    return major, rest // 10


def device_count() -> int:
    checked(driver.cuInit(0))
    return checked(driver.cuDeviceGetCount())


def ordinal_of(address: int) -> int:
    """The device of a pointer. An empty array has none, and counts as being on the current device."""
    checked(driver.cuInit(0))
    if address:
        attribute = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        return int(checked(driver.cuPointerGetAttribute(attribute, address)))
    status, device = driver.cuCtxGetDevice()
    return 0 if status else int(device)


@contextlib.contextmanager
def _outside_capture() -> Iterator[None]:
    """Allows calls that enqueue nothing, but that a graph capture in progress would refuse."""
    previous = checked(
        driver.cuThreadExchangeStreamCaptureMode(driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    )
    try:
        yield
    finally:
        checked(driver.cuThreadExchangeStreamCaptureMode(previous))


class Gpu:
    def __init__(self, ordinal: int) -> None:
        checked(driver.cuInit(0))
        device = checked(driver.cuDeviceGet(ordinal))
        self.name = checked(driver.cuDeviceGetName(256, device)).partition(b"\0")[0].decode()
        self.capability = (
            checked(driver.cuDeviceGetAttribute(_Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)),
            checked(driver.cuDeviceGetAttribute(_Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)),
        )
        self.context = checked(driver.cuDevicePrimaryCtxRetain(device))
        self.functions: dict[Any, Any] = {}
        self.borrowed: collections.deque[tuple[Any, Any]] = collections.deque()  # (event, arrays kept until then)
        self.captured: list[Any] = []  # Nothing tells us when a CUDA graph is destroyed.
        self.lock = threading.Lock()
        with self.current(), _outside_capture():
            flags = driver.CU_MEMHOSTALLOC_DEVICEMAP | driver.CU_MEMHOSTALLOC_PORTABLE
            host_address = int(checked(driver.cuMemHostAlloc(8 * (RECORD_WORDS + 1), flags)))
            self.record_address = int(checked(driver.cuMemHostGetDevicePointer(host_address, 0)))
        self.record = (ctypes.c_int64 * (RECORD_WORDS + 1)).from_address(host_address)
        self.record[:] = [0] * len(self.record)

    def push(self) -> None:
        checked(driver.cuCtxPushCurrent(self.context))

    def pop(self) -> None:
        checked(driver.cuCtxPopCurrent())

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        self.push()
        try:
            yield
        finally:
            self.pop()

    def function(self, kernel: Kernel, signature: Any, words: int) -> Any:
        function = self.functions.get((kernel, signature))
        if function is None:
            with cache.compiling, self.current(), _outside_capture():
                processor = compiler.plan_for(self.capability, driver_version())
                build = lambda: compiler.build(kernel, signature, words, processor[0])  # noqa: E731
                name, image = cache.cached(kernel, signature, processor, build)
                module = checked(driver.cuModuleLoadData(image))
                function = self.functions[kernel, signature] = checked(
                    driver.cuModuleGetFunction(module, name.encode())
                )
        return function

    def synchronize(self) -> None:
        """Waits, so that the kernel at fault has stopped reporting, and raises what it recorded."""
        with self.current(), self.lock:
            checked(driver.cuCtxSynchronize())
            record = self.record[:RECORD_WORDS]
            if record[0]:
                self.record[:] = [0] * len(self.record)
        self.return_borrowed()
        if record[0]:
            raise_fault(record, " (found by an earlier call on the GPU, which skipped it)")

    def return_borrowed(self) -> None:
        with self.current(), self.lock, _outside_capture():
            while self.borrowed and driver.cuEventQuery(self.borrowed[0][0])[0] != driver.CUresult.CUDA_ERROR_NOT_READY:
                checked(driver.cuEventDestroy(self.borrowed.popleft()[0]))


def is_capturing(stream: int) -> bool:
    """The default stream never is, and asking it during another's capture can be an error."""
    return stream != DEFAULT_STREAM and bool(checked(driver.cuStreamIsCapturing(stream)))


def record_event(stream: int) -> Any:
    event = checked(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))
    checked(driver.cuEventRecord(event, stream))
    return event


def order_streams(first: int, then: int) -> None:
    """Makes `then` wait, on the device, for what `first` has been given so far."""
    event = record_event(first)
    checked(driver.cuStreamWaitEvent(then, event, 0))
    checked(driver.cuEventDestroy(event))


used: dict[int, Gpu] = {}


def gpu_at(ordinal: int) -> Gpu:
    if ordinal not in used:
        with cache.compiling:
            used[ordinal] = used.get(ordinal) or Gpu(ordinal)
    return used[ordinal]
