"""Bad indices and offsets: how a kernel finds them, and the errors that they become."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any, NoReturn

from .control import when
from .tables import Table
from .target import target
from .values import U64, Value

RECORD_WORDS = 4  # fault, position, value, limit
UNSIGNED = 16  # added to a fault whose value is a uint64


class Fault(enum.IntEnum):
    INDEX = 1
    SOURCE = 2
    TARGET = 3
    OFFSET = 4
    UNSORTED = 5
    FALLING = 6


_ERRORS = {
    Fault.INDEX: (IndexError, "index has {value} at position {position}, outside [0, {limit})"),
    Fault.SOURCE: (IndexError, "edge_index has source {value} at position {position}, outside [0, {limit})"),
    Fault.TARGET: (IndexError, "edge_index has target {value} at position {position}, outside [0, {limit})"),
    Fault.OFFSET: (IndexError, "indptr has {value} at position {position}, outside [0, {limit}]"),
    Fault.UNSORTED: (
        ValueError,
        "index must ascend, but has {value} at position {position}, after {limit}; scatter takes any order",
    ),
    Fault.FALLING: (ValueError, "indptr must not fall, but has {value} at position {position}, after {limit}"),
}


def raise_fault(record: Sequence[int], context: str = "") -> NoReturn:
    fault, position, value, limit = record[:RECORD_WORDS]
    error, message = _ERRORS[Fault(fault % UNSIGNED)]
    value = value % 2**64 if fault > UNSIGNED else value
    raise error(message.format(value=value, position=position, limit=limit) + context)


def require(holds: Value, fault: Fault, table: Table, position: Any, value: Value, limit: Any) -> None:
    with when(~holds, likely=False):
        target().report(fault + UNSIGNED * (table.format == U64), position, value, limit)


def check_key(keys: Table, position: Value, groups: Value) -> Value:
    """Reads an entry of an index, and reports it if it names no group."""
    key = keys[position]
    require(key.below(groups), Fault.INDEX, keys, position, key, groups)
    return key


def check_ascent(table: Table, position: Value, is_first: Value, fault: Fault) -> None:
    with when(~is_first):
        value, previous = table[position], table[position - 1]
        require(value >= previous, fault, table, position, value, previous)


def check_entry(keys: Table, position: Value, groups: Value, ascending: bool) -> None:
    check_key(keys, position, groups)
    if ascending:
        check_ascent(keys, position, position == 0, Fault.UNSORTED)


def check_offset(offsets: Table, position: Value, is_first: Value, edges: Value) -> None:
    offset = offsets[position]
    require(offset.view(U64) <= edges, Fault.OFFSET, offsets, position, offset, edges)
    check_ascent(offsets, position, is_first, Fault.FALLING)
