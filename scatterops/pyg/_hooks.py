"""What `accelerate` leaves in a model. Pickles name this module and the names in `__all__`: never move them."""

from __future__ import annotations

import inspect
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import GATConv

from . import _direct, _fused, _methods
from ._cache import Cache, is_eager, set_in_pass
from ._layers import GIN, kind_of, obstacle
from ._worth import is_worthwhile

__all__ = ["GINHook", "Hook", "ReplicaHook", "ScriptHook", "begin_pass", "end_pass"]
VERSION = 1


def begin_pass(model: Any, inputs: Any) -> None:
    if not torch.compiler.is_compiling():
        set_in_pass(True)


def end_pass(model: Any, inputs: Any, output: Any) -> None:
    if not torch.compiler.is_compiling():
        set_in_pass(False)


def why_not_fused(layer: Any) -> str | None:
    kind = kind_of(layer)
    if kind is None:
        return f"{type(layer).__name__} has no fused form"
    if (reason := obstacle(layer, kind)) is not None:
        return reason
    for name in kind.hooked:
        if name != "forward" and not isinstance(layer.__dict__.get(name), Hook):
            return f"{name} was replaced on the layer" if name in layer.__dict__ else "accelerate has not been called"
    return None


def _width(layer: Any, x: Any) -> Any:
    """Of the messages, before the layer has projected `x`."""
    fields = layer.__dict__
    return fields["out_channels"] * fields.get("heads", 1) if "out_channels" in fields else _row_size(x)


def _row_size(x: Any) -> Any:
    x = x[0] if isinstance(x, (tuple, list)) and x else x
    return x.shape[1:].numel() if isinstance(x, Tensor) else 0


class Hook:
    """Stands for one method of one layer, and runs the class's own unless ours applies."""

    def __init__(self, layer: Any, name: str) -> None:
        self.layer, self.name, self.cache = layer, name, Cache()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        layer, route = self.layer, self._route(args, kwargs)
        if route is not None and why_not_fused(layer) is None:
            result = self._run(route, args, kwargs)
            if result is not None:
                return result
        return getattr(type(layer), self.name)(layer, *args, **kwargs)

    def _route(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.name == "forward":
            edge_index = args[1] if len(args) > 1 else kwargs.get("edge_index")
            # Fusing `forward` also saves the self-loops, the normalisation or the softmax, so it pays sooner.
            width = 4 * _width(self.layer, args[0] if args else kwargs.get("x"))
        else:
            edge_index = args[0] if len(args) == 1 else None
            width = _row_size(kwargs.get("x")) if self.name == "propagate" else _width(self.layer, None)
            if self.layer.aggr in ("min", "max"):  # So does an extreme, whose gradient is slow in torch.
                width *= 8
        if not isinstance(edge_index, Tensor) or edge_index.dim() != 2:
            return None
        if is_worthwhile(edge_index.shape[1] * width, edge_index):
            return _fused
        return _direct if is_eager() else None

    def _run(self, route: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kind = kind_of(self.layer)
        assert kind is not None
        method: Any
        if self.name != "forward":
            method = _methods.propagate if self.name == "propagate" else _methods.edge_updater
        elif torch.compiler.is_compiling():  # Nothing is kept there, so PyG's own preparation is as good.
            return None
        elif type(self.layer).forward is kind.forward:
            method = _methods.attending_forward if kind.base is GATConv else _methods.normalizing_forward
        else:
            return None
        try:
            return method(self.layer, kind, route, self.cache, *args, **kwargs)
        except (IndexError, RuntimeError):
            if route is _direct:  # PyG words the error of a bad index better than torch does.
                return None
            raise

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(getattr(type(self.layer), self.name).__get__(self.layer))

    def __getstate__(self) -> dict[str, Any]:
        return {"version": VERSION, "layer": self.layer, "name": self.name}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The layer may not have its own state yet."""
        if state["version"] != VERSION:
            raise ValueError(
                f"this accelerated model has format {state['version']}, but this scatterops reads {VERSION}: upgrade it"
            )
        Hook.__init__(self, state["layer"], state["name"])


class GINHook(Hook):
    """Its `forward`. That calls the layer's `propagate`, fused or not, so nothing else can be in the way."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        layer, forward = self.layer, type(self.layer).forward
        total = _methods.unscaled_sum(layer, *args, **kwargs) if is_eager() and forward is GIN.forward else None
        return forward(layer, *args, **kwargs) if total is None else layer.nn(total)


class ReplicaHook(Hook):
    """DataParallel copies a layer's attributes, and the copy's hooks would run the original's parameters."""

    def __call__(self) -> Any:
        replica = getattr(type(self.layer), self.name)(self.layer)
        hooks = {name: hook for name, hook in vars(replica).items() if isinstance(hook, Hook)}
        vars(replica).update({name: type(hook)(replica, name) for name, hook in hooks.items()})
        return replica


class ScriptHook(Hook):
    """TorchScript cannot compile the hooks, so it gets a model without them that shares the parameters."""

    def __call__(self) -> Any:
        return _without_hooks(self.layer)


def _without_hooks(module: Any) -> Any:
    if module is None or not any(isinstance(value, Hook) for part in module.modules() for value in vars(part).values()):
        return module
    twin = object.__new__(type(module))
    vars(twin).update({name: value for name, value in vars(module).items() if not isinstance(value, Hook)})
    twin._modules = {name: _without_hooks(child) for name, child in module._modules.items()}
    for name, ours in (("_forward_pre_hooks", begin_pass), ("_forward_hooks", end_pass)):
        setattr(twin, name, OrderedDict(item for item in getattr(module, name).items() if item[1] is not ours))
    return twin
