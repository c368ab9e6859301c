"""The primitive that makes FP8 codes and their scale."""

from __future__ import annotations

import math

from .._kernels import indexing
from .._kernels.buffers import Buffer
from .._kernels.device import Device
from .._kernels.edgewise import Mapping
from .._kernels.formats import position_format, work_kind
from .._kernels.messages import Message
from .._kernels.reductions import Reduction, Segments
from .._kernels.tables import EDGE, ROW, Table
from .._kernels.target import Extent
from .._kernels.values import F32, I64
from .grouped import Outputs
from .primitive import Primitive, Spec


def _quantize_outputs(x: Spec, format: str, per_row: bool) -> Outputs:
    return [(x.shape, format), (x.shape[:1] if per_row else (), F32)]


def _quantize(device: Device, outs: list[Buffer], x: Buffer, format: str, per_row: bool) -> None:
    codes, scale = outs
    if not scale.size:
        return
    work, axes, length = work_kind(x.format), len(x.shape), math.prod(x.shape[per_row:])
    x = x if x.fold(per_row, axes) and x.fold() else device.contiguous(x)

    # Each scale's numbers are one batch with a single group.
    offsets, peaks = device.column(2, I64), device.column(scale.size, work)
    device.launch(indexing.count_up, 2, offsets, 2, 0, length)
    magnitudes = Message("finite_magnitude", work, [device.table(x, per_row, axes)])
    by_batch = Table(peaks.address, peaks.row_stride, 0, work)
    reduction = Reduction(magnitudes, "max", [by_batch], False, position_format(length))
    device.reduce(reduction, Segments(offsets), Extent(scale.size, length, 1, 1, 1), check=False)

    scales = device.table(scale)
    scaling = Mapping(Message(f"scale_onto_{format}", work, [peaks]), scales)
    device.map_edges(scaling, Extent(1, scale.size, scale.size, 1, 1))
    if x.size:
        rows = math.prod(x.shape[:1])
        divisors = Table(scales.address, 0, scales.row_stride * per_row, F32, EDGE, ROW)
        quotients = Message("quotient", work, [device.table(x), divisors])
        device.map_edges(Mapping(quotients, device.table(codes)), Extent(1, rows, rows, 1, x.size // rows))


QUANTIZE = Primitive("quantize", ("x",), ("str format", "bool per_row"), _quantize_outputs, _quantize)
