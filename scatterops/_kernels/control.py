"""Loops, branches and variables inside a kernel. The Python body of each runs once, to emit its code."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from llvmlite import ir

from .values import I64, Value, as_value, builder


class Variable:
    """A value that changes as the kernel runs. It keeps the kind and lanes that it starts with."""

    def __init__(self, first: Any) -> None:
        first = first if isinstance(first, Value) else as_value(first)
        self.kind, self.lanes = first.kind, first.lanes
        with builder().goto_entry_block():
            self.slot = builder().alloca(first.node.type)
        self.set(first)

    def get(self) -> Value:
        return Value(builder().load(self.slot), self.kind)

    def set(self, value: Any) -> None:
        builder().store(as_value(value, self.kind).spread(self.lanes).node, self.slot)

    def add(self, value: Any) -> None:
        self.set(self.get() + value)


class Variables:
    """A tuple of values that changes as the kernel runs."""

    def __init__(self, first: Sequence[Any]) -> None:
        self.fields = [Variable(value) for value in first]

    def get(self) -> tuple[Value, ...]:
        return tuple(field.get() for field in self.fields)

    def set(self, values: Sequence[Any]) -> None:
        for field, value in zip(self.fields, values, strict=True):
            field.set(value)


def when(condition: Value, likely: bool | None = None) -> AbstractContextManager[Any]:
    return builder().if_then(condition.node, likely)


def branch(condition: Value, likely: bool | None = None) -> AbstractContextManager[Any]:
    """`with branch(condition) as (then, otherwise):`, and then a `with` for each."""
    return builder().if_else(condition.node, likely)


def repeat(condition: Callable[[], Value]) -> Iterator[None]:
    """A while loop: `for _ in repeat(lambda: ...)`."""
    test, body, after = (builder().append_basic_block(name) for name in ("while", "body", "after"))
    builder().branch(test)
    builder().position_at_end(test)
    builder().cbranch(condition().node, body, after)
    builder().position_at_end(body)
    yield
    builder().branch(test).set_metadata("llvm.loop", _keep_rolled(builder().module))
    builder().position_at_end(after)


def _keep_rolled(module: ir.Module) -> ir.MDValue:
    """Kernels unroll and vectorise by hand. LLVM's unrolling triples the compile time, and its gathers are slow."""
    options = ["llvm.loop.unroll.disable"], ["llvm.loop.vectorize.enable", ir.IntType(1)(0)]
    node = ir.MDValue(module, [], name=str(len(module.metadata)))
    node.operands = (node, *map(module.add_metadata, options))
    return node


def loop(start: Any, stop: Any, step: Any = 1, kind: str = I64) -> Iterator[Value]:
    counter = Variable(as_value(start, kind))
    for _ in repeat(lambda: counter.get() < stop):
        yield counter.get()
        counter.add(step)


def runs(start: Any, stop: Value, length: int) -> Iterator[list[Value]]:
    """Like `loop`, over lists of `length` numbers, a power of two, and then over lists of one."""
    rest = stop - ((stop - start) & (length - 1))
    for first in loop(start, rest, length):
        yield [first + ahead for ahead in range(length)]
    if length > 1:
        yield from ([number] for number in loop(rest, stop))


def share(count: Value, part: Value, parts: Value) -> tuple[Value, Value]:
    """The bounds of one of several even parts of 0..count."""
    return count * part // parts, count * (part + 1) // parts


def unrolled(start: Any, stop: Value, times: int) -> Iterator[Value]:
    """Like `loop`, with the body emitted several times."""
    for run in runs(start, stop, times):
        yield from run


def search(count: Value, is_before: Callable[[Value], Value]) -> Value:
    """The first of 0..count for which `is_before` fails, by bisection. It stays in range on unsorted data."""
    low, high = Variable(as_value(0, count.kind)), Variable(count)
    for _ in repeat(lambda: low.get() < high.get()):
        middle = (low.get() + high.get()) >> 1
        with branch(is_before(middle)) as (before, after):
            with before:
                low.set(middle + 1)
            with after:
                high.set(middle)
    return low.get()
