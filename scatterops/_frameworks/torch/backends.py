"""The two backends that differentiate: one for real tensors, and one through the operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..._kernels.values import I64
from ..._primitives.backend import Array
from ..._primitives.derivatives import rule_for
from ..._primitives.primitive import Primitive
from ..registry import framework_of
from ..running import check_out, public_name
from . import internals
from .autograd import ScatterOps
from .operators import OPERATORS
from .tensors import KERNELS, TorchCalculus, as_tensor


def _check_device(tensor: Array, first: Array, primitive: Primitive, number: int | None) -> None:
    if tensor is not None and tensor.device != first.device:
        name = public_name(primitive, number)
        raise ValueError(f"{name} is on {tensor.device}, but {primitive.arrays[0]} is on {first.device}")


def _check_memory(out: Array, primitive: Primitive, arrays: Sequence[Array]) -> None:
    """A traced tensor has no memory to compare."""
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
        # The backward pass may read what `out` held before.
        tensors = [
            out.clone() if name == "start" and array is not None else as_tensor(array)
            for name, array in zip(primitive.arrays, arrays, strict=True)
        ]
        first, *others = self.run(primitive, tensors, options)
        return [out.copy_(first), *others]


class Eager(_Differentiating):
    """Real tensors that need a gradient. It skips the dispatcher."""

    @internals.opaque
    def run(self, primitive: Primitive, tensors: Sequence[Array], options: Sequence[Any]) -> list[Array]:
        rule = rule_for(primitive.name, options)
        if rule is None:
            return KERNELS.call(primitive, tensors, options)
        return list(ScatterOps.apply(rule, options, lambda arrays: KERNELS.call(primitive, arrays, options), *tensors))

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
