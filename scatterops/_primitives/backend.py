"""A way to run the primitives on one library's arrays: at once, or under that library's tracing and autograd."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._kernels.formats import position_format
from .._kernels.values import I64
from .folding import ANY_ORDER, STABLE
from .grouped import GATHER, QUANTILE, REDUCE, REDUCE_GRADIENT, SOFTMAX, SOFTMAX_GRADIENT
from .indices import COPY_EDGES, COPY_INDEX, COPY_OFFSETS, DIFFERENCES, SORT
from .passing import EDGE_DOT, PROPAGATE
from .primitive import Primitive
from .quantizing import QUANTIZE

Array = Any
PRIMITIVES = (
    *(REDUCE, REDUCE_GRADIENT, GATHER, SOFTMAX, SOFTMAX_GRADIENT, QUANTILE, PROPAGATE, EDGE_DOT, QUANTIZE),
    *(COPY_INDEX, COPY_OFFSETS, COPY_EDGES, SORT, DIFFERENCES),
)


class Grouping(NamedTuple):
    index: Array  # type: ignore[assignment]
    indptr: Array
    order: Array
    kind: str  # see `folding`
    dim: int
    size: Any

    def stable(self) -> Grouping:
        return Grouping(*self[:3], STABLE, *self[4:]) if self.kind == ANY_ORDER else self


class Sort(NamedTuple):
    """A graph's edges grouped by one end. Only `indptr` is set if they ascend already, and nothing before the sort."""

    indptr: Array = None
    order: Array = None
    neighbours: Array = None


class Edges(NamedTuple):
    sources: Array
    targets: Array
    by_target: Sort
    by_source: Sort

    def arrays(self) -> tuple[Array, ...]:
        return (self.sources, self.targets, *self.by_target, *self.by_source)

    def reversed(self) -> Edges:
        return Edges(self.targets, self.sources, self.by_source, self.by_target)


def possible(length: int) -> int:
    """Refusing these at once keeps every size within the kernels' 64 bits."""
    if length >= 2**56:
        raise MemoryError(f"a length of {length} is too large to allocate")
    return length


class Backend:
    differentiates = False  # whether a call must keep what its derivative needs
    is_traced = False  # whether a call may be part of a torch trace, whose results belong to that trace
    runs_at_once = False  # whether a call goes straight to the kernels, so that it may be of any primitive
    wide_position = I64  # the format of an arg or a count that a user sees

    def call(
        self, primitive: Primitive, arrays: Sequence[Array], options: Sequence[Any], out: Array = None
    ) -> list[Array]:
        """`out`, if given, receives the first output and is returned in its place."""
        raise NotImplementedError

    def end_of(self, index: Array, last_only: bool = False) -> Any:
        """The largest entry, or that of the last column; -1 if there is none. It waits for the device."""
        raise NotImplementedError

    def size_for(self, index: Array) -> Any:
        """How many groups an index needs. A negative entry is left for the kernel to report."""
        return possible(max(self.end_of(index, False) + 1, 0))

    def length_for(self, indptr: Array) -> Any:
        """How many rows offsets cover."""
        return possible(max(self.end_of(indptr, True), 0))

    def reads_at_once(self, array: Array) -> bool:
        """Whether the array's values are at hand, with no device to wait for and no trace to break."""
        return False

    def is_ascending(self, index: Array) -> bool:
        raise NotImplementedError

    def as_size(self, value: Any) -> Any:
        return possible(operator.index(value))

    def is_negative(self, size: Any) -> bool:
        return size < 0

    def position_format(self, count: Any) -> str:
        return position_format(count)

    def needs_gradient(self, array: Array) -> bool:
        return False

    def untraced(self, array: Array) -> contextlib.AbstractContextManager[Any]:
        """A context in which calls on this array, if it is real, give real arrays that are fit to keep."""
        return contextlib.nullcontext()

    def lasting(self) -> contextlib.AbstractContextManager[Any]:
        """A context in which calls give arrays that later gradients may depend on."""
        return contextlib.nullcontext()

    def can_keep(self, array: Array) -> bool:
        """Whether a result may be stored for later calls."""
        return True

    def _arg_format(self, reduce: str, count: Any, wanted: bool) -> str:
        if wanted:
            return self.wide_position
        return self.position_format(count) if self.differentiates and reduce in ("min", "max") else ""

    def reduce(
        self,
        src: Array,
        grouping: Grouping,
        reduce: str,
        format: str,
        *,
        out: Array = None,
        start: Array = None,
        winners: Array = None,
        with_arg: bool = False,
    ) -> list[Array]:
        index, indptr, order, kind, dim, size = grouping
        arg_format = self._arg_format(reduce, src.shape[dim], with_arg) if with_arg or self.differentiates else ""
        options = kind, dim, size, reduce, format, arg_format
        return self.call(REDUCE, (src, start, winners, index, indptr, order), options, out)

    def gather(
        self,
        src: Array,
        grouping: Grouping,
        length: Any,
        format: str,
        *,
        out: Array = None,
        winners: Array = None,
        averaged: bool = False,
    ) -> Array:
        index, indptr, order, kind, dim, size = grouping
        return self.call(
            GATHER, (src, winners, index, indptr, order), (kind, dim, size, length, averaged, format), out
        )[0]

    def softmax(self, src: Array, grouping: Grouping, formula: str) -> Array:
        return self.call(SOFTMAX, (src, *grouping[:3]), (*grouping[3:], formula))[0]

    def quantile(self, src: Array, grouping: Grouping, q: float) -> Array:
        index, indptr, order, kind, dim, size = grouping
        arg_format = self.position_format(src.shape[dim]) if self.differentiates else ""
        return self.call(QUANTILE, (src, index, indptr, order), (kind, dim, size, q, arg_format))[0]

    def propagate(
        self,
        x: Array,
        edges: Edges,
        size: Any,
        reduce: str,
        format: str,
        *,
        weight: Array = None,
        scale: Array = None,
        winners: Array = None,
        winners_at_source: bool = False,
    ) -> Array:
        options = size, reduce, format, self._arg_format(reduce, edges.sources.shape[0], False), winners_at_source
        return self.call(PROPAGATE, (x, weight, scale, winners, *edges.arrays()), options)[0]

    def edge_dot(
        self,
        x_source: Array,
        x_target: Array,
        edges: Edges,
        axes: int,
        format: str,
        *,
        winners: Array = None,
        winners_at_source: bool = False,
    ) -> Array:
        return self.call(EDGE_DOT, (x_source, x_target, winners, *edges.arrays()), (axes, format, winners_at_source))[0]

    def sort(self, index: Array, size: Any, companion: Array = None) -> Sort:
        options = size, self.reads_at_once(index) and self.is_ascending(index), self.position_format(index.shape[0])
        return Sort(*self.call(SORT, (index, companion), options))
