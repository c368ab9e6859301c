"""Real torch tensors as buffers: their memory, their allocator and their stream."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np
import torch

from ..._kernels.buffers import HOST, Buffer, Shape
from ..._kernels.formats import COMPLEX_PARTS, ITEM_SIZE
from ..._primitives.backend import Array
from ..._primitives.derivatives import Calculus
from ..base import Framework
from ..compiling import traceable
from ..dlpack import DLPackArray
from ..registry import framework_of
from . import internals
from .allocation import cuda_allocator, host_tensor

DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in ITEM_SIZE}
FORMATS = {dtype: name for name, dtype in DTYPES.items()}


class TorchCalculus(Calculus):
    xp = torch

    def cast(self, array: Array, format: str) -> Array:
        return array.to(DTYPES[format])

    def sigmoid(self, array: Array) -> Array:
        return torch.sigmoid(array)

    def needs_gradient(self, array: Array) -> bool:
        if not isinstance(array, torch.Tensor) or not torch.is_grad_enabled():
            return False
        # A batched tensor hides whether the one inside it needs a gradient.
        return array.requires_grad or (not torch.compiler.is_dynamo_compiling() and internals.is_batched(array))

    def lasting(self) -> contextlib.AbstractContextManager[Any]:
        is_inference = not torch.compiler.is_compiling() and torch.is_inference_mode_enabled()
        return torch.inference_mode(False) if is_inference else contextlib.nullcontext()

    def can_keep(self, array: Array) -> bool:
        return not torch.compiler.is_dynamo_compiling() and internals.is_plain(array)

    def untraced(self, array: Array) -> contextlib.AbstractContextManager[Any]:
        if torch.compiler.is_dynamo_compiling() or not internals.is_plain(array):
            return contextlib.nullcontext()
        is_watched = internals.is_transforming() or torch.is_inference_mode_enabled()
        return internals.outside_transforms() if is_watched else contextlib.nullcontext()


class Tensors(Framework, TorchCalculus):
    name = "torch"
    array_type = torch.Tensor
    pools_captures = True
    call = internals.opaque(Framework.call)
    end_of = internals.opaque(Framework.end_of)
    is_ascending = internals.opaque(Framework.is_ascending)

    @property
    def reproducible(self) -> bool:  # type: ignore[override]
        return torch.are_deterministic_algorithms_enabled()

    def format_of(self, array: Array) -> str:
        if array.layout is not torch.strided or array.is_nested:
            return "of a sparse or nested tensor"
        return FORMATS.get(array.dtype) or str(array.dtype)

    def plain(self, array: Array) -> Array:
        return array.resolve_conj().resolve_neg()

    def view(self, array: Array) -> Buffer:
        format = FORMATS[array.dtype]
        if array.is_neg() or (format in COMPLEX_PARTS and array.is_conj()):
            array = self.plain(array)
        address = array.data_ptr()
        if address == array.storage_offset() * ITEM_SIZE[format] and array.numel():
            if not internals.is_lazy_zero(array):
                raise ValueError("a tensor has no memory: its storage was freed, or it is on the meta device")
            return self.view(torch.zeros(array.shape, dtype=array.dtype, device=array.device))
        steps = None if array.is_contiguous() else tuple(step * ITEM_SIZE[format] for step in array.stride())
        return Buffer(address, (*array.shape,), steps, format, array.get_device(), array)

    def view_for_other(self, array: Array, name: str) -> Buffer:
        if not internals.has_own_memory(array):
            raise ValueError(
                f"{name} is on {array.device} or is being traced, so the first argument must be a tensor like it"
            )
        if self.needs_gradient(array):
            raise TypeError(f"{name} requires a gradient, so the first argument must be a torch tensor too")
        return self.view(array)

    def allocate(self, shape: Shape, format: str, ordinal: int) -> Buffer:
        dtype = DTYPES[format]
        tensor = host_tensor(shape, dtype) if ordinal == HOST else cuda_allocator(dtype, ordinal)(shape)
        return Buffer(tensor.data_ptr(), shape, None, format, ordinal, tensor)

    def address_of(self, array: Array) -> int:
        return array.data_ptr() if internals.is_plain(array) else 0

    def reads_at_once(self, array: Array) -> bool:
        return array.is_cpu

    def is_capturing(self, array: Array) -> bool:
        return array.is_cuda and torch.cuda.is_current_stream_capturing()

    def stream_of(self, array: Array) -> int:
        return internals.current_stream(array.get_device())

    def will_write(self, array: Array) -> None:
        """Autograd must learn of the write, in case it saved the tensor."""
        torch.autograd.graph.increment_version(array)

    def scalar(self, number: float, format: str, like: Array) -> Array:
        return torch.full((), number, dtype=DTYPES[format], device=like.device)

    def move(self, array: Array, device: Any) -> Array:
        return array.to(device=device)

    def marker(self, array: Array) -> Any:
        """A tensor, so that `torch.load`'s `map_location` applies."""
        return torch.zeros(1, device=array.device)

    def restore(self, bits: np.ndarray, marker: Any) -> Array:
        return torch.tensor(bits, device=marker.device)


KERNELS = Tensors()


def as_tensor(array: Array) -> Array:
    """Another library's array, without a copy where torch can express its layout."""
    if array is None or isinstance(array, torch.Tensor):
        return array
    if isinstance(array := traceable(array), torch.Tensor):
        return array
    owner = framework_of(array)
    buffer = owner.view(array)
    if any(step < 0 or step % DTYPES[buffer.format].itemsize for step in buffer.steps or ()):
        buffer = owner.contiguous(array)
    buffer = buffer.restride(buffer.shape, buffer.steps)
    buffer.writable = True  # torch has no read-only tensors, and this one is never written.
    return torch.from_dlpack(DLPackArray(buffer, owner.stream_of(array) if buffer.ordinal >= 0 else None))
