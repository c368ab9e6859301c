"""The contract in torch's float64 operations, for inputs too large for `reference`. Autograd gives its gradients.

Edges lie along axis 1 of batches x edges x features. `keys` has the same shape, and `size` for an edge with no group.
"""

import math

import torch


def _folded(how, identity, values, keys, size):
    start = values.new_full((len(values), size + 1, values.shape[2]), identity)
    return start.scatter_reduce(1, keys, values, how)[:, :size]


def _summed(values, keys, size):
    coarse = (values.detach() * 2**20).round() / 2**20  # Its sum is exact. A long run of like terms would drift.
    return _folded("sum", 0, coarse, keys, size) + _folded("sum", 0, values - coarse, keys, size)


class _Gather(torch.autograd.Function):
    """torch's own gradient would drift."""

    @staticmethod
    def forward(ctx, rows, keys):
        ctx.keys, ctx.size = keys, rows.shape[1]
        return torch.cat([rows, rows.new_zeros(len(rows), 1, rows.shape[2])], 1).gather(1, keys)

    @staticmethod
    def backward(ctx, upstream):
        return _summed(upstream, ctx.keys, ctx.size), None


def gather(rows, keys):
    """A key past the last row gives 0."""
    return _Gather.apply(rows, keys)


def arg(name, src, keys, size):
    signed, edges = src.detach() if name == "max" else -src.detach(), src.shape[1]
    wins = signed.isnan() | (signed == gather(_folded("amax", -math.inf, signed, keys, size), keys))
    return _folded("amin", edges, torch.where(wins, torch.arange(edges)[:, None], edges), keys, size)


def _quantile(src, keys, counts, q):
    by_value = src.argsort(dim=1, stable=True)
    ordered = src.gather(1, by_value.gather(1, keys.gather(1, by_value).argsort(dim=1, stable=True)))
    rank = q * (counts - 1)
    places = (
        torch.where(counts > 0, counts.cumsum(1) - counts + near, src.shape[1]) for near in (rank.floor(), rank.ceil())
    )
    return torch.lerp(*(gather(ordered, place.long()) for place in places), rank % 1)


def reduce(name, src, keys, size, start=None, q=0.5):
    """Only a sum, mean, product, min or max takes a `start`."""

    def total(values):
        return _summed(values, keys, size)

    counts = total(torch.ones_like(src))
    if name in ("sum", "mean"):
        return (total(src) + (0 if start is None else start)) / (counts.clamp(min=1) if name == "mean" else 1)
    if name == "mul":
        return _folded("prod", 1, src, keys, size) * (1 if start is None else start)
    if name in ("min", "max"):
        best = gather(src, arg(name, src, keys, size))
        if start is None:
            return best
        return torch.where((counts > 0) & ~(best <= start if name == "max" else best >= start), best, start)
    if name == "quantile":
        return _quantile(src, keys, counts, q)
    if name == "var":
        return total((src - gather(reduce("mean", src, keys, size), keys)) ** 2) / (counts - 1).clamp(min=1)
    logsumexp = (total(src.exp()) + (counts == 0)).log()  # The values are too small to overflow.
    if name == "logsumexp":
        return logsumexp
    shifted = src - gather(logsumexp, keys)
    return shifted.exp() if name == "softmax" else shifted
