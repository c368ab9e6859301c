"""Primitives over a graph's checked edges. Neither holds edges x features, except in place of a larger copy."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from .._kernels.buffers import Buffer
from .._kernels.device import Device
from .._kernels.edgewise import Mapping
from .._kernels.formats import position_format, promote, work_kind
from .._kernels.messages import Message
from .._kernels.reductions import Reduction, Segments, Sources
from .._kernels.tables import EDGE, FEATURE, GROUP, HEAD, ROW, SOURCE, Table
from .._kernels.target import Extent
from .._kernels.values import F32, F64
from .folding import CHECKED
from .grouped import GATHER, Outputs, is_read_by_columns, reducer_for
from .indices import SORT
from .primitive import Primitive, Spec

# The edges in the caller's order, then by target, then by source. A sort that is None is done on the spot.
EDGE_ARRAYS = ("sources", "targets", "indptr", "order", "neighbours", "back_indptr", "back_order", "back_neighbours")
LONG_DOT = 1 << 15  # A longer float32 sum, taken in one run, would lose digits.


def axes_of_weight(shape: tuple[Any, ...]) -> int:
    """How many of the message's leading axes a weight has, without its trailing axes of size 1."""
    axes = len(shape)
    while axes > 1 and shape[axes - 1] == 1:
        axes -= 1
    return axes


def _split_row(shape: tuple[int, ...], axes: int) -> tuple[int, int, str]:
    """The heads and width of a row, and what has a number of its own in an array of its first `axes` axes."""
    heads, width = math.prod(shape[1:axes]), math.prod(shape[axes:])
    return (1, heads, FEATURE) if width == 1 else (heads, width, HEAD)


def _work(format: str, *operands: Buffer | None) -> str:
    for operand in operands:
        format = format if operand is None else promote(format, operand.format)
    return work_kind(format)


def _winners(device: Device, winners: Buffer | None, at_source: bool) -> Table | None:
    return None if winners is None else device.table(winners, role=SOURCE if at_source else GROUP)


def _rows(device: Device, x: Buffer, ends: Buffer, role: str) -> Table:
    """The features of one end of the edges. Where gathering them copies far less, they have a row for each edge."""
    (edges,) = ends.shape
    if not is_read_by_columns(x, edges):
        return device.table(x, role=role)
    rows = device.empty((edges, *x.shape[1:]), x.format)
    GATHER.run(device, [rows], x, None, ends, None, None, CHECKED, 0, x.shape[0], edges, False, x.format)
    return device.table(rows)


def _propagate_outputs(x: Spec, *rest: Any) -> Outputs:
    size, _, format, arg_format, _ = rest[-5:]
    return [((size, *x.shape[1:]), name) for name in (format, arg_format) if name]


def _sorted(device: Device, sources: Buffer, targets: Buffer, size: int, ascending: bool) -> list[Buffer]:
    options = size, ascending, position_format(targets.shape[0])
    sort = [device.empty(*output) for output in SORT.outputs(targets, sources, *options)]
    SORT.run(device, sort, targets, sources, *options)
    return sort


def _segments(device: Device, sources: Buffer, indptr: Buffer, order: Any = None, neighbours: Any = None) -> Segments:
    return Segments(device.table(indptr), order and device.table(order), device.table(neighbours or sources))


def _propagate(
    device: Device, outs: list[Buffer], x: Buffer, weight: Buffer | None, scale: Buffer | None, winners: Any, *rest: Any
) -> None:
    if outs[0].size and (work := _finish_or_sort(device, outs, x, weight, scale, winners, *rest)):
        _reduce_sorted(device, *work, x.shape[0])


def _finish_or_sort(
    device: Device, outs: list[Buffer], x: Buffer, weight: Buffer | None, scale: Buffer | None, winners: Any, *rest: Any
) -> tuple[Reduction, Segments, Extent] | None:
    """Propagates without a sort where that is faster. Otherwise it gives the reduction, with its edges sorted."""
    sources, targets = rest[:2]
    size, reduce, format, arg_format, winners_at_source = rest[-5:]
    heads, width, per = _split_row(x.shape, 1 if weight is None else axes_of_weight(weight.shape))
    operands = [_rows(device, x, sources, SOURCE)]
    if weight is not None:
        operands.append(device.table(weight, per=ROW if math.prod(weight.shape[1:]) == 1 else per))
    if scale is not None:
        operands.append(device.table(scale if scale.shape else scale.restride((2,), (0,)), role=SOURCE, per=ROW))
    message = Message("product", _work(format, x, weight), operands, _winners(device, winners, winners_at_source))
    extent = Extent(1, sources.shape[0], size, heads, width)
    reducer = reducer_for(reduce, format, bool(arg_format))
    reduction = Reduction(message, reducer, [device.table(out) for out in outs], False, position_format(extent.edges))
    sort: Sequence[Any] = rest[2:5]
    if sort[0] is None:
        keys, ends = device.table(targets), Sources(device.table(sources), x.shape[0])
        ascending = device.finds_ascending(keys, extent._replace(heads=1, width=heads * width), reducer)
        if not ascending and device.reduce_sources_unsorted(reduction, keys, ends, extent):
            return None
        sort = _sorted(device, sources, targets, size, ascending)
    segments = _segments(device, sources, *sort)
    if not (arg_format or winners or any(table.role == EDGE for table in operands)):
        segments = segments._replace(order=None)  # Nothing asks which edge this is.
    return reduction, segments, extent


