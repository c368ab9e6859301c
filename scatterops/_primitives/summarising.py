"""Chooses the passes of a reduction. A sum of exponentials over short rows may be faster as several simple ones."""

from __future__ import annotations

from .._kernels.edgewise import Mapping
from .._kernels.messages import Message
from .._kernels.reducers import REDUCERS, LogSumExp
from .._kernels.reductions import Reduction, finish_from_peaks
from .._kernels.tables import GROUP, Table
from .._kernels.values import I64
from .folding import Folding


def summaries(folding: Folding, message: Message, reducer: str, count: int = 1) -> list[Table]:
    """A reducer's `count` outputs in scratch, for a pass over the edges to read."""
    outputs = folding.group_rows(message.work, count)
    if not folding.is_idle(folding.extent.groups):
        summarise(folding, message, reducer, outputs)
    return outputs


def summarise(folding: Folding, message: Message, reducer: str, outputs: list[Table], joins: bool = False) -> None:
    segments = folding.segments
    if not (isinstance(REDUCERS[reducer], LogSumExp) and folding.device.splits_exponentials(folding.extent, segments)):
        folding.reduce(message, reducer, outputs, joins)
    elif segments and segments.order:
        summarise(folding.in_group_order(), _reordered(folding, message, segments.order), reducer, outputs, joins)
    else:
        _reduce_from_peaks(folding, Reduction(message, reducer, outputs, joins, I64))


def _reordered(folding: Folding, message: Message, order: Table) -> Message:
    """Of a copy in group order. It is a gather, in which each edge is a group."""
    (source,), copy, extent = message.operands, folding.edge_rows(message.work), folding.extent
    gather = Mapping(message._replace(operands=[source.as_operand(GROUP)]), copy, order)
    folding.device.map_edges(gather, extent._replace(groups=extent.edges))
    return message._replace(operands=[copy])


def _reduce_from_peaks(folding: Folding, reduction: Reduction) -> None:
    """A maximum, a map and a sum. No exponential then waits for another, so they fill whole vectors."""
    device, extent, message = folding.device, folding.extent, reduction.message
    (peaks,), shares = summaries(folding, message, "max"), folding.edge_rows(message.work)
    folding.map_edges(Message("share_of_peak", message.work, [*message.operands, peaks]), shares)
    (totals,) = summaries(folding, message._replace(operands=[shares]), "sum")
    tile = device.tile(extent, [peaks, totals, *reduction.outputs], message.work, REDUCERS[reduction.reducer].cost)
    device.launch_rows(finish_from_peaks, extent.groups, extent, tile, reduction, peaks, totals, extent, tile)
