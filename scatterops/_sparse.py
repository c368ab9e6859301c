"""Graphs from the sparse matrices of SciPy, CuPy and torch."""

from __future__ import annotations

import sys
from typing import Any

from .graph import Graph


def from_sparse(matrix: Any) -> tuple[Graph, Any]:
    """A graph and its weights, such that `propagate(x, graph, weight)` is `matrix @ x`.

    It takes SciPy's and CuPy's matrices in any format, and torch's COO, CSR and CSC. Duplicate entries add up.
    A torch weight stays differentiable with respect to the matrix.

    >>> import scipy.sparse
    >>> graph, weight = from_sparse(scipy.sparse.csr_array([[0.0, 2.0], [3.0, 0.0]]))
    >>> propagate(np.array([1.0, 10.0]), graph, weight)
    array([20.,  3.])
    """
    library = next(
        (name for kind in type(matrix).__mro__ if (name := kind.__module__.partition(".")[0]) in _READERS), None
    )
    if library is None or not (
        hasattr(matrix, "tocsr") or str(getattr(matrix, "layout", "")).startswith("torch.sparse")
    ):
        raise TypeError(f"matrix must be a sparse matrix of SciPy, CuPy or torch, not {type(matrix).__name__}")
    if len(matrix.shape) != 2:
        raise ValueError(f"matrix must have two axes, not shape {tuple(matrix.shape)}")
    edge_index, weight = _READERS[library](matrix)
    return Graph(edge_index, (matrix.shape[1], matrix.shape[0])), weight


def _read_scipy_like(matrix: Any, arrays: Any) -> tuple[Any, Any]:
    rows = matrix.tocsr(copy=True)
    rows.sum_duplicates()
    entries = rows.tocoo()
    return arrays.stack([entries.col, entries.row]), entries.data


def _read_torch(matrix: Any) -> tuple[Any, Any]:
    if matrix.dense_dim():
        raise ValueError("matrix must have two sparse axes and no dense one")
    entries = matrix.to_sparse_coo().coalesce()
    return entries.indices().flip(0), entries.values()


_READERS = {
    "scipy": lambda matrix: _read_scipy_like(matrix, sys.modules["numpy"]),
    "cupyx": lambda matrix: _read_scipy_like(matrix, sys.modules["cupy"]),
    "torch": _read_torch,
}
