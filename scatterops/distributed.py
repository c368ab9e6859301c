"""Reductions over edges that are split among the ranks of `torch.distributed`."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ._calls import Call
from ._checks import check_format, reduction_named, size_from
from ._devices import synchronize
from ._frameworks import framework_of
from ._frameworks.torch.internals import opaque
from ._frameworks.torch.tensors import DTYPES
from ._kernels.formats import COMPLEX_PARTS, FLOATS, result_format, work_format
from ._kernels.values import U64
from ._primitives.folding import ANY_ORDER

__all__ = ["scatter"]

_Group = dist.ProcessGroup | None
_TOP_BIT = -(2**63)


def scatter(src: torch.Tensor, index: Any, dim: int, dim_size: int, reduce: str, group: _Group = None) -> torch.Tensor:
    """`scatterops.scatter` of every rank's edges, as if joined in rank order. Every rank gets the whole result.

    Each rank of `group` calls it with its own `src` and `index`, which may be empty. `reduce` is "sum", "mean",
    "min" or "max". Backward sums the upstream gradients over the ranks, so every rank must run it too.
    Bad input on any rank raises on all of them.

    >>> import tempfile, torch, torch.distributed as dist, scatterops.distributed
    >>> dist.init_process_group("gloo", store=dist.FileStore(f"{tempfile.mkdtemp()}/store", 1), rank=0, world_size=1)
    >>> scatterops.distributed.scatter(torch.tensor([1.0, 2.0, 4.0]), torch.tensor([1, 0, 1]), 0, 3, "max")
    tensor([2., 4., 0.])
    >>> dist.destroy_process_group()
    """
    return _scatter(src, index, dim, dim_size, reduce, group)


@opaque
def _scatter(src: torch.Tensor, index: Any, dim: int, dim_size: int, reduce: str, group: _Group) -> torch.Tensor:
    if dist.get_rank(group) < 0:
        raise ValueError(f"group does not include this process, which is rank {dist.get_rank()}")
    try:
        shard = _Shard(src, index, dim, dim_size, reduce)
    except Exception as error:
        _exchange(_Refusal.of(error), group)
        raise
    summaries = _agreed(_exchange(shard.summary(), group))
    if any(summary.needs_gradient for summary in summaries) and not shard.values.requires_grad:
        shard.values = shard.values.detach().requires_grad_()  # The others will wait for this rank in backward.

    if shard.reduce == "sum":
        whole = _sum(shard.values, group)
    elif shard.reduce == "mean":
        shape = torch.broadcast_shapes(*(summary.counts_shape for summary in summaries))
        counts = _all_reduce(shard.counts.expand(shape), group)
        whole = (_integer_mean if shard.is_integer else _float_mean)(shard, counts, group)
    else:
        whole = _extreme(shard, group)
    return (whole ^ shard.bias if shard.bias else whole).to(DTYPES[result_format(shard.format)])


class _Refusal(NamedTuple):
    """An error, in a form that is sure to survive pickle."""

    kind: type[Exception]
    message: str

    @staticmethod
    def of(error: Exception) -> _Refusal:
        kinds = (kind for kind in (IndexError, ValueError, TypeError, MemoryError) if isinstance(error, kind))
        return _Refusal(next(kinds, RuntimeError), str(error))


class _Summary(NamedTuple):
    must_agree: dict[str, Any]
    counts_shape: tuple[int, ...]
    needs_gradient: bool
    is_grad_enabled: bool


class _Shard:
    """One rank's partial results, in types that every collective has. Whatever can refuse the input is here."""

    def __init__(self, src: torch.Tensor, index: Any, dim: int, dim_size: int, reduce: str) -> None:
        if not isinstance(src, torch.Tensor):
            raise TypeError(f"src must be a torch tensor, not {type(src).__name__}")
        self.reduce = reduction_named(reduce, with_product=False)
        self.call = call = Call(src, index, dim, None, ANY_ORDER)
        self.format = call.format
        check_format(self.format, self.reduce)
        self.grouping = call.grouping(size_from(dim_size, call.backend, "dim_size"))
        self.is_integer = self.format not in FLOATS and self.format not in COMPLEX_PARTS
        # uint64 travels as int64. Flipping its top bit subtracts 2**63, which keeps its order and shifts its mean.
        self.bias = _TOP_BIT if self.format == U64 and self.reduce != "sum" else 0

        self.values = self._partial("sum" if self.reduce == "mean" and not self.is_integer else self.reduce)
        if self.reduce != "sum":
            self.counts = self._count()
        if self.reduce == "mean" and self.is_integer:
            self.remainders = self._partial("sum") - self.values * self.counts  # Exact, even where both wrap.
        if self.bias:
            self.values ^= self.bias
        if src.is_cuda:
            synchronize()

    def _partial(self, reduce: str) -> torch.Tensor:
        format = work_format(self.format)
        values = self.call.backend.reduce(self.call.src, self.grouping, reduce, format)[0]
        return values.view(torch.int64) if format == U64 else values

    def _count(self) -> torch.Tensor:
        """The size of each group, with length 1 on the axes along which the index does not vary."""
        src, index, dim = self.call.src, self.call.index, self.call.dim
        varying = {dim}
        if len(index.shape) > 1:
            strides = framework_of(index).view(index).strides
            varying.update(axis for axis, length in enumerate(index.shape) if length != 1 and strides[axis])
        shape = [length if axis in varying else min(length, 1) for axis, length in enumerate(src.shape)]
        unread = torch.zeros((), dtype=torch.int64, device=src.device).expand(shape)
        return self.call.backend.reduce(unread, self.grouping, "count", "int64")[0]

    def summary(self) -> _Summary:
        must_agree = {
            "reduce": self.reduce,
            "dim": self.call.dim,
            "dim_size": self.grouping.size,
            "the type of src": self.format,
            "the device of src": self.values.device.type,
            "the shape of the result": tuple(self.values.shape),
        }
        counts_shape = tuple(self.counts.shape) if self.reduce == "mean" else ()
        return _Summary(must_agree, counts_shape, self.values.requires_grad, torch.is_grad_enabled())


