"""Reducers as data. Every traversal, on either device, runs any of them.

`step` gets the edges in the caller's order, while `merge` may get two states that are interleaved.
"""

from __future__ import annotations

import math
import operator
from typing import Any

from .control import Variable, when
from .target import target
from .values import F64, I64, U64, Value, constant, is_float, maximum, select

State = tuple[Value, ...]
NO_EDGE = -1
EXACT_TOTALS = 1 << 52  # Below it, a float64 quotient never rounds to a whole number that it is not.


class Reducer:
    cost = 1  # how many vector registers a step is worth, which limits unrolling
    needs_count = False
    is_sum = False  # whether the state is one total, to which a step adds its value
    counts_edges = False  # whether the state's first field is the number of its edges

    def identity(self, work: str, position: str) -> list[tuple[float, str]]:
        """The number and the kind of each field of the state of no edges."""
        return [(0, work)]

    def step(self, state: State, value: Value, edge: Value) -> State:
        return self.merge(state, (value,))

    def merge(self, left: State, right: State) -> State:
        return tuple(a + b for a, b in zip(left, right, strict=True))

    def finish(self, state: State, count: Value, start: Value | None, edges: Value) -> State:
        """The outputs. `start` is what `out` held, when that joins the reduction."""
        return state if start is None else self.merge((start,), state)


class Sum(Reducer):
    is_sum = True


class Product(Reducer):
    def identity(self, work: str, position: str) -> list[tuple[float, str]]:
        return [(1, work)]

    def merge(self, left: State, right: State) -> State:
        return (left[0] * right[0],)


class ProductOfNonzeros(Reducer):
    """With the number of zeros, it gives each edge the product of the others.

    A NaN spreads to that number. The product is no sign of one, since its parts may overflow and underflow.
    """

    cost = 4

    def identity(self, work: str, position: str) -> list[tuple[float, str]]:
        return [(1, work), (0, work)]

    def step(self, state: State, value: Value, edge: Any) -> State:
        zeros = select(value.is_nan(), value, (value == 0).to(value.kind))
        return self.merge(state, (select(value == 0, 1, value), zeros))

    def merge(self, left: State, right: State) -> State:
        return left[0] * right[0], left[1] + right[1]


class Count(Reducer):
    needs_count = True

    def identity(self, work: str, position: str) -> list[tuple[float, str]]:
        return []

    def step(self, state: State, value: Value, edge: Value) -> State:
        return state

    def finish(self, state: State, count: Value, start: Value | None, edges: Value) -> State:
        return (count,)


class Mean(Sum):
    needs_count = True

    def finish(self, state: State, count: Value, start: Value | None, edges: Value) -> State:
        (total,) = super().finish(state, count, start, edges)
        return (total / maximum(count, 1),)


class IntegerMean(Reducer):
    """Sums in 128 bits, as (low, high), so that nothing wraps before the division."""

    cost = 32
    needs_count = True

    def identity(self, work: str, position: str) -> list[tuple[float, str]]:
        return [(0, U64), (0, I64)]

    def step(self, state: State, value: Value, edge: Any) -> State:
        return self.merge(state, (value.view(U64), select(value < 0, -1, 0)))

    def merge(self, left: State, right: State) -> State:
        low = left[0] + right[0]
        return low, left[1] + right[1] + (low < left[0]).to(I64)

    def finish(self, state: State, count: Value, start: Value | None, edges: Value) -> State:
        low, high = state if start is None else self.step(state, start, None)
        divisor, total = maximum(count, 1), low.view(I64)
        is_short = (high == total >> 63) & (low + EXACT_TOTALS < 2 * EXACT_TOTALS)
        truncated = (select(is_short, total, 0).to(F64) / divisor.to(F64)).to(I64)
        quotient = Variable((truncated - (truncated * divisor > total).to(I64)).view(U64))
        with when(~is_short.fold(operator.and_), likely=False):
            quotient.set(_long_division(low, high, divisor))
        return (quotient.get(),)


def _long_division(low: Value, high: Value, divisor: Value) -> Value:
    """The floor, in digits that leave 48 bits for the count."""
    remainder, quotient = ((high % divisor + divisor) % divisor).view(U64), constant(0, U64)
    for shift in (48, 32, 16, 0):
        digit, remainder = divmod(remainder << 16 | ((low >> shift) & 0xFFFF), divisor)
        quotient = quotient << 16 | digit
    return quotient


class Extreme(Reducer):
    needs_count = True

    def __init__(self, largest: bool) -> None:
        self.largest = largest

    def identity(self, work: str, position: str) -> list[tuple[float, str]]:
        low, high = {I64: (-(2**63), 2**63 - 1), U64: (0, 2**64 - 1)}.get(work, (-math.inf, math.inf))
        return [(low if self.largest else high, work)]

    def beats(self, challenger: Value, holder: Value) -> Value:
        better = ~(challenger <= holder) if self.largest else ~(challenger >= holder)
        return better & (holder == holder)  # A NaN wins once, and then holds.

    def merge(self, left: State, right: State) -> State:
        holder, challenger = left[0], right[0]
        best = select(challenger > holder if self.largest else challenger < holder, challenger, holder)
        if not is_float(best.kind):
            return (best,)
        # All bits set is a NaN, and an OR is cheaper than a second blend.
        integer = best.kind.replace("float", "int")
        return ((best.view(integer) | -challenger.is_nan().to(integer)).view(best.kind),)

    def finish(self, state: State, count: Value, start: Value | None, edges: Value) -> State:
        return (target().choose(count > 0, state[0], 0),) if start is None else self.merge((start,), state)


