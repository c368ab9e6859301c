"""Several states that share one row of scratch, with their vectors in turn. A step over all of them is then local."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..reducers import State
from ..reductions import Reduction, States
from ..target import Place


class InterleavedStates(NamedTuple):
    reduction: Reduction
    row: States
    sharers: int

    def _place_of(self, number: Any, place: Place) -> Place:
        return place._replace(slot=place.slot * self.sharers + number)

    def load(self, number: Any, place: Place) -> State:
        return self.row.load(self.reduction, self._place_of(number, place), 0)

    def store(self, number: Any, place: Place, state: State) -> None:
        self.row.store(self._place_of(number, place), 0, state)
