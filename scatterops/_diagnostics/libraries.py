"""The GPUs and the array libraries that this process can use."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .._frameworks.base import cuda_module


class Library(NamedTuple):
    """An array library on one device."""

    name: str
    device: str
    make: Callable[[np.ndarray], Any]
    read: Callable[[Any], np.ndarray]


def why_no_cuda() -> str:
    """Empty if there is a GPU to use. A driver that is present but broken is an error."""
    try:
        importlib.import_module("scatterops._kernels.cuda")
    except ImportError as error:
        return str(error)
    from cuda.bindings import driver
    from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

    try:
        load_nvidia_dynamic_lib("cuda")
    except DynamicLibNotFoundError:
        return "no NVIDIA driver was found"
    absent = driver.CUresult.CUDA_ERROR_NO_DEVICE, driver.CUresult.CUDA_ERROR_STUB_LIBRARY
    return "no GPU was found" if driver.cuInit(0)[0] in absent else ""


def gpu_count() -> int:
    return 0 if why_no_cuda() else cuda_module("driver").device_count()


def _numpy(gpus: int) -> Iterator[Library]:
    yield Library("numpy", "cpu", np.asarray, np.asarray)


def _torch(gpus: int) -> Iterator[Library]:
    import torch

    devices = ["cpu"]
    if torch.accelerator.is_available():
        kind = str(torch.accelerator.current_accelerator())
        count = gpus if kind == "cuda" and not torch.version.hip else torch.accelerator.device_count()
        devices += [f"{kind}:{ordinal}" for ordinal in range(count)]
    for device in devices:
        yield Library("torch", device, functools.partial(torch.tensor, device=device), lambda x: x.numpy(force=True))


def _jax(gpus: int) -> Iterator[Library]:
    import jax

    devices = {"cpu": jax.devices("cpu")[0]}
    if gpus and jax.default_backend() == "gpu":
        devices |= {f"cuda:{device.id}": device for device in jax.local_devices()}
    for name, device in devices.items():
        yield Library("jax", name, functools.partial(jax.device_put, device=device), np.asarray)


def _on_each_gpu(name: str, gpus: int, context: Any, make: Any, read: Any) -> Iterator[Library]:
    def on(ordinal: int, function: Any, array: Any) -> Any:
        with context(ordinal):
            return function(array)

    for ordinal in range(gpus):
        yield Library(name, f"cuda:{ordinal}", *(functools.partial(on, ordinal, move) for move in (make, read)))


def _cupy(gpus: int) -> Iterator[Library]:
    if gpus:
        import cupy

        yield from _on_each_gpu("cupy", gpus, cupy.cuda.Device, cupy.asarray, cupy.asnumpy)


def _numba(gpus: int) -> Iterator[Library]:
    if gpus:
        cuda = cuda_module("compiler").numba_cuda()
        yield from _on_each_gpu("numba", gpus, cuda.gpus.__getitem__, cuda.to_device, lambda x: x.copy_to_host())


_FINDERS = {"numpy": _numpy, "torch": _torch, "jax": _jax, "cupy": _cupy, "numba": _numba}


def installed() -> list[str]:
    return [name for name in _FINDERS if importlib.util.find_spec(name)]


def on_its_devices(name: str, gpus: int) -> list[Library]:
    """Imports the library, if it has a device here."""
    return list(_FINDERS[name](gpus))