def _reduce_sorted(device: Device, reduction: Reduction, segments: Segments, extent: Extent, nodes: int) -> None:
    if reduction.message.operands[0].role == EDGE:
        device.reduce(reduction, segments, extent, check=False)
    else:
        device.reduce_sources(reduction, segments, extent, nodes)


def _edge_dot_outputs(x_source: Spec, x_target: Spec, winners: Any, sources: Spec, *rest: Any) -> Outputs:
    axes, format, _ = rest[-3:]
    return [((sources.shape[0], *x_source.shape[1:axes]), format)]


def _work_of_dots(format: str, x_source: Buffer, x_target: Buffer, width: int) -> str:
    work = _work(format, x_source, x_target)
    return F64 if work == F32 and width > LONG_DOT else work


def _edge_dot(
    device: Device, outs: list[Buffer], x_source: Buffer, x_target: Buffer, winners: Buffer | None, *rest: Any
) -> None:
    """Keeps the first `axes` axes of the product, and sums over the others."""
    sources, targets = rest[:2]
    axes, format, winners_at_source = rest[-3:]
    if not outs[0].size:
        return
    heads, width, per = _split_row(x_source.shape, axes)
    operands = [_rows(device, x_source, sources, SOURCE), _rows(device, x_target, targets, GROUP)]
    work = _work_of_dots(format, x_source, x_target, width)
    message = Message("product", work, operands, _winners(device, winners, winners_at_source))
    extent = Extent(1, sources.shape[0], x_target.shape[0], heads, width)
    mapping = Mapping(message, device.table(outs[0], per=per), device.table(targets), device.table(sources))
    if any(table.role == EDGE for table in operands):
        device.map_edges(mapping, extent)
    else:
        by_target = rest[2] and _segments(device, sources, *rest[2:5])
        device.map_graph(mapping, extent, by_target, x_source.shape[0])


def _gradients_outputs(gradient: Spec, weight: Spec, x: Spec, *rest: Any) -> Outputs:
    return [(x.shape, rest[-2]), (weight.shape, rest[-1])]


def _gradients(device: Device, outs: list[Buffer], gradient: Buffer, weight: Buffer, x: Buffer, *rest: Any) -> None:
    """Of a weighted sum: a `propagate` against the edges for `x`, and an `edge_dot` for the weights."""
    (sources, targets), (x_format, weight_format) = rest[:2], rest[-2:]
    back = targets, sources, *rest[5:8], x.shape[0], "sum", x_format, "", False
    axes, nodes = axes_of_weight(weight.shape), gradient.shape[0]
    if outs[0].size and (work := _finish_or_sort(device, outs[:1], gradient, weight, None, None, *back)):
        (_, width, per), rows = _split_row(x.shape, axes), work[0].message.operands[0]
        are_whole_rows = rows.role == SOURCE and not is_read_by_columns(x, sources.shape[0])
        if per == HEAD and are_whole_rows and device.takes_dots(*work, nodes):
            operands = [device.table(x, role=GROUP), rows]
            dots = Message("product", _work_of_dots(weight_format, x, gradient, width), operands)
            device.reduce_with_dots(*work, nodes, dots, device.table(outs[1], per=HEAD))
            return
        _reduce_sorted(device, *work, nodes)
    _edge_dot(device, outs[1:], x, gradient, None, *rest[:8], axes, weight_format, False)


# It has no derivative and no operator, so it needs a backend that `runs_at_once`.
PROPAGATE_GRADIENTS = Primitive(
    "propagate_gradients",
    ("gradient", "weight", "x", *EDGE_ARRAYS),
    ("str x_format", "str weight_format"),
    _gradients_outputs,
    _gradients,
)
PROPAGATE = Primitive(
    "propagate",
    ("x", "weight", "scale", "winners", *EDGE_ARRAYS),
    ("SymInt size", "str reduce", "str format", "str arg_format", "bool winners_at_source"),
    _propagate_outputs,
    _propagate,
)
EDGE_DOT = Primitive(
    "edge_dot",
    ("x_source", "x_target", "winners", *EDGE_ARRAYS),
    ("int axes", "str format", "bool winners_at_source"),
    _edge_dot_outputs,
    _edge_dot,
)
