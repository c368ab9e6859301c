"""From an index to offsets and an order, on the CPU."""

from __future__ import annotations

from ..control import Variable, loop, search, unrolled, when
from ..faults import check_entry, check_key
from ..tables import Table
from ..values import U64, Value, maximum, minimum, select
from .target import host

EDGES_AHEAD = 16
CACHED_KEYS = 16384  # checked and then read again from the cache


def find_offsets(keys: Table, offsets: Table, edges: Value, groups: Value, check: bool) -> None:
    # One more position, past the last edge, opens the groups that no edge names.
    for begin, end in host().ranges(edges + 1, most=CACHED_KEYS):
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
    for group in unrolled(before + 1, last + 1, 4):
        offsets[group] = stop
    continued = search(stop - begin, lambda edge: keys[begin + edge] <= before)
    for back in unrolled(1, stop - begin - continued + 1, 8):  # Backwards, so that each group keeps its first edge.
        offsets[keys[stop - back]] = stop - back
    start = Variable(stop)
    for back in unrolled(0, last - before, 2):
        start.set(minimum(start.get(), offsets[last - back]))
        offsets[last - back] = start.get()


def counting_sort(
    keys: Table, offsets: Table, order: Table, cursors: Table, totals: Table, sizes: list[Value], check: bool
) -> None:
    """Each slice of the edges counts its own groups, and then writes behind the slices before it."""
    edges, groups, slices = sizes
    buckets = groups + 1  # The last is for edges with no group.

    def bucket_of(key: Value) -> Value:
        return minimum(key.view(U64), groups).view(groups.kind)

    def share(count: Value, part: Value) -> tuple[Value, Value]:
        return count * part // slices, count * (part + 1) // slices

    for part in host().each(slices):
        for bucket in unrolled(part * buckets, (part + 1) * buckets, 8):
            cursors[bucket] = 0
        for edge in unrolled(*share(edges, part), 2):
            bucket = part * buckets + bucket_of(check_key(keys, edge, groups) if check else keys[edge])
            cursors[bucket] = cursors[bucket] + 1

    for block in host().each(slices):
        total = Variable(0)
        for part in loop(0, slices):
            for bucket in loop(*share(buckets, block)):
                total.add(cursors[part * buckets + bucket])
        totals[block] = total.get()

    for block in host().each(slices):
        position = Variable(0)
        for earlier in loop(0, block):
            position.add(totals[earlier])
        for bucket in loop(*share(buckets, block)):
            offsets[bucket] = position.get()
            for part in loop(0, slices):
                count = cursors[part * buckets + bucket]
                cursors[part * buckets + bucket] = position.get()
                position.add(count)

    for part in host().each(slices):
        begin, end = share(edges, part)
        for edge in loop(begin, end):
            later = part * buckets + bucket_of(keys[minimum(edge + EDGES_AHEAD, maximum(end - 1, begin))])
            host().prefetch(order.address + cursors[later] * order.row_stride)
            bucket = part * buckets + bucket_of(keys[edge])
            slot = cursors[bucket]
            cursors[bucket] = slot + 1
            # Another thread may change the index between the passes.
            order[select(slot < edges, slot, 0)] = edge
