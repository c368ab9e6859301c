"""Reductions over an index in any order."""

from scatterops import scatter, scatter_add, scatter_max, scatter_mean, scatter_min, scatter_mul, scatter_sum

from .utils import broadcast

__all__ = [
    "broadcast",
    "scatter",
    "scatter_add",
    "scatter_max",
    "scatter_mean",
    "scatter_min",
    "scatter_mul",
    "scatter_sum",
]
