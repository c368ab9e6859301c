"""The private names of torch that its backends need."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch._subclasses.fake_tensor import DataDependentOutputException
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import _disable_current_modes


class _Function(_SingleLevelFunction):
    _compiled_autograd_key = staticmethod(torch.autograd.Function._compiled_autograd_key)


SingleLevelFunction: Any = _Function
single_level = enable_single_level_autograd_function
forward_mode = forward_ad._set_fwd_grad_enabled
NoData = DataDependentOutputException
is_profiling = torch._C._autograd._profiler_enabled
assume = torch._check
wrap_legacy_batch = torch._add_batch_dim
# Inductor's allocator, which skips the dispatcher.
empty_on_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
# The matching getter is no option: in some releases each call takes a reference from its result.
_swap_frame_callback = torch._C._dynamo.eval_frame.set_eval_frame
_LEGACY_LEVELS = 64
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def is_transforming() -> bool:
    """Whether something is watching torch's operators, so that ours must go through the dispatcher too."""
    return (
        torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack() > 0
        or forward_ad._current_level >= 0
        or torch._C._is_tracing()
    )


def is_exporting() -> bool:
    """In torch 2.11 Dynamo takes the public function to be true under `torch.compile` too."""
    return torch.compiler._is_exporting_flag


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its values are in its own memory, on a device with our kernels."""
    return type(tensor) in _PLAIN_TYPES and (tensor.is_cpu or tensor.is_cuda) and torch._C._has_storage(tensor)


def holds_its_values_on(tensor: torch.Tensor, ordinal: int) -> bool:
    """Like `is_plain`, with nothing left to apply to them."""
    if not (type(tensor) in _PLAIN_TYPES and torch._C._has_storage(tensor)):
        return False
    if not (tensor.is_cpu if ordinal < 0 else tensor.is_cuda and tensor.get_device() == ordinal):
        return False
    return not (tensor.is_nested or tensor.is_neg() or tensor.is_conj())


def current_stream(ordinal: int) -> int:
    """The public way makes a `Stream`, which takes as long as a launch."""
    return torch._C._cuda_getCurrentRawStream(ordinal)


def has_own_memory(tensor: torch.Tensor) -> bool:
    """Like `is_plain`, and also true of a subclass that leaves the operators alone."""
    is_dispatched = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if is_dispatched or not (tensor.is_cpu or tensor.is_cuda) or torch._is_functional_tensor(tensor):
        return False
    return torch._C._has_storage(tensor)


def is_batched(tensor: torch.Tensor) -> bool:
    """Whether some level of `vmap` maps over it."""
    functorch = torch._C._functorch
    while functorch.is_functorch_wrapped_tensor(tensor):
        if functorch.is_batchedtensor(tensor):
            return True
        tensor = functorch.get_unwrapped(tensor)
    return False


def unwrap_legacy_batch(arrays: Sequence[Any]) -> tuple[int, list[Any]]:
    """The innermost level of the older vmap in these arrays, and each with that batch as its axis 0, or else None."""

    def unwrap(array: Any, level: int) -> Any:
        if array is None or not torch._C._functorch.is_legacy_batchedtensor(array):
            return None
        # torch tells no tensor's level, but expands one that lacks a level to whatever size it is given.
        first, second = (torch._remove_batch_dim(array, level, size, 0) for size in (1, 2))
        return first if first.shape[0] == second.shape[0] else None

    levels = ((level, [unwrap(array, level) for array in arrays]) for level in reversed(range(_LEGACY_LEVELS)))
    return next((level, found) for level, found in levels if any(array is not None for array in found))


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def may_hook_saved_tensors() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def has_tensors(storage: torch.UntypedStorage) -> bool:
    return torch._C._storage_Use_Count(storage._cdata) > 1


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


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
    with contextlib.ExitStack() as stack:
        if torch._C._is_tracing():  # Inside an operator torch refuses any change of the jit trace.
            stack.callback(torch._C._set_tracing_state, torch._C._get_tracing_state())  # type: ignore[attr-defined]
            torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
        with torch._C._DisableFuncTorch(), _disable_current_modes(), torch.inference_mode(False):
            yield


def is_dynamo_watching() -> bool:
    """Whether it would trace the next Python call, as it does after a graph break."""
    if (callback := _swap_frame_callback(None)) is not None:
        _swap_frame_callback(callback)
    return callback is not None


def opaque(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps Dynamo out: after a graph break it would trace on into the kernels' launchers."""
    hidden = torch._disable_dynamo(function)  # Imports Dynamo, a second's work, when first called.

    def call(*arguments: Any) -> Any:
        if not is_dynamo_compiling():
            if (callback := _swap_frame_callback(None)) is None:
                return function(*arguments)
            _swap_frame_callback(callback)
        return hidden(*arguments)

    return call
