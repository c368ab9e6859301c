"""Number formats: how each is stored, and how a kernel turns it into something to compute with and back."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from .target import round_to_bfloat16, target
from .values import BITS, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64, Value, clamp, concatenate, minimum, select

FP8_LARGEST = {"float8_e4m3fn": 448.0, "float8_e5m2": 57344.0}
FLOATS = frozenset({F64, F32, "bfloat16", "float16", *FP8_LARGEST})
INTEGERS = frozenset({I8, I16, I32, I64, U8, U16, U32, U64})
COMPLEX_PARTS = {"complex64": F32, "complex128": F64}


class Format(NamedTuple):
    stored: str
    decode: Callable[[Value], Value]
    encode: Callable[[Value], Value]


def round_to_small_float(value: Value, exponent_bits: int, fraction_bits: int, overflow: int) -> Value:
    """The bits of the nearest float of a small format, ties to even, from integer arithmetic."""
    sign_bit = exponent_bits + fraction_bits
    bias, dropped = 2 ** (exponent_bits - 1) - 1, 23 - fraction_bits
    magnitude = abs(value)
    bits = magnitude.view(U32)
    normal = (bits - ((127 - bias) << 23) + (2 ** (dropped - 1) - 1) + ((bits >> dropped) & 1)) >> dropped
    # Added to this power of two, a tiny number is rounded by the hardware to the subnormals' spacing.
    anchor = 1 - bias + dropped
    subnormal = (magnitude + 2.0**anchor).view(U32) - ((127 + anchor) << 23)
    code = select(magnitude < 2.0 ** (1 - bias), subnormal, minimum(normal, overflow))
    return select(value.is_nan(), 2**sign_bit - 1, code) | (value.view(U32) >> 31 << sign_bit)


def _from_e4m3(bits: Value) -> Value:
    """Reads it as the float16 of a 256th of its value, with the top exponent bit set only for NaN."""
    half = bits.view(I8).to(I16).view(U16) << 7  # That bit is a copy of the sign, which only NaN's carry flips.
    return target().from_half(half ^ ((half + 0x80) & 0x4000)) * 256


def _to_fp8(name: str, exponent_bits: int) -> Callable[[Value], Value]:
    def encode(value: Value) -> Value:
        largest = FP8_LARGEST[name]
        saturated = select(value.is_nan(), value, clamp(value, -largest, largest)).to(F32)
        return round_to_small_float(saturated, exponent_bits, 7 - exponent_bits, 0x7F).to(U8)

    return encode


def _native(kind: str) -> Format:
    return Format(kind, lambda bits: bits, lambda value: value.to(kind))


FORMATS = {
    **{kind: _native(kind) for kind in (F32, F64, *INTEGERS)},
    "bool": Format(U8, lambda bits: (bits != 0).to(U8), lambda value: (value != 0).to(U8)),
    "bfloat16": Format(
        U16, lambda bits: target().from_bfloat16(bits), lambda value: target().to_bfloat16(value.to(F32))
    ),
    "float16": Format(U16, lambda bits: target().from_half(bits), lambda value: target().to_half(value.to(F32))),
    "float8_e4m3fn": Format(U8, _from_e4m3, _to_fp8("float8_e4m3fn", 4)),
    "float8_e5m2": Format(U8, lambda bits: target().from_half(bits.to(U16) << 8), _to_fp8("float8_e5m2", 5)),
}
ITEM_SIZE = {name: BITS[entry.stored] // 8 for name, entry in FORMATS.items()} | {"complex64": 8, "complex128": 16}


def decode_pairs(name: str, bits: Value) -> Value:
    """The even lanes, and then the odd ones. A bfloat16 is the top half of a float32, so neither leaves its word."""
    if name != "bfloat16":
        return FORMATS[name].decode(bits).evens_first()
    pairs = bits.view(U32)
    return concatenate([(pairs << 16).view(F32), (pairs & 0xFFFF0000).view(F32)])


def encode_pairs(name: str, value: Value) -> Value:
    if name != "bfloat16":
        return FORMATS[name].encode(value).interleaved()
    evens, odds = map(round_to_bfloat16, value.halves())
    return (evens | odds << 16).view(U16)


def work_kind(name: str) -> str:
    """What a result of this format is accumulated in."""
    if name in FLOATS:
        return F64 if name == F64 else F32
    return U64 if name == U64 else I64


def work_format(name: str) -> str:
    """`work_kind` for an array library's own arithmetic, which has complex numbers."""
    return name if name in COMPLEX_PARTS else work_kind(name)


def result_format(name: str) -> str:
    return F32 if name in FP8_LARGEST else name


def position_format(count: int) -> str:
    """The narrowest index type that holds 0..count."""
    return I32 if count < 2**31 - 1 else I64


def promote(a: str, b: str) -> str:
    """The type of a product, by torch's rules."""
    a, b = result_format(a), result_format(b)
    if a == b or b == "bool":
        return a
    if a == "bool" or (a in FLOATS) != (b in FLOATS):
        return a if a in FLOATS else b
    if a in FLOATS:
        return F64 if F64 in (a, b) else F32
    if a[0] == b[0]:
        return a if BITS[a] > BITS[b] else b
    signed, unsigned = (a, b) if a[0] == "i" else (b, a)
    return f"int{min(64, max(BITS[signed], 2 * BITS[unsigned]))}"
