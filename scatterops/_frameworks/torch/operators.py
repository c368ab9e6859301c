"""The primitives as torch operators, and the two backends that differentiate.

`torch.library.custom_op` gives silently zero tangents in forward mode and fails under `torch.func.grad`,
and a plain `autograd.Function` fails under export. So each operator gets its own Autograd kernel.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..._kernels.values import I64
from ..._primitives.backend import PRIMITIVES, Array
from ..._primitives.derivatives import rule_for
from ..._primitives.primitive import Primitive
from ..base import check_out, framework_of
from ..dlpack import DLPackArray
from . import internals
from .autograd import ScatterOps, needs_derivatives, spec_of
from .batching import run_batched
from .tensors import DTYPES, Tensors, TorchCalculus

_library = torch.library.Library("scatterops", "DEF")
_KERNELS = Tensors()


def _run(primitive: Primitive, *arguments: Any) -> list[Array]:
    count = len(primitive.arrays)
    return _KERNELS.call(primitive, arguments[:count], arguments[count:])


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
    torch.library.register_vmap(operator, functools.partial(run_batched, primitive, operator), lib=_library)
    return operator


OPERATORS = {primitive.name: _register(primitive) for primitive in PRIMITIVES}


def as_tensor(array: Array) -> Array:
    """Another library's array, without a copy where torch can express its layout."""
    if array is None or isinstance(array, torch.Tensor):
        return array
    if torch.compiler.is_dynamo_compiling() and isinstance(array, np.ndarray):
        return torch.from_numpy(array)
    owner = framework_of(array)
    buffer = owner.view(array)
    if any(step < 0 or step % DTYPES[buffer.format].itemsize for step in buffer.steps or ()):
        buffer = owner.contiguous(array)
    buffer = buffer.restride(buffer.shape, buffer.steps)
    buffer.writable = True  # torch has no read-only tensors, and this one is never written.
    return torch.from_dlpack(DLPackArray(buffer, owner.stream_of(array) if buffer.ordinal >= 0 else None))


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

    def call(
        self, primitive: Primitive, arrays: Sequence[Array], options: Sequence[Any], out: Array = None
    ) -> list[Array]:
        if isinstance(out, torch.Tensor):
            if out.device != arrays[0].device:
                raise ValueError(f"out is on {out.device}, but src is on {arrays[0].device}")
            buffers = [None if array is None else framework_of(array).view(array) for array in arrays]
            check_out(_KERNELS.view(out), primitive, buffers)
        return super().call(primitive, arrays, options, out)

    def end_of(self, index: Array, last_only: bool = False) -> Any:
        return _KERNELS.end_of(index, last_only)


class Dispatched(_Differentiating):
    """Everything that compiles, exports or transforms. Sizes may be symbolic, so it asks as little as it can of them."""

    def run(self, primitive: Primitive, tensors: Sequence[Array], options: Sequence[Any]) -> list[Array]:
        return OPERATORS[primitive.name](*tensors, *options)

    def position_format(self, count: Any) -> str:
        return I64

    def as_size(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and not value.is_floating_point():
            return value.item()
        return value if isinstance(value, (int, torch.SymInt)) else super().as_size(value)

    def is_negative(self, size: Any) -> bool:
        internals.assume(size >= 0)
        return False

    def at_least_zero(self, size: Any) -> Any:
        internals.assume(size >= 0)
        return size

    def end_of(self, index: Array, last_only: bool = False) -> Any:
        index = as_tensor(index)
        if index.is_meta:
            raise ValueError("the output size depends on an index that has no data: pass dim_size, or a Groups")
        entries = (index[..., -1:] if last_only else index).flatten().long()
        return torch.cat([entries, entries.new_full((1,), 0 if last_only else -1)]).max().item()

    def can_keep(self, array: Array) -> bool:
        return torch.compiler.is_dynamo_compiling() or internals.is_plain(array)


EAGER, DISPATCHED = Eager(), Dispatched()
