"""From an index to offsets and an order, on the CPU."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

from ..control import Variable, loop, runs, search, share, unrolled, when
from ..faults import check_entry, check_key
from ..formats import ITEM_SIZE
from ..prefetching import CACHE_LINE
from ..tables import Table
from ..target import FIRST_COLUMN
from ..values import I64, U64, Value, as_value, constant, lane_numbers, maximum, minimum, select
from .target import host

TOGETHER = 4  # A load waits to learn where earlier stores go, so this many edges load before any of them stores.
SCANNED = 8
CURSOR_GAP = 1024  # between the slices, or each thread would prefetch lines that the next one writes
CURSORS_AHEAD = 256
CACHED_KEYS = 2048  # checked and then read again from L1
CACHED_ORDER = 1 << 18  # The slots of a longer order are asked for early.


def find_offsets(keys: Table, offsets: Table, edges: Value, groups: Value, check: bool) -> None:
    # One more position, past the last edge, opens the groups that no edge names.
    for begin, end in host().blocks(edges + 1, CACHED_KEYS):
        stop = minimum(end, edges)
        if check:
            for edge in loop(host().sound_until(keys, maximum(begin - 1, 0), stop, groups, True), stop):
                check_entry(keys, edge, groups, ascending=True)
        with when(~host().has_failed()):
            before, last = Variable(-1), Variable(groups)
            with when(begin > 0):
                before.set(keys[begin - 1])
            with when(end <= edges):
                last.set(keys[end - 1])
            _open_groups(keys, offsets, begin, stop, before.get(), last.get())


def _open_groups(keys: Table, offsets: Table, begin: Value, stop: Value, before: Value, last: Value) -> None:
    """Writes the offsets of the groups after `before`, up to `last`, with no branch to mispredict."""
    for run in runs(before + 1, last + 1, SCANNED):
        offsets[run[0]] = as_value(stop, offsets.format).spread(len(run))
    continued = search(stop - begin, lambda edge: keys[begin + edge] <= before)
    for run in runs(1, stop - begin - continued + 1, 4 * TOGETHER):  # Runs of eight are a tenth slower on Zen 3.
        for ahead in run[:: CACHE_LINE // ITEM_SIZE[keys.format]]:
            keys.prefetch(FIRST_COLUMN, stop + ahead)  # The next block arrives while this one is read from L1.
        for first in range(0, len(run), TOGETHER):  # Backwards, so that each group keeps its first edge.
            for back, key in [(back, keys[stop - back]) for back in run[first : first + TOGETHER]]:
                offsets[key] = stop - back
    # An empty group starts where the next one does: a running minimum from the back, a vector at a time.
    start, rest = Variable(as_value(stop, offsets.format).spread(SCANNED)), (last - before) & (SCANNED - 1)
    for done in loop(SCANNED, last - before + 1, SCANNED):
        starts = offsets.fetch_rows(FIRST_COLUMN, last + 1 - done, SCANNED)
        for step in (1, 2, 4):
            starts = minimum(starts, starts.shuffle([min(lane + step, SCANNED - 1) for lane in range(SCANNED)]))
        offsets[last + 1 - done] = minimum(starts, start.get())
        start.set(minimum(start.get(), starts.shuffle([0] * SCANNED)))
    following = Variable(start.get().shuffle([0]))
    for back in loop(0, rest):
        following.set(minimum(following.get(), offsets[before + rest - back]))
        offsets[before + rest - back] = following.get()


class Counting(NamedTuple):
    """The sizes and scratch of a counting sort."""

    edges: Any
    groups: Any
    slices: Any
    cursors: Table  # a batch for each slice, and a row for each bucket
    totals: Table  # for each slice


class Partition(NamedTuple):
    """A first sort into buckets of 2^`shift` groups, each of which is then sorted within the cache."""

    shift: Any
    starts: Table
    entries: Table  # an edge, and in the low `shift` bits its group within the bucket


def advance(cursors: Table, buckets: list[Value], step: int) -> list[Value]:
    """Moves each bucket's cursor in turn, and gives where it was."""
    slots = []
    for bucket in buckets:
        slots.append(cursors[bucket])
        cursors[bucket] = slots[-1] + step
    return slots


