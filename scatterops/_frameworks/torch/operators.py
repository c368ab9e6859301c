"""The primitives as torch operators, and the two backends that differentiate.

The operators are not public: they trust a graph's arrays, and those of a grouping whose kind is "checked".

`torch.library.custom_op` gives silently zero tangents in forward mode and fails under `torch.func.grad`,
and a plain `autograd.Function` fails under export. So each operator gets its own Autograd kernel.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ..._kernels.values import I64
from ..._primitives.backend import PRIMITIVES, Array, Sort
from ..._primitives.derivatives import rule_for
from ..._primitives.indices import SORT
from ..._primitives.passing import PROPAGATE
from ..._primitives.primitive import Primitive
from ..compiling import LAZY_ENDS, traceable
from ..dlpack import DLPackArray
from ..registry import framework_of
from ..running import PUBLIC_NAMES, check_out
from . import internals
from .autograd import ScatterOps, needs_derivatives, spec_of
from .batching import run_legacy_vmapped, run_vmapped
from .tensors import DTYPES, Tensors, TorchCalculus

_library = torch.library.Library("scatterops", "DEF")
_KERNELS = Tensors()


def _run(primitive: Primitive, *arguments: Any) -> list[Array]:
    count = len(primitive.arrays)
    arrays, options = arguments[:count], arguments[count:]
    if primitive is SORT and (sort := _kept_sort(arrays[0], arrays[1], options[0])).indptr is not None:
        return _copy_of(sort, *arrays)
    if primitive is PROPAGATE and arrays[-6] is None:
        arrays = (*arrays[:-6], *_kept_sort(arrays[-7], arrays[-8], options[0]), *arrays[-3:])
    return _KERNELS.call(primitive, arrays, options)


def _kept_sort(nodes: Array, other: Array, size: int) -> Sort:
    """The sort that a `Graph` keeps, if these are its two ends."""
    end, other_end = (None if array is None else LAZY_ENDS.get(array.data_ptr()) for array in (nodes, other))
    if end is None or other_end is None or not len(nodes) or (len(nodes), size) != (len(end.nodes), end.size):
        return Sort()
    return Sort(*map(as_tensor, end.sorted_with(other_end)))


def _copy_of(sort: Sort, nodes: Array, other: Array) -> list[Array]:
    """As `sort` gives it under tracing, in memory that a compiler may reuse."""
    indptr, order, neighbours = sort
    if order is None:
        order, neighbours = torch.arange(len(nodes), device=nodes.device), other
    return [indptr.to(torch.int64, copy=True), order.to(torch.int64, copy=True), neighbours.clone()]


def _fake(primitive: Primitive, *arguments: Any) -> list[Array]:
    count = len(primitive.arrays)
    specs = primitive.outputs(*map(spec_of, arguments[:count]), *arguments[count:])
    return [arguments[0].new_empty(shape, dtype=DTYPES[format]) for shape, format in specs]


def _differentiate(primitive: Primitive, operator: Any, keys: Any, *arguments: Any) -> list[Array]:
    count, grad_enabled = len(primitive.arrays), torch.is_grad_enabled()
    arrays, options = arguments[:count], arguments[count:]
    rule = rule_for(primitive.name, options)
    if rule is None or not needs_derivatives(arrays):
        return internals.below_autograd(operator, keys, *arguments)

    def run(arrays: Sequence[Array]) -> list[Array]:
        # Outer torch.func levels need both modes back on, or Hessians are silently wrong.
        with torch.set_grad_enabled(grad_enabled), internals.forward_mode(True):
            return internals.below_autograd(operator, keys, *arrays, *options)

    with internals.single_level():
        return list(ScatterOps.apply(rule, options, run, *arrays))


def _register(primitive: Primitive) -> Any:
    name = primitive.name
    arrays = [f"Tensor{'?' if number else ''} {array}" for number, array in enumerate(primitive.arrays)]
    _library.define(
        f"{name}({', '.join([*arrays, *primitive.options])}) -> Tensor[]", tags=[torch.Tag.pt2_compliant_tag]
    )
    operator = getattr(torch.ops.scatterops, name).default
    for device in ("CPU", "CUDA"):
        _library.impl(name, internals.opaque(functools.partial(_run, primitive)), device)
    _library.impl(
        name, internals.opaque(functools.partial(_differentiate, primitive, operator)), "Autograd", with_keyset=True
    )
    torch.library.register_fake(operator, functools.partial(_fake, primitive), lib=_library)
    torch.library.register_vmap(operator, functools.partial(run_vmapped, primitive, operator), lib=_library)
    _library.impl(name, functools.partial(run_legacy_vmapped, primitive, operator), "Batched")
    return operator


OPERATORS = {primitive.name: _register(primitive) for primitive in PRIMITIVES}


def as_tensor(array: Array) -> Array:
    """Another library's array, without a copy where torch can express its layout."""
    array = traceable(array)
    if array is None or isinstance(array, torch.Tensor):
        return array
    owner = framework_of(array)
    buffer = owner.view(array)
    if any(step < 0 or step % DTYPES[buffer.format].itemsize for step in buffer.steps or ()):
        buffer = owner.contiguous(array)
    buffer = buffer.restride(buffer.shape, buffer.steps)
    buffer.writable = True  # torch has no read-only tensors, and this one is never written.
    return torch.from_dlpack(DLPackArray(buffer, owner.stream_of(array) if buffer.ordinal >= 0 else None))


def _check_device(name: str, tensor: Array, first_name: str, first: Array) -> None:
    if tensor is not None and tensor.device != first.device:
        raise ValueError(f"{PUBLIC_NAMES.get(name, name)} is on {tensor.device}, but {first_name} is on {first.device}")


def _check_memory(out: Array, primitive: Primitive, arrays: Sequence[Array]) -> None:
    """A traced tensor has no memory to compare."""
    if torch.compiler.is_compiling() or internals.is_transforming():
        return
    if all(internals.has_own_memory(array) for array in (out, *arrays) if isinstance(array, torch.Tensor)):
        buffers = [None if array is None else framework_of(array).view(array) for array in arrays]
        check_out(_KERNELS.view(out), primitive, buffers)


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
        _check_device("out", out, "src", arrays[0])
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
            return _KERNELS.call(primitive, tensors, options)
        return list(ScatterOps.apply(rule, options, lambda arrays: _KERNELS.call(primitive, arrays, options), *tensors))

    def end_of(self, index: Array, last_only: bool = False) -> Any:
        return _KERNELS.end_of(index, last_only)


class Dispatched(_Differentiating):
    """Everything that compiles, exports or transforms. Sizes may be symbolic, so it asks little of them."""

    is_traced = True

    def run(self, primitive: Primitive, tensors: Sequence[Array], options: Sequence[Any]) -> list[Array]:
        for number, tensor in enumerate(tensors):
            _check_device(primitive.arrays[number], tensor, primitive.arrays[0], tensors[0])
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
