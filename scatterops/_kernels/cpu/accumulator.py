"""The CPU's inner loop: the rows of one group, reduced into one row of state."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from ..control import Variables, branch, runs
from ..formats import ITEM_SIZE
from ..messages import Edge
from ..prefetching import Prefetch
from ..reducers import REDUCERS, State
from ..reductions import Segments
from ..tables import ROW
from ..target import FIRST_COLUMN, Place
from ..values import Value, select
from . import ragged
from .chunk import Chunk, Piece
from .lookahead import SHORT_ROW, Lookahead
from .riding import Rider
from .target import host

LONG_ROWS_TOGETHER = 2  # Scattered rows share a pass over a state in scratch.


def settle_if_crowded(state: State, vectors: int) -> None:
    """For the state of one of the `vectors` that are in registers."""
    if vectors * sum(field.lanes for field in state) > SHORT_ROW:
        for field in state:
            host().settle(field)


class Accumulator:
    """The state is in registers if the row's loops are unrolled, and otherwise in a row of scratch."""

    def __init__(self, chunk: Chunk, segments: Segments, is_far: bool, rider: Rider | None) -> None:
        reduction, row, tile = chunk.reduction, chunk.row, chunk.row.tile
        self.chunk, self.reduction, self.segments, self.row, self.rider = chunk, reduction, segments, row, rider
        self.scratch, self.scratch_row = chunk.chunks.carries, chunk.tail
        self.registers = [Variables(reduction.identity(tile.lanes)) for _ in range(tile.heads * tile.vectors)]
        self.is_hot = REDUCERS[reduction.reducer].cost <= 2
        self.scattered = segments.scattered(reduction.message.tables)
        self.ahead = Lookahead(reduction, segments, row, self.is_hot, is_far)
        self.is_ragged = ragged.is_ragged(chunk, segments.offsets) if self.is_hot and ragged.suits(chunk) else None

    def __getitem__(self, place: Place) -> State:
        if self.registers:
            return self.registers[place.slot].get()
        return self.scratch.load(self.reduction, place, self.scratch_row)

    def __setitem__(self, place: Place, state: State) -> None:
        if self.registers:
            self.registers[place.slot].set(state)
        else:
            self.scratch.store(place, self.scratch_row, state)

    def _places_to_read(self) -> Iterator[Place]:
        if self.scattered and self.is_hot and self.row.tile.lanes > 1 and host().overruns_rows:
            return self.row.places_from_both_ends(ITEM_SIZE[self.scattered[0].format])
        return self.row.places(self.is_hot)

    def _factors(self, edge: Edge) -> list[Value | None]:
        """The numbers that serve a whole row. LLVM would load them again after each store to scratch."""
        first, tables = FIRST_COLUMN._replace(batch=self.row.batch), self.reduction.message.tables
        return [table.fetch(first, edge.row_of(table)) if table.per == ROW else None for table in tables]

    def reduce(self, piece: Piece) -> None:
        for place in self.row.places(self.is_hot):
            self[place] = self.reduction.identity(place.lanes)
        self.ahead.open_group(piece.end)
        if self.is_ragged is not None:
            with branch(self.is_ragged) as (uneven, even):
                with uneven:
                    self._add_masked(piece)
                with even:
                    self._add(piece, self.ahead.in_order)
        elif self.ahead.may_fan_out:
            with branch(self.ahead.repays_fanning_out) as (far, near):
                with far:
                    self._add(piece, self.ahead.fanned_out)
                with near:
                    self._add(piece, self.ahead.in_order)
        else:
            self._add(piece, self.ahead.in_order)
        self.chunk.close(self.__getitem__, piece, self.is_hot)

    def _add(self, piece: Piece, ahead_of: Callable[[Value], Prefetch]) -> None:
        together = LONG_ROWS_TOGETHER if self.scattered and self.is_hot and not self.registers else 1
        for run in runs(piece.begin, piece.end, together):
            self.ahead.open_run(run)
            edges, places = [self.segments.edge_at(position, piece.group) for position in run], self._places_to_read()
            aheads = [ahead_of(position) for position in run]
            for ahead in aheads:
                places = ahead.during(places)
            factors = [self._factors(edge) for edge in edges]
            for place in places:
                state = self[place]
                for edge, fetched in zip(edges, factors, strict=True):
                    state = self.reduction.step(state, place, edge, fetched)
                settle_if_crowded(state, len(self.registers))
                self[place] = state
            if self.rider:
                for edge, ahead in zip(edges, aheads, strict=True):
                    self.rider.write(edge, ahead.later if self.segments.order else None)

    def _add_masked(self, piece: Piece) -> None:
        for position, is_new in ragged.positions(piece, self.row.tile.lanes):
            if is_new is None:
                self.ahead.open_run([position])
            edge = self.segments.edge_at(position, piece.group)
            for place in self.ahead.in_order(position).during(self.row.places()):
                state = self.reduction.step(self[place], place, edge)
                if is_new is not None:
                    state = tuple(select(is_new, new, old) for new, old in zip(state, self[place], strict=True))
                self[place] = state
