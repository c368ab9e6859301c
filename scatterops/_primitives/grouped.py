"""Primitives over a grouping: `index`, `indptr` and `order`, with a `kind`, an axis `dim` and `size` groups."""

from __future__ import annotations

import math
import struct
from typing import Any

from .._kernels import selection
from .._kernels.buffers import Buffer
from .._kernels.device import Device
from .._kernels.formats import FLOATS, position_format, promote, result_format, work_kind
from .._kernels.messages import Message
from .._kernels.tables import GROUP
from .folding import Folding
from .patching import join_if_sparse
from .primitive import Primitive, Spec, resized
from .summarising import summaries, summarise

GROUPING_ARRAYS = ("index", "indptr", "order")
GROUPING_OPTIONS = ("str kind", "int dim", "SymInt size")
FEW_ROWS = 8  # groups for each edge
Outputs = list[tuple[tuple[Any, ...], str]]
# The reducer, its number of outputs and the formula of a gradient, other than that of a variance or its root.
_SLOPES = {"mul": ("mul_slope", 2, "mul_gradient"), "logsumexp": ("softmax", 2, "logsumexp_gradient")}


def reducer_for(reduce: str, format: str, with_arg: bool) -> str:
    if reduce == "mean" and format not in FLOATS:
        return "integer_mean"
    return f"arg{reduce}" if with_arg else reduce


def _reduce_outputs(src: Spec, *rest: Any) -> Outputs:
    dim, size, _, format, arg_format = rest[-5:]
    shape = resized(src.shape, dim, size)
    return [(shape, format), (shape, arg_format)] if arg_format else [(shape, format)]


def _reduce(
    device: Device, outs: list[Buffer], src: Buffer, start: Buffer | None, winners: Buffer | None, *rest: Any
) -> None:
    """`start` joins the reduction, and may be the output itself. `winners` picks one edge for each output."""
    src, out = src.as_real(), outs[0].as_real()
    reducer = reducer_for(rest[6], out.format, len(outs) > 1)
    folding = Folding(device, src.shape, *rest[:6], reducer=reducer, joins=start is not None)
    if folding.is_idle(folding.extent.groups):
        return
    message = Message("product", work_kind(out.format), [folding.operand(src)], folding.winners(winners))
    joins_in_place = out.steps is not None and start is not None and start.address == out.address and len(outs) == 1
    if joins_in_place and join_if_sparse(folding, message, reducer, out):
        return
    result = folding.writable(out)
    if start is not None and start.address != result.address:
        device.copy(start.as_real(), result)
    tables = [folding.table(result), *map(folding.positions, outs[1:])]
    summarise(folding, message, reducer, tables, joins=start is not None)
    if len(outs) > 1:
        folding.deliver_positions(tables[1], outs[1])
    if result is not out:
        device.copy(result, out)


def _gather_outputs(src: Spec, *rest: Any) -> Outputs:
    dim, _, length, _, format = rest[-5:]
    return [(resized(src.shape, dim, length), format)]


def is_read_by_columns(src: Buffer, rows: int) -> bool:
    """A matrix whose features lie apart is not worth copying for a few of its rows. Each column is then a batch."""
    return src.steps is not None and len(src.shape) == 2 and src.fold() is None and src.shape[0] >= FEW_ROWS * rows


def _gather(device: Device, outs: list[Buffer], src: Buffer, winners: Buffer | None, *rest: Any) -> None:
    """The transpose of a sum, or with `averaged` of a mean."""
    src, out = src.as_real(), outs[0].as_real()
    index, indptr, order, kind, dim, size, _, averaged = rest[:8]
    takes_whole_rows = winners is None and dim == 0 and index is not None and len(index.shape) == 1
    if takes_whole_rows and is_read_by_columns(src, out.shape[0]):
        src, out, dim = src.transposed(), out.transposed(), 1
    grouping, reducer = (index, indptr, order, kind, dim, size), "mean" if averaged else "sum"
    folding = Folding(device, out.shape, *grouping, reducer=reducer, groups_edges=averaged)
    if folding.is_idle(folding.extent.edges):
        return
    result = folding.writable(out)
    source, table, chosen = folding.operand(src, GROUP), folding.table(result), folding.winners(winners)
    if averaged:
        message = Message("quotient", work_kind(promote(src.format, out.format)), [source, folding.counts()], chosen)
        if chosen is None and device.divides_by_group(folding.extent, out.format):
            folding.copy_to_edges(folding.per_group(message, out.format), table, None)
        else:
            folding.map_edges(message, table)
    elif src.format == out.format:
        folding.copy_to_edges(source, table, chosen)
    else:
        folding.map_edges(Message("product", work_kind(src.format), [source], chosen), table)
    if result is not out:
        device.copy(result, out)


