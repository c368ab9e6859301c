"""Few edges among many groups. The occupied groups are numbered afresh, and only they are reduced.

So adding a batch to a large `out` takes time for the batch alone, and still rounds each output once.
"""

from __future__ import annotations

from ..control import Variable, repeat, runs, unrolled
from ..device import Device
from ..indexing import NO_GROUP
from ..reducers import REDUCERS
from ..reductions import Reduction
from ..tables import EDGE, Table
from ..target import Extent
from ..values import I32, I64, U64, Value, as_value, constant, select
from .filling import fill, is_contiguous
from .slicing import NARROW, NARROW_REDUCERS
from .target import host

FEWEST_GROUPS = 1 << 14
CACHED_EDGES, MOST_EDGES = 1 << 18, 1 << 30  # A slot has 32 bits.
GROUPS_FOR_A_COLUMN = 32  # for each edge, where a row is one number
SLOTS_FOR_AN_EDGE = 2
TOGETHER = 8
GOLDEN = 0x9E3779B97F4A7C15  # 2^64 over the golden ratio


def _filled(reduction: Reduction) -> list[Table]:
    """The outputs that empty groups write to. An `out` that joins stays as it is."""
    return reduction.outputs[reduction.joins :]


def leaves_empty_groups(reduction: Reduction) -> bool:
    """Whether there is nothing to write for them."""
    return reduction.reducer in NARROW_REDUCERS and not _filled(reduction)


def _groups_to_repay_an_edge(reduction: Reduction, extent: Extent) -> int:
    """Numbering takes one thread about 10 ns an edge, and more once its table leaves the cache."""
    groups = GROUPS_FOR_A_COLUMN if extent.width == 1 else 8 if reduction.joins else 16
    return groups * (1 if extent.edges <= CACHED_EDGES else 2)


def repays_flattening(batch: Extent) -> bool:
    """Only one index for all the batches can be renumbered. So it must be sparse enough for any `is_worthwhile`."""
    return batch.groups >= batch.edges * 2 * GROUPS_FOR_A_COLUMN


def is_worthwhile(reduction: Reduction, extent: Extent) -> bool:
    """Without an `out`, wide rows and a sum that is its own table take no longer than filling the output does."""
    if extent.groups < FEWEST_GROUPS or reduction.reducer not in NARROW_REDUCERS or extent.edges > MOST_EDGES:
        return False
    is_plain_sum = reduction.reducer == "sum" and reduction.outputs[0].format == reduction.message.work
    is_own_table = is_plain_sum and extent.width in (1, 2, 4, 8)  # Asking the tile would give each CPU its own bits.
    return (
        extent.groups >= extent.edges * _groups_to_repay_an_edge(reduction, extent)
        and (reduction.joins or not (extent.width > NARROW or is_own_table))
        and all(table.role == EDGE for table in reduction.message.tables)
        and all(is_contiguous(out, extent.groups, extent) for out in _filled(reduction))
    )


def _fill_as_empty(reduction: Reduction, extent: Extent) -> None:
    values = REDUCERS[reduction.reducer].finish(reduction.identity(1), as_value(0), None, extent.edges)
    for out, value in zip(_filled(reduction), values[reduction.joins :], strict=True):
        fill(out, extent.batches * extent.groups * extent.width, value)


def _number(keys: Table, numbers: Table, rows: Table, pending: Table, hashed: Table, extent: Extent) -> None:
    """A group's number is its last edge. Each round hashes anew, and settles the groups that keep their slots."""
    for _ in host().each(1):
        for edge in unrolled(0, extent.edges, TOGETHER):
            rows[edge], pending[edge] = select((key := keys[edge]).below(extent.groups), key, NO_GROUP), edge
        rows[extent.edges] = NO_GROUP
        left, factor = Variable(extent.edges), Variable(constant(GOLDEN, U64))
        for _ in repeat(lambda: left.get() > 0):  # noqa: B023
            left.set(_settle(numbers, rows, pending, hashed, left.get(), factor.get()))
            factor.set(factor.get() * GOLDEN)


def _settle(numbers: Table, rows: Table, pending: Table, hashed: Table, count: Value, factor: Value) -> Value:
    """Gives how many edges are still pending. A run's loads come first, or each would wait for the last store."""

    def slot_of(edge: Value) -> Value:
        return ((rows[edge].view(U64) * factor >> 32) * (SLOTS_FOR_AN_EDGE * count).view(U64) >> 32).view(I64)

    for run in runs(0, count, TOGETHER):
        edges = [pending[position] for position in run]
        for edge, slot in [(edge, slot_of(edge)) for edge in edges]:
            hashed[slot] = edge
    left = Variable(0)
    for run in runs(0, count, TOGETHER):
        edges = [pending[position] for position in run]
        found = [(edge, rows[edge], last := hashed[slot_of(edge)], rows[last]) for edge in edges]
        for edge, key, last, last_key in found:
            numbers[edge], rows[edge] = last, select((key == last_key) & (edge != last), NO_GROUP, key)
            pending[left.get()] = edge
            left.add((key != last_key).to(I64))
    return left.get()


def renumber(device: Device, reduction: Reduction, keys: Table, extent: Extent) -> tuple[Table, Table]:
    """Writes the outputs of empty groups. Gives each edge's new number, and the group that each number stands for."""
    if _filled(reduction):
        device.launch(_fill_as_empty, extent.batches * extent.groups * extent.width // 8, reduction, extent)
    edges = extent.edges
    numbers, rows, pending = device.column(edges, I32), device.column(edges + 1, I64), device.column(edges, I32)
    device.launch(_number, 0, keys, numbers, rows, pending, device.column(SLOTS_FOR_AN_EDGE * edges, I32), extent)
    return numbers, rows
