"""Derivatives of the reductions, the gather, softmax and the quantile."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..._kernels.formats import result_format, work_format
from ..backend import Array, Grouping
from ..grouped import REDUCE_GRADIENT, SOFTMAX_GRADIENT
from ..primitive import Primitive
from .rule import Rule, add_present


class _GroupedRule(Rule):
    def __init__(self, *call: Any) -> None:
        super().__init__(*call)
        self.grouping = Grouping(*self.arrays[-3:], *self.options[:3])
        self.length = self.input.shape[self.grouping.dim]
        self.format, self.work = result_format(self.input.format), work_format(self.input.format)

    def per_group(self, values: Array, reduce: str = "sum") -> Array:
        return self.ops.reduce(values, self.grouping.stable(), reduce, self.work)[0]

    def per_edge(self, values: Array) -> Array:
        return self.ops.gather(values, self.grouping, self.length, self.work)

    def fused(self, primitive: Primitive, values: Array, gradient: Array, name: str) -> list[Array]:
        """A gradient as one primitive, for when nothing will differentiate it again."""
        grouping = self.grouping.stable()
        return self.ops.call(primitive, (values, gradient, *grouping[:3]), (*grouping[3:], name))

    def only_in_groups(self, values: Array, like_output: Array) -> Array:
        """Offsets may leave rows out, whose gradient is 0 whatever they hold."""
        if self.grouping.index is not None:
            return values
        return self.ops.xp.where(self.per_edge(self.ops.xp.ones_like(like_output)) > 0, values, 0)


class ReduceRule(_GroupedRule):
    LINEAR = ("sum", "mean", "min", "max")

    @staticmethod
    def is_linear(options: Sequence[Any]) -> bool:
        """Then the derivatives do not read `start`."""
        return options[3] in ReduceRule.LINEAR

    @staticmethod
    def forget(arrays: list[Array], outputs: list[Array], options: Sequence[Any]) -> None:
        outputs[0] = None
        if ReduceRule.is_linear(options):
            counts_edges = options[3] == "mean" and arrays[1] is not None
            arrays[:2] = arrays[0] if counts_edges else None, None

    @staticmethod
    def only_calls_primitives(arrays: Sequence[Array], options: Sequence[Any], needs: Sequence[bool]) -> bool:
        return (options[3] == "sum" or not needs[1]) if ReduceRule.is_linear(options) else arrays[1] is None

    def __init__(self, *call: Any) -> None:
        super().__init__(*call)
        self.reduce, self.out_format = self.options[3:5]
        self.winners = self.outputs[1] if len(self.outputs) > 1 else self.arrays[2]

    def _through_start(self, values: Array) -> Array:
        """Applies the derivative of a linear reducer's output with respect to `start`."""
        if self.reduce == "mean":
            counts = self.per_group(self.arrays[0], "count").real
            return self.ops.cast(values / self.ops.xp.where(counts > 0, counts, 1), self.out_format)
        return values if self.reduce == "sum" else self.ops.xp.where(self.winners == self.length, values, 0)

    def backward(self, gradient: Array, needs: Sequence[bool]) -> list[Array]:
        if self.reduce in self.LINEAR:
            how = {"winners": self.winners, "averaged": self.reduce == "mean"}
            to_edges = self.ops.gather(gradient, self.grouping, self.length, self.format, **how) if needs[0] else None
            return [to_edges, self._through_start(gradient) if needs[1] else None]
        if self.arrays[1] is None and not self.ops.differentiates:
            return self.fused(REDUCE_GRADIENT, self.arrays[0], gradient, self.reduce)
        by_edge, by_start = self._slopes()
        to_edges = self.only_in_groups(self.per_edge(gradient) * by_edge, gradient)
        return [
            self.ops.cast(to_edges, self.format),
            self.ops.cast(gradient * by_start, self.out_format) if needs[1] else None,
        ]

    def forward(self, tangents: Sequence[Array]) -> Array:
        edges, start = tangents[:2]
        if self.reduce in self.LINEAR:
            reduce = "mean" if self.reduce == "mean" else "sum"
            if edges is not None:
                edges = self.ops.reduce(edges, self.grouping, reduce, self.out_format, winners=self.winners)[0]
            return add_present(edges, None if start is None else self._through_start(start))
        by_edge, by_start = self._slopes()
        total = add_present(
            None if edges is None else self.per_group(edges * by_edge), None if start is None else start * by_start
        )
        return self.ops.cast(total, self.out_format)

    def _slopes(self) -> tuple[Array, Array]:
        """The derivative of an output with respect to each of its edges, and to `start`."""
        x, start = (None if array is None else self.ops.cast(array, self.work) for array in self.arrays[:2])
        slopes = {"mul": self._product_slopes, "logsumexp": self._logsumexp_slopes}.get(
            self.reduce, self._spread_slopes
        )
        return slopes(x, start)

    def _product_slopes(self, x: Array, start: Array) -> tuple[Array, Array]:
        """The product of the others, without dividing by 0. Up to two other zeros stay differentiable factors."""
        xp, is_zero = self.ops.xp, x == 0
        nonzero, zeros = xp.where(is_zero, 1, x), xp.where(is_zero, x, 0)

        def sum_of_others(values: Array) -> Array:
            return self.per_edge(self.per_group(values)) - values

        count, first = sum_of_others(self.ops.cast(is_zero, self.work)), sum_of_others(zeros)
        pair = (first * first - sum_of_others(zeros * zeros)) / 2
        other_zeros = xp.where(count == 0, 1, xp.where(count == 1, first, xp.where(count == 2, pair, 0)))
        product = self.per_group(nonzero, "mul")
        others = self.per_edge(product if start is None else product * start) / nonzero
        nans = self.per_group(self.ops.cast(xp.isnan(x), self.work)) + (0 if start is None else xp.isnan(start))
        is_zeroed = (count > 0) & ~xp.isfinite(others) & (self.per_edge(nans) == 0)  # A zero beats an overflow.
        by_edge = xp.where(is_zeroed, 0, others) * other_zeros
        return by_edge, None if start is None else self.per_group(x, "mul")

    def _logsumexp_slopes(self, x: Array, start: Array) -> tuple[Array, Array]:
        xp, shares = self.ops.xp, self.ops.softmax(x, self.grouping, "softmax")
        if start is None:
            return shares, None
        own = self.per_group(x, "logsumexp")
        lead = xp.where(own == start, xp.where(xp.isfinite(own), own - start, 0), own - start)
        by_start = xp.where(self.per_group(x, "count") > 0, self.ops.sigmoid(-lead), 1)
        return shares * self.per_edge(self.ops.sigmoid(lead)), by_start

    def _spread_slopes(self, x: Array, start: Array) -> tuple[Array, Array]:
        xp = self.ops.xp
        # The second pass removes the rounding of a large mean.
        deviations = x - self.per_edge(self.per_group(x, "mean"))
        deviations = deviations - self.per_edge(self.per_group(deviations, "mean"))
        freedom = self.per_group(x, "count") - (0 if self.reduce.startswith("biased") else 1)
        by_squares = 1 / xp.where(freedom > 1, freedom, 1)
        if self.reduce.endswith("std"):
            variance = self.ops.reduce(x, self.grouping, self.reduce.replace("std", "var"), self.work, start=start)[0]
            by_squares = xp.where(variance == 0, 0, by_squares / (2 * xp.sqrt(xp.where(variance == 0, 1, variance))))
        return 2 * deviations * self.per_edge(by_squares), by_squares


