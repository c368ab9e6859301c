"""The backend that runs every primitive by the ATen decomposition: for traces, ONNX and devices without our kernels."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._kernels.formats import FP8_LARGEST, work_format
from ..._primitives import grouped, indices, passing, quantizing
from ..._primitives.backend import Array
from ..._primitives.folding import SORTED
from ..._primitives.primitive import Primitive
from . import aten_keys, decomposition
from .aten_keys import checked_below, positions_along, with_trailing_axes
from .autograd import spec_of
from .backends import Dispatched
from .decomposition import widened
from .tensors import DTYPES, as_tensor

IS_ROCM = torch.version.hip is not None  # Its tensors claim to be on "cuda".
_NATIVE_DEVICES = ("cpu", "meta") if IS_ROCM else ("cpu", "meta", "cuda")


def lacks_kernels(tensor: Tensor) -> bool:
    return tensor.device.type not in _NATIVE_DEVICES


def is_needed(arrays: Sequence[Array]) -> bool:
    """A jit trace or an ONNX file must run where our operators do not exist."""
    return (
        torch.jit.is_tracing()
        or (torch.compiler.is_compiling() and torch.onnx.is_in_onnx_export())
        or any(isinstance(array, Tensor) and lacks_kernels(array) for array in arrays)
    )


def _keys(shape: Sequence[Any], index: Array, indptr: Array, order: Array, kind: str, dim: int, size: Any) -> Tensor:
    if index is None:
        return aten_keys.keys_from_offsets(indptr, list(shape), dim, size)
    return aten_keys.keys_from_index(index, list(shape), dim, size, kind == SORTED)


def _to_work(values: Tensor, format: str) -> Tensor:
    return values.to(DTYPES[work_format(format)])


def _only_winners(values: Tensor, winners: Array, keys: Tensor, dim: int) -> Tensor:
    if winners is None:
        return values
    return values.masked_fill(decomposition.gather(winners, keys, dim) != positions_along(values, dim), 0)


def _reduce_keys(values: Tensor, keys: Tensor, dim: int, size: Any, reduce: str, start: Array) -> Sequence[Tensor]:
    if reduce in ("min", "max"):
        return decomposition.extreme(values, keys, dim, size, reduce == "max", start)
    return [decomposition.reduce(values, keys, dim, size, reduce, start)]


def _reduce(src: Tensor, start: Array, winners: Array, *rest: Any) -> Sequence[Tensor]:
    keys, (dim, size, reduce, format, _) = _keys(src.shape, *rest[:6]), rest[4:]
    return _reduce_keys(_only_winners(_to_work(src, format), winners, keys, dim), keys, dim, size, reduce, start)


def _reduce_gradient(src: Tensor, gradient: Tensor, *rest: Any) -> Sequence[Tensor]:
    keys, (dim, size, reduce) = _keys(src.shape, *rest[:6]), rest[4:]
    result, pull_back, *_ = torch.func.vjp(
        lambda x: decomposition.reduce(x, keys, dim, size, reduce, None), widened(src)
    )
    return pull_back(gradient.to(result.dtype))


def _gather(src: Tensor, winners: Array, *rest: Any) -> Sequence[Tensor]:
    dim, size, length, averaged, _ = rest[4:]
    keys = _keys(aten_keys.resized(list(src.shape), dim, length), *rest[:6])
    if averaged:
        src = widened(src) / decomposition.reduce(keys, keys, dim, size, "count", None).clamp(min=1)
    return [_only_winners(decomposition.gather(src, keys, dim), winners, keys, dim)]


def _softmax(src: Tensor, *rest: Any) -> Sequence[Tensor]:
    dim, size, formula = rest[4:]
    return [decomposition.softmax(src, _keys(src.shape, *rest[:6]), dim, size, formula == "log_softmax")]


def _softmax_gradient(result: Tensor, gradient: Tensor, *rest: Any) -> Sequence[Tensor]:
    keys, (dim, size, formula) = _keys(result.shape, *rest[:6]), rest[4:]
    result, gradient = widened(result), widened(gradient)
    shares, weighted = (result, result * gradient) if formula == "softmax" else (result.exp(), gradient)
    totals = decomposition.gather(decomposition.reduce(weighted, keys, dim, size, "sum", None), keys, dim)
    return [(weighted - shares * totals).masked_fill(keys == size, 0)]


def _quantile(src: Tensor, *rest: Any) -> Sequence[Tensor]:
    dim, size, q, _ = rest[4:]
    return decomposition.quantile(src, _keys(src.shape, *rest[:6]), dim, size, q)


def _rows(values: Tensor, nodes: Tensor, format: str) -> Tensor:
    return widened(_to_work(values, format)).index_select(0, nodes)


def _only_winning_edges(messages: Tensor, winners: Array, nodes: Tensor) -> Tensor:
    return _only_winners(messages, winners, with_trailing_axes(nodes.long(), messages.dim()), 0)


def _propagate(x: Tensor, weight: Array, scale: Array, winners: Array, *rest: Any) -> Sequence[Tensor]:
    (sources, targets), (size, reduce, format, _, winners_at_source) = rest[:2], rest[-5:]
    rows = _rows(x, sources, format)
    factors = None if weight is None else with_trailing_axes(weight.to(rows.dtype), x.dim())
    if scale is not None:
        scale = with_trailing_axes(_rows(scale.expand(x.shape[0]), sources, format), x.dim())
        factors = scale if factors is None else factors * scale
    messages = rows if factors is None else rows * factors
    messages = _only_winning_edges(messages, winners, sources if winners_at_source else targets)
    keys = aten_keys.keys_from_index(targets, list(messages.shape), 0, size, False)
    results = _reduce_keys(_to_work(messages, format), keys, 0, size, reduce, None)
    if factors is None or len(results) == 1:
        return results
    # The winners are multiplied again, or a losing edge from an infinite row would give its weight a NaN gradient.
    arg = results[1]
    return decomposition.gather(rows, arg, 0) * decomposition.gather(factors.expand_as(rows), arg, 0), arg


def _edge_dot(x_source: Tensor, x_target: Tensor, winners: Array, *rest: Any) -> Sequence[Tensor]:
    (sources, targets), (axes, format, winners_at_source) = rest[:2], rest[-3:]
    products = _rows(x_source, sources, format) * _rows(x_target, targets, format)
    products = _only_winning_edges(products, winners, sources if winners_at_source else targets)
    return [products.sum(list(range(axes, products.dim()))) if axes < products.dim() else products]


def _quantize(x: Tensor, format: str, per_row: bool) -> Sequence[Tensor]:
    x, largest, axis = widened(x.detach()), FP8_LARGEST[format], int(per_row)
    magnitudes = x.abs().masked_fill(~x.isfinite(), 0).unsqueeze(-1).flatten(axis)
    peak = decomposition.with_spare_row(magnitudes, axis).amax(axis)
    scale = (
        (peak / largest).clamp(math.ldexp(1, -149), torch.finfo(torch.float32).max).masked_fill(peak == 0, 1).float()
    )
    return (x / with_trailing_axes(scale, x.dim())).clamp(-largest, largest), scale


def _copy_index(index: Tensor, size: Any, format: str) -> Sequence[Tensor]:
    return [checked_below(index, size, "index has").clone()]


def _copy_offsets(indptr: Tensor, format: str) -> Sequence[Tensor]:
    return [aten_keys.checked_ascending(checked_below(indptr, 2**63 - 1, "indptr has"), "indptr", "").clone()]


def _copy_edges(edge_index: Tensor, sources: Any, targets: Any, format: str) -> Sequence[Tensor]:
    return [
        checked_below(edge_index[0], sources, "edge_index has source").clone(),
        checked_below(edge_index[1], targets, "edge_index has target").clone(),
    ]


def _sort(index: Tensor, companion: Array, size: Any, ascending: bool, format: str) -> Sequence[Tensor]:
    keys = index.long()
    counts = decomposition.reduce(keys, keys, 0, size, "count", None)
    order = decomposition.stable_order(keys, 0)
    indptr = torch.cat([counts.new_zeros(1), counts.cumsum(0)])
    return [indptr, order] if companion is None else [indptr, order, companion[order]]


def _differences(indptr: Tensor, size: Any, format: str) -> Sequence[Tensor]:
    return [indptr[1:] - indptr[:-1]]


# Each may give more outputs than the call asks for, and in wider types.
DECOMPOSITIONS: dict[str, Callable[..., Sequence[Tensor]]] = {
    grouped.REDUCE.name: _reduce,
    grouped.REDUCE_GRADIENT.name: _reduce_gradient,
    grouped.GATHER.name: _gather,
    grouped.SOFTMAX.name: _softmax,
    grouped.SOFTMAX_GRADIENT.name: _softmax_gradient,
    grouped.QUANTILE.name: _quantile,
    passing.PROPAGATE.name: _propagate,
    passing.EDGE_DOT.name: _edge_dot,
    quantizing.QUANTIZE.name: _quantize,
    indices.COPY_INDEX.name: _copy_index,
    indices.COPY_OFFSETS.name: _copy_offsets,
    indices.COPY_EDGES.name: _copy_edges,
    indices.SORT.name: _sort,
    indices.DIFFERENCES.name: _differences,
}


class Portable(Dispatched):
    """In a jit trace a size is a 0-D tensor, and stays one so that the trace serves other sizes too."""

    differentiates = False  # torch differentiates the operators that it is made of.

    @property
    def is_traced(self) -> bool:  # type: ignore[override]
        return not aten_keys.can_read_values()

    def apply(self, primitive: Primitive, tensors: Sequence[Array], options: Sequence[Any]) -> list[Array]:
        specs = primitive.outputs(*map(spec_of, tensors), *options)
        results = DECOMPOSITIONS[primitive.name](*tensors, *options)
        return [result.to(DTYPES[format]) for result, (_, format) in zip(results, specs, strict=False)]

    def size_for(self, index: Array) -> Any:
        return aten_keys.largest(as_tensor(index), -1) + 1 if torch.jit.is_tracing() else super().size_for(index)

    def length_for(self, indptr: Array) -> Any:
        if torch.jit.is_tracing():
            return aten_keys.largest(as_tensor(indptr)[..., -1:], 0)
        return super().length_for(indptr)

    def as_size(self, value: Any) -> Any:
        is_traced = torch.jit.is_tracing() and isinstance(value, Tensor) and not value.is_floating_point()
        return value if is_traced else super().as_size(value)

    def is_negative(self, size: Any) -> bool:
        return not isinstance(size, Tensor) and super().is_negative(size)

    def can_keep(self, array: Array) -> bool:
        return not self.is_traced


PORTABLE = Portable()
