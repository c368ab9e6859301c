"""Reductions over groups that lie in order: by an ascending index (COO) or by offsets (CSR)."""

from __future__ import annotations

from typing import Any

from ._calls import LAST_OF_INDEX, extremes, gathered, reduced
from ._checks import reduction_named
from ._primitives.folding import OFFSETS, SORTED, STABLE


def segment_coo(src: Any, index: Any, out: Any = None, dim_size: Any = None, reduce: str = "sum") -> Any:
    """Like `scatter` along the last axis of `index`, which must ascend. It needs no sort.

    >>> segment_coo(np.array([1.0, 2.0, 4.0]), np.array([0, 0, 1]), reduce="max")
    array([2., 4.])
    """
    return reduced(src, index, out, dim_size, LAST_OF_INDEX, SORTED, reduction_named(reduce))


def segment_sum_coo(src: Any, index: Any, out: Any = None, dim_size: Any = None) -> Any:
    """The sum of each group. See `segment_coo`.

    >>> segment_sum_coo(np.array([1.0, 2.0, 4.0]), np.array([0, 0, 1]))
    array([3., 4.])
    """
    return reduced(src, index, out, dim_size, LAST_OF_INDEX, SORTED, "sum")


def segment_add_coo(src: Any, index: Any, out: Any = None, dim_size: Any = None) -> Any:
    """Another name for the sum of each group. See `segment_coo`.

    >>> segment_add_coo(np.array([1.0, 2.0, 4.0]), np.array([0, 0, 1]))
    array([3., 4.])
    """
    return reduced(src, index, out, dim_size, LAST_OF_INDEX, SORTED, "sum")


def segment_mean_coo(src: Any, index: Any, out: Any = None, dim_size: Any = None) -> Any:
    """The mean of each group; an integer mean is floored. See `segment_coo`.

    >>> segment_mean_coo(np.array([1.0, 2.0, 4.0]), np.array([0, 0, 1]))
    array([1.5, 4. ])
    """
    return reduced(src, index, out, dim_size, LAST_OF_INDEX, SORTED, "mean")


def segment_min_coo(src: Any, index: Any, out: Any = None, dim_size: Any = None) -> tuple[Any, Any]:
    """The minimum of each group and its first position; 0 and the length of `src` for an empty one. See `segment_coo`.

    >>> segment_min_coo(np.array([1.0, 2.0, 4.0]), np.array([0, 0, 1]))
    (array([1., 4.]), array([0, 2]))
    """
    return extremes(src, index, out, dim_size, LAST_OF_INDEX, SORTED, "min")


def segment_max_coo(src: Any, index: Any, out: Any = None, dim_size: Any = None) -> tuple[Any, Any]:
    """The maximum of each group and its first position; 0 and the length of `src` for an empty one. See `segment_coo`.

    >>> segment_max_coo(np.array([1.0, 2.0, 4.0]), np.array([0, 0, 1]))
    (array([2., 4.]), array([1, 2]))
    """
    return extremes(src, index, out, dim_size, LAST_OF_INDEX, SORTED, "max")


def gather_coo(src: Any, index: Any, out: Any = None) -> Any:
    """Like `gather` along the last axis of `index`, which may be in any order.

    >>> gather_coo(np.array([10.0, 20.0]), np.array([0, 0, 1]))
    array([10., 10., 20.])
    """
    return gathered(src, index, out, None, LAST_OF_INDEX, STABLE)


def segment_csr(src: Any, indptr: Any, out: Any = None, reduce: str = "sum") -> Any:
    """Reduces rows `indptr[g]:indptr[g + 1]` of `src` into row g, along the last axis of `indptr`.

    `indptr` may be a `Groups`. `out` is overwritten. Rows outside the offsets belong to no group.

    >>> segment_csr(np.array([1.0, 2.0, 4.0]), np.array([0, 2, 3]), reduce="max")
    array([2., 4.])
    """
    return reduced(src, indptr, out, None, LAST_OF_INDEX, OFFSETS, reduction_named(reduce))


def segment_sum_csr(src: Any, indptr: Any, out: Any = None) -> Any:
    """The sum of each group. See `segment_csr`.

    >>> segment_sum_csr(np.array([1.0, 2.0, 4.0]), np.array([0, 2, 3]))
    array([3., 4.])
    """
    return reduced(src, indptr, out, None, LAST_OF_INDEX, OFFSETS, "sum")


def segment_add_csr(src: Any, indptr: Any, out: Any = None) -> Any:
    """Another name for the sum of each group. See `segment_csr`.

    >>> segment_add_csr(np.array([1.0, 2.0, 4.0]), np.array([0, 2, 3]))
    array([3., 4.])
    """
    return reduced(src, indptr, out, None, LAST_OF_INDEX, OFFSETS, "sum")


def segment_mean_csr(src: Any, indptr: Any, out: Any = None) -> Any:
    """The mean of each group; an integer mean is floored. See `segment_csr`.

    >>> segment_mean_csr(np.array([1.0, 2.0, 4.0]), np.array([0, 2, 3]))
    array([1.5, 4. ])
    """
    return reduced(src, indptr, out, None, LAST_OF_INDEX, OFFSETS, "mean")


def segment_min_csr(src: Any, indptr: Any, out: Any = None) -> tuple[Any, Any]:
    """The minimum of each group and its first position; 0 and the length of `src` for an empty one. See `segment_csr`.

    >>> segment_min_csr(np.array([1.0, 2.0, 4.0]), np.array([0, 2, 3]))
    (array([1., 4.]), array([0, 2]))
    """
    return extremes(src, indptr, out, None, LAST_OF_INDEX, OFFSETS, "min")


def segment_max_csr(src: Any, indptr: Any, out: Any = None) -> tuple[Any, Any]:
    """The maximum of each group and its first position; 0 and the length of `src` for an empty one. See `segment_csr`.

    >>> segment_max_csr(np.array([1.0, 2.0, 4.0]), np.array([0, 2, 3]))
    (array([2., 4.]), array([1, 2]))
    """
    return extremes(src, indptr, out, None, LAST_OF_INDEX, OFFSETS, "max")


def gather_csr(src: Any, indptr: Any, out: Any = None) -> Any:
    """Repeats row g of `src` over rows `indptr[g]:indptr[g + 1]`. Rows outside the offsets are 0.

    >>> gather_csr(np.array([10.0, 20.0]), np.array([0, 2, 3]))
    array([10., 10., 20.])
    """
    return gathered(src, indptr, out, None, LAST_OF_INDEX, OFFSETS)