def _exchange(own: _Summary | _Refusal, group: _Group) -> list[Any]:
    reports: list[Any] = [None] * dist.get_world_size(group)
    with torch.inference_mode(False):  # gloo's threads may not write to inference tensors.
        dist.all_gather_object(reports, own, group)
    return reports


def _agreed(reports: list[Any]) -> list[_Summary]:
    """Every rank has the same reports, so all of them raise or none does."""
    for rank, report in enumerate(reports):
        if isinstance(report, _Refusal):
            raise report.kind(f"on rank {rank}: {report.message}")
    needs_gradient = any(report.needs_gradient for report in reports)
    for rank, report in enumerate(reports):
        for name, first in reports[0].must_agree.items():
            if report.must_agree[name] != first:
                raise ValueError(f"{name} is {report.must_agree[name]} on rank {rank}, but {first} on rank 0")
        if needs_gradient and not report.is_grad_enabled:
            raise ValueError(f"gradients are disabled on rank {rank}, but src requires one on another rank")
    return reports


def _all_reduce(own: torch.Tensor, group: _Group, op: Any = dist.ReduceOp.SUM) -> torch.Tensor:
    whole = own.detach().resolve_conj().clone(memory_format=torch.contiguous_format)
    dist.all_reduce(whole, op, group)
    return whole


class _Shared(torch.autograd.Function):
    """Gives `whole` the derivative of the sum of every rank's `own`."""

    @staticmethod
    def forward(ctx: Any, own: torch.Tensor, whole: torch.Tensor, group: _Group) -> torch.Tensor:
        ctx.group = group
        ctx.mark_dirty(whole)  # Or the result would be a view, which may not be changed in place.
        return whole

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return _sum(gradient, ctx.group), None, None


def _sum(own: torch.Tensor, group: _Group) -> torch.Tensor:
    return _Shared.apply(own, _all_reduce(own, group), group)


def _float_mean(shard: _Shard, counts: torch.Tensor, group: _Group) -> torch.Tensor:
    """Values and gradients alike are summed before they are divided, as in one process."""
    divisors = counts.clamp(min=1)
    return _Shared.apply(shard.values / divisors, _all_reduce(shard.values, group) / divisors, group)


def _integer_mean(shard: _Shard, counts: torch.Tensor, group: _Group) -> torch.Tensor:
    """A rank's sum, mean x count + remainder, may not fit 64 bits. It travels as multiples of `counts` and a rest."""
    divisors = counts.clamp(min=1)
    multiples = shard.values // divisors * shard.counts
    rests = shard.values % divisors * shard.counts + shard.remainders
    multiples, rests = _all_reduce(torch.stack([multiples, rests]), group)
    return torch.where(counts > 0, multiples + rests // divisors, shard.bias)


def _extreme(shard: _Shard, group: _Group) -> torch.Tensor:
    """The ranks find the best number, and then who holds it: the lowest with a NaN, or else with that number."""
    own, rank, ranks = shard.values.detach(), dist.get_rank(group), dist.get_world_size(group)
    lowest, highest = (_TOP_BIT, ~_TOP_BIT) if shard.is_integer else (-math.inf, math.inf)
    worst, op = (lowest, dist.ReduceOp.MAX) if shard.reduce == "max" else (highest, dist.ReduceOp.MIN)
    is_nan, has_edges = own.isnan(), shard.counts > 0
    best = _all_reduce(torch.where(has_edges & ~is_nan, own, worst), group, op)

    nobody = 2 * ranks
    claims = torch.full_like(own, nobody, dtype=torch.int32)
    claims.masked_fill_(has_edges & (own == best), ranks + rank).masked_fill_(is_nan, rank)
    holders = _all_reduce(claims, group, dist.ReduceOp.MIN)
    best.masked_fill_(holders == nobody, shard.bias)  # An empty group gives 0.
    if not shard.is_integer:
        best.masked_fill_(holders < ranks, math.nan)
    if not shard.values.requires_grad:
        return best
    return _Shared.apply(torch.where((claims == holders) & has_edges, shard.values, 0), best, group)
