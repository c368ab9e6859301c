"""Narrow rows, or rows of few groups, reduced in the caller's order. That saves a sort, and scattered reads.

Each slice of the edges has a table of states to itself, and the tables are merged in order. The number
of slices depends on the input alone, and so do the bits.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ..control import Variable, Variables, loop, runs, share, unrolled, when
from ..faults import Fault, require
from ..formats import ITEM_SIZE
from ..indexing import KeyRows, first_key
from ..messages import Edge
from ..prefetching import CACHE_LINE, Prefetch, prefetch_scattered
from ..reducers import REDUCERS, State
from ..reductions import Reduction, Sources, States
from ..tables import EDGE, GROUP, SOURCE, Table
from ..target import Extent, Tile
from ..values import F64, Value, as_value, minimum, select
from .banking import FULL, Bank, Banks
from .rows import HostRow
from .slicing import NARROW
from .stacking import HEIGHT, Stacked, stacked
from .target import host

SINGLE_COLUMN = Tile(1, 1, 1)
SHORT_BESIDE_FAR = 16  # bytes in a row that is followed as the index is, where longer ones are fetched far
FINISHED_TOGETHER = 8
COLUMN_RUN = HEIGHT  # edges. A stack then reads squares, and banks its sums when a lone column would.
CLEARED_TOGETHER = 1 << 20  # bytes, from which all threads clear a lone table
WORTH_A_CALL = 1024  # bytes to clear
ROWS_APART = 64  # between slices, or threads with few groups would write to the same cache lines


def row_bytes(reduction: Reduction, extent: Extent, tile: Tile) -> int:
    """A row of states ends in its group's count, if the reducer needs that. A wide one keeps its vectors aligned."""
    count_bytes = ITEM_SIZE[reduction.position]
    if not 0 < tile.vectors * tile.lanes <= NARROW:
        count_bytes = max(count_bytes, tile.lanes * ITEM_SIZE[reduction.message.work])
    return reduction.state_bytes(extent, tile) + count_bytes * REDUCERS[reduction.reducer].needs_count


def _is_plain_sum(reduction: Reduction) -> bool:
    return reduction.reducer == "sum" and not reduction.joins


def is_laid_out_as_states(reduction: Reduction, extent: Extent, state_bytes: int) -> bool:
    """Whether the output can itself be the table of a lone slice, which then needs no finishing."""
    out = reduction.outputs[0]
    return (
        _is_plain_sum(reduction)
        and out.format == reduction.message.work
        and out.row_stride == state_bytes == extent.heads * extent.width * ITEM_SIZE[out.format]
        and (extent.batches == 1 or out.batch_stride == extent.groups * state_bytes)
    )


def rows_in_slice(groups: Any, slices: Any) -> Any:
    is_alone = 1 // slices  # A comparison would not serve both the host and a kernel.
    return groups + (1 - is_alone) * ROWS_APART


