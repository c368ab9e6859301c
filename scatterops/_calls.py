"""From the arguments that the families share to a call of a primitive."""

from __future__ import annotations

from typing import Any

from ._checks import accept_index, accept_out, axis_of, check_agree, check_broadcast, check_format, size_from
from ._frameworks import accept
from ._kernels.formats import result_format
from ._primitives.backend import Array, Backend, Grouping
from ._primitives.folding import OFFSETS
from ._replaying import replayed
from .groups import Groups

LAST_OF_INDEX = Ellipsis  # the `dim` of the segment functions


class Call:
    """The checked arguments of one call."""

    def __init__(self, src: Array, index: Any, dim: Any, out: Array, kind: str, is_gather: bool = False) -> None:
        self.src, framework, self.format = accept(src, "src")
        self.kind, self.given_out = kind, out
        shape = self.src.shape
        self.groups = index if isinstance(index, Groups) else None
        if self.groups is not None:
            self.dim = axis_of(0 if dim is LAST_OF_INDEX else dim, shape)
            self.index = self.groups._indptr
        else:
            name = "indptr" if kind == OFFSETS else "index"
            self.index, _ = accept_index(index, name)
            own = self.index.shape
            self.dim = len(own) - 1 if dim is LAST_OF_INDEX else axis_of(dim, shape)
            check_broadcast(own, name, shape, self.dim, is_gather or kind == OFFSETS)
        self.out = None if out is None else accept_out(out, shape, self.dim, result_format(self.format))
        self.backend: Backend = framework.backend(self.src, self.index, self.out)

    def grouping(self, dim_size: Any = None) -> Grouping:
        """For a `src` that has a row for each edge."""
        size = None if dim_size is None else size_from(dim_size, self.backend, "dim_size")
        if self.groups is None and self.kind != OFFSETS:
            if self.out is not None:
                size = self.out.shape[self.dim]
            size = self.backend.size_for(self.index) if size is None else size
            return Grouping(self.index, None, None, self.kind, self.dim, size)
        grouping, name = self._of_known_size()
        if size is not None:
            check_agree("dim_size", size, grouping.size, name)
        if self.out is not None:
            check_agree("the length of out", self.out.shape[self.dim], grouping.size, name)
        if grouping.index is not None:
            check_agree(
                "the length of src", self.src.shape[self.dim], grouping.index.shape[0], "the index of the Groups"
            )
        return grouping

    def _of_known_size(self) -> tuple[Grouping, str]:
        if self.groups is not None:
            return self.groups._grouping(self.dim), "the Groups"
        entries = self.index.shape[-1]
        return Grouping(None, self.index, None, OFFSETS, self.dim, entries - 1 if entries > 0 else 0), "indptr"

    def reduce(self, reduce: str, dim_size: Any = None, with_arg: bool = False) -> Any:
        check_format(self.format, reduce)
        start = None if self.kind == OFFSETS else self.out
        grouping, format = self.grouping(dim_size), result_format(self.format)
        results = self.backend.reduce(self.src, grouping, reduce, format, out=self.out, start=start, with_arg=with_arg)
        values = results[0] if self.out is None else self.given_out
        return (values, results[1]) if with_arg else values

    def gather(self) -> Array:
        """For a `src` that has a row for each group."""
        size = self.src.shape[self.dim]
        if self.groups is None and self.kind != OFFSETS:
            grouping = Grouping(self.index, None, None, self.kind, self.dim, size)
        else:
            grouping, name = self._of_known_size()
            check_agree("the length of src", size, grouping.size, name)
        result = self.backend.gather(
            self.src, grouping, self._length(grouping), result_format(self.format), out=self.out
        )
        return result if self.out is None else self.given_out

    def _length(self, grouping: Grouping) -> Any:
        if grouping.index is None:
            if self.out is not None:
                return self.out.shape[self.dim]
            return self.backend.length_for(self.index) if self.groups is None else self.groups._length(self.backend)
        own = grouping.index.shape
        length = own[0] if len(own) == 1 else own[self.dim] if self.dim < len(own) else 1
        if self.out is not None:
            check_agree("the length of out", self.out.shape[self.dim], length, "the index")
        return length


@replayed
def reduced(src: Array, index: Any, out: Array, dim_size: Any, dim: Any, kind: str, reduce: str) -> Array:
    return Call(src, index, dim, out, kind).reduce(reduce, dim_size)


@replayed
def extremes(src: Array, index: Any, out: Array, dim_size: Any, dim: Any, kind: str, reduce: str) -> Any:
    """With their positions."""
    return Call(src, index, dim, out, kind).reduce(reduce, dim_size, with_arg=True)


@replayed
def gathered(src: Array, index: Any, out: Array, _: None, dim: Any, kind: str) -> Array:
    return Call(src, index, dim, out, kind, is_gather=True).gather()
