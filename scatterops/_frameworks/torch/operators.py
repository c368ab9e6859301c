"""The primitives as torch operators.

The operators are not public: they trust a graph's arrays, and those of a grouping whose kind is "checked".

`torch.library.custom_op` gives silently zero tangents in forward mode and fails under `torch.func.grad`,
and a plain `autograd.Function` fails under export. So each operator gets its own Autograd kernel.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ..._primitives.backend import PRIMITIVES, Array, Sort
from ..._primitives.derivatives import rule_for
from ..._primitives.indices import SORT
from ..._primitives.passing import EDGE_DOT, PROPAGATE
from ..._primitives.primitive import Primitive
from ..compiling import LAZY_ENDS
from . import internals
from .autograd import ScatterOps, needs_derivatives, spec_of
from .batching import run_legacy_vmapped, run_vmapped
from .tensors import DTYPES, KERNELS, as_tensor

_library = torch.library.Library("scatterops", "DEF")


def _run(primitive: Primitive, *arguments: Any) -> list[Array]:
    count = len(primitive.arrays)
    arrays, options = arguments[:count], arguments[count:]
    if primitive is SORT and (sort := _kept_sort(arrays[0], arrays[1], options[0])).indptr is not None:
        return _copy_of(sort, *arrays)
    if (primitive is PROPAGATE or primitive is EDGE_DOT) and arrays[-6] is None:
        targets = options[0] if primitive is PROPAGATE else len(arrays[1])
        arrays = (*arrays[:-6], *_kept_sort(arrays[-7], arrays[-8], targets), *arrays[-3:])
    return KERNELS.call(primitive, arrays, options)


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
