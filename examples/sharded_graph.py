"""Trains two layers on a graph whose edges are split over the ranks, and compares them with one process's.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/sharded_graph.py [INIT_METHOD]

The ranks meet through torchrun, or through INIT_METHOD, such as file:///tmp/ranks.
"""

import os
import sys

import torch
import torch.distributed as dist
import torch.distributed.nn  # Imported later by DDP, it would keep the process group alive and could abort the exit.

import scatterops
import scatterops.distributed

NODES, EDGES, WIDTH, STEPS = 500, 20_000, 8, 10


class Network(torch.nn.Module):
    def __init__(self, scatter):
        super().__init__()
        torch.manual_seed(1)
        self.scatter = scatter
        self.layers = torch.nn.ModuleList(torch.nn.Linear(WIDTH, WIDTH) for _ in range(2))

    def forward(self, x, edge_index):
        sources, targets = edge_index
        for layer in self.layers:
            x = x + self.scatter(layer(x).tanh()[sources], targets, dim=0, dim_size=NODES, reduce="mean")
        return x


def train(model, x, edge_index, labels, labelled):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for _ in range(STEPS):
        optimizer.zero_grad()
        (model(x, edge_index) - labels)[labelled].square().mean().backward()
        optimizer.step()
    return torch.nn.utils.parameters_to_vector(model.parameters())


rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
dist.init_process_group("gloo", sys.argv[1] if len(sys.argv) > 1 else "env://", rank=rank, world_size=ranks)

torch.manual_seed(0)
x, edge_index = torch.randn(NODES, WIDTH), torch.randint(NODES, (2, EDGES))
labels = x + 1 + scatterops.propagate(x, edge_index, reduce="mean")
labelled = torch.arange(NODES - NODES % ranks)  # Equal shares, because DDP averages the ranks' gradients.

model = torch.nn.parallel.DistributedDataParallel(Network(scatterops.distributed.scatter))
sharded = train(model, x, edge_index.tensor_split(ranks, dim=1)[rank], labels, labelled[rank::ranks])
del model  # It holds on to the process group.
dist.destroy_process_group()

if rank == 0:
    alone = train(Network(scatterops.scatter), x, edge_index, labels, labelled)
    assert torch.allclose(sharded, alone, atol=1e-5)
    print(f"after {STEPS} steps, {ranks} ranks and one process differ by {(sharded - alone).abs().max():.1e}")
