"""Typed twins of torch_scatter's functions, which TorchScript compiles in their place.

They hold only ATen operators, so a saved model loads without scatterops. TorchScript can compile none of `_calls`,
so the arguments are checked here.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ._frameworks.torch import aten_keys, decomposition


def _reduction_named(reduce: str) -> str:
    if reduce not in ["sum", "add", "mean", "min", "max", "mul"]:
        raise ValueError(f"reduce must be one of sum, add, mean, min, max, mul, not '{reduce}'")
    return "sum" if reduce == "add" else reduce


def _axis(src: Tensor, index: Tensor, dim: int, is_free_along_dim: bool) -> int:
    if index.is_floating_point() or index.is_complex() or index.dtype == torch.bool:
        raise TypeError("the index must hold integers")
    if dim < -src.dim() or dim >= src.dim():
        raise IndexError(f"dim {dim} is out of range for src of shape {src.shape}")
    dim = dim + src.dim() if dim < 0 else dim
    fits = index.dim() > 0 and index.dim() <= src.dim()
    for own, length in enumerate(index.shape):
        axis = dim if index.dim() == 1 else own
        fits = fits and (length == 1 or length == src.size(axis) or (is_free_along_dim and axis == dim))
    if not fits:
        raise ValueError(f"an index of shape {index.shape} does not broadcast to src of shape {src.shape}")
    return dim


def _result_type(src: Tensor) -> torch.dtype:
    return torch.float32 if src.is_floating_point() and src.element_size() == 1 else src.dtype


def _check_out(out: Tensor | None, src: Tensor, dim: int, length: int) -> None:
    if out is not None:
        shape = aten_keys.resized(list(src.shape), dim, length)
        if list(out.shape) != shape:
            raise ValueError(f"out has shape {out.shape}, but the result has {shape}")
        if out.dtype != _result_type(src):
            raise TypeError("out must have the type of the result")


def _check_floats(src: Tensor, operation: str) -> None:
    if not src.is_floating_point():
        raise TypeError(f"src must hold floats for {operation}")


def _deliver(result: Tensor, src: Tensor, out: Tensor | None) -> Tensor:
    return result.to(_result_type(src)) if out is None else out.copy_(result)


def _by_index(
    src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None, must_ascend: bool
) -> tuple[Tensor, int, int]:
    """The keys, the axis and the number of groups."""
    dim = _axis(src, index, dim, False)
    if out is not None:
        size = out.size(dim)
    elif dim_size is not None:
        size = dim_size
    else:
        size = int(aten_keys.largest(index, -1)) + 1
    if size < 0:
        raise ValueError(f"dim_size must not be negative, but is {size}")
    _check_out(out, src, dim, size)
    return aten_keys.keys_from_index(index, list(src.shape), dim, size, must_ascend), dim, size


def _by_offsets(src: Tensor, indptr: Tensor, out: Tensor | None) -> tuple[Tensor, int, int]:
    dim, size = _axis(src, indptr, indptr.dim() - 1, True), max(indptr.size(-1) - 1, 0)
    _check_out(out, src, dim, size)
    return aten_keys.keys_from_offsets(indptr, list(src.shape), dim, size), dim, size


def _start(out: Tensor | None, joins: bool) -> Tensor | None:
    """A copy, since the backward pass may read what `out` held before."""
    return out.clone() if out is not None and joins else None


def _reduce(src: Tensor, grouping: tuple[Tensor, int, int], name: str, out: Tensor | None, joins: bool) -> Tensor:
    keys, dim, size = grouping
    return _deliver(decomposition.reduce(src, keys, dim, size, name, _start(out, joins)), src, out)


def _extreme(
    src: Tensor, grouping: tuple[Tensor, int, int], name: str, out: Tensor | None, joins: bool
) -> tuple[Tensor, Tensor]:
    keys, dim, size = grouping
    values, arg = decomposition.extreme(src, keys, dim, size, name == "max", _start(out, joins))
    return _deliver(values, src, out), arg


def _softmax(src: Tensor, index: Tensor, dim: int, dim_size: int | None, name: str) -> Tensor:
    _check_floats(src, name)
    keys, dim, size = _by_index(src, index, dim, None, dim_size, False)
    return _deliver(decomposition.softmax(src, keys, dim, size, name == "log_softmax"), src, None)


def scatter(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    return _reduce(src, _by_index(src, index, dim, out, dim_size, False), _reduction_named(reduce), out, True)


def scatter_sum(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    return scatter(src, index, dim, out, dim_size, "sum")


def scatter_add(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    return scatter(src, index, dim, out, dim_size, "add")


def scatter_mul(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    return scatter(src, index, dim, out, dim_size, "mul")


def scatter_mean(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    return scatter(src, index, dim, out, dim_size, "mean")


def scatter_min(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    return _extreme(src, _by_index(src, index, dim, out, dim_size, False), "min", out, True)


def scatter_max(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    return _extreme(src, _by_index(src, index, dim, out, dim_size, False), "max", out, True)


def segment_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None, reduce: str = "sum"
) -> Tensor:
    return _reduce(
        src, _by_index(src, index, index.dim() - 1, out, dim_size, True), _reduction_named(reduce), out, True
    )


def segment_sum_coo(src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None) -> Tensor:
    return segment_coo(src, index, out, dim_size, "sum")


def segment_add_coo(src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None) -> Tensor:
    return segment_coo(src, index, out, dim_size, "add")


def segment_mean_coo(src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None) -> Tensor:
    return segment_coo(src, index, out, dim_size, "mean")


def segment_min_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    return _extreme(src, _by_index(src, index, index.dim() - 1, out, dim_size, True), "min", out, True)


def segment_max_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    return _extreme(src, _by_index(src, index, index.dim() - 1, out, dim_size, True), "max", out, True)


def segment_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None, reduce: str = "sum") -> Tensor:
    return _reduce(src, _by_offsets(src, indptr, out), _reduction_named(reduce), out, False)


def segment_sum_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    return segment_csr(src, indptr, out, "sum")


def segment_add_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    return segment_csr(src, indptr, out, "add")


def segment_mean_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    return segment_csr(src, indptr, out, "mean")


def segment_min_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    return _extreme(src, _by_offsets(src, indptr, out), "min", out, False)


def segment_max_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    return _extreme(src, _by_offsets(src, indptr, out), "max", out, False)


def gather_coo(src: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
    dim = _axis(src, index, index.dim() - 1, True)
    _check_out(out, src, dim, index.size(dim))
    shape = aten_keys.resized(list(src.shape), dim, index.size(dim))
    keys = aten_keys.keys_from_index(index, shape, dim, src.size(dim), False)
    return _deliver(decomposition.gather(src, keys, dim), src, out)


def gather_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    dim, size = _axis(src, indptr, indptr.dim() - 1, True), max(indptr.size(-1) - 1, 0)
    if src.size(dim) != size:
        raise ValueError(f"the length of src is {src.size(dim)}, but indptr has {size}")
    length = int(aten_keys.largest(indptr[..., -1:], 0)) if out is None else out.size(dim)
    _check_out(out, src, dim, length)
    keys = aten_keys.keys_from_offsets(indptr, aten_keys.resized(list(src.shape), dim, length), dim, size)
    return _deliver(decomposition.gather(src, keys, dim), src, out)


def scatter_softmax(src: Tensor, index: Tensor, dim: int = -1, dim_size: int | None = None) -> Tensor:
    return _softmax(src, index, dim, dim_size, "softmax")


def scatter_log_softmax(
    src: Tensor, index: Tensor, dim: int = -1, eps: float = 1e-12, dim_size: int | None = None
) -> Tensor:
    return _softmax(src, index, dim, dim_size, "log_softmax")


def scatter_logsumexp(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    eps: float = 1e-12,
) -> Tensor:
    _check_floats(src, "logsumexp")
    return _reduce(src, _by_index(src, index, dim, out, dim_size, False), "logsumexp", out, True)


def scatter_std(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    unbiased: bool = True,
) -> Tensor:
    _check_floats(src, "std")
    return _reduce(
        src, _by_index(src, index, dim, out, dim_size, False), "std" if unbiased else "biased_std", out, True
    )