class ExtremeWithArg(Extreme):
    cost = 2
    needs_count = False

    def identity(self, work: str, position: str) -> list[tuple[float, str]]:
        return [*super().identity(work, position), (NO_EDGE, position)]

    def step(self, state: State, value: Value, edge: Value) -> State:
        replace = self.beats(value, state[0]) | (state[1] < 0)
        # On x86 a choice between two lone floats is a branch, but their maximum is not. `choose` is slower here.
        (best,) = super().merge(state, (value,)) if value.lanes == 1 else (select(replace, value, state[0]),)
        return best, select(replace, edge.to(state[1].kind), state[1])

    def merge(self, left: State, right: State) -> State:
        unsigned = f"u{left[1].kind}"  # So that NO_EDGE comes last.
        is_earlier = right[1].view(unsigned) < left[1].view(unsigned)
        replace = self.beats(right[0], left[0]) | (is_earlier & ~self.beats(left[0], right[0]))
        return target().choose(replace, right[0], left[0]), select(replace, right[1], left[1])

    def finish(self, state: State, count: Value, start: Value | None, edges: Value) -> State:
        best, arg = state
        won = arg >= 0 if start is None else (arg >= 0) & self.beats(best, start)
        return target().choose(won, best, 0 if start is None else start), select(won, arg, edges.to(arg.kind))


class LogSumExp(Reducer):
    """Keeps the peak so far, and the sum of exp(value - peak)."""

    cost = 16
    needs_count = True

    def identity(self, work: str, position: str) -> list[tuple[float, str]]:
        return [(-math.inf, work), (0, work)]

    def step(self, state: State, value: Value, edge: Any) -> State:
        return self.merge(state, (value, constant(1, value.kind)))

    def merge(self, left: State, right: State) -> State:
        rises = right[0] > left[0]
        # Equal infinities have no difference, and count as equal values do.
        ratio = target().exp(select(left[0] == right[0], 0, -abs(right[0] - left[0])))
        total = select(rises, left[1], right[1]) * ratio + select(rises, right[1], left[1])
        return select(rises, right[0], left[0]), total

    def finish(self, state: State, count: Value, start: Value | None, edges: Value) -> State:
        peak, total = state if start is None else self.step(state, start, None)
        return (target().choose(count > 0, peak + target().log(total), 0 if start is None else start),)


class Normaliser(LogSumExp):
    """The peak and the divisor that the formulas "softmax" and "log_softmax" take."""

    def __init__(self, logarithmic: bool) -> None:
        self.logarithmic = logarithmic

    def finish(self, state: State, count: Value, start: Value | None, edges: Value) -> State:
        peak, total = state
        total = select(peak == math.inf, math.nan, total)
        # A fully masked group gets a finite peak, so that its softmax is 0 and not NaN.
        return select(peak == -math.inf, 0, peak), target().log(total) if self.logarithmic else total


class Spread(Reducer):
    """Welford's (count, mean, squared deviations), with the mean kept relative to the first value."""

    cost = 16
    needs_count = True
    counts_edges = True

    def __init__(self, root: bool, unbiased: bool) -> None:
        self.root, self.unbiased = root, unbiased

    def identity(self, work: str, position: str) -> list[tuple[float, str]]:
        return [(0, work)] * 4

    def step(self, state: State, value: Value, edge: Value) -> State:
        count, origin, mean, squares = state
        origin = select(count == 0, value, origin)
        deviation = (value - origin) - mean
        shift = deviation / (count + 1)
        return count + 1, origin, mean + shift, squares + deviation * (deviation - shift)

    def merge(self, left: State, right: State) -> State:
        count = left[0] + right[0]
        gap = (right[1] - left[1]) + (right[2] - left[2])
        shift = gap * (right[0] / count)
        both = count, left[1], left[2] + shift, left[3] + right[3] + gap * shift * left[0]
        return tuple(
            select(left[0] == 0, b, select(right[0] == 0, a, merged))
            for a, b, merged in zip(left, right, both, strict=True)
        )

    def finish(self, state: State, count: Value, start: Value | None, edges: Value) -> State:
        variance = (state[3] if start is None else start + state[3]) / maximum(count - int(self.unbiased), 1)
        return (target().math("sqrt", variance) if self.root else variance,)


class SpreadSlope(Spread):
    """The mean in its two parts, and the derivative by an edge over that edge's deviation."""

    def finish(self, state: State, count: Value, start: Value | None, edges: Value) -> State:
        (spread,) = super().finish(state, count, None, edges)
        freedom = maximum(count - int(self.unbiased), 1).to(spread.kind)
        if self.root:
            return state[1], state[2], select(spread == 0, 0, 1 / (spread * freedom))
        return state[1], state[2], select(spread.is_nan(), spread, 2 / freedom)


_SPREADS = {"var": (False, True), "std": (True, True), "biased_var": (False, False), "biased_std": (True, False)}
REDUCERS: dict[str, Reducer] = {
    "sum": Sum(),
    "mul": Product(),
    "mul_slope": ProductOfNonzeros(),
    "count": Count(),
    "mean": Mean(),
    "integer_mean": IntegerMean(),
    "min": Extreme(largest=False),
    "max": Extreme(largest=True),
    "argmin": ExtremeWithArg(largest=False),
    "argmax": ExtremeWithArg(largest=True),
    "logsumexp": LogSumExp(),
    "softmax": Normaliser(logarithmic=False),
    "log_softmax": Normaliser(logarithmic=True),
    **{name: Spread(root, unbiased) for name, (root, unbiased) in _SPREADS.items()},
    **{f"{name}_slope": SpreadSlope(root, unbiased) for name, (root, unbiased) in _SPREADS.items()},
}
