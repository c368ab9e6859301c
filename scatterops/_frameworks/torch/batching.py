"""How the primitives run under `torch.vmap`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._primitives.backend import Array
from ..._primitives.grouped import GROUPING_ARRAYS
from ..._primitives.passing import EDGE_ARRAYS, EDGE_DOT, axes_of_weight
from ..._primitives.primitive import Primitive, Spec
from . import internals
from .tensors import DTYPES, FORMATS

Operator = Callable[..., list[Array]]


def run_vmapped(primitive: Primitive, operator: Operator, info: Any, dims: Sequence[Any], *arguments: Any) -> Any:
    outputs, axis = _run_batched(primitive, operator, info.batch_size, dims, arguments)
    return outputs, [axis] * len(outputs)


def run_legacy_vmapped(primitive: Primitive, operator: Operator, *arguments: Any) -> list[Array]:
    """`is_grads_batched` and `vectorize=True` use an older vmap."""
    level, batches = internals.unwrap_legacy_batch(arguments[: len(primitive.arrays)])
    size = next(batch.shape[0] for batch in batches if batch is not None)
    arrays = [array if batch is None else batch for array, batch in zip(arguments, batches, strict=False)]
    dims = [None if batch is None else 0 for batch in batches]
    outputs, axis = _run_batched(primitive, operator, size, dims, [*arrays, *arguments[len(arrays) :]])
    return [internals.wrap_legacy_batch(output, axis, level) for output in outputs]


def _run_batched(
    primitive: Primitive, operator: Operator, size: int, dims: Sequence[Any], arguments: Sequence[Any]
) -> tuple[list[Array], int]:
    """The outputs, and their axis of the batch."""
    count = len(primitive.arrays)
    arrays, options = arguments[:count], list(arguments[count:])
    batched = {name for name, dim in zip(primitive.arrays, dims, strict=False) if dim is not None}
    if primitive.arrays[-3:] == GROUPING_ARRAYS and not batched & {"indptr", "order"}:
        return _with_leading_axis(operator, arrays, dims, options, size), 0
    if primitive.arrays[-8:] == EDGE_ARRAYS and not batched & {*EDGE_ARRAYS, "scale"}:
        return _with_second_axis(primitive, operator, arrays, dims, options, size), 1
    batches = [_batch_at(array, dim, 0, size) for array, dim in zip(arrays, dims, strict=False)]
    if size == 0:
        specs = [None if batch is None else Spec(batch.shape[1:], FORMATS[batch.dtype]) for batch in batches]
        outputs = primitive.outputs(*specs, *options)
        return [batches[0].new_empty((0, *shape), dtype=DTYPES[format]) for shape, format in outputs], 0
    samples = [operator(*(None if batch is None else batch[n] for batch in batches), *options) for n in range(size)]
    return [torch.stack(parts) for parts in zip(*samples, strict=True)], 0


def _batch_at(array: Array, dim: int | None, axis: int, size: int) -> Array:
    if array is None or dim is not None:
        return None if array is None else array.movedim(dim, axis)
    return array.unsqueeze(axis).expand(*array.shape[:axis], size, *array.shape[axis:])


def _with_leading_axis(
    operator: Operator, arrays: Sequence[Array], dims: Sequence[Any], options: list[Any], size: int
) -> Any:
    values = [_batch_at(array, dim, 0, size) for array, dim in zip(arrays[:-3], dims, strict=False)]
    index, indptr, order = arrays[-3:]
    axis, index_dim = options[1], dims[len(arrays) - 3]
    if index_dim is not None:
        index = index.movedim(index_dim, 0)
        index = index[(slice(None), *[None] * axis)] if index.ndim == 2 else index
    elif index is not None and index.ndim > 1:
        index = index[None]
    indptr = indptr[None] if indptr is not None and indptr.ndim > 1 else indptr
    return operator(*values, index, indptr, order, options[0], axis + 1, *options[2:])


def _with_second_axis(
    primitive: Primitive,
    operator: Operator,
    arrays: Sequence[Array],
    dims: Sequence[Any],
    options: list[Any],
    size: int,
) -> Any:
    """The batch becomes the first axis of the features, or of the heads."""
    values = []
    for name, array, dim in zip(primitive.arrays[:-8], arrays, dims, strict=False):
        is_shared = name == "scale" or (
            name == "weight" and dim is None and array is not None and axes_of_weight(array.shape) == 1
        )
        values.append(array if is_shared else _batch_at(array, dim, 1, size))
    if primitive is EDGE_DOT:
        options[0] += 1
    return operator(*values, *arrays[-8:], *options)
