"""The layers that can be fused, and what prevents it. All of it may change between calls, so nothing is remembered."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch_geometric.nn import GATConv, GCNConv, GINConv, GraphConv, LGConv, MessagePassing, SAGEConv, aggr


class Kind(NamedTuple):
    base: type
    weight: str | None  # the argument of `propagate` that multiplies the messages
    axes: int  # of the features that it propagates
    methods: dict[str, Any]  # PyG's own, which the fused code stands for
    forward: Any
    hooked: tuple[str, ...]


def _kind(base: Any, weight: str | None, axes: int, *hooked: str) -> Kind:
    methods = {name: getattr(base, name) for name in ("message", "aggregate", "update", "edge_update")}
    return Kind(base, weight, axes, methods, base.forward, ("propagate", *hooked))


GIN = _kind(GINConv, None, 2, "forward")
KINDS = (
    _kind(GCNConv, "edge_weight", 2, "forward"),
    _kind(SAGEConv, None, 2),
    GIN,
    _kind(GraphConv, "edge_weight", 2),
    _kind(GATConv, "alpha", 3, "forward", "edge_updater"),
    _kind(LGConv, "edge_weight", 2, "forward"),
)
REDUCTIONS = {
    aggr.SumAggregation: "sum",
    aggr.MeanAggregation: "mean",
    aggr.MinAggregation: "min",
    aggr.MaxAggregation: "max",
}
_LAYER_HOOKS = tuple(
    f"_{stage}_forward{when}_hooks"
    for stage in ("propagate", "message", "aggregate", "edge_update")
    for when in ("_pre", "")
)
_MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_KIND_OF_CLASS = {kind.base: kind for kind in KINDS}


def kind_of(layer: Any) -> Kind | None:
    for owner in type(layer).__mro__:
        if owner in _KIND_OF_CLASS:
            return _KIND_OF_CLASS[owner]
    return None


def is_pygs_own(function: Any, layer: Any, name: str) -> bool:
    """PyG replaces `propagate` and `edge_updater` by code that it generates for each class, in a module of its own."""
    if function is getattr(MessagePassing, name):
        return True
    module = getattr(function, "__module__", None)
    for owner in type(layer).__mro__:  # noqa: SIM110
        if module == f"{owner.__module__}_{owner.__name__}_{name}":
            return True
    return False


def obstacle(layer: Any, kind: Kind) -> str | None:
    """Why our code would not compute what the layer does.

    Every call of a small batch pays for this, so it avoids generators and a module's slow attribute lookup.
    """
    own, fields = type(layer), layer.__dict__
    for name, method in kind.methods.items():
        if getattr(own, name) is not method or name in fields:
            return f"{name} is overridden"
    for name in ("propagate", "edge_updater"):
        if not is_pygs_own(getattr(own, name), layer, name):
            return f"{name} is overridden"
    if layer.explain:
        return "explain is set"
    if layer.decomposed_layers != 1:
        return "decomposed_layers is set"
    aggregation = fields["_modules"].get("aggr_module")
    if type(aggregation) not in REDUCTIONS or "forward" in aggregation.__dict__:
        return f"its aggregation, {type(aggregation).__name__}, is not a plain sum, mean, min or max"
    if fields["flow"] != "source_to_target":
        return f"flow is {layer.flow}"
    if fields["node_dim"] not in (0, -kind.axes):
        return f"node_dim is {layer.node_dim}"
    for name in _LAYER_HOOKS:
        if fields[name]:
            return "it has message passing hooks"
    for name in _MODULE_HOOKS:
        if aggregation.__dict__[name]:
            return "its aggregation has hooks"
    return None
