"""Self-loops and GCN's normalisation, split so that what depends on `edge_index` alone is done once."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .._scatter import gather, scatter_sum
from ..graph import Graph
from ._cache import Derived


class Looped(NamedTuple):
    """The edges that are no self-loops, then one loop for each node: PyG's order."""

    graph: Graph
    is_kept: Tensor  # for each of the original edges


def plain_graph(derived: Derived, edge_index: Tensor, sizes: tuple[int, int]) -> Graph:
    return derived.get(("plain", sizes), lambda: Graph(edge_index, sizes))


def with_loops(edge_index: Tensor, sizes: tuple[int, int]) -> Looped:
    is_kept = edge_index[0] != edge_index[1]
    kept = is_kept.nonzero().view(-1)
    loops = torch.arange(min(sizes), dtype=edge_index.dtype, device=edge_index.device)
    ends = [part for end in edge_index for part in (end.index_select(0, kept), loops)]
    return Looped(Graph(torch.cat(ends).view(2, -1), sizes), is_kept)


def looped_graph(derived: Derived, edge_index: Tensor, sizes: tuple[int, int]) -> Looped:
    return derived.get(("looped", sizes), lambda: with_loops(edge_index, sizes))


def in_target_order(graph: Graph) -> Graph:
    """The same edges, so ordered that most kernels read each per-edge tensor straight through."""
    _, order, sources = graph._edges(by_target=True, by_source=False).by_target
    if order is None:
        return graph
    return Graph(torch.stack([sources, graph._target.nodes.index_select(0, order)]), graph.num_nodes)


def at_sources(values: Tensor, graph: Graph) -> Tensor:
    """Only the gradient needs the sort by source."""
    return gather(values, graph.sources if values.requires_grad else graph._source.nodes, dim=0)


def _normalize(graph: Graph, weight: Tensor) -> Tensor:
    wide = weight.to(torch.promote_types(weight.dtype, torch.float32))
    factors = scatter_sum(wide, graph.targets, dim=0).pow(-0.5)
    factors = factors.masked_fill(factors == torch.inf, 0)
    return (at_sources(factors, graph) * wide * gather(factors, graph.targets, dim=0)).to(weight.dtype)


def normalized_graph(
    derived: Derived, edge_index: Tensor, weight: Tensor | None, x: Tensor, loop_weight: float | None
) -> tuple[Graph, Tensor]:
    """What `gcn_norm` gives. A `loop_weight` of None adds no loops. As there, it counts only beside a `weight`."""
    sizes = x.shape[0], x.shape[0]
    if loop_weight is None:
        graph = plain_graph(derived, edge_index, sizes)
    else:
        graph, is_kept = looped_graph(derived, edge_index, sizes)
        if weight is not None:
            old_loops = (~is_kept).nonzero().view(-1)
            loops = weight.new_full(sizes[:1], loop_weight).index_put((edge_index[0, old_loops],), weight[old_loops])
            weight = torch.cat([weight.masked_select(is_kept), loops])
    if weight is not None:
        return graph, _normalize(graph, weight)
    key = "normalized", sizes, loop_weight is None, x.dtype
    ones = torch.ones((), dtype=x.dtype, device=x.device).expand(graph.num_edges)
    return graph, derived.get(key, lambda: _normalize(graph, ones))
