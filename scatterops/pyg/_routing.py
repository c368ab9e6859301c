"""Stand-ins for PyG's `scatter`, `segment` and `softmax`, and their binding in PyG's modules."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch_geometric import utils

from .. import _scatter, _segment, _statistics
from ..groups import Groups
from ._worth import is_features, is_index, is_worthwhile

_SEGMENT_REDUCTIONS = ("sum", "mean", "min", "max")
_SCATTER_REDUCTIONS = {name: name for name in (*_SEGMENT_REDUCTIONS, "add", "mul")} | {"amin": "min", "amax": "max"}
_is_enabled = False


def _suits(src: Any, index: Any) -> bool:
    return (
        isinstance(src, Tensor)
        and isinstance(index, Tensor)
        and is_worthwhile(src.numel(), index)
        and is_features(src)
        and is_index(index)
        and src.device == index.device
    )


def _lies_along(index: Tensor, src: Tensor, dim: int) -> bool:
    return index.dim() == 1 and -src.dim() <= dim < src.dim() and index.shape[0] == src.shape[dim]


def _our_scatter(src: Any, index: Any, dim: int = 0, dim_size: Any = None, reduce: str = "sum") -> Any:
    if _suits(src, index) and _lies_along(index, src, dim) and reduce in _SCATTER_REDUCTIONS:
        return _scatter.scatter(src, index, dim, dim_size=dim_size, reduce=_SCATTER_REDUCTIONS[reduce])
    return None


def _our_segment(src: Any, ptr: Any, reduce: str = "sum") -> Any:
    if _suits(src, ptr) and ptr.dim() == 1 and reduce in _SEGMENT_REDUCTIONS:
        return _segment.segment_csr(src, ptr, reduce=reduce)
    return None


def _our_softmax(src: Any, index: Any = None, ptr: Any = None, num_nodes: Any = None, dim: int = 0) -> Any:
    if ptr is not None:
        if _suits(src, ptr) and ptr.dim() == 1:
            return _statistics.scatter_softmax(src, Groups.from_indptr(ptr), dim)
    elif _suits(src, index) and _lies_along(index, src, dim):
        return _statistics.scatter_softmax(src, index, dim, dim_size=num_nodes)
    return None


def _stand_in(stock: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    """It reads the switch on each call, because code outside PyG may import it and keep it after `disable`."""

    @functools.wraps(stock)
    def routed(*args: Any, **kwargs: Any) -> Any:
        result = ours(*args, **kwargs) if _is_enabled else None
        return stock(*args, **kwargs) if result is None else result

    routed.__prepare_scriptable__ = lambda: stock  # type: ignore[attr-defined]
    return routed


_STOCK = {"scatter": utils.scatter, "segment": utils.segment, "softmax": utils.softmax}
_ROUTED = {
    name: _stand_in(_STOCK[name], ours)
    for name, ours in (("scatter", _our_scatter), ("segment", _our_segment), ("softmax", _our_softmax))
}


def _switch(is_enabled: bool) -> None:
    """A module imported later takes the functions from `torch_geometric.utils`, which is rebound too."""
    global _is_enabled
    _is_enabled = is_enabled
    old, new = (_STOCK, _ROUTED) if is_enabled else (_ROUTED, _STOCK)
    for module_name, module in list(sys.modules.items()):
        if module is not None and module_name.partition(".")[0] == "torch_geometric":
            for name, function in old.items():
                if vars(module).get(name) is function:
                    setattr(module, name, new[name])


def enable() -> None:
    """Routes PyG's own `scatter`, `segment` and `softmax` through scatterops, for every layer and pooling.

    >>> import torch
    >>> from torch_geometric.nn import global_max_pool
    >>> enable()
    >>> global_max_pool(torch.tensor([[1.0], [3.0], [2.0]]), torch.tensor([0, 0, 1])).tolist()
    [[3.0], [2.0]]
    >>> disable()
    """
    _switch(True)


def disable() -> None:
    """Undoes `enable`. Accelerated models stay fused.

    >>> from torch_geometric import utils
    >>> stock = utils.scatter
    >>> enable()
    >>> disable()
    >>> utils.scatter is stock
    True
    """
    _switch(False)
