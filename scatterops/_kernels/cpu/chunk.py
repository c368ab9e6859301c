"""One chunk of a reduction on the CPU: its bounds, and where the state of each of its groups goes."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ..control import branch, when
from ..merge_path import Chunks
from ..reducers import State
from ..reductions import Reduction
from ..tables import Table
from ..target import Place
from ..values import Value, minimum, select
from . import bypassing
from .occupancy import leaves_empty_groups
from .rows import HostRow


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

    def close(self, state_at: Callable[[Place], State], group: Value, low: Value, high: Value, is_hot: bool) -> None:
        """Finishes a group at positions `low:high`, or keeps its state if another chunk has some of it."""
        with branch((low >= self.begin) & (group < self.last), likely=True) as (whole, split):
            with whole, when((low < high) | (not leaves_empty_groups(self.reduction))):
                for outputs in bypassing.each_way(self.reduction.outputs, self.bypasses_cache()):
                    reduction = self.reduction._replace(outputs=outputs)
                    for place in self.row.places(is_hot):
                        reduction.finish(state_at(place), place, group, high - low, self.row.extent.edges)
            with split:
                kept = select(group < self.last, self.chunks.head(self.row.batch, self.number), self.tail)
                for place in self.row.places():
                    self.chunks.carries.store(place, kept, state_at(place))