def _open_buckets(counting: Counting, starts: Table, run: list[Value], position: Value) -> Value:
    """Turns their counts into cursors, from `position` on, and gives the position after them."""
    cursors, first, lanes = counting.cursors, run[0], len(run)
    sizes = Variable(constant(0, cursors.format, lanes))
    for part in loop(0, counting.slices):
        host().prefetch_to_write(cursors.batch(part).from_row(first + CURSORS_AHEAD).address)
        sizes.add(cursors.batch(part).fetch_rows(FIRST_COLUMN, first, lanes))
    ends = sizes.get()
    for step in (1 << level for level in range(lanes.bit_length() - 1)):
        ends += select(lane_numbers(lanes) >= step, ends.shuffle([max(lane - step, 0) for lane in range(lanes)]), 0)
    cursor = Variable(ends - sizes.get() + position.to(ends.kind))
    starts[first] = cursor.get()
    for part in loop(0, counting.slices):
        counts = cursors.batch(part).fetch_rows(FIRST_COLUMN, first, lanes)
        cursors.batch(part)[first] = cursor.get()
        cursor.add(counts)
    return position + ends.scalars()[-1]


def counting_sort(
    keys: Table, offsets: Table, order: Table, counting: Counting, partition: Partition | None, check: bool
) -> None:
    """Each slice of the edges counts its own buckets, and then writes behind the slices before it."""
    edges, groups, slices, cursors, totals = counting
    shift, starts, moved = partition or (0, offsets, order)
    buckets, edges_ahead = (groups >> shift) + 1, host().tuning.words_ahead
    prefetched = select(edges > CACHED_ORDER, edges - edges_ahead, 0)
    prefetch_slot = host().prefetch_to_write if host().fetches_far else host().prefetch

    def group_of(key: Value) -> Value:
        """One more than the last is for edges with no group."""
        return minimum(key.view(U64), groups).view(I64)

    for part in host().each(slices):
        for bucket in unrolled(0, buckets, 8):
            cursors.batch(part)[bucket] = 0
        for run in runs(*share(edges, part, slices), TOGETHER):
            host().follow(keys, run[0])
            found = [group_of(check_key(keys, edge, groups) if check else keys[edge]) for edge in run]
            advance(cursors.batch(part), [group >> shift for group in found], 1)

    for block in host().each(slices):
        total = Variable(0)
        for part in loop(0, slices):
            for run in runs(*share(buckets, block, slices), SCANNED):
                host().follow(cursors, run[0], part)
                total.add(cursors.batch(part).fetch_rows(FIRST_COLUMN, run[0], len(run)).fold(operator.add))
        totals[block] = total.get()

    for block in host().each(slices):
        position = Variable(0)
        for earlier in loop(0, block):
            position.add(totals[earlier])
        for run in runs(*share(buckets, block, slices), SCANNED):
            position.set(_open_buckets(counting, starts, run, position.get()))

    for part in host().each(slices):
        for run in runs(*share(edges, part, slices), TOGETHER):
            if not partition:
                with when(run[-1] < prefetched):
                    for edge in run:
                        cursor = cursors.batch(part)[group_of(keys[edge + edges_ahead])]
                        prefetch_slot(order.address + cursor * order.row_stride)
            host().follow(keys, run[0])
            found = [group_of(keys[edge]) for edge in run]
            slots = advance(cursors.batch(part), [group >> shift for group in found], 1)
            for edge, group, slot in zip(run, found, slots, strict=True):
                slot = minimum(slot, edges - 1)  # Another thread may change the index between the passes.
                moved[slot] = edge << shift | group & ((1 << shift) - 1) if partition else edge
                if partition:
                    host().prefetch_to_write(moved.address + slot * moved.row_stride + CACHE_LINE)

    if partition:
        for bucket, _ in host().ranges(buckets, most=1):
            end = select(bucket + 1 < buckets, starts[minimum(bucket + 1, buckets - 1)], edges)
            _sort_bucket(partition, offsets, order, bucket, starts[bucket], end, groups)


def _sort_bucket(
    partition: Partition, offsets: Table, order: Table, bucket: Value, begin: Value, end: Value, groups: Value
) -> None:
    """The offsets count up to each group's end, and then down to its start as it is filled from the back."""
    first = bucket << partition.shift
    size = minimum(1 << partition.shift, groups + 1 - first)

    def group_of(entry: Value) -> Value:
        return first + minimum(entry & ((1 << partition.shift) - 1), size - 1)

    for group in unrolled(first, first + size, 8):
        offsets[group] = 0
    for run in runs(begin, end, TOGETHER):
        host().prefetch_to_write(order.address + run[0] * order.row_stride)  # Or the stores below wait in turn.
        advance(offsets, [group_of(partition.entries[position]) for position in run], 1)
    total = Variable(begin)
    for group in unrolled(first, first + size, 2):
        total.add(offsets[group])
        offsets[group] = total.get()
    for run in runs(1, end - begin + 1, TOGETHER):
        entries = [partition.entries[end - back] for back in run]
        for entry, slot in zip(entries, advance(offsets, [*map(group_of, entries)], -1), strict=True):
            order[slot - 1] = entry >> partition.shift
