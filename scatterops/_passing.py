"""Message passing that never makes the edges x features tensor of messages."""

from __future__ import annotations

from typing import Any

import numpy as np

from ._checks import check_agree, reduction_named, size_from
from ._frameworks import Framework, accept
from ._frameworks.compiling import is_compiling
from ._kernels.formats import COMPLEX_PARTS, FLOATS, promote, result_format
from ._primitives.backend import Array
from ._primitives.passing import axes_of_weight
from ._replaying import replayed
from .graph import Graph


def _accept_real(array: Array, name: str) -> tuple[Array, Framework, str]:
    array, framework, format = accept(array, name)
    if format in COMPLEX_PARTS:
        raise TypeError(f"{name} must be real, not {format}")
    if not len(array.shape):
        raise ValueError(f"{name} must have at least one axis")
    return array, framework, format


def _check_weight(weight: Array, edges: Any, x: Array) -> None:
    message, axes = (edges, *x.shape[1:]), axes_of_weight(weight.shape)
    if len(weight.shape) > len(message) or tuple(weight.shape[:axes]) != message[:axes]:
        raise ValueError(
            f"weight of shape {tuple(weight.shape)} must match the leading axes of the messages, {message}"
        )


def _accept_scale(scale: Any, x: Array, format: str) -> Array:
    if format not in FLOATS:
        raise TypeError(f"scale applies to floats, but the messages are {format}")
    scale, _, own_format = accept(scale, "scale")
    if own_format not in FLOATS:
        raise TypeError(f"scale must hold floats, not {own_format}")
    if len(scale.shape) and tuple(scale.shape) != (x.shape[0],):
        raise ValueError(f"scale must be a scalar or have shape {(x.shape[0],)}, not {tuple(scale.shape)}")
    return scale


def propagate(
    x: Any, graph: Any, weight: Any = None, reduce: str = "sum", *, dim_size: Any = None, scale: Any = None
) -> Any:
    """Reduces `x[source] * weight` of every edge into its target, in one kernel.

    `graph` is a `Graph`, or a `(2, E)` index that is checked on each call and gives `dim_size` rows, else `len(x)`.
    `weight` is `(E,)`, `(E, heads)` for `x` of `(N, heads, F)`, or the messages' whole shape. `reduce` is "sum",
    "mean", "min" or "max". `scale`, a scalar or one for each source, multiplies `x`; see `quantize`.

    >>> graph = Graph(np.array([[0, 1, 2], [1, 1, 0]]), 3)
    >>> propagate(np.array([1.0, 2.0, 4.0]), graph, weight=np.array([1.0, 10.0, 100.0]))
    array([400.,  21.,   0.])
    """
    reduce = reduction_named(reduce, with_product=False)
    # Compiled code must not read a graph's sorts, or it would compile again when they are built.
    if scale is None and not is_compiling():
        return _replayed_propagate(x, graph, weight, dim_size, 0, reduce)
    return _propagate(x, graph, weight, dim_size, 0, reduce, scale)


def _propagate(x: Any, graph: Any, weight: Any, dim_size: Any, dim: int, reduce: str, scale: Any = None) -> Any:
    x, framework, format = _accept_real(x, "x")
    format, is_kept = result_format(format), isinstance(graph, Graph)
    if not is_kept:
        graph = Graph._for_one_call(graph, (x.shape[0], x.shape[0] if dim_size is None else dim_size))
    sources, targets = graph.num_nodes
    check_agree("the length of x", x.shape[0], sources, "the graph")
    if weight is not None:
        weight, _, weight_format = _accept_real(weight, "weight")
        _check_weight(weight, graph.num_edges, x)
        format = promote(format, weight_format)
    if isinstance(scale, (int, float, np.number)):
        scale = framework.scalar(float(scale), "float64" if format == "float64" else "float32", x)
    scale = None if scale is None else _accept_scale(scale, x, format)
    backend = framework.backend(x, weight, scale, graph._source.nodes)
    if is_kept and dim_size is not None:
        check_agree("dim_size", size_from(dim_size, backend, "dim_size"), targets, "the graph")
    goes_back = backend.needs_gradient(x) or (scale is not None and backend.needs_gradient(scale))
    edges = graph._edges(by_target=is_kept, by_source=is_kept and goes_back)
    return backend.propagate(x, edges, targets, reduce, format, weight=weight, scale=scale)


def edge_dot(x_source: Any, x_target: Any, graph: Any) -> Any:
    """The dot product of each edge's two rows over their last axis, of shape `(E, *x.shape[1:-1])`.

    `graph` is a `Graph` or a `(2, E)` index.

    >>> x = np.array([[1.0, 2.0], [3.0, 4.0]])
    >>> edge_dot(x, x, np.array([[0, 1], [1, 1]]))
    array([11., 25.])
    """
    return (_edge_dot if is_compiling() else _replayed_edge_dot)(x_source, graph, x_target, None, 0)


def _edge_dot(x_source: Any, graph: Any, x_target: Any, *unused: Any) -> Any:
    x_source, framework, source_format = _accept_real(x_source, "x_source")
    x_target, _, target_format = _accept_real(x_target, "x_target")
    if tuple(x_source.shape[1:]) != tuple(x_target.shape[1:]):
        raise ValueError(
            f"x_source of shape {tuple(x_source.shape)} and x_target of {tuple(x_target.shape)} have unlike rows"
        )
    is_kept = isinstance(graph, Graph)
    if not is_kept:
        graph = Graph._for_one_call(graph, (x_source.shape[0], x_target.shape[0]))
    check_agree("the length of x_source", x_source.shape[0], graph.num_nodes[0], "the graph")
    check_agree("the length of x_target", x_target.shape[0], graph.num_nodes[1], "the graph")
    backend = framework.backend(x_source, x_target, graph._source.nodes)
    edges = graph._edges(by_target=is_kept, by_source=is_kept and backend.needs_gradient(x_source))
    axes = max(len(x_source.shape) - 1, 1)
    return backend.edge_dot(x_source, x_target, edges, axes, promote(source_format, target_format))


_replayed_propagate, _replayed_edge_dot = replayed(_propagate, Graph), replayed(_edge_dot, Graph)
