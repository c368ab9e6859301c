"""Which tensors go to our kernels. Small calls stay with torch, whose fixed costs are lower."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._frameworks.torch import internals

# The least edges x features that pays for a sort and a launch.
SMALLEST_ON_CPU = 2**19
SMALLEST_ON_CUDA = 2**24
SMALLEST_FOR_ONE_CALL = 2**16

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def _is_dense(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and tensor.layout == torch.strided and not tensor.is_nested


def is_features(tensor: Any) -> bool:
    return _is_dense(tensor) and tensor.dtype in _FLOATS and (tensor.is_cpu or tensor.is_cuda)


def is_index(tensor: Any) -> bool:
    """PyG's `Index` and `EdgeIndex` carry sizes and sorts of their own, which only PyG's code honours."""
    return _is_dense(tensor) and tensor.dtype in (torch.int64, torch.int32) and not hasattr(tensor, "as_tensor")


def is_worthwhile(elements: Any, index: Tensor) -> bool:
    if torch.compiler.is_compiling():  # Sizes may be unknown. An exported program should load without scatterops.
        return not internals.is_exporting()
    return not torch.jit.is_tracing() and elements >= (SMALLEST_ON_CPU if index.is_cpu else SMALLEST_ON_CUDA)


def repays_one_call(x: Tensor, edge_index: Tensor) -> bool:
    """Whether `propagate` pays on the plain index, of which it keeps nothing between calls."""
    return edge_index.shape[1] * x.shape[1:].numel() >= SMALLEST_FOR_ONE_CALL and x.is_cpu
