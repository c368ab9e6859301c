"""Scalars and SIMD vectors inside a kernel.

A kernel is a Python function that runs once, while Numba compiles it: arithmetic on a `Value` emits
instructions, and ordinary Python around it specialises them. `control` has the loops and branches.
"""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

BOOL, F32, F64 = "bool", "float32", "float64"
I8, I16, I32, I64 = "int8", "int16", "int32", "int64"
U8, U16, U32, U64 = "uint8", "uint16", "uint32", "uint64"
BITS = {BOOL: 1, F32: 32, F64: 64, I8: 8, I16: 16, I32: 32, I64: 64, U8: 8, U16: 16, U32: 32, U64: 64}

active_builder: contextvars.ContextVar[ir.IRBuilder] = contextvars.ContextVar("builder")
builder = active_builder.get


def is_float(kind: str) -> bool:
    return kind in (F32, F64)


def is_signed(kind: str) -> bool:
    return kind.startswith("int")


def ir_type(kind: str, lanes: int = 1) -> ir.Type:
    scalar = ir.FloatType() if kind == F32 else ir.DoubleType() if kind == F64 else ir.IntType(BITS[kind])
    return scalar if lanes == 1 else ir.VectorType(scalar, lanes)


def _operator(signed: str, unsigned: str = "", real: str = "", flip: bool = False) -> Callable[[Value, Any], Value]:
    def apply(self: Value, other: Any) -> Value:
        a, b = unify(other, self) if flip else unify(self, other)
        name = real if is_float(a.kind) else signed if is_signed(a.kind) else unsigned or signed
        return Value(getattr(builder(), name)(a.node, b.node), a.kind)

    return apply


def _comparison(symbol: str) -> Callable[[Value, Any], Value]:
    def apply(self: Value, other: Any) -> Value:
        a, b = unify(self, other)
        if is_float(a.kind):
            compare = builder().fcmp_unordered if symbol == "!=" else builder().fcmp_ordered
        else:
            compare = builder().icmp_signed if is_signed(a.kind) else builder().icmp_unsigned
        return Value(compare(symbol, a.node, b.node), BOOL)

    return apply


