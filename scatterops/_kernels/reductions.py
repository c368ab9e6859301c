"""A reduction as both devices' traversals take it: what to reduce, its partial states, and its outputs."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from .formats import ITEM_SIZE
from .messages import Edge, Message
from .reducers import REDUCERS, State
from .tables import EDGE, SOURCE, Table
from .target import Extent, Place, Tile, target
from .values import BITS, I32, U8, Value, constant, minimum, select


class Segments(NamedTuple):
    """Edges in group order: group g has positions `offsets[g]:offsets[g + 1]`."""

    offsets: Table
    order: Table | None = None  # each position's edge, unless they are the same
    sources: Table | None = None  # each position's source node
    groups: Any = None  # how many, where a kernel found that. A plan is then laid out for a bound on it.

    def edge_at(self, position: Value, group: Any = None) -> Edge:
        edge = position if self.order is None else self.order[position]
        return Edge(edge, group, None if self.sources is None else self.sources[position])

    def edge_near(self, position: Value, extent: Extent) -> Edge:
        """For looking ahead, to a position that may be past the last."""
        return self.edge_at(minimum(position, extent.edges - 1))

    def scattered(self, tables: list[Table]) -> list[Table]:
        """Those whose rows are read through `order` or `sources`."""
        return [table for table in tables if table.role == SOURCE or (table.role == EDGE and self.order is not None)]


class Sources(NamedTuple):
    """The checked source of each edge, in the caller's order."""

    nodes: Table
    count: Any  # of source nodes


class Occupied(NamedTuple):
    """The groups that have edges. Most have one, and need no state."""

    rows: Table  # of the output: for each edge if it is alone, or else negative; and then for each of `shared`
    shared: Segments


class Reduction(NamedTuple):
    message: Message
    reducer: str
    outputs: list[Table]
    joins: bool  # whether the first output's present value takes part
    position: str  # the kind that holds an edge's number
    output_rows: Table | None = None  # where each group is written, if not at its number

    def identity(self, lanes: int) -> State:
        fields = REDUCERS[self.reducer].identity(self.message.work, self.position)
        return tuple(constant(number, kind, lanes) for number, kind in fields)

    def step(self, state: State, place: Place, edge: Edge, fetched: Any = ()) -> State:
        reducer = REDUCERS[self.reducer]
        if reducer.is_sum:
            return (self.message.added_to(state[0], place, edge, fetched),)
        return reducer.step(state, self.message.value(place, edge, fetched), edge.id)

    def merge(self, left: State, right: State) -> State:
        return REDUCERS[self.reducer].merge(left, right)

    def finish(self, state: State, place: Place, group: Any, count: Value, edges: Value) -> None:
        if self.output_rows:
            group = self.output_rows[group]
        start = self.outputs[0].load(place, group).to(self.message.work) if self.joins else None
        results = REDUCERS[self.reducer].finish(state, count, start, edges)
        for output, result in zip(self.outputs, results, strict=True):
            if self.joins and isinstance(place.repeated, Value):  # Repeated lanes have joined already.
                result = select(place.fresh(), result, output.load(place, group).to(result.kind))
            output.store(place, group, result)

    def row_bytes(self, extent: Extent) -> Any:
        """The size of one row of the features that it reads."""
        return extent.heads * extent.width * ITEM_SIZE[self.message.operands[0].format]

    def vector_bytes(self, tile: Tile) -> int:
        """The size of one vector's state."""
        return _slot_bytes(self.reducer, self.message.work, self.position) * tile.lanes

    def state_bytes(self, extent: Extent, tile: Tile) -> int:
        """The size of one row of `States`."""
        return self.vector_bytes(tile) * extent.heads * tile.vectors_in(extent.width)


def finish_from_peaks(reduction: Reduction, peaks: Table, totals: Table, extent: Extent, tile: Tile) -> None:
    """Finishes states of a `LogSumExp` that were found field by field. Only an empty group has a total of 0."""
    for group, row in target().rows(extent.groups, extent, tile):
        for place in row.places():
            peak, total = peaks.load(place, group), totals.load(place, group)
            reduction.finish((peak, total), place, group, (total != 0).to(I32), extent.edges)


@functools.cache
def _slot_bytes(reducer: str, work: str, position: str) -> int:
    """Every field takes the room of the widest, which keeps all of them aligned."""
    kinds = [kind for _, kind in REDUCERS[reducer].identity(work, position)]
    return len(kinds) * max((BITS[kind] for kind in kinds), default=0) // 8


class States(NamedTuple):
    """Rows of partial states in scratch memory."""

    rows: Table

    @classmethod
    def at(cls, address: Any, row_bytes: Any) -> States:
        return cls(Table(address, 0, row_bytes, U8))

    def address_of(self, row: Any) -> Value:
        return self.rows.address + row * self.rows.row_stride

    def _addresses(self, like: State, place: Place, row: Any) -> list[Value]:
        field_bytes = place.lanes * max((BITS[field.kind] for field in like), default=0) // 8
        first = self.address_of(row) + place.slot * (field_bytes * len(like))
        return [first + number * field_bytes for number in range(len(like))]

    def load(self, reduction: Reduction, place: Place, row: Any) -> State:
        like = reduction.identity(place.lanes)
        addresses = self._addresses(like, place, row)
        return tuple(target().load(at, field.kind, place.lanes) for at, field in zip(addresses, like, strict=True))

    def store(self, place: Place, row: Any, state: State) -> None:
        for address, field in zip(self._addresses(state, place, row), state, strict=True):
            target().store(address, field)
