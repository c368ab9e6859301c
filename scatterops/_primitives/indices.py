"""Primitives that check, copy and sort the arrays of a `Groups` or a `Graph`."""

from __future__ import annotations

from collections.abc import Sequence

from .._kernels import indexing
from .._kernels.buffers import Buffer
from .._kernels.device import Device
from .grouped import Outputs
from .primitive import Primitive, Spec


def _copy_index(device: Device, outs: list[Buffer], index: Buffer, size: int, format: str) -> None:
    device.copy_checked([device.table(index)], [device.table(outs[0])], index.size, [size])


def _copy_offsets(device: Device, outs: list[Buffer], indptr: Buffer, format: str) -> None:
    offsets, span = device.table(indptr), indexing.Span(1, 2**63 - 1, indptr.size - 1, 1)
    device.launch(indexing.check_offsets, indptr.size, offsets, span)
    device.launch(indexing.convert, indptr.size, offsets, device.table(outs[0]), indptr.size)


def _copy_edges(
    device: Device, outs: list[Buffer], edge_index: Buffer, sources: int, targets: int, format: str
) -> None:
    ends, edges = [device.table(edge_index.row(end)) for end in (0, 1)], edge_index.shape[1]
    device.copy_checked(ends, [device.table(out) for out in outs], edges, [sources, targets])


def _sort_outputs(index: Spec, companion: Spec | None, size: int, ascending: bool, format: str) -> Outputs:
    if ascending:
        return [((size + 1,), format)]
    return [((size + 1,), format), (index.shape, format), *([(index.shape, companion.format)] if companion else [])]


def _sort(
    device: Device,
    outs: Sequence[Buffer],
    index: Buffer,
    companion: Buffer | None,
    size: int,
    ascending: bool,
    format: str,
) -> None:
    """The offsets of a checked index. Unless it is `ascending`, also its order, and the companion in that order."""
    keys, (offsets, *tables) = device.table(index), map(device.table, outs)
    if ascending:
        device.find_offsets(keys, offsets, index.size, size, check=False)
        return
    device.sort(keys, offsets, tables[0], index.size, size, check=False)
    if companion:
        device.permute(device.table(companion), tables[0], tables[1], index.size)


def _differences(device: Device, outs: list[Buffer], indptr: Buffer, size: int, format: str) -> None:
    device.launch(indexing.differences, size, device.table(indptr), device.table(outs[0]), size)


COPY_INDEX = Primitive(
    "copy_index",
    ("index",),
    ("SymInt size", "str format"),
    lambda index, _, format: [(index.shape, format)],
    _copy_index,
)
COPY_OFFSETS = Primitive(
    "copy_offsets", ("indptr",), ("str format",), lambda indptr, format: [(indptr.shape, format)], _copy_offsets
)
COPY_EDGES = Primitive(
    "copy_edges",
    ("edge_index",),
    ("SymInt sources", "SymInt targets", "str format"),
    lambda edge_index, _, __, format: [(edge_index.shape[1:], format)] * 2,
    _copy_edges,
    free_axes=2,
)
SORT = Primitive("sort", ("index", "companion"), ("SymInt size", "bool ascending", "str format"), _sort_outputs, _sort)
DIFFERENCES = Primitive(
    "differences", ("indptr",), ("SymInt size", "str format"), lambda _, size, format: [((size,), format)], _differences
)
