"""Derivatives of `propagate` and `edge_dot`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..._kernels.formats import result_format, work_kind
from ..backend import Array, Edges, Grouping, Sort
from ..folding import CHECKED
from ..passing import PROPAGATE_GRADIENTS, axes_of_weight
from .rule import Rule, add_present


class _GraphRule(Rule):
    """Both primitives are partial derivatives of one sum over the edges: source row x weight x target row."""

    def __init__(self, *call: Any) -> None:
        super().__init__(*call)
        *_, winners, sources, targets = self.arrays[:-6]
        self.edges = Edges(sources, targets, Sort(*self.arrays[-6:-3]), Sort(*self.arrays[-3:]))
        winners = self.outputs[1] if len(self.outputs) > 1 else winners
        self.along = {"winners": winners, "winners_at_source": self.options[-1]}
        self.against = {"winners": winners, "winners_at_source": not self.options[-1]}

    @staticmethod
    def forget(arrays: list[Array], outputs: list[Array], options: Sequence[Any]) -> None:
        outputs[0] = None

    @staticmethod
    def forget_for_backward(arrays: list[Array], needs: Sequence[bool]) -> None:
        """Each of two factors is read for the gradient of the other."""
        arrays[:2] = arrays[0] if needs[1] else None, arrays[1] if needs[0] else None

    def format_of(self, number: int) -> str:
        return result_format(self.specs[number].format)


class PropagateRule(_GraphRule):
    @staticmethod
    def forget(arrays: list[Array], outputs: list[Array], options: Sequence[Any]) -> None:
        outputs[0] = None
        if arrays[1] is None and arrays[2] is None:
            arrays[0] = None

    @staticmethod
    def forget_for_backward(arrays: list[Array], needs: Sequence[bool]) -> None:
        if not needs[2]:
            _GraphRule.forget_for_backward(arrays, needs)

    @staticmethod
    def only_calls_primitives(arrays: Sequence[Array], options: Sequence[Any], needs: Sequence[bool]) -> bool:
        return arrays[2] is None and options[1] != "mean"

    def _reciprocal_degrees(self, work: str) -> Array:
        targets, (indptr, order, _) = self.edges.targets, self.edges.by_target
        grouping = Grouping(targets, indptr, order, CHECKED, 0, self.options[0])
        counts = self.ops.reduce(targets, grouping, "count", work)[0]
        return self.ops.xp.reciprocal(self.ops.xp.clip(counts, 1))

    def backward(self, gradient: Array, needs: Sequence[bool]) -> list[Array]:
        ops, (x, weight, scale), work = self.ops, self.arrays[:3], work_kind(self.options[2])
        is_plain_sum = self.options[1] == "sum" and scale is None and self.along["winners"] is None
        if is_plain_sum and needs[0] and needs[1] and ops.runs_at_once:
            formats = self.format_of(0), self.format_of(1)
            return ops.call(PROPAGATE_GRADIENTS, (gradient, weight, x, *self.edges.arrays()), formats)
        shares = self._reciprocal_degrees(work) if self.options[1] == "mean" else None
        to_x = to_weight = to_scale = None
        if needs[0] or needs[2]:
            format = self.format_of(0) if scale is None else work
            back, rows = self.edges.reversed(), self.input.shape[0]
            to_x = ops.propagate(gradient, back, rows, "sum", format, weight=weight, scale=shares, **self.against)
        if needs[2]:
            wide = ops.cast(x, work)  # A value that reaches no output may be infinite or NaN.
            to_scale = self._sum_to(to_x * ops.xp.where((to_x == 0) & ~ops.xp.isfinite(wide), 0, wide), scale)
        if to_x is not None and scale is not None:
            to_x = ops.cast(to_x * self._along_rows(scale), self.format_of(0))
        if needs[1]:
            if shares is not None:
                gradient = gradient * self._along_rows(shares)
            shape, format = self.specs[1].shape, self.format_of(1) if scale is None else work
            to_weight = ops.edge_dot(x, gradient, self.edges, axes_of_weight(shape), format, **self.along)
            to_weight = to_weight.reshape(shape)
            if scale is not None:
                to_weight = ops.cast(to_weight * self._per_source(scale, shape), self.format_of(1))
        return [to_x if needs[0] else None, to_weight, to_scale]

    def _along_rows(self, factors: Array, axes: int | None = None) -> Array:
        return (
            factors.reshape((*factors.shape, *[1] * ((axes or len(self.input.shape)) - 1))) if factors.ndim else factors
        )

    def _per_source(self, scale: Array, shape: tuple[Any, ...]) -> Array:
        if scale.ndim:
            grouping = Grouping(self.edges.sources, None, None, CHECKED, 0, scale.shape[0])
            scale = self.ops.gather(scale, grouping, shape[0], self.format_of(2))
        return self._along_rows(scale, len(shape))

    def _sum_to(self, values: Array, scale: Array) -> Array:
        axes = tuple(range(scale.ndim, values.ndim))
        return self.ops.cast(values.sum(axes) if axes else values, self.format_of(2))

    def forward(self, tangents: Sequence[Array]) -> Array:
        size, reduce, format = self.options[:3]
        terms = []
        for number, tangent in enumerate(tangents[:3]):
            if tangent is not None:
                x, weight, scale = (tangent if place == number else self.arrays[place] for place in range(3))
                linear = "mean" if reduce == "mean" else "sum"
                terms.append(
                    self.ops.propagate(x, self.edges, size, linear, format, weight=weight, scale=scale, **self.along)
                )
        return add_present(*terms)


class EdgeDotRule(_GraphRule):
    def backward(self, gradient: Array, needs: Sequence[bool]) -> list[Array]:
        routes = (self.edges.reversed(), self.against), (self.edges, self.along)
        return [
            self.ops.propagate(
                self.arrays[1 - end],
                edges,
                self.specs[end].shape[0],
                "sum",
                self.format_of(end),
                weight=gradient,
                **winners,
            )
            if needs[end]
            else None
            for end, (edges, winners) in enumerate(routes)
        ]

    def forward(self, tangents: Sequence[Array]) -> Array:
        pairs = (tangents[0], self.arrays[1]), (self.arrays[0], tangents[1])
        present = [(a, b) for a, b in pairs if a is not None and b is not None]
        return add_present(*(self.ops.edge_dot(a, b, self.edges, *self.options[:2], **self.along) for a, b in present))
