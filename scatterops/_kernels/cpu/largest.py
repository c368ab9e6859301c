"""The largest entry of an index, which sets the length of a result."""

from __future__ import annotations

from ..control import Variable, runs
from ..indexing import rank_of_zero
from ..tables import Table
from ..target import FIRST_COLUMN
from ..values import I64, U64, Value, constant, maximum
from .target import host

LANES = 32
KEYS_IN_AN_ITEM = 4


def find_largest(keys: Table, count: Value, ranked: Value) -> None:
    """Leaves it at `ranked`, with its top bit flipped if it is signed."""
    for _ in host().each(1):
        host().store(ranked, constant(0, U64))
    for begin, end in host().ranges(count):
        best = Variable(keys.fetch(FIRST_COLUMN, begin).spread(LANES))
        for run in runs(begin, end, LANES):
            host().follow(keys, run[0])
            best.set(maximum(best.get(), keys.fetch_rows(FIRST_COLUMN, run[0], len(run)).spread(LANES)))
        host().raise_atomically(ranked, best.get().fold(maximum).to(I64).view(U64) ^ rank_of_zero(keys.format))
