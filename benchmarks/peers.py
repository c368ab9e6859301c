"""The other ways to reduce rows into groups. What a peer can prepare from the graph is not timed."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse
import torch

from .graphs import Workload

Reducers = dict[str, Callable[[torch.Tensor], Any]]
TORCH_SCATTERS = ("index_add_", "scatter_add_", "scatter_reduce_")
WIDEST_FOR_UFUNC_AT = 3  # beyond it, a call takes seconds


def _extension(name: str) -> Any:
    """torch_scatter or pyg_lib, if it is installed and is not our own stand-in."""
    module = importlib.import_module(name) if importlib.util.find_spec(name) else None
    return None if "scatterops" in getattr(module, "__version__", "") else module


def _averaged(function: Any, reduce: str, graph: Workload, like: torch.Tensor, index: torch.Tensor) -> Any:
    if reduce == "sum":
        return function
    ones = torch.ones(graph.edges, device=like.device)

    def mean(src: torch.Tensor) -> torch.Tensor:
        counts = ones.new_zeros(graph.nodes).scatter_add_(0, index, ones).clamp_(min=1).to(src.dtype)
        return function(src) / counts.view(-1, *[1] * (src.ndim - 1))

    return mean


def for_any_order(graph: Workload, index: torch.Tensor, like: torch.Tensor, reduce: str, backward: bool) -> Reducers:
    shape, expanded = (graph.nodes, *like.shape[1:]), index.view(-1, *[1] * (like.ndim - 1)).expand_as(like)
    name = "amax" if reduce == "max" else reduce
    peers: Reducers = {
        "scatter_reduce_": lambda src: src.new_zeros(shape).scatter_reduce_(
            0, expanded, src, name, include_self=name == "sum"
        )
    }
    if reduce != "max":
        peers["index_add_"] = _averaged(
            lambda src: src.new_zeros(shape).index_add_(0, index, src), reduce, graph, like, index
        )
        peers["scatter_add_"] = _averaged(
            lambda src: src.new_zeros(shape).scatter_add_(0, expanded, src), reduce, graph, like, index
        )
    if original := _extension("torch_scatter"):
        peers["torch_scatter"] = lambda src: original.scatter(src, index, 0, None, graph.nodes, reduce)
    if pyg_lib := getattr(getattr(_extension("pyg_lib"), "ops", None), "scatter", None):
        peers["pyg_lib"] = lambda src: pyg_lib(src, index, 0, None, graph.nodes, reduce)
    if _suits_numpy(like, backward) and reduce == "sum" and like[0].numel() <= WIDEST_FOR_UFUNC_AT:

        def add_at(src: torch.Tensor) -> np.ndarray:
            out = np.zeros(shape, np.float32)
            np.add.at(out, index.numpy(), src.numpy())
            return out

        peers["ufunc.at"] = add_at
    return peers


def _suits_numpy(like: torch.Tensor, backward: bool) -> bool:
    return like.is_cpu and like.dtype == torch.float32 and not backward


def for_offsets(graph: Workload, like: torch.Tensor, reduce: str, backward: bool) -> Reducers:
    indptr, positions = graph.indptr, torch.arange(graph.edges, device=like.device)
    peers: Reducers = {
        "segment_reduce": lambda src: torch.segment_reduce(src, reduce, offsets=indptr, unsafe=True),
        "embedding_bag": lambda src: torch.nn.functional.embedding_bag(
            positions, src.view(len(src), -1), indptr, mode=reduce, include_last_offset=True
        ).view(-1, *src.shape[1:]),
    }
    if like.is_cuda and backward and reduce == "max" and like.dtype == torch.bfloat16:
        del peers["embedding_bag"]  # torch has no such backward kernel.
    if like.is_cpu or (reduce == "sum" and like.dtype == torch.float32):
        matrix = torch.sparse_csr_tensor(indptr, positions, like.new_ones(graph.edges), (graph.nodes, graph.edges))
        how = ["amax" if reduce == "max" else reduce] if like.is_cpu else []
        peers["sparse.mm"] = lambda src: torch.sparse.mm(matrix, src.view(len(src), -1), *how).view(-1, *src.shape[1:])
    if original := _extension("torch_scatter"):
        peers["torch_scatter csr"] = lambda src: original.segment_csr(src, indptr, None, reduce)
    if _suits_numpy(like, backward) and reduce != "mean":
        is_filled = indptr.diff().numpy() > 0
        starts, ufunc = indptr[:-1].numpy()[is_filled], np.add if reduce == "sum" else np.maximum

        def reduceat(src: torch.Tensor) -> np.ndarray:
            out = np.zeros((graph.nodes, *src.shape[1:]), np.float32)
            out[is_filled] = ufunc.reduceat(src.numpy(), starts)
            return out

        peers["reduceat"] = reduceat
        if reduce == "sum":
            rows = scipy.sparse.csr_array((np.ones(graph.edges, np.float32), positions.numpy(), indptr.numpy()))
            peers["scipy"] = lambda src: rows @ src.numpy()
    return peers
