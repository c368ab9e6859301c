"""Adds a small batch to an `out` whose features lie apart, by copying only the rows that it reaches."""

from __future__ import annotations

from .._kernels.buffers import Buffer
from .._kernels.copying import copy_chosen_rows
from .._kernels.formats import position_format
from .._kernels.indexing import NO_GROUP
from .._kernels.messages import Message
from .._kernels.reductions import Occupied, Reduction
from .._kernels.tables import Table
from .._kernels.target import target
from .._kernels.values import Value, select
from .folding import Folding


def join_if_sparse(folding: Folding, message: Message, reducer: str, out: Buffer) -> bool:
    """It serves the very calls that would skip the empty groups of a contiguous `out`, and so gives their bits."""
    device, extent = folding.device, folding.extent
    unplaced = Table(0, 0, 0, out.format)  # Only its format counts, until there is a patch.
    reduction = Reduction(message, reducer, [unplaced], joins=True, position=position_format(extent.edges))
    is_matrix = len(out.shape) == 2 and (folding.start, folding.stop) == (0, 1) and device.is_aligned(out)
    if not (is_matrix and out.fold() is None and folding.skips_empty_groups(reduction, extent)):
        return False
    occupied, count = folding.occupied(extent), extent.edges + extent.edges // 2
    patch, own_rows = device.empty((count, extent.width), out.format), device.column(count, occupied.rows.format)
    device.launch(_number_patch, count, occupied, own_rows, extent.edges)
    whole, part = (device.table(matrix.transposed(), 1, 2).as_bits() for matrix in (out, patch))

    def copy(is_back: bool) -> None:
        device.launch(copy_chosen_rows, patch.size, whole, part, occupied.rows, count, extent.width, is_back)

    copy(is_back=False)
    device.reduce_occupied(reduction._replace(outputs=[device.table(patch)]), occupied._replace(rows=own_rows), extent)
    copy(is_back=True)
    return True


def _number_patch(occupied: Occupied, own_rows: Table, edges: Value) -> None:
    """A patch has a row for each entry of `occupied.rows`. Those past the last shared group are ruled out."""
    rows = occupied.rows
    for number in target().each(edges + (edges >> 1)):
        rows[number] = select(number < edges + occupied.shared.groups, rows[number], NO_GROUP)
        own_rows[number] = select(rows[number] >= 0, number, NO_GROUP)
