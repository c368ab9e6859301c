"""The route through our kernels. What depends on `edge_index` alone is done once."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .. import _passing
from .._scatter import gather, scatter_sum
from .._statistics import scatter_softmax
from ..graph import Graph
from ._cache import Cache, Derived


class Looped(NamedTuple):
    """The edges that are no self-loops, then one loop for each node: PyG's order."""

    graph: Graph
    is_kept: Tensor  # for each of the original edges


def plain(cache: Cache, edge_index: Tensor, sizes: tuple[int, int]) -> Graph:
    return _plain(cache.find(edge_index), edge_index, sizes)


def _plain(derived: Derived, edge_index: Tensor, sizes: tuple[int, int]) -> Graph:
    return derived.get(("plain", sizes), lambda: Graph(edge_index, sizes))


def _with_loops(edge_index: Tensor, sizes: tuple[int, int]) -> Looped:
    is_kept = edge_index[0] != edge_index[1]
    kept = is_kept.nonzero().view(-1)
    loops = torch.arange(min(sizes), dtype=edge_index.dtype, device=edge_index.device)
    ends = [part for end in edge_index for part in (end.index_select(0, kept), loops)]
    return Looped(Graph(torch.cat(ends).view(2, -1), sizes), is_kept)


def _looped(derived: Derived, edge_index: Tensor, sizes: tuple[int, int]) -> Looped:
    return derived.get(("looped", sizes), lambda: _with_loops(edge_index, sizes))


def _in_target_order(graph: Graph) -> Graph:
    """The same edges, so ordered that most kernels read each per-edge tensor straight through."""
    _, order, sources = graph._edges(by_target=True, by_source=False).by_target
    if order is None:
        return graph
    return Graph(torch.stack([sources, graph._target.nodes.index_select(0, order)]), graph.num_nodes)


def looped(cache: Cache, edge_index: Tensor, sizes: tuple[int, int], keeps_order: bool) -> Graph:
    derived = cache.find(edge_index)
    if keeps_order or not edge_index.is_cpu:  # CUDA would sort again anyway.
        return _looped(derived, edge_index, sizes).graph
    return derived.get(("ordered", sizes), lambda: _in_target_order(_with_loops(edge_index, sizes).graph))


def _normalize(graph: Graph, weight: Tensor) -> Tensor:
    wide = weight.to(torch.promote_types(weight.dtype, torch.float32))
    factors = scatter_sum(wide, graph.targets, dim=0).pow(-0.5)
    factors = factors.masked_fill(factors == torch.inf, 0)
    return (at_sources(factors, graph) * wide * at_targets(factors, graph)).to(weight.dtype)


def normalized(
    cache: Cache, edge_index: Tensor, weight: Tensor | None, x: Tensor, adds_loops: bool, improved: bool
) -> tuple[Graph, Tensor]:
    """What `gcn_norm` gives. As there, `improved` counts only beside a `weight`."""
    derived, sizes = cache.find(edge_index), (x.shape[0], x.shape[0])
    if not adds_loops:
        graph = _plain(derived, edge_index, sizes)
    else:
        graph, is_kept = _looped(derived, edge_index, sizes)
        if weight is not None:
            old_loops, loops = (~is_kept).nonzero().view(-1), weight.new_full(sizes[:1], 2.0 if improved else 1.0)
            loops = loops.index_put((edge_index[0, old_loops],), weight[old_loops])
            weight = torch.cat([weight.masked_select(is_kept), loops])
    if weight is not None:
        return graph, _normalize(graph, weight)
    ones = torch.ones((), dtype=x.dtype, device=x.device).expand(graph.num_edges)
    return graph, derived.get(("normalized", sizes, adds_loops, x.dtype), lambda: _normalize(graph, ones))


def at_sources(values: Tensor, graph: Graph) -> Tensor:
    """Only the gradient needs the sort by source."""
    return gather(values, graph.sources if values.requires_grad else graph._source.nodes, dim=0)


def at_targets(values: Tensor, graph: Graph) -> Tensor:
    return gather(values, graph.targets, dim=0)


def softmax(scores: Tensor, graph: Graph) -> Tensor:
    return scatter_softmax(scores, graph.targets, dim=0)


def propagate(x: Tensor, graph: Graph, weight: Tensor | None, reduce: str) -> Tensor:
    return _passing.propagate(x, graph, weight, reduce)
