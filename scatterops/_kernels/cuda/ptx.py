"""The PTX instructions that the kernels use directly."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from ..values import BITS, F32, F64, I32, I64, U32, Value, as_value, builder, call, ir_type, select

WARP = 32
ALL_LANES = 0xFFFFFFFF
GLOBAL_SPACE, SHARED_SPACE = 1, 3


def _register(kind: str) -> str:
    return {F32: "f", F64: "d"}.get(kind) or {16: "h", 32: "r", 64: "l"}[BITS[kind]]


def instruction(text: str, results: list[str], *operands: Value, effects: bool = False) -> list[Value]:
    """`effects` pins it in place among memory accesses, and among the branches of the warp."""
    types = [ir_type(kind) for kind in results]
    returns = ir.VoidType() if not types else types[0] if len(types) == 1 else ir.LiteralStructType(types)
    constraints = [f"={_register(kind)}" for kind in results] + [_register(operand.kind) for operand in operands]
    signature = ir.FunctionType(returns, [operand.node.type for operand in operands])
    assembly = ir.InlineAsm(signature, text, ",".join(constraints + ["~{memory}"] * effects), effects)
    node = builder().call(assembly, [operand.node for operand in operands], attrs=["convergent"] * effects)
    if len(results) == 1:
        return [Value(node, results[0])]
    return [Value(builder().extract_value(node, number), kind) for number, kind in enumerate(results)]


def special(name: str) -> Value:
    return call(f"llvm.nvvm.read.ptx.sreg.{name}", I32)


def lane() -> Value:
    return special("tid.x") & (WARP - 1)


def warp_in_block() -> Value:
    return special("tid.x") >> 5


def sync_warp() -> None:
    instruction("bar.warp.sync -1;", [], effects=True)


def sync_block() -> None:
    instruction("bar.sync 0;", [], effects=True)


def shuffle(mode: str, value: Value, distance: int, members: Any = ALL_LANES) -> Value:
    """`mode` is "up", "down" or "bfly". A lane with no partner keeps its own value."""
    text = f"shfl.sync.{mode}.b32 $0, $1, {distance}, {0 if mode == 'up' else WARP - 1}, $2;"

    def move(word: Value) -> Value:
        return instruction(text, [U32], word, as_value(members, U32), effects=True)[0]

    return value.map(lambda scalar: scalar.view(U32).map(move).view(value.kind))


def combine_lanes(value: Value, operation: Callable[[Value, Value], Value], lanes: int = WARP) -> Value:
    """Gives each aligned run of `lanes` lanes the combination of its values."""
    members = as_value(2**lanes - 1, U32) << (lane() & -lanes)
    for step in range(lanes.bit_length() - 1):
        value = operation(value, shuffle("bfly", value, 1 << step, members))
    return value


def peers(value: Value, bits: int) -> Value:
    """The mask of the lanes whose int32 has the same low bits. It takes a vote on each."""
    text, mask = "{ .reg .pred p; setp.ne.u32 p, $1, 0; vote.sync.ballot.b32 $0, p, -1; }", as_value(ALL_LANES, U32)
    for bit in range(bits):
        own = value & 1 << bit
        (ones,) = instruction(text, [U32], own, effects=True)
        mask &= select(own != 0, ones, ~ones)
    return mask


def count_bits(mask: Value) -> Value:
    return instruction("popc.b32 $0, $1;", [I32], mask)[0]


def global_pointer(address: Value, kind: str, lanes: int = 1) -> ir.Value:
    return builder().inttoptr(address.node, ir_type(kind, lanes).as_pointer(GLOBAL_SPACE))


def _numbered(first: int, count: int) -> str:
    return "{" + ", ".join(f"${first + number}" for number in range(count)) + "}"


def load_words(address: Value, words: int) -> list[Value]:
    """One load of 2 or 4 words. NVVM would split a vector of 8-bit or 16-bit lanes."""
    return instruction(
        f"ld.global.v{words}.b32 {_numbered(0, words)}, [${words}];", [U32] * words, address, effects=True
    )


def store_words(address: Value, words: list[Value]) -> None:
    instruction(f"st.global.v{len(words)}.b32 [$0], {_numbered(1, len(words))};", [], address, *words, effects=True)


def add_atomically(address: Value, value: Value, has_vectors: bool = False) -> None:
    lanes = value.scalars()
    name = {F32: "f32", F64: "f64", I64: "u64"}[value.kind]
    width = min(len(lanes), 4) if has_vectors and value.kind == F32 else 1
    text = (
        f"red.global.add.v{width}.f32 [$0], {_numbered(1, width)};" if width > 1 else f"red.global.add.{name} [$0], $1;"
    )
    for first in range(0, len(lanes), width):
        instruction(text, [], address + first * BITS[value.kind] // 8, *lanes[first : first + width], effects=True)


def raise_atomically(address: Value, value: Value) -> None:
    instruction("red.global.max.u64 [$0], $1;", [], address, value, effects=True)


class Shared:
    """An array in the block's shared memory, of which this thread sees the part from `first` on."""

    def __init__(self, kind: str, length: int, first: Any = 0) -> None:
        module, array = builder().module, ir.ArrayType(ir_type(kind), length)
        self.memory = ir.GlobalVariable(module, array, module.get_unique_name("shared"), SHARED_SPACE)
        self.memory.linkage, self.memory.initializer, self.memory.align = "internal", array(ir.Undefined), 8
        self.kind, self.first = kind, first

    def _pointer(self, position: Any) -> ir.Value:
        return builder().gep(self.memory, [ir_type(I32)(0), as_value(self.first + position, I32).node])

    def __getitem__(self, position: Any) -> Value:
        return Value(builder().load(self._pointer(position)), self.kind)

    def __setitem__(self, position: Any, value: Any) -> None:
        builder().store(as_value(value, self.kind).node, self._pointer(position))

    def increment(self, position: Any) -> None:
        """Atomically."""
        builder().atomic_rmw("add", self._pointer(position), as_value(1, self.kind).node, "monotonic")
