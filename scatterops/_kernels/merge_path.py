"""Equal shares of a reduction, for both devices.

The work is one path of items: each group's edges, and then the group itself, which stands for writing
its row. Chunks are equal lengths of that path, so neither a hub nor a run of empty groups holds a worker
up. A group that spans chunks is finished from their partial states, in order, so that the bits depend
on the input alone.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from .control import Variable, Variables, repeat, search, when
from .indexing import Span, check_offsets
from .reducers import REDUCERS, State
from .reductions import Reduction, States
from .tables import Table
from .target import Extent, Place, Tile, target
from .values import Value, clamp, minimum

FAN_IN = 32  # partial states that one step of the tree merges


class Chunks(NamedTuple):
    count: Any
    length: Any
    cuts: Table  # the group in progress where each chunk starts, and where the last one ends
    carries: States

    def head(self, batch: Any, chunk: Any) -> Value:
        """The row of `carries` for a group that began before the chunk and ends in it."""
        return (batch * self.count + chunk) * 2

    def tail(self, batch: Any, chunk: Any) -> Value:
        """The row of `carries` for the group that is unfinished when the chunk ends."""
        return self.head(batch, chunk) + 1

    def start(self, chunk: Value, offsets: Table, extent: Extent) -> tuple[Value, Value]:
        """The group and the position at which a chunk starts. Both are in range whatever the offsets are."""
        group = self.cuts[chunk]
        return group, clamp(offsets[0] + chunk * self.length - group, 0, clamp(offsets[extent.groups], 0, extent.edges))


def find_cuts(offsets: Table, chunks: Chunks, extent: Extent, check: bool) -> None:
    if check:
        check_offsets(offsets, Span(1, extent.edges, extent.groups, 1))
    for chunk in target().each(chunks.count + 1):
        items = offsets[0] + chunk * chunks.length
        chunks.cuts[chunk] = search(extent.groups, lambda group: offsets[group + 1] + group < items)  # noqa: B023


def _merge_in_turn(
    reduction: Reduction, chunks: Chunks, place: Place, first: Value, stop: Value, length_from: Callable[[Value], Value]
) -> State:
    """The tails of the chunks from `first` on, each of which stands for a run of that length."""
    state, next_chunk = Variables(reduction.identity(place.lanes)), Variable(first)
    for _ in repeat(lambda: next_chunk.get() < stop):
        tails: list[tuple[Value, State]] = []
        for _ in range(target().tails_in_flight if REDUCERS[reduction.reducer].cost <= 2 else 1):
            chunk = next_chunk.get()
            row = chunks.tail(place.batch, minimum(chunk, stop - 1) if tails else chunk)
            tails.append((chunk < stop, chunks.carries.load(reduction, place, row)))
            next_chunk.add(length_from(chunk))
        for is_wanted, tail in tails:
            with when(is_wanted):
                state.set(reduction.merge(state.get(), tail))
    return state.get()


def merge_tails(reduction: Reduction, chunks: Chunks, extent: Extent, tile: Tile, stride: Value) -> None:
    """One level of a tree over a hub's partial states: an aligned run inside one group is merged into its first."""
    span = stride * FAN_IN
    for run, row in target().rows(chunks.count // span, extent, tile):
        first = run * span
        with when(chunks.cuts[first + 1] == chunks.cuts[first + span]):
            for place in row.places():
                state = _merge_in_turn(reduction, chunks, place, first, first + span, lambda _: stride)
                chunks.carries.store(place, chunks.tail(row.batch, first), state)


def finish_split_groups(
    reduction: Reduction, offsets: Table, chunks: Chunks, extent: Extent, tile: Tile, merged_span: Any
) -> None:
    """`merged_span` is the longest run that `merge_tails` has merged, or 1."""
    for chunk, row in target().rows(chunks.count, extent, tile):
        group, position = chunks.start(chunk, offsets, extent)
        with when((group < chunks.cuts[chunk + 1]) & (offsets[group] < position)):
            first = clamp((offsets[group] - offsets[0] + group) // chunks.length, 0, chunk)
            for place in row.places():
                length_from = functools.partial(_merged_run, stop=chunk, merged_span=merged_span)
                state = _merge_in_turn(reduction, chunks, place, first, chunk, length_from)
                head = chunks.carries.load(reduction, place, chunks.head(row.batch, chunk))
                count = offsets[group + 1] - offsets[group]
                reduction.finish(reduction.merge(state, head), place, group, count, extent.edges)


def _merged_run(first: Value, stop: Value, merged_span: Any) -> Value:
    """How many chunks the tail of `first` stands for, in a group that ends in chunk `stop`."""
    run = Variable(1)

    def is_merged() -> Value:
        longer = run.get() * FAN_IN
        return (longer <= merged_span) & ((first & (longer - 1)) == 0) & (first + longer <= stop)

    for _ in repeat(is_merged):
        run.set(run.get() * FAN_IN)
    return run.get()