class _Totals:
    """Rows of states, of which the `first` is that of group 0."""

    def __init__(self, reduction: Reduction, states: States, row: HostRow, first: Value) -> None:
        extent, tile = row.extent, row.tile
        # A stride that is compiled in saves a multiplication for each edge. The start keeps the passed one, or LLVM
        # would factor the stride out and add `first` to every key.
        stride = states.rows.row_stride
        if tile.heads and tile.vectors:
            stride = row_bytes(reduction, extent._replace(heads=tile.heads), tile)
        self.reduction, self.row, self.states = reduction, row, States.at(states.address_of(first), stride)
        source = reduction.message.tables[0]
        self.run_length = COLUMN_RUN if tile == SINGLE_COLUMN or isinstance(source, Stacked) else 1
        self.reducer = REDUCERS[reduction.reducer]
        streamed = [table for table in reduction.message.tables if table.role == EDGE]
        item, is_far = ITEM_SIZE[source.format], host().fetches_far
        has_short_rows = 0 < tile.unrolled_lanes * item <= (SHORT_BESIDE_FAR if is_far else CACHE_LINE)
        self.followed, self.prefetched = (streamed, []) if has_short_rows else ([], streamed)
        if isinstance(source, Stacked):
            self.followed, self.prefetched = source.columns(row.batch), []
        self.rows_ahead = host().tuning.short_rows_bytes_ahead // (extent.heads * extent.width * item) + 1
        self.cache_level = 1 if is_far else None

    def _count(self, group: Value) -> Table:
        """A table of one entry. Found from its row's address, it needs no register of its own."""
        end = self.states.address_of(group) + self.states.rows.row_stride
        return Table(end + -ITEM_SIZE[self.reduction.position], 0, 0, self.reduction.position)

    def clear(self, begin: Any, end: Value) -> None:
        left, size = Variable(begin), (end - begin) * self.states.rows.row_stride
        if not any(number for number, _ in self.reducer.identity(self.reduction.message.work, self.reduction.position)):
            with when(size >= WORTH_A_CALL, likely=False):
                host().clear(self.states.address_of(begin), size)
                left.set(end)
        for group in unrolled(left.get(), end, self.run_length):
            for place in self.row.places():
                self.states.store(place, group, self.reduction.identity(place.lanes))
            if self.reducer.needs_count:
                self._count(group)[0] = 0

    def prefetch(self, group: Value) -> None:
        """Asks for each cache line of a row, unless it seldom or never crosses into a second."""
        size = self.states.rows.row_stride
        crosses = isinstance(size, int) and size > 16 and CACHE_LINE % size
        for offset in [*range(0, size - 1, CACHE_LINE), size - 1] if crosses else [0]:
            host().prefetch(self.states.address_of(group), offset, level=1)

    def prefetch_sources(self, sources: Sources, run: list[Value]) -> None:
        (extent, tile), tables = (self.row.extent, self.row.tile), self.reduction.message.tables
        scattered = [table for table in tables if table.role == SOURCE]
        host().follow(sources.nodes, run[0])
        with when(sources.count * extent.width * ITEM_SIZE[tables[0].format] > host().tuning.cached_table_bytes):
            later = minimum(run[0] + host().tuning.words_ahead, extent.edges - len(run))
            for ahead in range(len(run)):
                edge = Edge(None, None, sources.nodes[later + ahead])
                list(prefetch_scattered(scattered, 0, edge, extent, tile, level=1).during(self.row.places()))

    def _fetch(self, edges: list[Edge]) -> tuple[Reduction, list[list[Value | None]]]:
        """Each edge's operands, and the reduction that takes them. A run of a lone column is decoded as one vector."""
        reduction, message, tables = self.reduction, self.reduction.message, self.reduction.message.tables
        if len(edges) == 1:
            return reduction, [[]]
        (place,) = self.row.places()
        if isinstance(tables[0], Stacked):
            return reduction, [[bits] for bits in tables[0].fetch_square(place, edges[0].id)]
        if len(tables) == 1 and message.reads_floats_by_edge:
            numbers = tables[0].decode(tables[0].fetch_rows(place, edges[0].id, len(edges))).to(message.work)
            decoded = message._replace(operands=[Table(0, 0, 0, message.work)])
            return reduction._replace(message=decoded), [[number] for number in numbers.scalars()]
        return reduction, [
            [None if t.role == GROUP else t.fetch(place, edge.row_of(t)) for t in tables] for edge in edges
        ]

    def add(
        self, keys: Table, first: Any, run: list[Value], sources: Sources | None, check: bool, bank: Bank | None
    ) -> None:
        """All loads come before the stores, so that none waits to learn where a store goes."""
        groups, tallies = self.row.extent.groups, Variable(0)
        edges = [Edge(edge, keys[first + edge], sources and sources.nodes[edge]) for edge in run]
        reduction, fetched = self._fetch(edges)
        for edge, bits in zip(edges, fetched, strict=True):
            key = edge.group
            if check:
                require(key.below(groups), Fault.INDEX, keys, first + edge.id, key, groups)
            with when(key.below(groups), likely=True):
                ahead = Prefetch(self.prefetched, Edge(edge.id + self.rows_ahead), self.cache_level)
                for place in ahead.during(self.row.places(is_hot=True)):
                    state = self.states.load(reduction, place, key)
                    self.states.store(place, key, reduction.step(state, place, edge, bits))
                if self.reducer.needs_count:
                    self._count(key)[0] = self._count(key)[0] + 1
                if bank:
                    tallies.set(tallies.get() | bank.tally(key))
        if bank:
            with when((tallies.get() & FULL) != 0, likely=False):
                for position in loop(run[0], run[-1] + 1):
                    with when((key := keys[first + position]).below(groups)):
                        bank.deposit_if_due(key)

    def finish(self, begin: Any, end: Value, slices: Value, is_banked: bool) -> None:
        """The plain sums of a single column lie side by side, as its outputs may."""
        is_column = self.row.tile == SINGLE_COLUMN and self.reduction.outputs[0].is_dense
        for run in runs(begin, end, FINISHED_TOGETHER if is_column and _is_plain_sum(self.reduction) else 1):
            self._finish_run(run[0], len(run), slices, is_banked)

    def _finish_run(self, group: Value, together: int, slices: Value, is_banked: bool) -> None:
        def later_slices() -> Iterator[Any]:
            with when(slices > 1):  # Two is the usual number, and needs no loop.
                yield 1
                with when(slices > 2, likely=False):
                    yield from loop(2, slices)

        def widened(state: State) -> State:
            """Banked sums are merged in float64 too, so that a long one of whole numbers stays exact."""
            return (state[0].to(F64),) if is_banked else state

        extent, reduction, stride = self.row.extent, self.reduction, rows_in_slice(self.row.extent.groups, slices)
        count = Variable(self._count(group)[0] if self.reducer.needs_count else 0)
        if self.reducer.needs_count:
            for part in later_slices():
                count.add(self._count(group + part * stride)[0])
        for own in self.row.places():
            place = own._replace(lanes=own.lanes * together)
            state = self.states.load(reduction, place, group)
            merged = Variables(widened(state))
            for part in later_slices():
                later = self.states.load(reduction, place, group + part * stride)
                merged.set(reduction.merge(merged.get(), widened(later)))
            state = tuple(total.to(field.kind) for total, field in zip(merged.get(), state, strict=True))
            reduction.finish(state, place, group, count.get(), extent.edges)


