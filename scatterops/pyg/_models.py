"""Puts the hooks into a model, and says where they work."""

from __future__ import annotations

from typing import Any

from torch.fx import GraphModule
from torch.nn import Module
from torch_geometric.nn import MessagePassing

from ._hooks import GINHook, Hook, ReplicaHook, ScriptHook, begin_pass, end_pass, why_not_fused
from ._layers import GIN, is_pygs_own, kind_of


def _layers_of(model: Any) -> dict[str, Any]:
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, MessagePassing)}


def _is_free(layer: Any, name: str) -> bool:
    """Whether a hook would hide nothing. Clearing `explain` leaves PyG's own `propagate` on the layer."""
    if name not in vars(layer):
        return True
    return name == "propagate" and is_pygs_own(getattr(layer.propagate, "__func__", None), layer, name)


def _keep_scriptable(module: Module) -> None:
    name = "__prepare_scriptable__"
    # A GraphModule cannot be pickled with an attribute that refers back to it.
    if not hasattr(module, name) and not isinstance(module, GraphModule):
        setattr(module, name, ScriptHook(module, name))


def accelerate[Model: Module](model: Model) -> Model:
    """Fuses the model's GCNConv, SAGEConv, GINConv, GraphConv, GATConv and LGConv layers, in place, and returns it.

    Parameters and `state_dict` are untouched. Whatever is not understood runs PyG's own code; see `report`.

    >>> import torch
    >>> from torch_geometric.nn import LGConv
    >>> layer = accelerate(LGConv(normalize=False))
    >>> layer(torch.tensor([[1.0], [2.0]]), torch.tensor([[0, 1], [1, 1]])).tolist()
    [[0.0], [3.0]]
    """
    is_hooked = False
    for layer in _layers_of(model).values():
        kind = kind_of(layer)
        # With either setting, the layer holds the only `propagate` that honours it.
        if kind is None or layer.explain or layer.decomposed_layers != 1:
            continue
        is_hooked = True
        for name in kind.hooked:
            if _is_free(layer, name) and (name != "forward" or type(layer).forward is kind.forward):
                setattr(layer, name, (GINHook if kind is GIN and name == "forward" else Hook)(layer, name))
        layer._replicate_for_data_parallel = ReplicaHook(layer, "_replicate_for_data_parallel")
        _keep_scriptable(layer)
    if is_hooked and begin_pass not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(begin_pass)
        model.register_forward_hook(end_pass, always_call=True)
        _keep_scriptable(model)
    return model


def report(model: Module) -> dict[str, str]:
    """For each message passing layer, by name: "fused", or "not fused: " and the reason, as things stand now.

    A fused layer still leaves small graphs to torch's operations, and sparse adjacency matrices to PyG.

    >>> from torch.nn import ModuleDict
    >>> from torch_geometric.nn import GCNConv, TAGConv
    >>> report(accelerate(ModuleDict({"first": GCNConv(4, 4), "second": TAGConv(4, 4)})))
    {'first': 'fused', 'second': 'not fused: TAGConv has no fused form'}
    """
    reasons = {name: why_not_fused(layer) for name, layer in _layers_of(model).items()}
    return {name: "fused" if reason is None else f"not fused: {reason}" for name, reason in reasons.items()}
