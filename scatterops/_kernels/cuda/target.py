"""A CUDA device as a kernel sees it."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ..control import Variable, Variables, loop, when
from ..faults import RECORD_WORDS
from ..target import Extent, Place, Row, Target, Team, Tile, target
from ..values import BITS, F32, F64, I64, U16, U32, Value, as_value, builder, call, vector
from . import ptx
from .ptx import WARP

BLOCK = 128
WARPS = BLOCK // WARP
TEAM_BLOCK = 256
WIDEST_ACCESS = 16


def place_of(batch: Any, head: Any, number: Value, extent: Extent, tile: Tile) -> Place:
    """Vectors divide a head exactly here, so none overlaps another."""
    slot = head * tile.vectors_in(extent.width) + number
    return Place(batch, head, slot * tile.lanes, tile.lanes, slot)


def split(number: Value, count: Any) -> tuple[Value, Value]:
    """`divmod`, which is slow on a GPU, and skipped where the quotient is 0."""
    result = Variables([0, number])
    with when(number >= count, likely=False):
        result.set(divmod(number, count))
    quotient, remainder = result.get()
    return quotient, remainder


class TeamRow(Row):
    """One head of a row, shared by adjacent lanes."""

    def __init__(self, batch: Value, head: Any, extent: Extent, tile: Tile) -> None:
        self.batch, self.head, self.extent, self.tile = batch, head, extent, tile
        self.rank = ptx.lane() & (tile.team - 1)

    def heads(self) -> Iterable[Any]:
        return [self.head]

    def places_in(self, head: Any, is_hot: bool = False) -> Iterator[Place]:
        for number in loop(self.rank, self.tile.vectors_in(self.extent.width), self.tile.team):
            yield place_of(self.batch, head, number, self.extent, self.tile)

    def total(self, value: Value) -> Value:
        return ptx.combine_lanes(value, operator.add, self.tile.team)

    def is_leader(self) -> Value:
        return self.rank == 0


class BlockTeam(Team):
    size = TEAM_BLOCK
    in_flight = 8

    def __init__(self) -> None:
        self.rank = ptx.special("tid.x").to(I64)

    def combine(self, value: Value, operation: Callable[[Value, Value], Value]) -> Value:
        warps = self.size // WARP
        partials = ptx.Shared(value.kind, warps * value.lanes)
        in_warp = ptx.combine_lanes(value, operation)
        with when(ptx.lane() == 0):
            for lane, scalar in enumerate(in_warp.scalars()):
                partials[ptx.warp_in_block() * value.lanes + lane] = scalar
        ptx.sync_block()
        mine = vector([partials[(ptx.lane() & (warps - 1)) * value.lanes + lane] for lane in range(value.lanes)])
        ptx.sync_block()
        return ptx.combine_lanes(mine, operation, warps)


class CudaTarget(Target):
    prefetches = False
    run_length = 1
    tails_in_flight = 8

    def __init__(self, fault_record: Value, capability: tuple[int, int]) -> None:
        self.fault_record = fault_record
        self.capability = capability

    def load(self, address: Value, kind: str, lanes: int = 1) -> Value:
        size = lanes * BITS[kind] // 8
        if lanes == 1 or size <= 4:
            whole = kind if lanes == 1 else f"uint{8 * size}"
            return Value(builder().load(ptx.global_pointer(address, whole), align=size), whole).view(kind)
        piece = min(size, WIDEST_ACCESS)
        words = [word for first in range(0, size, piece) for word in ptx.load_words(address + first, piece // 4)]
        return vector(words).view(kind)

    def store(self, address: Value, value: Value) -> None:
        size = value.lanes * BITS[value.kind] // 8
        if value.lanes == 1 or size <= 4:
            whole = value if value.lanes == 1 else value.view(f"uint{8 * size}")
            builder().store(whole.node, ptx.global_pointer(address, whole.kind), align=size)
            return
        words = value.view(U32).scalars()
        for first in range(0, len(words), 4):
            ptx.store_words(address + 4 * first, words[first : first + 4])

    def _strided(self, count: Any, sharers: int) -> Iterator[Value]:
        """Each item goes to `sharers` adjacent threads."""
        block, shift = ptx.special("ntid.x").to(I64), sharers.bit_length() - 1
        thread = ptx.special("ctaid.x").to(I64) * block + ptx.special("tid.x")
        return loop(thread >> shift, count, (ptx.special("nctaid.x").to(I64) * block) >> shift)

    def each(self, count: Any) -> Iterator[Value]:
        return self._strided(count, 1)

    def each_by_warp(self, count: Any) -> Iterator[Value]:
        for item in self._strided(count, WARP):
            yield item
            ptx.sync_warp()  # The next item reuses the warp's shared memory.

    def each_by_team(self, count: Any) -> Iterator[tuple[Value, Team]]:
        for item in self._strided(count, TEAM_BLOCK):
            yield item, BlockTeam()

    def rows(self, count: Any, extent: Extent, tile: Tile) -> Iterator[tuple[Value, Row]]:
        for item in self._strided(extent.batches * count * extent.heads, tile.team):
            number, head = (item, 0) if tile.heads == 1 else divmod(item, extent.heads)
            batch, row = split(number, count)
            yield row, TeamRow(batch, head, extent, tile)

    def report(self, fault: Any, position: Any, value: Any, limit: Any) -> None:
        """The record is in pinned host memory. Its first word is written last, and tells the host that it is whole."""
        claim = self.fault_record + 8 * RECORD_WORDS
        taken = Variable(ptx.instruction("ld.volatile.global.u64 $0, [$1];", [I64], claim, effects=True)[0])
        with when(taken.get() == 0):
            taken.set(ptx.instruction("atom.global.exch.b64 $0, [$1], 1;", [I64], claim, effects=True)[0])
        with when(taken.get() == 0):
            for number, word in enumerate((position, value, limit), start=1):
                self.store(self.fault_record + 8 * number, as_value(word))
            ptx.instruction("membar.sys;", [], effects=True)
            self.store(self.fault_record, as_value(fault))

    def from_bfloat16(self, bits: Value) -> Value:
        if bits.lanes == 1:
            return super().from_bfloat16(bits)
        return vector([half.view(F32) for pair in bits.view(U32).scalars() for half in (pair << 16, pair & 0xFFFF0000)])

    def to_bfloat16(self, value: Value) -> Value:
        if self.capability < (8, 0):
            return super().to_bfloat16(value)
        if value.lanes == 1:
            return ptx.instruction("cvt.rn.bf16.f32 $0, $1;", [U16], value)[0]
        pairs = itertools.batched(value.scalars(), 2)
        return vector([ptx.instruction("cvt.rn.bf16x2.f32 $0, $2, $1;", [U32], *pair)[0] for pair in pairs]).view(U16)

    def from_half(self, bits: Value) -> Value:
        return bits.map(lambda half: ptx.instruction("cvt.f32.f16 $0, $1;", [F32], half)[0])

    def to_half(self, value: Value) -> Value:
        return value.map(lambda single: ptx.instruction("cvt.rn.f16.f32 $0, $1;", [U16], single)[0])

    def exp(self, value: Value) -> Value:
        return self.math("exp", value)

    def math(self, name: str, value: Value) -> Value:
        return value.map(lambda lane: call(f"__nv_{name}{'f' if value.kind == F32 else ''}", value.kind, lane))

    def rounded_product(self, a: Value, b: Value) -> Value:
        pairs = zip(a.scalars(), b.spread(a.lanes).scalars(), strict=True)
        return vector([ptx.instruction("mul.rn.f64 $0, $1, $2;", [F64], *pair)[0] for pair in pairs])


def gpu() -> CudaTarget:
    current = target()
    assert isinstance(current, CudaTarget)
    return current
