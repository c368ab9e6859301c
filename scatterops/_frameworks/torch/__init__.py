"""torch tensors. Each call takes the cheapest of the backends that serves it."""

from __future__ import annotations

import numpy as np
import torch

from ..._primitives.backend import Array, Backend
from ..registry import FRAMEWORKS
from . import floor, internals, portable  # noqa: F401
from .backends import DISPATCHED, EAGER
from .tensors import Tensors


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

    def address_of(self, array: Array) -> int:
        return 0 if portable.lacks_kernels(array) else super().address_of(array)

    def to_host(self, array: Array) -> np.ndarray:
        return super().to_host(array.cpu())


TORCH = Torch()
FRAMEWORKS.insert(0, TORCH)