def _like_first(src: Spec, *_: Any) -> Outputs:
    return [(src.shape, result_format(src.format))]


def _softmax(device: Device, outs: list[Buffer], src: Buffer, *rest: Any) -> None:
    folding, formula = Folding(device, src.shape, *rest[:6]), rest[6]
    if folding.is_idle(folding.extent.edges):
        return
    work, source = work_kind(src.format), folding.operand(src)
    normalisers = summaries(folding, Message("product", work, [source]), formula, count=2)
    absent = 0.0 if formula == "softmax" else -math.inf
    folding.map_edges(Message(formula, work, [source, *normalisers]), folding.table(outs[0]), absent)


def _softmax_gradient(device: Device, outs: list[Buffer], result: Buffer, gradient: Buffer, *rest: Any) -> None:
    folding, formula = Folding(device, result.shape, *rest[:6]), rest[6]
    if folding.is_idle(folding.extent.edges):
        return
    work, operands = work_kind(result.format), [folding.operand(result), folding.operand(gradient)]
    totals = summaries(folding, Message("product", work, operands if formula == "softmax" else operands[1:]), "sum")
    folding.map_edges(Message(f"{formula}_gradient", work, operands + totals), folding.table(outs[0]))


def _reduce_gradient(device: Device, outs: list[Buffer], src: Buffer, gradient: Buffer, *rest: Any) -> None:
    """Of a reduction that is not linear, in two passes: what the slope needs of each group, and then each edge."""
    folding, reduce = Folding(device, src.shape, *rest[:6]), rest[6]
    if folding.is_idle(folding.extent.edges):
        return
    reducer, fields, formula = _SLOPES.get(reduce, (f"{reduce}_slope", 3, "spread_gradient"))
    work, source = work_kind(src.format), folding.operand(src)
    slopes = summaries(folding, Message("product", work, [source]), reducer, fields)
    operands = [source, folding.operand(gradient, GROUP), *slopes]
    folding.map_edges(Message(formula, work, operands), folding.table(outs[0]))


def _quantile_outputs(src: Spec, *rest: Any) -> Outputs:
    dim, size, _, arg_format = rest[-4:]
    formats = [result_format(src.format), *([arg_format, arg_format, work_kind(src.format)] if arg_format else [])]
    return [(resized(src.shape, dim, size), format) for format in formats]


def _quantile(device: Device, outs: list[Buffer], src: Buffer, *rest: Any) -> None:
    """With an `arg_format` it also gives the positions of the two neighbours, and the upper one's weight."""
    folding, q = Folding(device, src.shape, *rest[:6]), rest[6]
    extent = folding.extent
    if folding.is_idle(extent.groups):
        return
    neighbours = [folding.positions(out) for out in outs[1:3]]
    tables = [folding.table(outs[0]), *neighbours, *map(folding.table, outs[3:])]
    (q_bits,) = struct.unpack("q", struct.pack("d", q))
    job = selection.Quantile(
        folding.operand(src), folding.checked_segments(), tables, q_bits, position_format(extent.edges)
    )
    lanes = device.selection.most_lanes
    tile = device.tile(extent, [job.source, *tables], work_kind(src.format), 32, lanes)._replace(vectors=0)
    arguments = job, extent, tile
    device.launch_rows(selection.select_in_short_groups, extent.groups, extent, tile, *arguments, device.selection)
    if extent.edges > selection.LONG_GROUP:
        samples = -(-extent.edges // selection.LONG_GROUP)
        items = extent.batches * samples * tile.vectors_in(extent.width)
        device.launch_teams(selection.select_in_long_groups, items, *arguments, samples)
    for table, out in zip(neighbours, outs[1:3], strict=True):
        folding.deliver_positions(table, out)


def _grouped(name: str, arrays: tuple[str, ...], options: tuple[str, ...], outputs: Any, run: Any) -> Primitive:
    return Primitive(name, arrays + GROUPING_ARRAYS, GROUPING_OPTIONS + options, outputs, run)


REDUCE = _grouped(
    "reduce", ("src", "start", "winners"), ("str reduce", "str format", "str arg_format"), _reduce_outputs, _reduce
)
GATHER = _grouped(
    "gather", ("src", "winners"), ("SymInt length", "bool averaged", "str format"), _gather_outputs, _gather
)
SOFTMAX = _grouped("softmax", ("src",), ("str formula",), _like_first, _softmax)
SOFTMAX_GRADIENT = _grouped(
    "softmax_gradient", ("result", "gradient"), ("str formula",), _like_first, _softmax_gradient
)
REDUCE_GRADIENT = _grouped("reduce_gradient", ("src", "gradient"), ("str reduce",), _like_first, _reduce_gradient)
QUANTILE = _grouped("quantile", ("src",), ("float q", "str arg_format"), _quantile_outputs, _quantile)
