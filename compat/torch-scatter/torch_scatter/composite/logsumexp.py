"""log(sum(exp(x))) of each group."""

from scatterops import scatter_logsumexp

__all__ = ["scatter_logsumexp"]
