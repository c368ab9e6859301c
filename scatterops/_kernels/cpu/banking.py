"""Keeps a table of float32 sums from stalling, at half the size of one in float64.

Each block of groups tallies its edges. When the tally is full, the block's sums move to a float64 account and start
again from zero. So no float32 sum is long, and a block with few edges needs no account. Where groups are few, each
is a block of its own.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from ..control import Variable, loop, runs, when
from ..device import Device
from ..formats import ITEM_SIZE, position_format
from ..reducers import REDUCERS
from ..reductions import Reduction
from ..tables import Table
from ..target import Extent
from ..values import F32, F64, Value, constant, minimum
from .slicing import is_streamed
from .target import host

BLOCK = 128  # groups
FULL = 1024  # edges. A tally's bits above this one number the block's account, from 1.
ACCOUNT_SHIFT = FULL.bit_length()
LANES = 8
TALLY_GAP = 1024  # bytes between tables, which different threads write
WORTH_ALWAYS = 1 << 19  # numbers in one table
WORTH_WHEN_SHORT = 1 << 15  # numbers in all batches, whose clearing and finishing cost as much as short groups' edges
WIDEST_CACHED_FLOAT64 = 24  # numbers in a row


def kept_from_stalling(
    reduction: Reduction, extent: Extent, is_large: bool, has_few_groups: bool
) -> tuple[Reduction, bool]:
    """The reduction to run, and whether it needs banks. It sums in float64 unless float32 is clearly faster."""
    if reduction.message.work != F32 or not REDUCERS[reduction.reducer].is_sum:
        return reduction, False
    if has_few_groups:
        # Waiting for float32 rows from memory hides the cost of float64.
        is_narrow_type = ITEM_SIZE[reduction.message.tables[0].format] < 4
        if is_narrow_type or (extent.width > WIDEST_CACHED_FLOAT64 and not is_streamed(reduction, extent)):
            return reduction, True
    elif is_large and reduction.reducer == "sum":
        if extent.batches > 1 and extent.edges <= FULL:  # Each batch is too short to stall.
            return reduction, False
        numbers, are_short = extent.groups * extent.heads * extent.width, extent.edges <= 4 * extent.groups
        if numbers >= WORTH_ALWAYS or (are_short and extent.batches * numbers >= WORTH_WHEN_SHORT):
            return reduction, True
    return Reduction(reduction.message._replace(work=F64), *reduction[1:]), False


def _block_size(by_group: bool) -> int:
    return 1 if by_group else BLOCK


def _blocks_in(groups: Any, block: int) -> Any:
    return (groups + block - 1) // block


def _whole(sums: Value, saved: Value, lanes: int) -> Value:
    return host().load(saved, F64, lanes) + host().load(sums, F32, lanes).to(F64)


class Banks(NamedTuple):
    """Scratch, with a batch for each table of sums."""

    tallies: Table  # a row for each block
    accounts: Table  # a row for each block that may fill its tally
    by_group: bool

    @classmethod
    def allocate(cls, device: Device, extent: Extent, slices: int, row_bytes: int, by_group: bool) -> Banks:
        tables, most_edges, block = extent.batches * slices, extent.edges // slices + 1, _block_size(by_group)
        blocks, tally_format = _blocks_in(extent.groups, block), "u" + position_format(extent.edges)
        tallies_bytes = blocks * ITEM_SIZE[tally_format] + TALLY_GAP
        account_bytes = 2 * block * row_bytes
        accounts_bytes = min(blocks, most_edges // FULL) * account_bytes
        return cls(
            Table(device.scratch(tables * tallies_bytes), tallies_bytes, ITEM_SIZE[tally_format], tally_format),
            Table(device.scratch(tables * accounts_bytes), accounts_bytes, account_bytes, F64),
            by_group,
        )


class Bank:
    """Serves one table, for one thread. Only in blocks of one group may a count follow a row's `sum_bytes`."""

    def __init__(self, banks: Banks, number: Value, sums: Table, sum_bytes: Any, groups: Value) -> None:
        self.tallies, self.accounts = banks.tallies.batch(number), banks.accounts.batch(number)
        self.size, self.sum_bytes = _block_size(banks.by_group), sum_bytes
        self.bits = self.size.bit_length() - 1
        self.sums, self.groups, self.opened = sums, groups, Variable(0)
        for block in loop(0, _blocks_in(groups, self.size)):
            self.tallies[block] = 0

    def tally(self, group: Value) -> Value:
        """Counts an edge. The result has the bit `FULL` if the group's block is due."""
        tally = self.tallies[group >> self.bits] + 1
        self.tallies[group >> self.bits] = tally
        return tally

    def _vectors(self, block: Value) -> Iterator[tuple[Value, Value, int]]:
        """Loops over a block's sums: their address, that of their place in its account, and how many they are."""
        first, account = block << self.bits, (self.tallies[block] >> ACCOUNT_SHIFT) - 1
        sums = self.sums.address + first * self.sums.row_stride
        saved = self.accounts.address + account * self.accounts.row_stride
        for run in runs(0, minimum(self.groups - first, self.size) * self.sum_bytes >> 2, LANES):
            yield sums + run[0] * ITEM_SIZE[F32], saved + run[0] * ITEM_SIZE[F64], len(run)

    def deposit_if_due(self, group: Value) -> None:
        block = group >> self.bits
        with when((self.tallies[block] & FULL) != 0):
            self.tallies[block] = self.tallies[block] & -2 * FULL
            with when(self.tallies[block] == 0):
                self.opened.add(1)
                self.tallies[block] = self.opened.get() << ACCOUNT_SHIFT
                for _, saved, lanes in self._vectors(block):
                    host().store(saved, constant(0, F64, lanes))
            for sums, saved, lanes in self._vectors(block):
                host().store(saved, _whole(sums, saved, lanes))
                host().store(sums, constant(0, F32, lanes))

    def withdraw(self) -> None:
        """Leaves each group's whole sum in the table."""
        for block in loop(0, _blocks_in(self.groups, self.size)):
            with when(self.tallies[block] >> ACCOUNT_SHIFT != 0):
                for sums, saved, lanes in self._vectors(block):
                    host().store(sums, _whole(sums, saved, lanes).to(F32))
