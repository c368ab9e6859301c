"""torch tensors. Each call takes the cheapest of the backends that serves it."""

from __future__ import annotations

import torch

from ..._primitives.backend import Array, Backend
from ..base import FRAMEWORKS
from . import internals
from .operators import DISPATCHED, EAGER
from .tensors import Tensors


class Torch(Tensors):
    def backend(self, *arrays: Array) -> Backend:
        if torch.compiler.is_compiling() or internals.is_transforming():
            return DISPATCHED
        needs_graph = False
        for array in arrays:
            if isinstance(array, torch.Tensor):
                if not internals.is_plain(array):
                    return DISPATCHED
                needs_graph = needs_graph or array.requires_grad
        return EAGER if needs_graph and torch.is_grad_enabled() else self


TORCH = Torch()
FRAMEWORKS.insert(0, TORCH)
