"""Edges that are checked once, and sorted once by each end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from . import _storage
from ._checks import accept_index, size_from
from ._frameworks import framework_of
from ._frameworks.compiling import LAZY_ENDS, is_compiling, traceable
from ._primitives.backend import Array, Backend, Edges, Sort
from ._primitives.indices import COPY_EDGES
from .groups import Groups


class _End:
    """One end of every edge. A graph and its transpose share these, and with them the sorts."""

    def __init__(self, nodes: Array, size: int, sort: Sort, is_lazy: bool) -> None:
        self.nodes, self.size, self.sort, self.is_lazy = nodes, size, sort, is_lazy
        self.address = framework_of(nodes).address_of(nodes) if is_lazy and not is_compiling() else 0
        if self.address:
            LAZY_ENDS[self.address] = self

    def sorted_with(self, other: _End) -> Sort:
        if self.is_lazy and is_compiling():
            # Reading `sort` would mean compiling again when it is built. The operator finds it in LAZY_ENDS.
            nodes = traceable(self.nodes)
            return framework_of(nodes).backend(nodes).sort(nodes, self.size, other.nodes)
        if self.sort.indptr is not None:
            return self.sort
        framework = framework_of(self.nodes)
        with framework.untraced(self.nodes):
            backend = framework if self.address else framework.backend(self.nodes)
            sort = backend.sort(self.nodes, self.size, other.nodes)
        if backend.can_keep(sort.indptr) and not framework.is_capturing(sort.indptr):  # A captured sort has not run.
            self.sort = sort
        return sort

    def operand(self, other: _End, is_wanted: bool) -> Sort:
        """The sort to hand to a primitive. Compiled code leaves a lazy one for the operator to find, with no copy."""
        return self.sorted_with(other) if is_wanted and not (self.is_lazy and is_compiling()) else Sort()

    def groups(self, other: _End) -> Groups:
        indptr, order, _ = self.sorted_with(other)
        return Groups._of(self.nodes, indptr, order, self.size)

    def to(self, device: Any) -> _End:
        framework = framework_of(self.nodes)
        with framework.lasting():
            nodes = framework.move(self.nodes, device)
            if nodes is self.nodes:
                return self
            sort = Sort(*[None if array is None else framework.move(array, device) for array in self.sort])
        return _End(nodes, self.size, sort, self.is_lazy)


def _checked(edge_index: Any, num_nodes: Any, name: str = "num_nodes") -> tuple[list[Array], list[Any], Backend]:
    """Copies of the sources and the targets, and the numbers of each kind of node."""
    edge_index, framework = accept_index(edge_index, "edge_index")
    if len(edge_index.shape) != 2 or edge_index.shape[0] != 2:
        raise ValueError(f"edge_index must have shape (2, E), not {tuple(edge_index.shape)}")
    pair = num_nodes if isinstance(num_nodes, (tuple, list)) else (num_nodes, num_nodes)
    if len(pair) != 2:
        raise ValueError(f"num_nodes must be a number or a pair (sources, targets), not {num_nodes!r}")
    backend = framework.backend(edge_index)
    sizes = [size_from(size, backend, name) for size in pair]
    with backend.lasting():
        ends = backend.call(COPY_EDGES, (edge_index,), (*sizes, backend.position_format(sizes[0] + sizes[1])))
    return ends, sizes, backend


class Graph:
    """The edges of a `(2, E)` array of sources and targets, for `propagate` and `edge_dot`.

    `num_nodes` is a number, or a pair (sources, targets) for a bipartite graph. It is immutable and owns its data.

    >>> graph = Graph(np.array([[0, 1, 2], [1, 1, 0]]), 3)
    >>> graph.num_nodes, graph.num_edges, graph.targets.counts
    ((3, 3), 3, array([1, 2, 0]))
    """

    def __init__(self, edge_index: Any, num_nodes: Any) -> None:
        ends, sizes, backend = _checked(edge_index, num_nodes)
        # A trace cannot keep a later sort, so it gets both now. A compiler drops the one that is not used.
        sorts = [backend.sort(ends[end], sizes[end], ends[1 - end]) if backend.is_traced else Sort() for end in (0, 1)]
        self._source, self._target = [_End(ends[end], sizes[end], sorts[end], not backend.is_traced) for end in (0, 1)]

    @classmethod
    def _for_one_call(cls, edge_index: Any, num_nodes: Any) -> Graph:
        """A graph that is never asked for a sort."""
        ends, sizes, _ = _checked(edge_index, num_nodes, "dim_size")
        return cls._of(_End(ends[0], sizes[0], Sort(), False), _End(ends[1], sizes[1], Sort(), False))

    @classmethod
    def _of(cls, source: _End, target: _End) -> Graph:
        graph = object.__new__(cls)
        graph._source, graph._target = source, target
        return graph

    def _arrays(self) -> tuple[Array, ...]:
        return self._source.nodes, self._target.nodes, *self._source.sort, *self._target.sort

    @classmethod
    def _from_arrays(cls, arrays: Sequence[Array], sizes: Sequence[Any]) -> Graph:
        sorts = Sort(*arrays[2:5]), Sort(*arrays[5:])
        return cls._of(*(_End(arrays[end], sizes[end], sorts[end], False) for end in (0, 1)))

    @property
    def sources(self) -> Groups:
        """The edges grouped by source, in the caller's order."""
        return self._source.groups(self._target)

    @property
    def targets(self) -> Groups:
        """The edges grouped by target, in the caller's order."""
        return self._target.groups(self._source)

    @property
    def num_nodes(self) -> tuple[int, int]:
        """The numbers of source nodes and of target nodes."""
        return self._source.size, self._target.size

    @property
    def num_edges(self) -> int:
        """The number of edges."""
        return self._source.nodes.shape[0]

    @property
    def device(self) -> Any:
        """The device, as the library of `edge_index` names it."""
        return framework_of(self._source.nodes).device_of(self._source.nodes)

    def to(self, device: Any) -> Graph:
        """The same graph on another device.

        >>> Graph(np.array([[0], [1]]), 2).to("cpu").device
        'cpu'
        """
        return Graph._of(self._source.to(device), self._target.to(device))

    def transpose(self) -> Graph:
        """The graph with every edge reversed. It shares this one's memory and sorts.

        >>> Graph(np.array([[0], [4]]), (2, 5)).transpose().num_nodes
        (5, 2)
        """
        return Graph._of(self._target, self._source)

    def _edges(self, by_target: bool, by_source: bool) -> Edges:
        """With just the sorts that are asked for: a checkpointed call must save the same arrays each time it runs."""
        source, target = self._source, self._target
        return Edges(source.nodes, target.nodes, target.operand(source, by_target), source.operand(target, by_source))

    def __repr__(self) -> str:
        return f"Graph(num_nodes={self.num_nodes}, num_edges={self.num_edges}, device={self.device})"

    def __deepcopy__(self, memo: Any) -> Graph:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return _storage.dump("edges", [self._source.nodes, self._target.nodes], self.num_nodes)

    def __setstate__(self, state: dict[str, Any]) -> None:
        _, edge_index, sizes = _storage.load(state, leading=(2,))
        vars(self).update(vars(Graph(edge_index, sizes)))
