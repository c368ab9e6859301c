"""Whether the rows that a graph's edges read in turn stay in the cache, judged from a sample of the edges."""

from __future__ import annotations

import numpy as np

from ..buffers import HOST, Buffer
from ..tables import Table
from ..unknowns import NeedsValues, Unknown
from .tuning import BEYOND_CACHE

LARGE = BEYOND_CACHE // 8  # items. Only a call with so large an array looks, since it then cannot be replayed.
CROWDED = 20 << 20  # bytes. Such rows would fit the cache alone, but not beside what streams through it.


def crowd_the_cache(numbers: int, bytes_each: int) -> bool:
    return numbers >= LARGE and numbers * bytes_each >= CROWDED


def are_mostly_new(rows: Table, edges: int, count: int, together: int = 1) -> bool:
    """Whether a run of edges seldom repeats a row. If it does, as in a mesh or a batch, whole rows stay cached.

    Short rows count as one where `together` of them share a cache line.
    """
    if isinstance(rows.address, Unknown):
        raise NeedsValues
    entries = Buffer(rows.address, (edges,), (rows.row_stride,), rows.format, HOST, None).as_numpy()
    run = np.sort(entries[edges // 2 :][:count]) // together
    return bool(2 * np.count_nonzero(np.diff(run)) >= count)
