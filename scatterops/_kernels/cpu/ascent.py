"""Whether an index ascends, as a batch's index of graphs does. Its edges then need no sort."""

from __future__ import annotations

import numpy as np

from ..control import loop, when
from ..formats import INTEGERS
from ..reducers import REDUCERS
from ..reductions import Reduction
from ..tables import Table
from ..target import Extent
from ..values import F32, F64, Value, as_value, maximum
from .slicing import NARROW, NARROW_REDUCERS, has_few_groups
from .target import host

FEWEST_EDGES, UNCACHED_EDGES = 1 << 13, 1 << 18
SAMPLES, BLOCK = 8, 4096
ANY_GROUPS = 2**63 - 1  # The range is checked later.
_ENTRY_AT = {format: np.ctypeslib.as_ctypes_type(np.dtype(format)).from_address for format in INTEGERS}


def is_worth_knowing(extent: Extent, reducer: str) -> bool:
    """It saves a sort, or a table in which each edge would wait for the one before. Short groups hardly wait."""
    _, edges, groups, _, width = extent
    if edges < FEWEST_EDGES:
        return False
    if width > NARROW and reducer in ("sum", "mean") and has_few_groups(extent):
        return False  # Their tables are more exact, and nearly as fast.
    if width <= NARROW and reducer == "mul":
        return False  # In lanes, a part of a product could overflow before it met the zero that came first.
    if width > (NARROW if reducer in NARROW_REDUCERS else 1):
        return 4 * edges >= groups
    return edges >= groups * (2 if edges >= UNCACHED_EDGES else 8)


def as_exact_as_unsorted(reduction: Reduction, extent: Extent) -> Reduction:
    """Narrow rows in any other order are summed in float64."""
    if extent.width <= NARROW and reduction.message.work == F32 and REDUCERS[reduction.reducer].is_sum:
        return reduction._replace(message=reduction.message._replace(work=F64))
    return reduction


def is_possible(address: int, stride: int, format: str, edges: int) -> bool:
    """A few entries spare most unsorted indices a launch."""
    entry_at, last = _ENTRY_AT[format], edges - 1
    before = entry_at(address).value
    for sample in range(1, SAMPLES + 1):
        entry = entry_at(address + last * sample // SAMPLES * stride).value
        if entry < before:
            return False
        before = entry
    return True


def find_descent(keys: Table, edges: Value, found: Table) -> None:
    """Sets a word that was 0 if an entry is below the one before it."""
    for begin, end in host().blocks(edges, BLOCK):
        with when(found[0] == 0):
            suspect = host().sound_until(keys, begin, end, as_value(ANY_GROUPS), ascending=True)
            for edge in loop(maximum(suspect, 1), end):
                with when(keys[edge] < keys[edge - 1]):
                    found[0] = 1
