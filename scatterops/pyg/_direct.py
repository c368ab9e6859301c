"""The route of small graphs, where a `Graph` would cost more than it saves.

It runs the same torch operations as PyG, except for the larger sums and means. It saves the Python around them, and
prepares the edges once for all layers.
"""

from __future__ import annotations

from torch import Tensor
from torch_geometric import utils
from torch_geometric.nn.conv.gcn_conv import gcn_norm

from .. import _passing
from ._cache import Cache
from ._worth import repays_one_call

PYGS_EPSILON = 1e-16
SOURCES, TARGETS = range(2)


class Ends:
    """`size` is the number of target nodes."""

    def __init__(self, edge_index: Tensor, size: int) -> None:
        self.edge_index, self.size = edge_index, size
        self._rows: tuple[Tensor, ...] = ()

    def row(self, end: int) -> Tensor:
        """Parting the rows costs a hundredth of a small step, and `propagate` may not need them."""
        self._rows = self._rows or self.edge_index.unbind()
        return self._rows[end]


def plain(cache: Cache, edge_index: Tensor, sizes: tuple[int, int]) -> Ends:
    return Ends(edge_index, sizes[1])


def looped(cache: Cache, edge_index: Tensor, sizes: tuple[int, int], keeps_order: bool) -> Ends:
    def build() -> Ends:
        return Ends(utils.add_self_loops(utils.remove_self_loops(edge_index)[0], num_nodes=min(sizes))[0], sizes[1])

    return cache.find(edge_index).get(("looped ends", sizes), build)


def normalized(
    cache: Cache, edge_index: Tensor, weight: Tensor | None, x: Tensor, adds_loops: bool, improved: bool
) -> tuple[Ends, Tensor]:
    def build() -> tuple[Ends, Tensor]:
        edges, shares = gcn_norm(edge_index, weight, x.shape[0], improved, adds_loops, dtype=x.dtype)
        # What is kept must not be a view of the caller's tensor, which would then never die.
        return Ends(edges if adds_loops else edges.clone(), x.shape[0]), shares

    if weight is not None:
        return build()
    return cache.find(edge_index).get(("normalized ends", x.shape[0], adds_loops, improved, x.dtype), build)


def at_sources(values: Tensor, ends: Ends) -> Tensor:
    return values.index_select(0, ends.row(SOURCES))


def at_targets(values: Tensor, ends: Ends) -> Tensor:
    return values.index_select(0, ends.row(TARGETS))


def _reduce(messages: Tensor, ends: Ends, reduce: str) -> Tensor:
    targets, ones = ends.row(TARGETS), [1] * (messages.dim() - 1)
    out, index = messages.new_zeros(ends.size, *messages.shape[1:]), targets.view(-1, *ones).expand_as(messages)
    if reduce in ("min", "max"):
        return out.scatter_reduce_(0, index, messages, f"a{reduce}", include_self=False)
    out.scatter_add_(0, index, messages)  # `index_add_` would keep the messages for its gradient.
    if reduce == "sum":
        return out
    counts = messages.new_zeros(ends.size).scatter_add_(0, targets, messages.new_ones(targets.shape))
    return out / counts.clamp_(min=1).view(-1, *ones)


def softmax(scores: Tensor, ends: Ends) -> Tensor:
    powers = (scores - at_targets(_reduce(scores.detach(), ends, "max"), ends)).exp()
    return powers / at_targets(_reduce(powers, ends, "sum") + PYGS_EPSILON, ends)


def propagate(x: Tensor, ends: Ends, weight: Tensor | None, reduce: str) -> Tensor:
    if reduce in ("sum", "mean") and repays_one_call(x, ends.edge_index):  # An extreme keeps PyG's rule for ties.
        return _passing.propagate(x, ends.edge_index, weight, reduce, dim_size=ends.size)
    messages = x.index_select(0, ends.row(SOURCES))
    return _reduce(messages if weight is None else weight.unsqueeze(-1) * messages, ends, reduce)
