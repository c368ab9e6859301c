"""The CPU as a kernel sees it.

Every thread runs the whole kernel on one shared block of words, the job. Each parallel loop is a phase:
threads claim its tasks, and wait at its end until all are done. A waiting thread only ever waits for a
running one, so any number of threads may join, early or late. A late one may find the call's memory freed, so
a kernel touches only the job outside its tasks.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

from llvmlite import ir

from ..control import Variable, loop, repeat, runs, when
from ..faults import RECORD_WORDS
from ..formats import round_to_small_float
from ..tables import Table
from ..target import FIRST_COLUMN, Extent, Target, Team, Tile, target
from ..values import (
    BITS,
    BOOL,
    F32,
    I32,
    I64,
    U8,
    U16,
    U32,
    Value,
    as_value,
    blend,
    builder,
    call,
    constant,
    ir_type,
    is_float,
    maximum,
    minimum,
    select,
)
from . import exponentials
from .rows import HostRow
from .tuning import Tuning

MOST_PHASES = 6
LAST_CLAIMS = 4  # The last claims are 2^4 times shorter than the first.
SCREENED = 8
UNCACHED_BYTES = 16  # the size and alignment of a store around the cache. Wider ones are no faster.
# The job starts with the fault record and two counters for each phase. Then come the address of the
# system's yield function, what share of the tasks that are left a claim takes, and the kernel's arguments.
ZEROED_WORDS = RECORD_WORDS + 2 * MOST_PHASES
YIELD_WORD, CLAIMS_WORD, FIRST_ARGUMENT = range(ZEROED_WORDS, ZEROED_WORDS + 3)


def _pointer(address: Value, kind: ir.Type) -> ir.Value:
    return builder().bitcast(_byte_pointer(address.node), kind.as_pointer())


def _byte_pointer(address: ir.Value) -> ir.Value:
    """A sum becomes a base and offsets. As an integer, each address in a loop would get a counter of its own."""
    if getattr(address, "opname", None) == "add" and not isinstance(address.operands[0], ir.Constant):
        base, offset = address.operands
        return builder().gep(_byte_pointer(base), [offset])
    return builder().inttoptr(address, ir_type(U8).as_pointer())


def _prefetch(address: Value, level: int, will_write: bool) -> None:
    intent, locality, is_data = (constant(flag, I32) for flag in (will_write, 4 - level, True))
    call("llvm.prefetch.p0", None, Value(_pointer(address, ir_type(U8)), I64), intent, locality, is_data)


class HostTarget(Target):
    prefetches = True
    run_length = 4096

    def __init__(self, job: Value, tuning: Tuning, converts_half: bool, register_bits: int | None) -> None:
        self.job = job
        self.tuning = tuning
        self.overruns_rows = tuning.overruns_rows
        self.follows_edges = tuning.follows_edges
        self.fetches_far = tuning.fetches_far
        self.bypasses_from = tuning.bypasses_from if register_bits else None  # See `store_uncached`.
        self.converts_half = converts_half
        self.register_bits = register_bits
        self.phases = 0
        self.is_in_task = False

    def word(self, number: int) -> Value:
        return Value(builder().load(self._shared_word(number), align=1), I64)

    def _data(self, address: Value, kind: ir.Type) -> ir.Value:
        assert self.is_in_task, "a kernel touches memory outside its tasks"
        return _pointer(address, kind)

    def _shared_word(self, number: int) -> ir.Value:
        return _pointer(self.job + 8 * number, ir_type(I64))

    def _read_shared(self, number: int) -> Value:
        return Value(builder().load_atomic(self._shared_word(number), "acquire", 8), I64)

    def _add_shared(self, number: int, amount: Value) -> Value:
        return Value(builder().atomic_rmw("add", self._shared_word(number), amount.node, "acq_rel"), I64)

    def raise_atomically(self, address: Value, value: Value) -> None:
        builder().atomic_rmw("umax", self._data(address, value.node.type), value.node, "monotonic")

    def has_failed(self) -> Value:
        return self._read_shared(0) != 0

    def load(self, address: Value, kind: str, lanes: int = 1) -> Value:
        return Value(builder().load(self._data(address, ir_type(kind, lanes)), align=1), kind)

    def store(self, address: Value, value: Value) -> None:
        if isinstance(value.node, ir.SelectInstr) and self.register_bits == 256:
            self.settle(value)  # Or LLVM makes it a masked store, which takes five times as long on AMD.
        builder().store(value.node, self._data(address, value.node.type), align=1)

    def store_uncached(self, address: Value, value: Value) -> None:
        """On x86, other threads see it after the locked addition that ends a task."""
        self.settle(value)  # Or LLVM merges it with the ordinary store of another branch.
        store = builder().store(value.node, self._data(address, value.node.type), align=UNCACHED_BYTES)
        store.set_metadata("nontemporal", builder().module.add_metadata([ir_type(I32)(1)]))
        self.settle(value)

    def clear(self, address: Value, size: Value) -> None:
        """C's `memset` need not read a line before it fills it, as our stores would."""
        start = Value(self._data(address, ir_type(U8)), I64)
        call("llvm.memset.p0.i64", None, start, constant(0, U8), size, constant(False, BOOL))

    def local(self, count: int) -> Table:
        """Words on this thread's stack, for when the kernel computes which of them it wants."""
        with builder().goto_entry_block():
            words = builder().alloca(ir_type(I64), count)
        return Table(Value(builder().ptrtoint(words, ir_type(I64)), I64), 0, 8, I64)

    def prefetch(self, address: Value, offset: Any = 0, level: int | None = None) -> None:
        _prefetch(address + offset, level or self.tuning.cache_level, will_write=False)

    def prefetch_to_write(self, address: Value) -> None:
        """Into L1. It also takes the line from any other core that has it."""
        _prefetch(address, 1, will_write=True)

    def follow(self, table: Table, row: Value, batch: Any = 0) -> None:
        """Asks for what comes later in an index, or in the narrow rows that are read beside it."""
        table.prefetch(FIRST_COLUMN._replace(batch=batch), row, self.tuning.index_bytes_ahead, level=1)

    def settle(self, value: Value) -> None:
        """Computes a vector before any later load. LLVM would load a whole row first, and spill registers."""
        bits = value.lanes * BITS[value.kind]
        if not self.register_bits or bits < 128 or bits.bit_count() > 1:
            return
        if bits > self.register_bits:
            for half in value.halves():
                self.settle(half)
        else:
            signature = ir.FunctionType(ir.VoidType(), [value.node.type])
            builder().asm(signature, "", "v,~{memory}", [value.node], side_effect=True)

    def forget_memory(self) -> None:
        """LLVM would carry what it has stored around a loop, and where registers run out, store it twice."""
        builder().asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)

    def ranges(self, count: Any, most: Any = None) -> Iterator[tuple[Value, Value]]:
        """A phase: the ranges of 0..count that this thread claims. After a fault, later phases do nothing."""
        assert self.phases < MOST_PHASES
        claimed, done = RECORD_WORDS + 2 * self.phases, RECORD_WORDS + 2 * self.phases + 1
        self.phases += 1
        count = as_value(count)
        begin, end = Variable(0), Variable(0)

        def claim() -> Value:
            # Long ranges first, or threads would fault on the same huge page of an output, and both clear it.
            left = maximum(count - self._read_shared(claimed), count >> LAST_CLAIMS)
            length = left // self.word(CLAIMS_WORD) + 1
            length = length if most is None else minimum(length, most)
            begin.set(self._add_shared(claimed, length))
            end.set(minimum(begin.get() + length, count))
            return begin.get() < count

        for _ in repeat(claim):
            with when(~self.has_failed()):
                self.is_in_task = True
                yield begin.get(), end.get()
                self.is_in_task = False
            self._add_shared(done, end.get() - begin.get())
        for _ in repeat(lambda: self._read_shared(done) < count):
            builder().call(_pointer(self.word(YIELD_WORD), ir.FunctionType(ir_type(I32), [])), [])

    def blocks(self, count: Any, length: int) -> Iterator[tuple[Value, Value]]:
        """Short ranges, cut from long claims so that each thread still reads one stream."""
        for begin, end in self.ranges(count):
            for first in loop(begin, end, length):
                with when(~self.has_failed()):
                    yield first, minimum(first + length, end)

    def each(self, count: Any) -> Iterator[Value]:
        for begin, end in self.ranges(count):
            yield from loop(begin, end)

    def each_run(self, count: Any) -> Iterator[list[Value]]:
        for begin, end in self.ranges(count):
            yield from runs(begin, end, SCREENED)

    def suspects(self, keys: Any, edges: Value, groups: Value, ascending: bool) -> Iterator[Value]:
        for begin, end in self.ranges(edges):
            yield from loop(self.sound_until(keys, begin, end, groups, ascending), end)

    def sound_until(self, keys: Table, begin: Value, end: Value, groups: Value, ascending: bool) -> Value:
        """Screens a range of an index with vectors. Whatever is at fault lies at or after the result."""
        start = maximum(begin - 1, 0) if ascending else begin
        stop = start + (maximum(end - 1 - start, 0) & -SCREENED)  # The entry there is read too.
        signs = Variable(constant(0, I64, SCREENED))  # A difference that must not be negative is ORed in.
        for first in loop(start, stop, SCREENED):
            self.follow(keys, first)
            run = keys.fetch_rows(FIRST_COLUMN, first, SCREENED).to(I64)
            ceiling = keys.fetch_rows(FIRST_COLUMN, first + 1, SCREENED).to(I64) if ascending else groups - 1
            signs.set(signs.get() | run | (ceiling - run))
        with when(stop > start):
            signs.set(signs.get() | keys[stop] | (groups - 1 - keys[stop]))
        return select(signs.get().fold(operator.or_) < 0, begin, maximum(begin, stop))

    def each_by_team(self, count: Any) -> Iterator[tuple[Value, Team]]:
        for item, _ in self.ranges(count, most=1):
            yield item, Team()

    def row_ranges(self, count: Any, extent: Extent, tile: Tile) -> Iterator[tuple[Value, Value, HostRow]]:
        """This thread's claims on the rows of all batches, cut where a batch ends."""
        for begin, end in self.ranges(extent.batches * count):
            for batch in loop(begin // count, (end - 1) // count + 1):
                first = batch * count
                yield maximum(begin - first, 0), minimum(end - first, count), HostRow(batch, extent, tile)

    def rows(self, count: Any, extent: Extent, tile: Tile) -> Iterator[tuple[Value, HostRow]]:
        for begin, end, row in self.row_ranges(count, extent, tile):
            for number in loop(begin, end):
                yield number, row

    def report(self, fault: Any, position: Any, value: Any, limit: Any) -> None:
        claim = builder().cmpxchg(self._shared_word(0), as_value(0).node, as_value(fault).node, "seq_cst")
        with when(Value(builder().extract_value(claim, 1), BOOL)):
            for number, word in enumerate((position, value, limit), start=1):
                self.store(self.job + 8 * number, as_value(word))

    def from_half(self, bits: Value) -> Value:
        if self.converts_half:
            half = builder().bitcast(bits.node, _half_type(bits.lanes))
            return Value(builder().fpext(half, ir_type(F32, bits.lanes)), F32)
        rebias = (127 - 15) << 23
        shifted = (bits.to(U32) & 0x7FFF) << 13
        normal = shifted + select(shifted >= 31 << 23, constant(2 * rebias, U32), rebias)
        subnormal = ((shifted + (rebias + (1 << 23))).view(F32) - 2.0**-14).view(U32)
        return (select(shifted < 1 << 23, subnormal, normal) | (bits.to(U32) >> 15 << 31)).view(F32)

    def to_half(self, value: Value) -> Value:
        if self.converts_half:
            half = builder().fptrunc(value.node, _half_type(value.lanes))
            return Value(builder().bitcast(half, ir_type(U16, value.lanes)), U16)
        return round_to_small_float(value, 5, 10, overflow=0x7C00).to(U16)

    def exp(self, value: Value) -> Value:
        return exponentials.exp(value)

    def log(self, value: Value) -> Value:
        return exponentials.log(value)

    def math(self, name: str, value: Value) -> Value:
        return _intrinsic(name, value)

    def choose(self, condition: Value, yes: Value, no: Any) -> Value:
        """x86 would branch to choose between two lone floats. A mask serves, if LLVM cannot see where it came from."""
        if not (self.register_bits and yes.lanes == condition.lanes == 1 and is_float(yes.kind)):
            return select(condition, yes, no)
        kind = f"int{BITS[yes.kind]}"
        signature = ir.FunctionType(ir_type(kind), [ir_type(kind)])
        mask = Value(builder().asm(signature, "", "=r,0", [(-condition.to(kind)).node], side_effect=False), kind)
        return blend(mask, yes, no)

    def multiply_add(self, a: Value, b: Value, total: Value) -> Value:
        return _intrinsic("fmuladd", a.spread(total.lanes), b.spread(total.lanes), total)

    def rounded_product(self, a: Value, b: Value) -> Value:
        return a * b


def _intrinsic(name: str, value: Value, *others: Value) -> Value:
    suffix = f"f{BITS[value.kind]}" if value.lanes == 1 else f"v{value.lanes}f{BITS[value.kind]}"
    return call(f"llvm.{name}.{suffix}", value.kind, value, *others, lanes=value.lanes)


def _half_type(lanes: int) -> ir.Type:
    return ir.HalfType() if lanes == 1 else ir.VectorType(ir.HalfType(), lanes)


def host() -> HostTarget:
    current = target()
    assert isinstance(current, HostTarget)
    return current
