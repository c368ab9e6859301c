"""Every array library and device, behind one interface: from NumPy, and back."""

import functools
import importlib.metadata
import importlib.util
import os

import ml_dtypes
import numpy as np
import pytest
from packaging.version import Version

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
E4M3, E5M2 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2)
IS_EMULATED = bool(os.environ.get("EMUGPU"))


def is_installed(module):
    return importlib.util.find_spec(module) is not None


@functools.cache
def has_cuda():
    if not is_installed("numba_cuda"):
        return False
    from numba import cuda

    return cuda.is_available()


def has_real_gpu():
    return not IS_EMULATED and has_cuda()


def bits_of(array):
    return array.view(f"u{array.itemsize}") if array.dtype in (BFLOAT16, E4M3, E5M2) else array


class NumPy:
    name = "numpy"
    is_cuda = False
    is_mutable = True

    def is_present(self):
        return True

    def holds(self, dtype):
        return True

    def make(self, array):
        return np.array(array, order="C")

    def view(self, base, strided):
        """The view of `make(base)` that `strided` is of `base`, or None if the library cannot express it."""
        return strided

    def read(self, array):
        assert type(array) is np.ndarray
        return array

    def address(self, array):
        return array.ctypes.data


def offset_in(base, strided):
    return strided.ctypes.data - base.ctypes.data if strided.size else 0


