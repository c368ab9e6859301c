"""`scatter` by a plain index that happens to ascend, as when a batch's nodes are pooled by graph."""

from __future__ import annotations

from collections.abc import Iterator

import torch

import scatterops as so

from . import graphs, peers
from .fused import raced
from .timing import Row, sample


def run(name: str, edges: int, width: int, reduce: str, device: str) -> Iterator[Row]:
    graph, src = graphs.make(name, edges, device), graphs.features(edges, width, torch.float32, device)
    index, wide = graph.ascending, sample(src).double()
    expected = peers.for_any_order(graph, index, wide, reduce, False)["scatter_reduce_"](wide)
    others = peers.for_any_order(graph, index, src, reduce, False)
    entered = {peer: lambda peer=peer: [others[peer](src)] for peer in peers.TORCH_SCATTERS if peer in others}
    facts = "scatter, ascending index", name, width, src.dtype, reduce, False
    yield raced(
        facts, lambda: [so.scatter(src, index, 0, dim_size=graph.nodes, reduce=reduce)], entered, [expected], device, 1
    )
