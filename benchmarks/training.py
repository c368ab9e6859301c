"""Training steps of unmodified PyG models, accelerated and stock."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch_geometric import nn

import scatterops.pyg

from . import graphs
from .memory import peak_bytes
from .timing import Row, agrees, race, sample

WIDTH = 64
LAYERS: dict[str, Callable[[], torch.nn.Module]] = {
    "GCN": lambda: nn.GCNConv(WIDTH, WIDTH),
    "SAGE-max": lambda: nn.SAGEConv(WIDTH, WIDTH, aggr="max"),
    "GIN": lambda: nn.GINConv(torch.nn.Linear(WIDTH, WIDTH)),
    "GAT": lambda: nn.GATConv(WIDTH, WIDTH // 8, heads=8),
}


class TwoLayers(torch.nn.Module):
    def __init__(self, layer: str) -> None:
        super().__init__()
        self.first, self.second = LAYERS[layer](), LAYERS[layer]()

    def forward(self, x: torch.Tensor, edge_index: torch.Tensor) -> torch.Tensor:
        return self.second(self.first(x, edge_index).relu(), edge_index)


def _step(model: torch.nn.Module, batches: list[tuple[torch.Tensor, torch.Tensor]]) -> Callable[[], Any]:
    # A rate of 0 does the optimiser's work, and keeps the two models comparable.
    optimiser = torch.optim.SGD(model.parameters(), lr=0)

    def step() -> torch.Tensor:
        for x, edge_index in batches:
            optimiser.zero_grad()
            out = model(x, edge_index.clone() if len(batches) > 1 else edge_index)  # A new batch is a new tensor.
            out.square().mean().backward()
            optimiser.step()
        return out.detach()

    return step


def _compare(layer: str, batches: list[Any], device: str, graph: str, target: float) -> Iterator[Row]:
    torch.manual_seed(0)
    stock = TwoLayers(layer).to(device)
    with torch.no_grad():
        expected = sample(copy.deepcopy(stock).double()(batches[-1][0].double(), batches[-1][1]))
    steps = _step(scatterops.pyg.accelerate(copy.deepcopy(stock)), batches), _step(stock, batches)
    contestants = {"ours": steps[0]}, {"stock PyG": steps[1]}
    times, wrong = race(*contestants, device, lambda out: agrees(out, expected), is_close=len(batches) > 1)
    note = "peak memory {:.0f} MB, stock {:.0f} MB".format(*(peak_bytes(step, device) / 1e6 for step in steps))
    yield Row(
        f"{layer} step", graph, WIDTH, "float32", "", True, times.pop("ours"), times, wrong, (), target, note=note
    )


def full_batch(layer: str, edges: int, device: str) -> Iterator[Row]:
    graph = graphs.make(graphs.NAMES[0], edges, device)
    batch = graphs.features(graph.nodes, WIDTH, torch.float32, device), torch.stack([graph.sources, graph.targets])
    return _compare(layer, [batch], device, graphs.NAMES[0], 3)


def mini_batches(layer: str, molecules: int, device: str) -> Iterator[Row]:
    """Twenty batches of graphs with about 20 nodes and 44 edges. No two batches have the same shapes."""
    torch.manual_seed(0)
    batches = []
    for extra in range(20):
        first_nodes = torch.randint(molecules, (44 * molecules + extra,)).sort().values * 20
        edge_index = torch.randint(20, (2, len(first_nodes))) + first_nodes
        batches.append((torch.randn(20 * molecules + extra, WIDTH).to(device), edge_index.to(device)))
    return _compare(layer, batches, device, f"batches of {molecules}", 1)
