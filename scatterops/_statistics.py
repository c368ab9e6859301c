"""Fused and numerically stable statistics of each group. They take floats, and the arguments of `scatter`."""

from __future__ import annotations

from typing import Any

from ._calls import Call, reduced
from ._checks import check_format
from ._primitives.folding import STABLE
from ._replaying import replayed


@replayed
def _softmax(src: Any, index: Any, _: None, dim_size: Any, dim: int, formula: str) -> Any:
    call = Call(src, index, dim, None, STABLE)
    check_format(call.format, formula)
    return call.backend.softmax(call.src, call.grouping(dim_size), formula)


@replayed
def _quantile(src: Any, index: Any, _: None, dim_size: Any, dim: int, q: float) -> Any:
    call = Call(src, index, dim, None, STABLE)
    check_format(call.format, "a quantile")
    return call.backend.quantile(call.src, call.grouping(dim_size), q)


def scatter_softmax(src: Any, index: Any, dim: int = -1, dim_size: Any = None) -> Any:
    """The softmax within each group, in the shape of `src`. A group that is all -inf gives 0.

    >>> scatter_softmax(np.array([3.0, 7.0, 3.0]), np.array([1, 0, 1]))
    array([0.5, 1. , 0.5])
    """
    return _softmax(src, index, None, dim_size, dim, "softmax")


def scatter_log_softmax(src: Any, index: Any, dim: int = -1, eps: float = 1e-12, dim_size: Any = None) -> Any:
    """The logarithm of `scatter_softmax`. `eps` has no effect.

    >>> scatter_log_softmax(np.array([3.0, 7.0, 3.0]), np.array([1, 0, 1])).round(3)
    array([-0.693,  0.   , -0.693])
    """
    return _softmax(src, index, None, dim_size, dim, "log_softmax")


def scatter_logsumexp(
    src: Any, index: Any, dim: int = -1, out: Any = None, dim_size: Any = None, eps: float = 1e-12
) -> Any:
    """log(sum(exp(x))) of each group. `out` counts as one more element of a group that is not empty.

    >>> scatter_logsumexp(np.array([1000.0, 7.0, 1000.0]), np.array([1, 0, 1])).round(3)
    array([   7.   , 1000.693])
    """
    return reduced(src, index, out, dim_size, dim, STABLE, "logsumexp")


def scatter_var(
    src: Any, index: Any, dim: int = -1, out: Any = None, dim_size: Any = None, unbiased: bool = True
) -> Any:
    """The variance of each group; 0 for fewer than two values. `out` is added to the squared deviations.

    >>> scatter_var(np.array([1.0, 7.0, 5.0]), np.array([1, 0, 1]))
    array([0., 8.])
    """
    return reduced(src, index, out, dim_size, dim, STABLE, "var" if unbiased else "biased_var")


def scatter_std(
    src: Any, index: Any, dim: int = -1, out: Any = None, dim_size: Any = None, unbiased: bool = True
) -> Any:
    """The square root of `scatter_var`. Where it is 0, so is its gradient.

    >>> scatter_std(np.array([1.0, 7.0, 5.0]), np.array([1, 0, 1]), unbiased=False)
    array([0., 2.])
    """
    return reduced(src, index, out, dim_size, dim, STABLE, "std" if unbiased else "biased_std")


def scatter_quantile(src: Any, index: Any, q: Any, dim: int = -1, dim_size: Any = None) -> Any:
    """The exact `q`-th quantile of each group, interpolated linearly as NumPy's is.

    >>> scatter_quantile(np.array([1.0, 7.0, 5.0]), np.array([1, 0, 1]), 0.25)
    array([7., 2.])
    """
    if not isinstance(q, (int, float)) and getattr(q, "ndim", 1) != 0:
        raise TypeError(f"q must be a scalar, not {q!r}")
    if not 0 <= float(q) <= 1:
        raise ValueError(f"q must be in [0, 1], not {q}")
    return _quantile(src, index, None, dim_size, dim, float(q))


def scatter_median(src: Any, index: Any, dim: int = -1, dim_size: Any = None) -> Any:
    """The median of each group: for an even count, the mean of the middle two.

    >>> scatter_median(np.array([1.0, 7.0, 5.0]), np.array([1, 0, 1]))
    array([7., 3.])
    """
    return scatter_quantile(src, index, 0.5, dim, dim_size)
