"""Reductions over an index in any order, and their transpose."""

from __future__ import annotations

from typing import Any

from ._calls import extremes, gathered, reduced
from ._checks import reduction_named
from ._primitives.folding import ANY_ORDER


def scatter(src: Any, index: Any, dim: int = -1, out: Any = None, dim_size: Any = None, reduce: str = "sum") -> Any:
    """Reduces the rows of `src` along `dim` into the groups that `index` names.

    A 1-D `index` lies along `dim`, and any other along the leading axes. It may be a `Groups`. The result has
    the length of `out`, else `dim_size`, else the largest index plus one. The values of `out` join the reduction.
    `reduce` is "sum", "add", "mean", "min", "max" or "mul".

    >>> scatter(np.array([1.0, 2.0, 4.0]), np.array([1, 0, 1]), dim_size=3, reduce="mean")
    array([2. , 2.5, 0. ])
    """
    return reduced(src, index, out, dim_size, dim, ANY_ORDER, reduction_named(reduce))


def scatter_sum(src: Any, index: Any, dim: int = -1, out: Any = None, dim_size: Any = None) -> Any:
    """The sum of each group. See `scatter`.

    >>> scatter_sum(np.array([1.0, 2.0, 4.0]), np.array([1, 0, 1]))
    array([2., 5.])
    """
    return reduced(src, index, out, dim_size, dim, ANY_ORDER, "sum")


def scatter_add(src: Any, index: Any, dim: int = -1, out: Any = None, dim_size: Any = None) -> Any:
    """Another name for the sum of each group. See `scatter`.

    >>> scatter_add(np.array([1.0, 2.0, 4.0]), np.array([1, 0, 1]))
    array([2., 5.])
    """
    return reduced(src, index, out, dim_size, dim, ANY_ORDER, "sum")


def scatter_mul(src: Any, index: Any, dim: int = -1, out: Any = None, dim_size: Any = None) -> Any:
    """The product of each group; 1 for an empty one. See `scatter`.

    >>> scatter_mul(np.array([1.0, 2.0, 4.0]), np.array([1, 0, 1]))
    array([2., 4.])
    """
    return reduced(src, index, out, dim_size, dim, ANY_ORDER, "mul")


def scatter_mean(src: Any, index: Any, dim: int = -1, out: Any = None, dim_size: Any = None) -> Any:
    """The mean of each group; an integer mean is floored. See `scatter`.

    >>> scatter_mean(np.array([1.0, 2.0, 4.0]), np.array([1, 0, 1]))
    array([2. , 2.5])
    """
    return reduced(src, index, out, dim_size, dim, ANY_ORDER, "mean")


def scatter_min(src: Any, index: Any, dim: int = -1, out: Any = None, dim_size: Any = None) -> tuple[Any, Any]:
    """The minimum of each group and its first position; 0 and the length of `src` for an empty one. See `scatter`.

    >>> scatter_min(np.array([1.0, 2.0, 4.0]), np.array([1, 0, 1]))
    (array([2., 1.]), array([1, 0]))
    """
    return extremes(src, index, out, dim_size, dim, ANY_ORDER, "min")


def scatter_max(src: Any, index: Any, dim: int = -1, out: Any = None, dim_size: Any = None) -> tuple[Any, Any]:
    """The maximum of each group and its first position; 0 and the length of `src` for an empty one. See `scatter`.

    >>> scatter_max(np.array([1.0, 2.0, 4.0]), np.array([1, 0, 1]))
    (array([2., 4.]), array([1, 2]))
    """
    return extremes(src, index, out, dim_size, dim, ANY_ORDER, "max")


def gather(src: Any, index: Any, dim: int = -1, out: Any = None) -> Any:
    """Gives each entry of `index` the row of `src` that it names: the transpose of `scatter_sum`.

    >>> gather(np.array([10.0, 20.0]), np.array([1, 0, 1]))
    array([20., 10., 20.])
    """
    return gathered(src, index, out, None, dim, ANY_ORDER)
