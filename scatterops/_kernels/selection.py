"""Exact quantiles, for both devices, in a bounded number of passes and with no scratch memory.

The k-th smallest value is the largest pivot with at most k values below it. A short group tries its own
values as pivots, and a long one builds the answer's bits from the top, two at a time. No order of the
values makes either slower. The CPU sorts its short groups instead (`cpu/ranking.py`).
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from .control import Variable, Variables, branch, loop, search, when
from .formats import FORMATS, work_kind
from .prefetching import prefetch_scattered
from .reductions import Segments
from .tables import Table
from .target import Extent, Place, Row, Team, Tile, target
from .values import BITS, F64, I32, I64, Value, clamp, constant, maximum, minimum, select

LONG_GROUP = 256  # a group with more edges gets a team of its own
PIVOTS = 3  # tried in one pass
ROWS_AHEAD, CACHED_NUMBERS = 32, 1 << 19


class Quantile(NamedTuple):
    source: Table
    segments: Segments
    outputs: list[Table]  # the value, and if wanted: the edges of its two neighbours, and the upper one's weight
    q_bits: Any
    position: str


class Selection:
    """One vector of columns of one group. Values are compared as integers that order like them."""

    most_lanes = 8

    def __init__(
        self, job: Quantile, extent: Extent, place: Place, group: Value, begin: Value, end: Value, team: Team
    ) -> None:
        """The bounds are those that chose the kernel. Read again, they could have changed and overflow its stack."""
        self.job, self.extent, self.place, self.group, self.team = job, extent, place, group, team
        self.begin, self.end = begin, end
        self.bits = BITS[FORMATS[job.source.format].stored]
        self.kind = I64 if self.bits == 64 else I32
        self.sign = 2 ** (self.bits - 1)

    def key_at(self, position: Value) -> Value:
        stored = self.job.source.fetch(self.place, self.job.segments.edge_at(position).id)
        signed = stored.view(f"int{self.bits}").to(self.kind)
        return select(signed < 0, -(signed & (self.sign - 1)), signed)

    def value_of(self, key: Value) -> Value:
        stored = select(key < 0, -key | -self.sign, key).to(f"int{self.bits}")
        return self.job.source.decode(stored.view(FORMATS[self.job.source.format].stored))

    def keys(self, in_flight: int = 1) -> Iterator[tuple[Value, Value]]:
        first, step = self.begin + self.team.rank, self.team.size
        if in_flight > 1:
            rest = first + (self.end - self.begin) // (in_flight * step) * (in_flight * step)
            for batch in loop(first, rest, in_flight * step):
                yield from [(batch + n * step, self.key_at(batch + n * step)) for n in range(in_flight)]
            first = rest
        for position in loop(first, self.end, step):
            if target().prefetches and self.place.lanes >= (8 if self.job.segments.order else 16):
                later = self.job.segments.edge_at(minimum(position + 2 * ROWS_AHEAD, self.end - 1))
                self.job.source.prefetch(self.place, later.id, level=1)
            yield position, self.key_at(position)

    def raise_to(self, best: Variable, pivots: Sequence[Value], rank: Value, in_flight: int = 1) -> None:
        counts = Variables([constant(0, self.job.position, self.place.lanes)] * len(pivots))
        for _, key in self.keys(in_flight):
            counts.set([n + (key < pivot).to(n.kind) for n, pivot in zip(counts.get(), pivots, strict=True)])
        for count, pivot in zip(counts.get(), pivots, strict=True):
            fits = self.team.combine(count, operator.add) <= rank.to(count.kind)
            best.set(select(fits, maximum(best.get(), pivot), best.get()))

    def smallest(self, rank: Value) -> Value:
        best = Variable(constant(-self.sign, self.kind, self.place.lanes))
        with branch(self.end - self.begin <= PIVOTS * self.bits // 2) as (short, long):
            with short:
                for first in loop(self.begin, self.end, PIVOTS):
                    self.raise_to(best, [self.key_at(minimum(first + n, self.end - 1)) for n in range(PIVOTS)], rank)
            with long:
                for done in loop(2, self.bits + 1, 2, self.kind):
                    unit = 1 << (self.bits - done)
                    self.raise_to(best, [best.get() + unit * digit for digit in (1, 2, 3)], rank, self.team.in_flight)
        return best.get()

    def neighbours(self, rank: Value) -> tuple[Value, Value, Value]:
        """The keys of this rank and the next, and whether the group holds a NaN, which then stands for both."""
        lower, lanes = self.smallest(rank), self.place.lanes
        top = constant(self.sign - 1, self.kind, lanes)
        found = Variables([constant(0, self.job.position, lanes), top, constant(0, I32, lanes)])
        for _, key in self.keys():
            reached, above, nans = found.get()
            found.set([
                reached + (key <= lower).to(reached.kind),
                minimum(above, select(key > lower, key, top)),
                nans | self.value_of(key).is_nan().to(I32),
            ])  # fmt: skip
        reached, above, nans = map(self.team.combine, found.get(), (operator.add, minimum, operator.or_))
        return lower, select(reached > (rank + 1).to(reached.kind), lower, above), nans != 0

    def first_edges(self, wanted: Sequence[Value], has_nan: Value) -> list[Value]:
        none = self.extent.edges.to(self.job.position).spread(self.place.lanes)
        firsts = [Variable(none) for _ in wanted]
        for position, key in self.keys():
            edge = self.job.segments.edge_at(position).id.to(none.kind)
            for first, sought in zip(firsts, wanted, strict=True):
                matches = select(has_nan, self.value_of(key).is_nan(), key == sought)
                first.set(minimum(first.get(), select(matches, edge, none)))
        return [self.team.combine(first.get(), minimum) for first in firsts]

    def run(self) -> None:
        count = self.end - self.begin
        exact_rank = target().rounded_product(self.job.q_bits.view(F64), maximum(count - 1, 0).to(F64))
        rank = exact_rank.to(I64)
        weight = exact_rank - rank
        lower, upper, has_nan = self.neighbours(rank)
        upper = select(weight > 0, upper, lower)
        value = _interpolate(self.value_of(lower).to(F64), self.value_of(upper).to(F64), weight)
        results = [select(count > 0, select(has_nan, math.nan, value), 0).to(work_kind(self.job.source.format))]
        if len(self.job.outputs) > 1:
            results += [*self.first_edges([lower, upper], has_nan), weight]
        with when(constant(0, I64) == self.team.rank):
            for output, result in zip(self.job.outputs, results, strict=True):
                output.store(self.place, self.group, result)


def _bounds(job: Quantile, extent: Extent, group: Value) -> tuple[Value, Value]:
    begin = clamp(job.segments.offsets[group], 0, extent.edges)
    return begin, clamp(job.segments.offsets[group + 1], begin, extent.edges)


def _interpolate(low: Value, high: Value, weight: Value) -> Value:
    times, gap = target().rounded_product, high - low
    from_nearer_end = select(weight < 0.5, low + times(gap, weight), high - times(gap, 1 - weight))
    blended = times(low, 1 - weight) + times(high, weight)
    return select(low == high, low, select(abs(gap) < math.inf, from_nearer_end, blended))


def _prefetch_later_rows(job: Quantile, extent: Extent, tile: Tile, row: Row, begin: Value, end: Value) -> None:
    """As many as this group has. Each group would otherwise wait for its own."""
    with when(extent.edges * extent.width >= CACHED_NUMBERS):
        for position in loop(begin, end):
            later = job.segments.edge_at(minimum(position + ROWS_AHEAD, extent.edges - 1))
            list(prefetch_scattered([job.source], row.batch, later, extent, tile).during(row.places()))


def select_in_short_groups(job: Quantile, extent: Extent, tile: Tile, selection: type[Selection]) -> None:
    for group, row in target().rows(extent.groups, extent, tile):
        begin, end = _bounds(job, extent, group)
        with when(end - begin <= LONG_GROUP):
            if target().prefetches and (job.segments.order or tile.lanes >= 8):
                _prefetch_later_rows(job, extent, tile, row, begin, end)
            for place in row.places():
                selection(job, extent, place, group, begin, end, Team()).run()


def select_in_long_groups(job: Quantile, extent: Extent, tile: Tile, samples: Value) -> None:
    """Every long group holds a position that is a multiple of LONG_GROUP, and the first of those does its work."""
    vectors = tile.vectors_in(extent.width)
    for item, team in target().each_by_team(extent.batches * samples * vectors):
        rest, slot = divmod(item, vectors)
        batch, sample = divmod(rest, samples)
        position = sample * LONG_GROUP
        group = search(extent.groups - 1, lambda group: job.segments.offsets[group + 1] <= position)  # noqa: B023
        begin, end = _bounds(job, extent, group)
        with when((end - begin > LONG_GROUP) & (position - begin).below(LONG_GROUP)):
            column = minimum(slot * tile.lanes, extent.width - tile.lanes)
            Selection(job, extent, Place(batch, 0, column, tile.lanes, slot), group, begin, end, team).run()
