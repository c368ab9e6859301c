"""Small kernels over indices and offsets, for both devices."""

from __future__ import annotations

import functools
import operator
from typing import Any, NamedTuple

from .control import Variable, branch, loop, repeat, runs, search, when
from .faults import Fault, check_ascent, check_entry, check_key, check_offset, require
from .tables import Table
from .target import FIRST_COLUMN, Extent, Tile, target
from .values import I64, U64, Value, clamp, constant, maximum, minimum, select

NO_GROUP = -1
FILL_LANES = 16


class Span(NamedTuple):
    """The axes along which an N-D index varies: `outer` before the reduced one, and `inner` after it."""

    outer: Any
    edges: Any
    groups: Any
    inner: Any


class KeyRows(NamedTuple):
    """Keys that are `count` rows, one after another. Each serves `repeats` batches in turn, and then they cycle."""

    count: Any
    repeats: Any


def first_key(rows: KeyRows | None, batch: Any, extent: Extent) -> Any:
    if rows is None:
        return 0
    row = Variable(batch)
    with when((rows.repeats > 1) | (batch >= rows.count), likely=False):  # Dividing would slow short batches down.
        row.set(batch // rows.repeats % rows.count)
    return row.get() * extent.edges


def rank_of_zero(format: str) -> int:
    """A key plus this, modulo 2^64, keeps its order in an unsigned atomic maximum."""
    return 0 if format == U64 else 2**63


def check_index(keys: Table, edges: Value, groups: Value, ascending: bool) -> None:
    for edge in target().suspects(keys, edges, groups, ascending):
        check_entry(keys, edge, groups, ascending)


def check_offsets(offsets: Table, span: Span) -> None:
    for position in target().suspects(offsets, span.outer * (span.groups + 1), span.edges + 1, ascending=True):
        check_offset(offsets, position, position % (span.groups + 1) == 0, span.edges)


def flatten_index(index: Table, keys: Table, span: Span, ascending: bool) -> None:
    """Checks an N-D index, and numbers its groups as the rows of the folded output."""
    length, block, count = target().run_length, span.edges * span.inner, span.outer * span.edges * span.inner
    for run in target().each((count + (length - 1)) // length):
        # Dividing for each entry would cost a CPU more than the rest of the call.
        begin, end = run * length, minimum((run + 1) * length, count)
        inner = Variable(begin % span.inner)
        for outer in loop(begin // block, (end - 1) // block + 1):
            for position in loop(maximum(begin, outer * block), minimum(end, (outer + 1) * block)):
                key = check_key(index, position, span.groups)
                if ascending:
                    check_ascent(index, position, position < outer * block + span.inner, Fault.UNSORTED)
                row = (outer * span.groups + key) * span.inner + inner.get()
                keys[position] = select(key.below(span.groups), row, NO_GROUP)
                inner.set(select(inner.get() + 1 < span.inner, inner.get() + 1, 0))


def expand_offsets(offsets: Table, keys: Table, span: Span, values: Table | None = None) -> None:
    """Gives each edge the number of its group, or else the group's entry in `values` and 0 where it has none."""
    length = target().run_length
    count = (span.edges + (length - 1)) // length
    for item in target().each(span.outer * count):
        outer, run = divmod(item, count)
        _expand_run(offsets, keys, span, values, outer, run * length, minimum((run + 1) * length, span.edges))


def _expand_run(
    offsets: Table, keys: Table, span: Span, values: Table | None, outer: Value, begin: Value, end: Value
) -> None:
    offsets, keys = offsets.from_row(outer * (span.groups + 1)), keys.from_row(outer * span.edges)
    passed = Variable(search(span.groups + 1, lambda entry: offsets[entry] <= begin))
    position, lanes = Variable(begin), min(target().run_length, FILL_LANES)

    def key_of(group: Value) -> Value:
        return (outer * span.groups + group if values is None else values[group]).to(keys.format)

    def overfill() -> None:
        """Writing on past its end, which later groups overwrite, saves a short group its loop."""
        room, last = maximum(end - begin - lanes, 0), Variable(select(passed.get() > 0, span.groups, -1))
        for _ in repeat(lambda: passed.get() <= last.get()):
            stop = offsets[passed.get()]
            with branch((stop - begin).below(room), likely=True) as (has_room, is_cramped):
                with has_room:
                    spread = key_of(passed.get() - 1).spread(lanes)
                    keys[position.get()] = spread
                    with when(stop - position.get() > lanes, likely=False):
                        for edge in loop(position.get() + lanes, stop, lanes):
                            keys[edge] = spread
                    position.set(stop)
                    passed.add(1)
                with is_cramped:
                    last.set(-1)

    for _ in repeat(lambda: position.get() < end):
        if lanes > 1:
            overfill()
        group, key = passed.get() - 1, Variable(constant(NO_GROUP if values is None else 0, keys.format))
        following = offsets[minimum(passed.get(), span.groups)]
        until = select(group < span.groups, clamp(following, position.get(), end), end)
        with when(group.below(span.groups), likely=True):
            key.set(key_of(group))
        for run in runs(position.get(), until, lanes):
            keys[run[0]] = key.get().spread(len(run))
        position.set(until)
        passed.add(1)


def convert_positions(old: Table, new: Table, span: Span, extent: Extent, tile: Tile, flatten: bool) -> None:
    """Between positions along the reduced axis and positions among the folded edges."""
    for group, row in target().rows(extent.groups, extent, tile):
        for place in row.places():
            position = old.load(place, group).to(I64)
            if flatten:
                flat = (group // (span.groups * span.inner) * span.edges + position) * span.inner + group % span.inner
                new.store(place, group, select(position.below(span.edges), flat, extent.edges))
            else:
                along = Variable(span.edges)
                with when(position.below(extent.edges)):
                    along.set(position // span.inner % span.edges)
                new.store(place, group, along.get())


def copy_checked(ends: list[Table], copies: list[Table], edges: Value, sizes: list[Value]) -> None:
    """Of an index, or of a graph's two. An edge with a bad end loses both, so every later kernel skips it."""
    faults = [Fault.INDEX] if len(ends) == 1 else [Fault.SOURCE, Fault.TARGET]
    for run in target().each_run(edges):
        found = [end.fetch_rows(FIRST_COLUMN, run[0], len(run)).to(I64) for end in ends]
        is_valid = functools.reduce(operator.and_, map(Value.below, found, sizes))
        with when(~is_valid.fold(operator.and_), likely=False):
            for edge, *keys in zip(run, *map(Value.scalars, found), strict=True):
                for key, end, size, fault in zip(keys, ends, sizes, faults, strict=True):
                    require(key.below(size), fault, end, edge, key, size)
        for copy, keys_found in zip(copies, found, strict=True):
            copy[run[0]] = select(is_valid, keys_found, NO_GROUP)


def permute(values: Table, order: Table, out: Table, count: Value) -> None:
    for position in target().each(count):
        out[position] = values[order[position]]


def differences(offsets: Table, counts: Table, groups: Value) -> None:
    for group in target().each(groups):
        counts[group] = offsets[group + 1] - offsets[group]


def count_up(out: Table, count: Value, first: Value, step: Value) -> None:
    for position in target().each(count):
        out[position] = first + position * step


def convert(values: Table, out: Table, count: Value) -> None:
    for position in target().each(count):
        out[position] = values[position]
