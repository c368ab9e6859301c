"""The exponential and the logarithm on whole vectors. C's take one lane at a time, and differ between systems."""

from __future__ import annotations

import decimal
import math
from typing import NamedTuple

from ..values import F32, F64, I32, I64, Value, select


class _Layout(NamedTuple):
    integer: str  # of the same size
    fraction_bits: int
    bias: int
    root_of_half: int  # its bits
    ln2_high: float  # So short that its product with any exponent is exact.
    exp_degree: int
    log_terms: int
    least_argument: float  # Below it an exponential is 0.

    @property
    def ln2_low(self) -> float:
        digits = decimal.Context(prec=40)
        return float(digits.subtract(digits.ln(2), decimal.Decimal(self.ln2_high)))


_LAYOUTS = {
    F32: _Layout(I32, 23, 127, 0x3F3504F3, 355 / 512, 7, 4, -87.5),
    F64: _Layout(I64, 52, 1023, 0x3FE6A09E667F3BCD, round(math.log(2) * 2**40) / 2**40, 13, 10, -746),
}
HEADROOM = 64  # powers of two, which keep the scale of a subnormal float64 result normal


def _polynomial(x: Value, coefficients: list[float]) -> Value:
    """From the constant term up. Taking the terms in pairs halves the chain of dependencies."""
    square = x * x
    *pairs, total = (x * odd + even for even, odd in zip(coefficients[::2], coefficients[1::2], strict=True))
    for pair in reversed(pairs):
        total = pair + square * total
    return total


def exp(value: Value) -> Value:
    """Of x <= 0: exp(x) = 2^n exp(r), with n = round(x / ln 2), and the Taylor series for exp(r)."""
    layout, headroom = _LAYOUTS[value.kind], HEADROOM * (value.kind == F64)
    rounder = 1.5 * 2**layout.fraction_bits  # Adding it leaves n in the low bits.
    rounded = value * (1 / math.log(2)) + rounder
    power = rounded - rounder
    rest = (value - power * layout.ln2_high) - power * layout.ln2_low
    tail = _polynomial(rest, [1 / math.factorial(n) for n in range(2, layout.exp_degree + 1)])
    scale = ((rounded.view(layout.integer) + (layout.bias + headroom)) << layout.fraction_bits).view(value.kind)
    return select(value < layout.least_argument, 0, ((rest + rest * rest * tail) + 1) * scale * 2.0**-headroom)


def log(value: Value) -> Value:
    """Of a finite x >= 1, which is 2^n (1 + r) with 1 + r between the roots of 1/2 and 2.

    Then log(1 + r) = 2 atanh(s), for s = r / (2 + r).
    """
    layout = _LAYOUTS[value.kind]
    bits = value.view(layout.integer)
    exponent = (bits - layout.root_of_half) >> layout.fraction_bits
    rest = (bits - (exponent << layout.fraction_bits)).view(value.kind) - 1
    power, ratio = exponent.to(I32).to(value.kind), rest / (rest + 2)
    square = ratio * ratio
    series = square * _polynomial(square, [2 / (2 * n + 3) for n in range(layout.log_terms)])
    small = power * layout.ln2_low - ratio * (rest - series)  # The first term, 2s, is r - rs, which leaves r exact.
    return select(value.is_nan(), value, power * layout.ln2_high + (rest + small))
