"""From an index or offsets to the keys that the decomposition takes. TorchScript compiles all of it.

Keys are int64 and have as many axes as the values. They are as long as the values along `dim`, and broadcast along
the other axes. A row in no group has the key `size`.
"""

from __future__ import annotations

import torch
from torch import Tensor

from . import internals


def can_read_values() -> bool:
    """Whether code may branch on values and sizes. A trace would record one branch only."""
    if torch.jit.is_scripting():
        return True
    else:  # TorchScript does not compile this branch.
        return not (torch.compiler.is_compiling() or internals.is_transforming())


def resized(shape: list[int], dim: int, length: int) -> list[int]:
    return [length if axis == dim else own for axis, own in enumerate(shape)]


def with_trailing_axes(values: Tensor, axes: int) -> Tensor:
    for _ in range(values.dim(), axes):
        values = values.unsqueeze(-1)
    return values


def _aligned(index: Tensor, axes: int, dim: int) -> Tensor:
    if index.dim() == 1:
        for _ in range(dim):
            index = index.unsqueeze(0)
    return with_trailing_axes(index, axes)


def positions_along(values: Tensor, dim: int) -> Tensor:
    return _aligned(torch.arange(values.size(dim), device=values.device), values.dim(), dim)


def _first_of(is_bad: Tensor, entries: Tensor) -> str:
    position = int(is_bad.flatten().nonzero()[0])
    return f"{int(entries.flatten()[position])} at position {position}"


def _spoiled(entries: Tensor, is_bad: Tensor) -> Tensor:
    """A trace cannot raise, so it makes the operator that reads a bad entry do so. ONNX would wrap a negative one."""
    return entries.masked_fill(is_bad, 1 << 62)


def checked_below(entries: Tensor, limit: int, subject: str) -> Tensor:
    entries = entries.long()
    is_bad = (entries < 0) | (entries >= limit)
    if not can_read_values():
        return _spoiled(entries, is_bad)
    if bool(is_bad.any()):
        raise IndexError(f"{subject} {_first_of(is_bad, entries)}, outside [0, {limit})")
    return entries


def checked_ascending(entries: Tensor, name: str, advice: str) -> Tensor:
    previous = (torch.arange(entries.size(-1), device=entries.device) - 1).clamp(min=0)
    is_bad = entries < entries.index_select(-1, previous)
    if not can_read_values():
        return _spoiled(entries, is_bad)
    if bool(is_bad.any()):
        raise ValueError(f"{name} must ascend, but has {_first_of(is_bad, entries)}{advice}")
    return entries


def keys_from_index(index: Tensor, shape: list[int], dim: int, size: int, must_ascend: bool) -> Tensor:
    """`shape` is that of the side with a row for each edge."""
    index = checked_below(index, size, "index has")
    if must_ascend:
        index = checked_ascending(index, "index", "; scatter takes any order")
    keys = _aligned(index, len(shape), dim)
    return keys.expand(resized(list(keys.shape), dim, shape[dim]))


def keys_from_offsets(indptr: Tensor, shape: list[int], dim: int, size: int) -> Tensor:
    """A row's group is the number of offsets at or before it, less one."""
    length = shape[dim]
    indptr = checked_ascending(checked_below(indptr, length + 1, "indptr has"), "indptr", "")
    last = indptr.dim() - 1
    starts = indptr.new_zeros(resized(list(indptr.shape), last, length + 1))
    groups = starts.scatter_add(last, indptr, torch.ones_like(indptr)).cumsum(last).narrow(last, 0, length) - 1
    return _aligned(torch.where(groups < 0, groups + (size + 1), groups), len(shape), dim)


def largest(entries: Tensor, at_least: int) -> Tensor:
    entries = entries.flatten().long()
    return torch.cat([entries, entries.new_full([1], at_least)]).max()
