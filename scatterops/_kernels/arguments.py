"""Splits a kernel's arguments into a signature, which is compiled in, and 64-bit words, which are passed.

Integers and a table's address and strides are words. Lists and named tuples are taken apart.
Anything else, such as a string, a bool, None, a `Fixed` or a `Tile`, selects a specialisation.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from .formats import ITEM_SIZE
from .tables import Table
from .target import Tile
from .unknowns import Unknown
from .values import Value, as_value


class Fixed(int):
    """An integer that is compiled in. The kernel still gets a `Value`."""


def pack(arguments: Iterable[Any], words: list[int]) -> tuple[Any, ...]:
    signature: list[Any] = []
    for argument in arguments:
        kind = type(argument)
        if kind is int or kind is Unknown:
            words.append(argument)
            signature.append(int)
        elif kind is Table:
            words += (argument.address, argument.batch_stride, argument.row_stride)
            is_dense = argument.row_stride == ITEM_SIZE[argument.format]
            signature.append((Table, (argument.format, argument.role, argument.per), is_dense))
        elif kind is not Tile and isinstance(argument, (list, tuple)):
            signature.append((kind, pack(argument, words)))
        else:
            signature.append(argument)
    return tuple(signature)


def unpack(signature: Iterable[Any], words: Iterator[Value]) -> list[Any]:
    arguments: list[Any] = []
    for entry in signature:
        if entry is int:
            arguments.append(next(words))
        elif type(entry) is Fixed:
            arguments.append(as_value(entry))
        elif type(entry) is not tuple:
            arguments.append(entry)
        elif entry[0] is Table:
            table = Table(next(words), next(words), next(words), *entry[1])
            table.row_stride = ITEM_SIZE[table.format] if entry[2] else table.row_stride
            arguments.append(table)
        else:
            kind, fields = entry[0], unpack(entry[1], words)
            arguments.append(kind(*fields) if hasattr(kind, "_fields") else fields)
    return arguments
