"""Adds a small batch to an `out` whose features lie apart, by copying only the rows that it reaches."""

from __future__ import annotations

from .._kernels.buffers import Buffer
from .._kernels.copying import copy_chosen_rows
from .._kernels.formats import position_format
from .._kernels.indexing import count_up
from .._kernels.messages import Message
from .._kernels.reductions import Reduction
from .._kernels.tables import Table
from .folding import Folding


def join_if_sparse(folding: Folding, message: Message, reducer: str, out: Buffer) -> bool:
    """It serves the very calls that would skip the empty groups of a contiguous `out`, and so gives their bits."""
    device, extent = folding.device, folding.extent
    unplaced = Table(0, 0, 0, out.format)  # Only its format counts, until there is a patch.
    reduction = Reduction(message, reducer, [unplaced], joins=True, position=position_format(extent.edges))
    is_matrix = len(out.shape) == 2 and (folding.start, folding.stop) == (0, 1) and device.is_aligned(out)
    if not (is_matrix and out.fold() is None and folding.skips_empty_groups(reduction, extent)):
        return False
    occupied, rows = folding.occupied(reduction, extent)
    count = occupied.extent.groups
    patch, own_rows = device.empty((count, extent.width), out.format), device.column(count, rows.format)
    whole, part = (device.table(matrix.transposed(), 1, 2).as_bits() for matrix in (out, patch))

    def copy(is_back: bool) -> None:
        device.launch(copy_chosen_rows, patch.size, whole, part, rows, extent.edges, extent.width, is_back)

    copy(is_back=False)
    # A kernel without `output_rows` is other code, which may keep the other of two NaNs.
    device.launch(count_up, count, own_rows, count, 0, 1)
    occupied.traverse(reduction._replace(outputs=[device.table(patch)], output_rows=own_rows), occupied.extent)
    copy(is_back=True)
    return True
