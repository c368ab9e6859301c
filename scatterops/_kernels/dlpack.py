"""Reads and writes DLPack capsules. NumPy's own reader has no bfloat16, no FP8 and no device memory."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from .buffers import HOST, Buffer
from .formats import ITEM_SIZE

CPU, CUDA, CUDA_PINNED, CUDA_MANAGED = 1, 2, 3, 13
_NOT_WRITABLE = 1 | 2  # read-only, or a copy, where a write would be lost
_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "complex": 5, "bool": 6, "float8_e4m3fn": 10, "float8_e5m2": 12}
_TYPES = {name: (_CODES.get(name) or _CODES[name.rstrip("0123456789")], 8 * size) for name, size in ITEM_SIZE.items()}
_FORMATS = {code: name for name, code in _TYPES.items()}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _open(capsule: Any) -> tuple[_Tensor, int]:
    if _capsule_name(capsule) != b"dltensor_versioned":
        return _Tensor.from_address(_capsule_pointer(capsule, b"dltensor")), 0
    managed = _Versioned.from_address(_capsule_pointer(capsule, b"dltensor_versioned"))
    if managed.major != 1:
        raise TypeError(f"DLPack version {managed.major}.{managed.minor} is not supported")
    return managed.tensor, managed.flags


def read(producer: Any) -> Buffer:
    """The buffer holds the capsule unconsumed, so the capsule's own destructor releases the memory."""
    device_type, device_id = producer.__dlpack_device__()
    if device_type not in (CPU, CUDA, CUDA_PINNED, CUDA_MANAGED):
        raise TypeError(
            f"DLPack device type {int(device_type)} is not supported: there are kernels for the CPU and CUDA"
        )
    ordinal = HOST if device_type in (CPU, CUDA_PINNED) else int(device_id)
    stream = {} if ordinal == HOST else {"stream": 1}  # the legacy default stream
    try:
        capsule = producer.__dlpack__(max_version=(1, 0), **stream)
    except TypeError:  # The protocol's own way to meet a producer from before 1.0.
        capsule = producer.__dlpack__(**stream)
    tensor, flags = _open(capsule)
    format = _FORMATS.get((tensor.code, tensor.bits))
    if format is None or tensor.lanes != 1:
        raise TypeError(
            f"the DLPack type with code {tensor.code}, {tensor.bits} bits and {tensor.lanes} lanes is not supported"
        )
    steps = tuple(step * ITEM_SIZE[format] for step in tensor.strides[: tensor.ndim]) if tensor.strides else None
    address = (tensor.data or 0) + tensor.byte_offset
    return Buffer(
        address, tuple(tensor.shape[: tensor.ndim]), steps, format, ordinal, capsule, not flags & _NOT_WRITABLE
    )


def write(buffer: Buffer, max_version: tuple[int, int] | None) -> Any:
    """NumPy makes the capsule and its deleter, without touching the memory. The type and device are then put right."""
    version: Any = {"max_version": max_version} if np.lib.NumpyVersion(np.__version__) >= "2.1.0" else {}
    capsule = buffer.as_numpy().__dlpack__(**version)
    tensor, _ = _open(capsule)
    tensor.code, tensor.bits = _TYPES[buffer.format]
    if buffer.ordinal != HOST:
        tensor.device_type, tensor.device_id, tensor.data = CUDA, buffer.ordinal, buffer.address
    return capsule
