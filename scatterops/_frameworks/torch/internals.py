"""torch's private names, all in this file."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.utils._python_dispatch import _disable_current_modes

SingleLevelFunction: Any = _SingleLevelFunction
single_level = enable_single_level_autograd_function
forward_mode = forward_ad._set_fwd_grad_enabled
assume = torch._check
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def is_transforming() -> bool:
    """Whether something is watching torch's operators, so that ours must go through the dispatcher too."""
    return (
        torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack() > 0
        or forward_ad._current_level >= 0
        or torch._C._is_tracing()
    )


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its values are in its own memory, on a device with our kernels."""
    return type(tensor) in _PLAIN_TYPES and (tensor.is_cpu or tensor.is_cuda) and torch._C._has_storage(tensor)


def is_lazy_zero(tensor: torch.Tensor) -> bool:
    return tensor._is_zerotensor()


def has_tangent(tensor: torch.Tensor) -> bool:
    # Compiled graphs enter the dual level without updating forward_ad._current_level.
    return torch._C._is_fwd_grad_enabled() and torch._unpack_dual(tensor, 0).tangent is not None


def primal(tensor: torch.Tensor) -> torch.Tensor:
    return torch._unpack_dual(tensor, 0).primal


def below_autograd(operator: Any, keys: Any, *arguments: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return operator.redispatch(keys & torch._C._after_autograd_keyset, *arguments)


@contextlib.contextmanager
def outside_transforms() -> Iterator[None]:
    with torch._C._DisableFuncTorch(), _disable_current_modes(), torch.inference_mode(False), torch.no_grad():
        yield


def opaque(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps Dynamo out: after a graph break it would trace on into the kernels' launchers."""
    hidden = torch._disable_dynamo(function)  # Imports Dynamo, a second's work, when first called.
    return lambda *arguments: (hidden if "torch._dynamo" in sys.modules else function)(*arguments)