class Value:
    """One or more lanes of one kind. Integers wrap, and `//` and `%` truncate as in C."""

    def __init__(self, node: ir.Value, kind: str) -> None:
        self.node = node
        self.kind = kind
        self.lanes: int = getattr(node.type, "count", 1)

    __add__ = __radd__ = _operator("add", real="fadd")
    __mul__ = __rmul__ = _operator("mul", real="fmul")
    __sub__ = _operator("sub", real="fsub")
    __rsub__ = _operator("sub", real="fsub", flip=True)
    __truediv__ = _operator("", real="fdiv")
    __rtruediv__ = _operator("", real="fdiv", flip=True)
    __floordiv__ = _operator("sdiv", "udiv")
    __rfloordiv__ = _operator("sdiv", "udiv", flip=True)
    __mod__ = _operator("srem", "urem")
    __and__ = __rand__ = _operator("and_")
    __or__ = _operator("or_")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rlshift__ = _operator("shl", flip=True)
    __rshift__ = _operator("ashr", "lshr")
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    __eq__ = _comparison("==")  # type: ignore[assignment]
    __ne__ = _comparison("!=")  # type: ignore[assignment]

    def __invert__(self) -> Value:
        return self ^ (1 if self.kind == BOOL else -1)

    def __neg__(self) -> Value:
        return (-0.0 if is_float(self.kind) else 0) - self

    def __abs__(self) -> Value:
        bits = BITS[self.kind]
        return (self.view(f"int{bits}") & (2 ** (bits - 1) - 1)).view(self.kind)

    def __divmod__(self, other: Any) -> tuple[Value, Value]:
        quotient = self // other
        return quotient, self - quotient * other

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known while it compiles: use `when` or `select`")

    def is_nan(self) -> Value:
        return self != self

    def below(self, limit: Any) -> Value:
        """Whether 0 <= self < limit."""
        return self.to(I64).view(U64) < limit

    def to(self, kind: str) -> Value:
        if kind == self.kind:
            return self
        if is_float(self.kind):
            name = "fptosi" if not is_float(kind) else "fpext" if kind == F64 else "fptrunc"
        elif is_float(kind):
            name = "sitofp" if is_signed(self.kind) else "uitofp"
        else:
            name = "trunc" if BITS[kind] < BITS[self.kind] else "sext" if is_signed(self.kind) else "zext"
        return Value(getattr(builder(), name)(self.node, ir_type(kind, self.lanes)), kind)

    def view(self, kind: str) -> Value:
        """The same bits as lanes of another kind."""
        lanes = self.lanes * BITS[self.kind] // BITS[kind]
        return Value(builder().bitcast(self.node, ir_type(kind, lanes)), kind)

    def spread(self, lanes: int) -> Value:
        if self.lanes == lanes:
            return self
        single = builder().insert_element(ir_type(self.kind, lanes)(ir.Undefined), self.node, ir_type(I32)(0))
        return Value(single, self.kind).shuffle([0] * lanes)

    def shuffle(self, lanes: Sequence[int]) -> Value:
        if len(lanes) == 1:
            return Value(builder().extract_element(self.node, ir_type(I32)(lanes[0])), self.kind)
        return Value(builder().shuffle_vector(self.node, self.node, ir_type(I32, len(lanes))(list(lanes))), self.kind)

    def scalars(self) -> list[Value]:
        return [self] if self.lanes == 1 else [self.shuffle([lane]) for lane in range(self.lanes)]

    def halves(self) -> tuple[Value, Value]:
        middle = self.lanes // 2
        return self.shuffle(range(middle)), self.shuffle(range(middle, self.lanes))

    def evens_first(self) -> Value:
        return self.shuffle([*range(0, self.lanes, 2), *range(1, self.lanes, 2)])

    def interleaved(self) -> Value:
        """Undoes `evens_first`."""
        return self.shuffle([lane // 2 + lane % 2 * (self.lanes // 2) for lane in range(self.lanes)])

    def fold(self, operation: Callable[[Value, Value], Value]) -> Value:
        return fold_each([self], operation)

    def map(self, function: Callable[[Value], Value]) -> Value:
        return vector([function(lane) for lane in self.scalars()])


def constant(number: float, kind: str, lanes: int = 1) -> Value:
    scalar = ir_type(kind)(float(number) if is_float(kind) else int(number))
    return Value(scalar if lanes == 1 else ir_type(kind, lanes)([scalar] * lanes), kind)


def undefined(kind: str, lanes: int = 1) -> Value:
    return Value(ir_type(kind, lanes)(ir.Undefined), kind)


def as_value(number: Any, kind: str = I64) -> Value:
    return number.to(kind) if isinstance(number, Value) else constant(number, kind)


def vector(lanes: Sequence[Value]) -> Value:
    if len(lanes) == 1:
        return lanes[0]
    node = ir_type(lanes[0].kind, len(lanes))(ir.Undefined)
    for position, lane in enumerate(lanes):
        node = builder().insert_element(node, lane.node, ir_type(I32)(position))
    return Value(node, lanes[0].kind)


def concatenate(parts: Sequence[Value]) -> Value:
    """Of scalars, or of a power of two of equal vectors."""
    if len(parts) == 1:
        return parts[0]
    if parts[0].lanes == 1:
        return vector(parts)
    low, high = concatenate(parts[: len(parts) // 2]), concatenate(parts[len(parts) // 2 :])
    lanes = ir_type(I32, 2 * low.lanes)(list(range(2 * low.lanes)))
    return Value(builder().shuffle_vector(low.node, high.node, lanes), low.kind)


def fold_each(parts: Sequence[Value], operation: Callable[[Value, Value], Value]) -> Value:
    """Combines each part's lanes into one, half against half. Side by side, the parts share their shuffles."""
    padding = [parts[0]] * ((1 << (len(parts) - 1).bit_length()) - len(parts))
    joined, half = concatenate([*parts, *padding]), parts[0].lanes
    while half := half // 2:
        lower = [lane for lane in range(joined.lanes) if not lane & half]
        joined = operation(joined.shuffle(lower), joined.shuffle([lane + half for lane in lower]))
    return joined.shuffle(range(len(parts))) if padding else joined


def lane_numbers(lanes: int) -> Value:
    return vector([constant(lane, I32) for lane in range(lanes)])


def unify(a: Any, b: Any) -> tuple[Value, Value]:
    """Both as the float kind or else the wider one, the left of equals, with scalars spread over the lanes."""
    kinds = [value.kind for value in (a, b) if isinstance(value, Value)] or [I64]
    kind = max(kinds, key=lambda kind: (is_float(kind), BITS[kind]))
    a, b = as_value(a, kind), as_value(b, kind)
    lanes = max(a.lanes, b.lanes)
    return a.spread(lanes), b.spread(lanes)


def select(condition: Value, yes: Any, no: Any) -> Value:
    a, b = unify(yes, no)
    lanes = max(a.lanes, condition.lanes)
    return Value(builder().select(condition.node, a.spread(lanes).node, b.spread(lanes).node), a.kind)


def blend(mask: Value, yes: Value, no: Any) -> Value:
    """`select` by arithmetic on the bits, where `mask` is -1 or 0."""
    bits = mask.to(f"int{BITS[yes.kind]}")
    return ((yes.view(bits.kind) & bits) | (as_value(no, yes.kind).view(bits.kind) & ~bits)).view(yes.kind)


def minimum(a: Any, b: Any) -> Value:
    return select(a < b, a, b)


def maximum(a: Any, b: Any) -> Value:
    return select(a > b, a, b)


def clamp(value: Value, low: Any, high: Any) -> Value:
    return minimum(maximum(value, low), high)


def call(name: str, result: str | None, *arguments: Value, lanes: int = 1) -> Value:
    """Calls an LLVM intrinsic or a library function."""
    module = builder().module
    returns = ir_type(result, lanes) if result else ir.VoidType()
    signature = ir.FunctionType(returns, [argument.node.type for argument in arguments])
    function = module.globals.get(name) or ir.Function(module, signature, name)
    return Value(builder().call(function, [argument.node for argument in arguments]), result or BOOL)
