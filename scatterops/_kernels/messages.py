"""What one edge contributes: a formula over rows of a few operands, evaluated in registers."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .formats import FP8_LARGEST
from .tables import EDGE, GROUP, SOURCE, Table
from .target import Place, target
from .values import F32, F64, Value, clamp, select


def _product(features: Value, *factors: Value) -> Value:
    # The factors go first: where they are scalars, that leaves one vector multiplication.
    return features * functools.reduce(operator.mul, factors) if factors else features


def _mul_gradient(x: Value, gradient: Value, nonzeros: Value, zeros: Value) -> Value:
    others, has_other_zeros = nonzeros / select(x == 0, 1, x), zeros > (x == 0).to(x.kind)
    return gradient * select(has_other_zeros, 0, others)  # A zero beats an overflow, but not a NaN among `zeros`.


def _scale_onto(largest: float) -> Callable[[Value], Value]:
    """Kept within float32's range, so that dividing by it is always defined."""
    return lambda peak: select(peak > 0, clamp(peak / largest, 2.0**-149, (2 - 2.0**-23) * 2.0**127), 1)


FORMULAS: dict[str, Callable[..., Value]] = {
    "product": _product,
    "quotient": operator.truediv,
    "finite_magnitude": lambda x: select(abs(x) < math.inf, abs(x), 0),
    **{f"scale_onto_{name}": _scale_onto(largest) for name, largest in FP8_LARGEST.items()},
    "share_of_peak": lambda x, peak: target().exp(select(x == peak, 0, x - peak)),  # Equal infinities give 1.
    "softmax": lambda x, peak, total: target().exp(x - peak) / total,
    "log_softmax": lambda x, peak, log_total: (x - peak) - log_total,
    "softmax_gradient": lambda y, gradient, total: y * (gradient - total),
    "log_softmax_gradient": lambda y, gradient, total: gradient - target().exp(y) * total,
    "mul_gradient": _mul_gradient,
    "logsumexp_gradient": lambda x, gradient, peak, total: gradient * (target().exp(x - peak) / total),
    "spread_gradient": lambda x, gradient, origin, mean, slope: gradient * (((x - origin) - mean) * slope),
}
_EXPONENTIAL = frozenset({"share_of_peak", "softmax", "log_softmax_gradient", "logsumexp_gradient"})


class Edge(NamedTuple):
    """The rows that an edge reads. `id` is its position in the caller's order."""

    id: Any
    group: Any = None
    source: Any = None

    def row_of(self, table: Table) -> Any:
        return {EDGE: self.id, GROUP: self.group, SOURCE: self.source}[table.role]


class Message(NamedTuple):
    formula: str
    work: str  # the kind that it is computed in
    operands: list[Table]
    winners: Table | None = None  # the message is 0 wherever these do not name the edge

    @property
    def tables(self) -> list[Table]:
        return self.operands if self.winners is None else [*self.operands, self.winners]

    @property
    def is_exact_product(self) -> bool:
        """float32 has room for all the digits of two 16-bit floats."""
        are_halves = [table.format in ("bfloat16", "float16") for table in self.tables]
        return self.formula == "product" and are_halves == [True, True]

    @property
    def reads_floats_by_edge(self) -> bool:
        return self.work in (F32, F64) and all(table.role == EDGE for table in self.tables)

    @property
    def has_exponential(self) -> bool:
        return self.formula in _EXPONENTIAL

    def _read(self, place: Place, edge: Edge, fetched: Sequence[Value | None]) -> list[Value]:
        return [
            table.load(place, edge.row_of(table)) if bits is None else table.decode(bits)
            for table, bits in zip(self.tables, fetched or [None] * len(self.tables), strict=True)
        ]

    def added_to(self, total: Value, place: Place, edge: Edge, fetched: Sequence[Value | None] = ()) -> Value:
        if not self.is_exact_product:
            return total + self.value(place, edge, fetched)
        features, factor = (value.to(self.work) for value in self._read(place, edge, fetched))
        return target().multiply_add(features, factor, total)

    def value(self, place: Place, edge: Edge, fetched: Sequence[Value | None] = ()) -> Value:
        """`fetched` has the bits of those tables that the kernel has loaded already."""
        values = self._read(place, edge, fetched)
        result = FORMULAS[self.formula](*(value.to(self.work) for value in values[: len(self.operands)]))
        if self.winners is not None:
            result = target().choose(values[-1] == edge.id.to(values[-1].kind), result, 0)
        return result.spread(place.lanes)
