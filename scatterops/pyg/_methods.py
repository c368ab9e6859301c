"""Our forms of the layers' methods. Each gives None for arguments that it does not understand.

A `route` is the module `_fused` or `_direct`, and a `graph` is the edges as that route holds them.
"""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor
from torch.nn import functional
from torch_geometric.nn import GCNConv

from .._frameworks.torch import internals
from ._cache import Cache, is_eager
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


def _pass_messages(layer: Any, kind: Kind, route: Any, graph: Any, _: Any, x: Any, **arguments: Any) -> Tensor:
    weight = None if kind.weight is None else arguments[kind.weight]
    return route.propagate(_pair(x)[0], graph, weight, REDUCTIONS[type(layer._modules["aggr_module"])])


def _attend(layer: Any, route: Any, graph: Any, _: Any, alpha: Any, edge_attr: Any, size: Any = None) -> Tensor:
    scores = route.at_sources(alpha[0], graph)
    if alpha[1] is not None:
        add = scores.add_ if is_eager() and scores.dtype == alpha[1].dtype else scores.add
        scores = add(route.at_targets(alpha[1], graph))
    if edge_attr is not None and layer.lin_edge is not None:
        features = layer.lin_edge(edge_attr.view(-1, 1) if edge_attr.dim() == 1 else edge_attr)
        scores = scores + (features.view(-1, layer.heads, layer.out_channels) * layer.att_edge).sum(-1)
    scores = functional.leaky_relu(scores, layer.negative_slope, inplace=layer.negative_slope >= 0)
    return functional.dropout(route.softmax(scores, graph), layer.dropout, layer.training)


def propagate(
    layer: Any, kind: Kind, route: Any, cache: Cache, edge_index: Any, x: Any, size: Any = None, **rest: Any
) -> Any:
    sizes = _node_counts(x, edge_index, size, kind.axes)
    if sizes is None or list(rest) != ([] if kind.weight is None else [kind.weight]):
        return None
    for weight in rest.values():
        if weight is not None and not _is_weight(weight, edge_index, *_pair(x)[0].shape[1:-1]):
            return None
    return _pass_messages(layer, kind, route, route.plain(cache, edge_index, sizes), edge_index, x, **rest)


def edge_updater(
    layer: Any, kind: Kind, route: Any, cache: Cache, edge_index: Any, alpha: Any, edge_attr: Any, size: Any = None
) -> Any:
    sizes = _node_counts(alpha, edge_index, size, 2)
    if sizes is None:
        return None
    return _attend(layer, route, route.plain(cache, edge_index, sizes), edge_index, _pair(alpha), edge_attr)


class _Prepared:
    """A layer as PyG's `forward` sees it once the edges are prepared: with nothing left to do to them."""

    normalize = add_self_loops = False

    def __init__(self, layer: Any, kind: Kind, route: Any, graph: Any) -> None:
        self._layer = layer
        self.propagate = functools.partial(_pass_messages, layer, kind, route, graph)
        self.edge_updater = functools.partial(_attend, layer, route, graph)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)


def normalizing_forward(
    layer: Any, kind: Kind, route: Any, cache: Cache, x: Any, edge_index: Any, edge_weight: Any = None
) -> Any:
    """For GCNConv and LGConv."""
    if not layer.normalize or getattr(layer, "cached", False) or getattr(layer, "_cached_edge_index", None) is not None:
        return None
    if not isinstance(x, Tensor) or _node_counts(x, edge_index, None, 2) is None:
        return None
    if edge_weight is not None and not _is_weight(edge_weight, edge_index):
        return None
    adds_loops = kind.base is GCNConv and layer.add_self_loops
    graph, weight = route.normalized(cache, edge_index, edge_weight, x, adds_loops, adds_loops and layer.improved)
    return kind.forward(_Prepared(layer, kind, route, graph), x, edge_index, weight)


def _scales_by_one(eps: Any, own: Any) -> bool:
    """Whether `(1 + eps) * own` is `own`. Reading a CUDA `eps` would wait for the device."""
    if not (isinstance(own, Tensor) and internals.is_plain(eps) and eps.is_cpu and not eps.requires_grad):
        return False
    return eps.dtype == own.dtype and eps.shape == (1,) and eps.item() == 0


def unscaled_sum(layer: Any, x: Any, edge_index: Any, size: Any = None) -> Any:
    """What GINConv gives to its `nn`, without the product of its default `eps`."""
    pair = _pair(x)
    if len(pair) != 2 or not _scales_by_one(layer.eps, pair[1]):
        return None
    return layer.propagate(edge_index, x=pair, size=size) + pair[1]


def attending_forward(
    layer: Any,
    kind: Kind,
    route: Any,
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
    if layer.add_self_loops:  # A seed must drop the same edges.
        graph = route.looped(cache, edge_index, sizes, keeps_order=bool(layer.dropout))
    else:
        graph = route.plain(cache, edge_index, sizes)
    return kind.forward(_Prepared(layer, kind, route, graph), x, edge_index, None, size)
