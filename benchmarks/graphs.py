"""The benchmark's graphs."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np
import torch

NAMES = ("power-law", "uniform", "hub", "mostly-empty", "tiny-groups")
DENSE = "dense"  # Uniform, with 40 edges a node and not 10. Only the fused calls race on it.
FEW_GROUPS = "few-groups"  # Uniform, with 5,000 edges a node, as in pooling by cluster. Only `scatter` races on it.
EDGES_A_NODE = {DENSE: 40, FEW_GROUPS: 5000}


class Workload(NamedTuple):
    nodes: int
    sources: torch.Tensor
    targets: torch.Tensor  # in random order
    ascending: torch.Tensor
    indptr: torch.Tensor
    order: torch.Tensor  # of the edges, by target

    @property
    def edges(self) -> int:
        return len(self.targets)


def _targets(name: str, nodes: int, edges: int, rng: np.random.Generator) -> np.ndarray:
    if name == "power-law":
        chances = rng.permutation(np.arange(1, nodes + 1) ** -0.8)
        return rng.choice(nodes, edges, p=chances / chances.sum())
    if name == "mostly-empty":
        return rng.choice(rng.choice(nodes, nodes // 20, replace=False), edges)
    if name == "tiny-groups":
        return rng.permutation(np.repeat(np.arange(edges // 2), rng.integers(2, 5, edges // 2))[:edges])
    uniform = rng.integers(0, nodes, edges)
    return np.where(rng.random(edges) < 0.5, nodes // 2, uniform) if name == "hub" else uniform


@functools.lru_cache(maxsize=len(NAMES))
def make(name: str, edges: int, device: str) -> Workload:
    rng = np.random.default_rng(0)
    nodes = max(edges // EDGES_A_NODE.get(name, 10), 1)
    targets = _targets(name, nodes, edges, rng)
    nodes = max(nodes, int(targets.max()) + 1)
    indptr = np.concatenate([[0], np.bincount(targets, minlength=nodes).cumsum()])
    arrays = rng.integers(0, nodes, edges), targets, np.sort(targets), indptr, np.argsort(targets, kind="stable")
    return Workload(nodes, *(torch.from_numpy(array).to(device) for array in arrays))


@functools.lru_cache(maxsize=3)
def features(rows: int, width: int, dtype: torch.dtype, device: str) -> torch.Tensor:
    """Width 1 is a 1-D tensor, for which torch has its fastest paths."""
    generator = torch.Generator(device).manual_seed(width)
    values = torch.rand(rows, width, generator=generator, device=device).sub_(0.5).to(dtype)
    return values[:, 0] if width == 1 else values