class GatherRule(_GroupedRule):
    def backward(self, gradient: Array, needs: Sequence[bool]) -> list[Array]:
        reduce = "mean" if self.options[4] else "sum"
        return self.ops.reduce(gradient, self.grouping, reduce, self.format, winners=self.arrays[1])[:1]

    def forward(self, tangents: Sequence[Array]) -> Array:
        length, averaged, format = self.options[3:]
        return self.ops.gather(tangents[0], self.grouping, length, format, winners=self.arrays[1], averaged=averaged)


class SoftmaxRule(_GroupedRule):
    @staticmethod
    def forget(arrays: list[Array], outputs: list[Array], options: Sequence[Any]) -> None:
        arrays[0] = None

    def backward(self, gradient: Array, needs: Sequence[bool]) -> list[Array]:
        formula = self.options[3]
        if not self.ops.differentiates:
            return self.fused(SOFTMAX_GRADIENT, self.outputs[0], gradient, formula)
        if formula == "softmax":
            return [self.forward([gradient])]  # Its Jacobian is symmetric.
        totals = self.per_group(gradient)
        shares = self.ops.xp.exp(self.ops.cast(self.outputs[0], self.work))
        return [self.ops.cast(self.only_in_groups(gradient - shares * self.per_edge(totals), totals), self.format)]

    def forward(self, tangents: Sequence[Array]) -> Array:
        result, is_log = self.ops.cast(self.outputs[0], self.work), self.options[3] == "log_softmax"
        shares = self.ops.xp.exp(result) if is_log else result
        totals = self.per_group(shares * tangents[0])
        centred = self.only_in_groups(tangents[0] - self.per_edge(totals), totals)
        return self.ops.cast(centred if is_log else shares * centred, self.format)


class QuantileRule(_GroupedRule):
    @staticmethod
    def only_calls_primitives(arrays: Sequence[Array], options: Sequence[Any], needs: Sequence[bool]) -> bool:
        return False

    def _neighbours(self) -> list[tuple[Array, Array]]:
        _, lower, upper, weight = self.outputs
        return [(lower, 1 - weight), (upper, weight)]

    def backward(self, gradient: Array, needs: Sequence[bool]) -> list[Array]:
        total, upper = (
            self.ops.gather(gradient * weight, self.grouping, self.length, self.format, winners=edge)
            for edge, weight in self._neighbours()
        )
        total += upper  # The pages of a third array would take longer than all the rest.
        return [total]

    def forward(self, tangents: Sequence[Array]) -> Array:
        shares = (
            self.ops.reduce(tangents[0], self.grouping, "sum", self.work, winners=edge)[0] * weight
            for edge, weight in self._neighbours()
        )
        return self.ops.cast(add_present(*shares), self.format)
