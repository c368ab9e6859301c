"""Features that lie apart in memory: channels before points, and transposed matrices."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

import scatterops as so

from . import graphs
from .fused import raced, with_gradients
from .timing import Row, sample

CHANNELS = 32


def _uniform(groups: int, shape: tuple[int, ...], device: str) -> torch.Tensor:
    return torch.randint(groups, shape, device=device, generator=torch.Generator(device).manual_seed(0))


def last_axis(clouds: int, points: int, cells: int, reduce: str, backward: bool, device: str) -> Iterator[Row]:
    """Pools each cloud's points into cells, by an index that its channels share."""
    src, upstream = (
        graphs.features(clouds * CHANNELS, length, torch.float32, device).view(clouds, CHANNELS, length)
        for length in (points, cells)
    )
    index = _uniform(cells, (clouds, 1, points), device)
    expanded, ones = index.expand_as(src), src.new_ones(index.shape)

    def native(src: torch.Tensor) -> torch.Tensor:
        out = src.new_zeros(upstream.shape)
        if reduce == "max":
            return out.scatter_reduce_(2, expanded, src, "amax", include_self=False)
        out.scatter_add_(2, expanded, src)
        if reduce == "mean":
            out.div_(ones.new_zeros(clouds, 1, cells).scatter_add_(2, index, ones).clamp_(min=1))
        return out

    def timed(function: Any) -> Any:
        return with_gradients(function, [src], upstream if backward else None)

    expected = [sample(result.detach()) for result in with_gradients(native, [src.double()], upstream.double())()]
    ours = timed(lambda src: so.scatter(src, index, dim_size=cells, reduce=reduce))
    graph = f"{clouds} x {points:,} points into {cells:,} cells,"
    facts = "scatter along the last axis", graph, CHANNELS, src.dtype, reduce, backward
    yield raced(facts, ours, {"torch": timed(native)}, expected, device, 1)


def transposed(edges: int, width: int, dim: int, device: str) -> Iterator[Row]:
    """A sum along either axis of a transposed matrix."""
    groups, lengths = edges // 10, (width, edges) if dim == 0 else (edges, width)
    index, src = _uniform(groups, (edges,), device), graphs.features(*lengths, torch.float32, device).t()
    shape, expanded = (groups, width) if dim == 0 else (width, groups), index.unsqueeze(1 - dim).expand_as(src)
    peers = {
        "index_add_": lambda: [src.new_zeros(shape).index_add_(dim, index, src)],
        "scatter_add_": lambda: [src.new_zeros(shape).scatter_add_(dim, expanded, src)],
    }
    expected = [sample(src.new_zeros(shape, dtype=torch.float64).index_add_(dim, index, src.double()))]
    facts = "scatter, transposed", f"along axis {dim},", width, src.dtype, "sum", False
    yield raced(facts, lambda: [so.scatter_sum(src, index, dim, dim_size=groups)], peers, expected, device, 1)
