"""Scatter and segment reductions for graph neural networks, on the CPU and on CUDA, for any array library."""

from ._devices import synchronize
from ._import_hook import after_import as _after_import
from ._passing import edge_dot, propagate
from ._quantize import quantize
from ._scatter import gather, scatter, scatter_add, scatter_max, scatter_mean, scatter_min, scatter_mul, scatter_sum
from ._segment import (
    gather_coo,
    gather_csr,
    segment_add_coo,
    segment_add_csr,
    segment_coo,
    segment_csr,
    segment_max_coo,
    segment_max_csr,
    segment_mean_coo,
    segment_mean_csr,
    segment_min_coo,
    segment_min_csr,
    segment_sum_coo,
    segment_sum_csr,
)
from ._sparse import from_sparse
from ._statistics import (
    scatter_log_softmax,
    scatter_logsumexp,
    scatter_median,
    scatter_quantile,
    scatter_softmax,
    scatter_std,
    scatter_var,
)
from .graph import Graph
from .groups import Groups

__version__ = "0.1.0"

__all__ = [
    "Graph",
    "Groups",
    "edge_dot",
    "from_sparse",
    "gather",
    "gather_coo",
    "gather_csr",
    "propagate",
    "quantize",
    "scatter",
    "scatter_add",
    "scatter_log_softmax",
    "scatter_logsumexp",
    "scatter_max",
    "scatter_mean",
    "scatter_median",
    "scatter_min",
    "scatter_mul",
    "scatter_quantile",
    "scatter_softmax",
    "scatter_std",
    "scatter_sum",
    "scatter_var",
    "segment_add_coo",
    "segment_add_csr",
    "segment_coo",
    "segment_csr",
    "segment_max_coo",
    "segment_max_csr",
    "segment_mean_coo",
    "segment_mean_csr",
    "segment_min_coo",
    "segment_min_csr",
    "segment_sum_coo",
    "segment_sum_csr",
    "synchronize",
]

_after_import("torch", "scatterops._torch_setup")