class Torch(NumPy):
    name, device = "torch", "cpu"

    def is_present(self):
        return is_installed("torch")

    def make(self, array):
        import torch

        tensor = torch.empty(array.shape, dtype=getattr(torch, bits_of(array).dtype.name))
        tensor.numpy()[...] = bits_of(array)
        return tensor.view(getattr(torch, array.dtype.name)).to(self.device)

    def view(self, base, strided):
        if min(strided.strides, default=0) < 0:
            return None
        steps = [stride // base.itemsize for stride in strided.strides]
        return self.make(base).as_strided(strided.shape, steps, offset_in(base, strided) // base.itemsize)

    def read(self, array):
        import torch

        assert array.device.type == self.device
        dtype = np.dtype(str(array.dtype).removeprefix("torch."))
        bits = getattr(torch, bits_of(np.empty(0, dtype)).dtype.name)
        return array.detach().cpu().view(bits).numpy().view(dtype)

    def address(self, array):
        return array.data_ptr()


class TorchCuda(Torch):
    name, device, is_cuda = "torch_cuda", "cuda", True

    def is_present(self):
        return has_real_gpu() and is_installed("torch") and importlib.import_module("torch").cuda.is_available()


class Stranger:
    """An array of a library that scatterops does not know."""

    def __init__(self, exporter, address, owner=None):
        self.exporter, self.address, self.owner = exporter, address, owner

    def __dlpack__(self, **options):
        return self.exporter.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.exporter.__dlpack_device__()


class DLPack(Torch):
    name = "dlpack"

    def make(self, array):
        tensor = Torch().make(array)
        return Stranger(tensor, tensor.data_ptr())

    def view(self, base, strided):
        tensor = Torch().view(base, strided)
        return None if tensor is None else Stranger(tensor, tensor.data_ptr())

    def read(self, array):
        import torch

        assert not isinstance(array, (torch.Tensor, np.ndarray))
        return Torch().read(torch.from_dlpack(array))

    def address(self, array):
        import torch

        return torch.from_dlpack(array).data_ptr()


class Jax(NumPy):
    name, is_mutable = "jax", False

    def is_present(self):
        return is_installed("jax")

    def make(self, array):
        import jax

        jax.config.update("jax_enable_x64", True)
        return jax.device_put(np.array(array, order="C"), jax.devices("cpu")[0])

    def view(self, base, strided):
        return None

    def read(self, array):
        import jax

        assert isinstance(array, jax.Array)
        return np.asarray(array)

    def address(self, array):
        return array.unsafe_buffer_pointer()


def download(address, shape, strides, dtype):
    """Reads a strided array from the device with the driver alone."""
    from cuda.bindings import driver
    from numba import cuda

    cuda.synchronize()
    if 0 in shape:
        return np.empty(shape, dtype)
    spans = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    low, high = sum(min(span, 0) for span in spans), sum(max(span, 0) for span in spans)
    memory = np.empty(high - low + dtype.itemsize, np.uint8)
    assert driver.cuMemcpyDtoH(memory.ctypes.data, address + low, memory.size)[0] == 0
    return np.ndarray(shape, dtype, memory, -low, strides).copy()


class Numba(NumPy):
    name, is_cuda = "numba", True

    def is_present(self):
        return has_cuda()

    def make(self, array):
        array = np.array(array, order="C")
        return self.view(array, array)

    def view(self, base, strided):
        from numba import cuda

        memory = cuda.to_device(
            np.concatenate([base.reshape(-1).view(np.uint8), np.zeros(int(not base.size), np.uint8)])
        )
        data = memory.gpu_data.view(offset_in(base, strided))
        return cuda.devicearray.DeviceNDArray(strided.shape, strided.strides, strided.dtype, gpu_data=data)

    def read(self, array):
        return download(self.address(array), array.shape, array.strides, array.dtype)

    def address(self, array):
        from numba import cuda

        assert isinstance(array, cuda.devicearray.DeviceNDArray)
        return array.__cuda_array_interface__["data"][0]


class DLPackCuda(Numba):
    name = "dlpack_cuda"

    def holds(self, dtype):
        if dtype == BFLOAT16:  # An older cuda.core cannot export it.
            return Version(importlib.metadata.version("cuda-core")) >= Version("1.3.1")
        return dtype not in (E4M3, E5M2)

    def view(self, base, strided):
        from cuda.core import Buffer, Device
        from cuda.core.utils import StridedMemoryView
        from numba import cuda

        if min(strided.strides, default=0) < 0:
            return None
        Device().set_current()
        memory = cuda.to_device(
            np.concatenate([base.reshape(-1).view(np.uint8), np.zeros(int(not base.size), np.uint8)])
        )
        offset = offset_in(base, strided)
        address = memory.__cuda_array_interface__["data"][0] + offset
        steps = tuple(stride // base.itemsize for stride in strided.strides)
        buffer = Buffer.from_handle(address, memory.size - offset, owner=memory)
        return Stranger(StridedMemoryView.from_buffer(buffer, strided.shape, steps, dtype=base.dtype), address, memory)

    def _open(self, array):
        from cuda.core.utils import StridedMemoryView

        assert array.__dlpack_device__()[0] == 2
        return StridedMemoryView.from_dlpack(array, stream_ptr=1)

    def read(self, array):
        view = self._open(array)
        dtype = np.dtype(view.dtype)
        strides = (
            [step * dtype.itemsize for step in view.strides] if view.strides else np.empty(view.shape, dtype).strides
        )
        return download(view.ptr, view.shape, strides, dtype)

    def address(self, array):
        return self._open(array).ptr


class CuPy(NumPy):
    name, is_cuda = "cupy", True

    def is_present(self):
        return has_real_gpu() and is_installed("cupy")

    def holds(self, dtype):
        import cupy

        return dtype not in (E4M3, E5M2) and (dtype != BFLOAT16 or int(cupy.__version__.split(".")[0]) >= 14)

    def make(self, array):
        import cupy

        return cupy.asarray(np.array(array, order="C"))

    def view(self, base, strided):
        import cupy

        return cupy.ndarray(strided.shape, base.dtype, self.make(base).data + offset_in(base, strided), strided.strides)

    def read(self, array):
        return array.get()

    def address(self, array):
        return array.data.ptr


LIBRARIES = {
    library.name: library for library in (NumPy(), Torch(), DLPack(), Jax(), Numba(), DLPackCuda(), TorchCuda(), CuPy())
}
EMULATOR_CAPABLE = ("numba", "dlpack_cuda")


def require(name):
    """The library, or a skip. Under the emulator, a library that it can run must not be skipped."""
    library = LIBRARIES[name]
    if not library.is_present():
        if IS_EMULATED and name in EMULATOR_CAPABLE:
            pytest.fail("the emulated device is not usable")
        pytest.skip(f"{name} is not available")
    return library
