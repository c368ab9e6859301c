"""The two backends that differentiate: one for real tensors, and one through the operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..._kernels.values import I64
from ..._primitives.backend import Array
from ..._primitives.derivatives.grouped import ReduceRule
from ..._primitives.primitive import Primitive
from ..registry import framework_of
from ..running import check_out, public_name
from . import internals
from .autograd import Adopt, differentiate
from .operators import OPERATORS
from .tensors import KERNELS, TorchCalculus, as_tensor


def _check_device(tensor: Array, first: Array, primitive: Primitive, number: int | None) -> None:
    if tensor is not None and tensor.device != first.device:
        name = public_name(primitive, number)
        raise ValueError(f"{name} is on {tensor.device}, but {primitive.arrays[0]} is on {first.device}")


def _check_memory(out: Array, primitive: Primitive, arrays: Sequence[Array]) -> None:
    """Comes before the copies of `as_tensor` and `clone`, which hide an overlap. A traced tensor has no memory."""
    if torch.compiler.is_compiling() or internals.is_transforming():
        return
    if all(internals.has_own_memory(array) for array in (out, *arrays) if isinstance(array, torch.Tensor)):
        buffers = [None if array is None else framework_of(array).view(array) for array in arrays]
        check_out(KERNELS.view(out), primitive, buffers)


class _Differentiating(TorchCalculus):
    differentiates = True

    def run(self, primitive: Primitive, tensors: Sequence[Array], options: Sequence[Any]) -> list[Array]:
        raise NotImplementedError

    def call(
        self, primitive: Primitive, arrays: Sequence[Array], options: Sequence[Any], out: Array = None
    ) -> list[Array]:
        if out is None:
            return self.run(primitive, [as_tensor(array) for array in arrays], options)
        if not isinstance(out, torch.Tensor):
            raise TypeError("out must be a torch tensor when src is traced or requires a gradient")
        _check_device(out, arrays[0], primitive, None)
        _check_memory(out, primitive, arrays)
        return self.run_into(out, primitive, arrays, options)

    def run_into(
        self, out: Array, primitive: Primitive, arrays: Sequence[Array], options: Sequence[Any]
    ) -> list[Array]:
        # The backward pass may read what `out` held before.
        tensors = [
            out.clone() if name == "start" and array is not None else as_tensor(array)
            for name, array in zip(primitive.arrays, arrays, strict=True)
        ]
        first, *others = self.run(primitive, tensors, options)
        return [out.copy_(first), *others]


def _can_write_first(out: Array, tensors: Sequence[Array]) -> bool:
    """Whether `out` may be written before torch has recorded that."""
    may_be_refused = internals.is_view(out) or (out.is_leaf and out.requires_grad) or internals.is_lazy_zero(out)
    cannot_be_saved = torch.is_inference_mode_enabled() or any(t.is_inference() for t in tensors if t is not None)
    # A hook may stop the call in between, as that of a checkpoint does.
    return not (may_be_refused or cannot_be_saved or internals.may_hook_saved_tensors())


class Eager(_Differentiating):
    """Real tensors that need a gradient. It skips the dispatcher."""

    @internals.opaque
    def run(self, primitive: Primitive, tensors: Sequence[Array], options: Sequence[Any]) -> list[Array]:
        return differentiate(primitive, tensors, options, lambda arrays: KERNELS.call(primitive, arrays, options))

    @internals.opaque
    def run_into(
        self, out: Array, primitive: Primitive, arrays: Sequence[Array], options: Sequence[Any], plan: Any = None
    ) -> list[Array]:
        def compute(arrays: Sequence[Array]) -> list[Array]:
            # `data` counts its own writes, so a refused call spoils nothing that saved `out`.
            return plan(arrays, out.data) if plan else KERNELS.call(primitive, arrays, options, out.data)

        if out.is_inference() and not torch.is_inference_mode_enabled():  # torch says so only after it has written.
            raise RuntimeError("out is an inference tensor, which cannot take part in autograd: pass a clone")
        tensors = [as_tensor(array) for array in arrays]
        joins = dict(zip(primitive.arrays, tensors, strict=True)).get("start") is not None
        if (joins and not ReduceRule.is_linear(options)) or not _can_write_first(out, tensors):
            return super().run_into(out, primitive, tensors, options)
        first, *others = differentiate(primitive, tensors, options, compute)
        # Copying memory onto itself moves nothing. `Adopt` would clear a gradient that `out` has kept.
        adopts = joins and out.requires_grad and not out.retains_grad
        return [Adopt.apply(out, first) if adopts else out.copy_(first), *others]

    def end_of(self, index: Array, last_only: bool = False) -> Any:
        return KERNELS.end_of(index, last_only)


class Dispatched(_Differentiating):
    """Everything that compiles, exports or transforms. Sizes may be symbolic, so it asks little of them."""

    is_traced = True

    def run(self, primitive: Primitive, tensors: Sequence[Array], options: Sequence[Any]) -> list[Array]:
        for number, tensor in enumerate(tensors):
            _check_device(tensor, tensors[0], primitive, number)
        return self.apply(primitive, tensors, options)

    def apply(self, primitive: Primitive, tensors: Sequence[Array], options: Sequence[Any]) -> list[Array]:
        return OPERATORS[primitive.name](*tensors, *options)

    def position_format(self, count: Any) -> str:
        return I64

    def as_size(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and not value.is_floating_point():
            return value.item()
        return value if isinstance(value, (int, torch.SymInt)) else super().as_size(value)

    def is_negative(self, size: Any) -> bool:
        if isinstance(size, int) and not torch.compiler.is_dynamo_compiling():
            return size < 0
        internals.assume(size >= 0)
        return False

    def size_for(self, index: Array) -> Any:
        return _read_size(as_tensor(index), 1, "index", "dim_size")

    def length_for(self, indptr: Array) -> Any:
        return _read_size(as_tensor(indptr)[..., -1:], 0, "indptr", "out")


def _read_size(entries: Array, margin: int, name: str, remedy: str) -> Any:
    """The largest entry plus `margin`, or 0. The sum is taken first: Inductor needs a size to be a bare symbol."""
    if not torch.compiler.is_dynamo_compiling() and internals.is_batched(entries):
        raise ValueError(f"the output size depends on an {name} that vmap maps over: pass {remedy}")
    no_data = f"the output size depends on an {name} that has no data: pass {remedy}"
    if entries.is_meta:
        raise ValueError(no_data)
    sizes = entries.flatten().long() + margin
    largest = torch.cat([sizes, sizes.new_zeros(1)]).max()
    try:
        size = largest.item()  # The output size depends on the index. If tracing stops here, pass dim_size or out.
    except internals.NoData:
        raise ValueError(no_data) from None
    internals.assume(size >= 0)
    return size


EAGER, DISPATCHED = Eager(), Dispatched()