def _slice_at(task: Value, slices: Value, edges: Value) -> tuple[Value, ...]:
    """Its batch, and the bounds of its edges. Dividing would take longer than a short batch does."""
    found = Variables((task, 0, edges))
    with when(slices > 1):
        batch, part = divmod(task, slices)
        found.set((batch, *share(edges, part, slices)))
    return found.get()


def _tasks(count: Value, share_a_table: bool) -> Iterator[tuple[Value, Value]]:
    """A parallel loop that also numbers each task's table. Those that one thread claims together may share one."""
    for begin, end in host().ranges(count):
        for task in loop(begin, end):
            yield task, begin if share_a_table else task


def reduce_unsorted(
    reduction: Reduction,
    keys: Table,
    key_rows: KeyRows | None,
    sources: Sources | None,
    states: States,
    banks: Banks | None,
    slices: Value,
    extent: Extent,
    tile: Tile,
    check: bool,
    is_stacked: bool,
    finishes_early: bool,
) -> None:
    """With `finishes_early` each batch, of one slice, is finished from the cache, and leaves its table to the next."""
    reduction = stacked(reduction) if is_stacked else reduction
    stride = rows_in_slice(extent.groups, slices)
    is_large = extent.groups * states.rows.row_stride >= CLEARED_TOGETHER
    cleared = select((extent.batches * slices == 1) & is_large, extent.groups, 0)
    for begin, end in host().ranges(cleared):
        _Totals(reduction, states, HostRow(0, extent, tile), as_value(0)).clear(begin, end)

    for task, table_number in _tasks(extent.batches * slices, finishes_early):
        batch, begin, end = _slice_at(task, slices, extent.edges)
        totals = _Totals(reduction, states, HostRow(batch, extent, tile), table_number * stride)
        totals.clear(cleared, extent.groups)
        bank = None
        if banks:
            bank = Bank(banks, task, totals.states.rows, reduction.state_bytes(extent, tile), extent.groups)
        first = first_key(key_rows, batch, extent)
        for run in runs(begin, end, totals.run_length):
            with when(extent.groups * states.rows.row_stride > host().tuning.cached_table_bytes):
                later = minimum(run[0] + host().tuning.totals_ahead, extent.edges - len(run))
                for ahead in range(len(run)):
                    totals.prefetch(keys[first + later + ahead])
            host().follow(keys, first + run[0])
            for table in totals.followed:
                host().follow(table, run[0], batch)
            if sources:
                totals.prefetch_sources(sources, run)
            totals.add(keys, first, run, sources, check, bank)
        if bank:
            bank.withdraw()
        if finishes_early:
            totals.finish(0, extent.groups, as_value(1), banks is not None)
    if finishes_early:
        return

    # A table that is the output is finished already.
    unfinished = select(states.rows.address == reduction.outputs[0].address, 0, extent.groups)
    for begin, end, row in host().row_ranges(unfinished, extent, tile):
        _Totals(reduction, states, row, row.batch * slices * stride).finish(begin, end, slices, banks is not None)
