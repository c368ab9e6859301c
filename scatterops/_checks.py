"""Checks of the arguments that need no data. They hold under tracing too, where sizes are symbolic."""

from __future__ import annotations

from typing import Any

import numpy as np

from ._frameworks import Framework, accept
from ._frameworks.compiling import traceable
from ._kernels.formats import COMPLEX_PARTS, FLOATS, INTEGERS
from ._primitives.backend import Array, Backend

_REDUCTIONS = {"sum": "sum", "add": "sum", "mean": "mean", "min": "min", "max": "max", "mul": "mul"}


def reduction_named(reduce: Any, with_product: bool = True) -> str:
    if not isinstance(reduce, str) or reduce not in _REDUCTIONS or (reduce == "mul" and not with_product):
        choices = [name for name in _REDUCTIONS if with_product or name != "mul"]
        raise ValueError(f"reduce must be one of {', '.join(choices)}, not {reduce!r}")
    return _REDUCTIONS[reduce]


def check_format(format: str, operation: str, name: str = "src") -> None:
    if operation in ("sum", "mean") or format in FLOATS:
        return
    if operation not in ("min", "max", "mul"):
        raise TypeError(f"{name} must hold floats for {operation.removeprefix('biased_')}, not {format}")
    if format in COMPLEX_PARTS:
        raise TypeError(f"{name} is {format}, which has sums and means but no {operation}")


def accept_index(index: Array, name: str) -> tuple[Array, Framework]:
    index, framework, format = accept(traceable(index), name)
    if format not in INTEGERS:
        raise TypeError(f"{name} must hold integers, not {format}")
    return index, framework


def axis_of(dim: Any, shape: tuple[Any, ...]) -> int:
    if not isinstance(dim, (int, np.integer)):
        raise TypeError(f"dim must be an integer, not {dim!r}")
    if not -len(shape) <= dim < len(shape):
        raise np.exceptions.AxisError(f"dim {dim} is out of range for src of shape {tuple(shape)}")
    return int(dim) % len(shape)


def size_from(value: Any, backend: Backend, name: str) -> Any:
    try:
        size = backend.as_size(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if backend.is_negative(size):
        raise ValueError(f"{name} must not be negative, but is {size}")
    return size


def check_broadcast(own: tuple[Any, ...], name: str, shape: tuple[Any, ...], dim: int, is_free_along_dim: bool) -> None:
    """An index of shape `own` lies along `dim` if it is 1-D, and else along the leading axes. Size 1 expands."""
    if len(own) == 1 and (is_free_along_dim or own[0] == shape[dim]):
        return
    first = dim if len(own) == 1 else 0
    fits = 0 < len(own) <= len(shape)
    for axis, length in enumerate(own if fits else ()):
        if not (is_free_along_dim and first + axis == dim) and length != shape[first + axis] and length != 1:
            fits = False
    if not fits:
        raise ValueError(
            f"{name} of shape {tuple(own)} does not broadcast to src of shape {tuple(shape)} along dim {dim}"
        )


def accept_out(out: Array, shape: tuple[Any, ...], dim: int, format: str) -> Array:
    """`out` must be like `shape`, but for its length along `dim`."""
    out, _, own_format = accept(out, "out")
    if own_format != format:
        raise TypeError(f"out has type {own_format}, but the result has {format}")
    own = tuple(out.shape)
    if len(own) != len(shape) or own[:dim] != tuple(shape[:dim]) or own[dim + 1 :] != tuple(shape[dim + 1 :]):
        raise ValueError(f"out of shape {own} must be like src of shape {tuple(shape)} on every axis but {dim}")
    return out


def check_agree(name: str, value: Any, expected: Any, source: str) -> None:
    if value != expected:
        raise ValueError(f"{name} is {value}, but {source} has {expected}")
