"""torch tensors. Each call takes the cheapest of the backends that serves it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ..._kernels.buffers import HOST, Shape
from ..._primitives.backend import Array, Backend
from ..base import Sketch
from ..registry import FRAMEWORKS
from . import floor, internals, portable  # noqa: F401
from .allocation import cuda_allocator, host_allocator
from .autograd import differentiate
from .backends import DISPATCHED, EAGER
from .tensors import DTYPES, Tensors


def _indirect(arrays: tuple[Array, ...]) -> Backend:
    return portable.PORTABLE if portable.is_needed(arrays) else DISPATCHED


class Torch(Tensors):
    def backend(self, *arrays: Array) -> Backend:
        if portable.IS_ROCM and portable.is_needed(arrays):
            return portable.PORTABLE
        if torch.compiler.is_compiling() or internals.is_transforming():
            return _indirect(arrays)
        needs_graph = False
        for array in arrays:
            if array is None:
                continue
            if internals.is_plain(array):
                needs_graph = needs_graph or array.requires_grad
            elif isinstance(array, torch.Tensor):
                return _indirect(arrays)
        return EAGER if needs_graph and torch.is_grad_enabled() else self

    def sketch(self, arrays: Sequence[Array], has_out: bool) -> Sketch | None:
        if torch.compiler.is_compiling() or internals.is_transforming() or internals.is_dynamo_watching():
            return None
        ordinal = arrays[0].get_device()
        if ordinal != HOST and portable.IS_ROCM:
            return None
        layouts: list[Any] = [HOST] if ordinal == HOST else [ordinal, self.reproducible]
        numbers: list[int] = []
        needs_graph = False
        for array in arrays:
            if array is None:
                layouts.append(None)
                continue
            if not internals.holds_its_values_on(array, ordinal):
                return None
            dtype, shape, address = array.dtype, (*array.shape,), array.data_ptr()
            steps = None if array.is_contiguous() else array.stride()
            lacks_memory = address == array.storage_offset() * dtype.itemsize
            if not shape or lacks_memory or (steps and has_out):
                return None
            layouts += dtype, shape[1:], steps, (is_followed := array.requires_grad)
            numbers += shape[0], address
            needs_graph = needs_graph or is_followed
        if not (needs_graph and torch.is_grad_enabled()):
            return layouts, numbers, None
        if torch.is_inference_mode_enabled():  # A plan would make arrays that cannot be saved.
            return None
        return layouts, numbers, EAGER.run_into if has_out else differentiate

    def allocator(self, shape: Shape, format: str, ordinal: int) -> tuple[Callable[..., Array], tuple[Any, ...], str]:
        if ordinal != HOST:
            return cuda_allocator(DTYPES[format], ordinal), (shape,), "data_ptr()"
        return *host_allocator(shape, DTYPES[format]), "data_ptr()"

    def address_of(self, array: Array) -> int:
        return 0 if portable.lacks_kernels(array) else super().address_of(array)

    def to_host(self, array: Array) -> np.ndarray:
        return super().to_host(array.cpu())


TORCH = Torch()
FRAMEWORKS.insert(0, TORCH)
