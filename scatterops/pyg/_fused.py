"""The fused forms of the layers' methods. Each gives None for arguments that it does not understand."""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor
from torch.nn import functional
from torch_geometric.nn import GCNConv

from .. import _passing
from .._scatter import gather
from .._statistics import scatter_softmax
from ..graph import Graph
from ._cache import Cache, is_eager
from ._edges import at_sources, in_target_order, looped_graph, normalized_graph, plain_graph, with_loops
from ._layers import REDUCTIONS, Kind
from ._worth import is_features, is_index


def _pair(x: Any) -> tuple[Any, ...]:
    return tuple(x) if isinstance(x, (tuple, list)) else (x, x)


def _node_counts(x: Any, edge_index: Any, size: Any, axes: int) -> tuple[int, int] | None:
    """The numbers of sources and of targets, if the arguments are sound. PyG words the errors."""
    pair, size = _pair(x), (None, None) if size is None else size
    if not (is_index(edge_index) and edge_index.dim() == 2 and edge_index.shape[0] == 2):
        return None
    if len(pair) != 2 or pair[0] is None or not isinstance(size, (tuple, list)) or len(size) != 2:
        return None
    for features, count in zip(pair, size, strict=True):
        if features is not None and not (
            is_features(features)
            and features.dim() == axes
            and features.device == edge_index.device
            and (count is None or count == features.shape[0])
        ):
            return None
    targets = size[1] if pair[1] is None else pair[1].shape[0]
    return pair[0].shape[0], pair[0].shape[0] if targets is None else targets


def _is_weight(weight: Any, edge_index: Tensor, *row: int) -> bool:
    return is_features(weight) and weight.device == edge_index.device and weight.shape == (edge_index.shape[1], *row)


def _pass_messages(layer: Any, kind: Kind, graph: Graph, _: Any, x: Any, **arguments: Any) -> Tensor:
    weight = None if kind.weight is None else arguments[kind.weight]
    return _passing.propagate(_pair(x)[0], graph, weight, REDUCTIONS[type(layer.aggr_module)])


def _attend(layer: Any, graph: Graph, _: Any, alpha: Any, edge_attr: Any, size: Any = None) -> Tensor:
    scores = at_sources(alpha[0], graph)
    if alpha[1] is not None:
        add = scores.add_ if is_eager() and scores.dtype == alpha[1].dtype else scores.add
        scores = add(gather(alpha[1], graph.targets, dim=0))
    if edge_attr is not None and layer.lin_edge is not None:
        features = layer.lin_edge(edge_attr.view(-1, 1) if edge_attr.dim() == 1 else edge_attr)
        scores = scores + (features.view(-1, layer.heads, layer.out_channels) * layer.att_edge).sum(-1)
    scores = functional.leaky_relu(scores, layer.negative_slope, inplace=layer.negative_slope >= 0)
    shares = scatter_softmax(scores, graph.targets, dim=0)
    return functional.dropout(shares, layer.dropout, layer.training)


def propagate(layer: Any, kind: Kind, cache: Cache, edge_index: Any, x: Any, size: Any = None, **rest: Any) -> Any:
    sizes = _node_counts(x, edge_index, size, kind.axes)
    if sizes is None or list(rest) != ([] if kind.weight is None else [kind.weight]):
        return None
    for weight in rest.values():
        if weight is not None and not _is_weight(weight, edge_index, *_pair(x)[0].shape[1:-1]):
            return None
    return _pass_messages(layer, kind, plain_graph(cache.find(edge_index), edge_index, sizes), edge_index, x, **rest)


def edge_updater(
    layer: Any, kind: Kind, cache: Cache, edge_index: Any, alpha: Any, edge_attr: Any, size: Any = None
) -> Any:
    sizes = _node_counts(alpha, edge_index, size, 2)
    if sizes is None:
        return None
    return _attend(layer, plain_graph(cache.find(edge_index), edge_index, sizes), edge_index, _pair(alpha), edge_attr)


class _Prepared:
    """A layer as PyG's `forward` sees it once the edges are prepared: with nothing left to do to them."""

    normalize = add_self_loops = False

    def __init__(self, layer: Any, kind: Kind, graph: Graph) -> None:
        self._layer = layer
        self.propagate = functools.partial(_pass_messages, layer, kind, graph)
        self.edge_updater = functools.partial(_attend, layer, graph)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)


def normalizing_forward(layer: Any, kind: Kind, cache: Cache, x: Any, edge_index: Any, edge_weight: Any = None) -> Any:
    """For GCNConv and LGConv."""
    if not layer.normalize or getattr(layer, "cached", False) or getattr(layer, "_cached_edge_index", None) is not None:
        return None
    if not isinstance(x, Tensor) or _node_counts(x, edge_index, None, 2) is None:
        return None
    if edge_weight is not None and not _is_weight(edge_weight, edge_index):
        return None
    loop_weight = (2.0 if layer.improved else 1.0) if kind.base is GCNConv and layer.add_self_loops else None
    graph, weight = normalized_graph(cache.find(edge_index), edge_index, edge_weight, x, loop_weight)
    return kind.forward(_Prepared(layer, kind, graph), x, edge_index, weight)


def attending_forward(
    layer: Any,
    kind: Kind,
    cache: Cache,
    x: Any,
    edge_index: Any,
    edge_attr: Any = None,
    size: Any = None,
    return_attention_weights: Any = None,
) -> Any:
    """For GATConv. PyG adds the loops itself where they need features, or where the caller gets to see them."""
    sizes = _node_counts(x, edge_index, size, 2)
    if sizes is None or edge_attr is not None or return_attention_weights:
        return None
    derived = cache.find(edge_index)
    if not layer.add_self_loops:
        graph = plain_graph(derived, edge_index, sizes)
    elif layer.dropout or not edge_index.is_cpu:  # A seed must drop the same edges. CUDA would sort again anyway.
        graph = looped_graph(derived, edge_index, sizes).graph
    else:
        graph = derived.get(("ordered", sizes), lambda: in_target_order(with_loops(edge_index, sizes).graph))
    return kind.forward(_Prepared(layer, kind, graph), x, edge_index, None, size)
