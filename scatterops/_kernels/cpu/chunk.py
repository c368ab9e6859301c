"""One chunk of a reduction on the CPU: its bounds, and where the state of each of its groups goes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ..control import Variable, branch, loop, when
from ..merge_path import Chunks
from ..reducers import State
from ..reductions import Reduction
from ..tables import Table
from ..target import Place
from ..values import I64, U64, Value, maximum, minimum, select
from . import bypassing
from .occupancy import leaves_empty_groups
from .rows import HostRow


class Piece(NamedTuple):
    """The positions of a group that lie in one chunk."""

    group: Value
    begin: Value
    end: Value
    is_whole: Value


class Chunk(NamedTuple):
    reduction: Reduction
    chunks: Chunks
    row: HostRow
    number: Value
    first: Value  # The groups in progress at its two ends are `first` and `last`, at positions `begin` and `end`.
    begin: Value
    last: Value
    end: Value

    @classmethod
    def at(cls, reduction: Reduction, offsets: Table, chunks: Chunks, row: HostRow, number: Value) -> Chunk:
        ends = (*chunks.start(number, offsets, row.extent), *chunks.start(number + 1, offsets, row.extent))
        return cls(reduction, chunks, row, number, *ends)

    @property
    def stop(self) -> Value:
        return minimum(self.last + 1, self.row.extent.groups)

    @property
    def tail(self) -> Value:
        return self.chunks.tail(self.row.batch, self.number)

    def bypasses_cache(self) -> Value | None:
        return bypassing.suits_reduction(self.reduction, self.row.extent, self.row.tile)

    def end_of(self, group: Value, offsets: Table) -> Value:
        """It is in range for any group from `first` on, even if the offsets have changed."""
        offset = offsets[minimum(group + 1, self.row.extent.groups)]
        return minimum(offset.view(U64), self.end).view(I64)

    def piece_of(self, group: Value, offsets: Table) -> Piece:
        low, high = offsets[group], offsets[group + 1]
        is_whole = (low >= self.begin) & (group < self.last)
        return Piece(group, maximum(low, self.begin), minimum(high, self.end), is_whole)

    def pieces(self, offsets: Table) -> Iterator[Piece]:
        """Loops over its groups. Each end is found a turn early, so that a wrong guess of it is noticed sooner."""
        first_whole = self.first + (offsets[self.first] < self.begin).to(I64)
        whole_groups = maximum(self.last - first_whole, 0)
        begin, end = Variable(self.begin), Variable(self.end_of(self.first, offsets))
        for group in loop(self.first, self.stop):
            piece = Piece(group, begin.get(), end.get(), (group - first_whole).below(whole_groups))
            begin.set(piece.end)
            end.set(self.end_of(group + 1, offsets))
            yield piece

    def close(self, state_at: Callable[[Place], State], piece: Piece, is_hot: bool, band: Sequence[Place] = ()) -> None:
        """Finishes a group, or keeps its state if another chunk has some of it. It takes `band`, or else the row."""
        group, count = piece.group, piece.end - piece.begin
        with branch(piece.is_whole, likely=True) as (whole, split):
            with whole, when((count > 0) | (not leaves_empty_groups(self.reduction))):
                for outputs in bypassing.each_way(self.reduction.outputs, self.bypasses_cache()):
                    reduction = self.reduction._replace(outputs=outputs)
                    for place in band or self.row.places(is_hot):
                        reduction.finish(state_at(place), place, group, count, self.row.extent.edges)
            with split:
                kept = select(group < self.last, self.chunks.head(self.row.batch, self.number), self.tail)
                for place in band or self.row.places():
                    self.chunks.carries.store(place, kept, state_at(place))
