"""The standard deviation of each group."""

from scatterops import scatter_std

__all__ = ["scatter_std"]
