"""New tensors: cheap when they are small, and on the CPU with few page faults when they are large."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from ..._kernels.buffers import Shape
from ..._kernels.cpu.pages import WORTH_HUGE_PAGES, ask_for_huge_pages
from ..recycling import RECYCLER, WORTH_RECYCLING, Block
from . import internals


def _on_huge_pages(shape: Shape, strides: Shape, dtype: torch.dtype) -> torch.Tensor:
    tensor = internals.empty_on_cpu(shape, strides, dtype)
    ask_for_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


class _Storage(Block):
    @classmethod
    def allocate(cls, size: int) -> Block:
        tensor = _on_huge_pages((size,), (1,), torch.uint8)
        return cls(tensor.untyped_storage(), tensor.data_ptr(), size)

    def is_in_use(self) -> bool:
        return internals.has_tensors(self.memory) or super().is_in_use()

    def is_unaltered(self) -> bool:
        """`Tensor.numpy` ends its resizing for good. Asking for the address parts it from any lazy clone."""
        storage = self.memory
        is_ordinary = storage.resizable() and not storage.is_shared() and not vars(storage)
        return is_ordinary and (storage.nbytes(), storage.data_ptr()) == (self.size, self.address)


@functools.lru_cache(maxsize=256)
def _c_order(row_shape: Shape) -> Shape:
    """The strides that `torch.empty` gives to any number of such rows."""
    return tuple(math.prod(max(length, 1) for length in row_shape[axis:]) for axis in range(len(row_shape) + 1))


def _may_recycle() -> bool:
    """Autograd adds in place only to a gradient whose storage nobody else holds. A profile must see each allocation."""
    is_exempt = internals.is_in_backward() or internals.is_profiling()
    return RECYCLER.is_on and not is_exempt


def host_tensor(shape: Shape, dtype: torch.dtype) -> torch.Tensor:
    strides, size = _c_order(shape[1:]) if shape else (), math.prod(shape) * dtype.itemsize
    if size < WORTH_HUGE_PAGES:
        return internals.empty_on_cpu(shape, strides, dtype)
    if size >= WORTH_RECYCLING:
        if _may_recycle():
            storage = RECYCLER.provide(_Storage, size)
            # `set_` counts as a write, and `data` starts the count again.
            return internals.empty_on_cpu((0,), (1,), dtype).set_(storage, 0, shape, strides).data
        RECYCLER.make_room()
    return _on_huge_pages(shape, strides, dtype)


@functools.cache
def cuda_allocator(dtype: torch.dtype, ordinal: int) -> Callable[[Shape], torch.Tensor]:
    return functools.partial(torch.empty, dtype=dtype, device=torch.device("cuda", ordinal))


def host_allocator(shape: Shape, dtype: torch.dtype) -> tuple[Callable[..., torch.Tensor], tuple[Any, ...]]:
    """The shortest way to `host_tensor`, for a plan that does not know every length."""
    if (
        shape
        and all(type(length) is int for length in shape[1:])
        and math.prod(shape) * dtype.itemsize < WORTH_HUGE_PAGES
    ):
        return internals.empty_on_cpu, (shape, _c_order(shape[1:]), dtype)
    return host_tensor, (shape, dtype)
