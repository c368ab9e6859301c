"""Multi-head graph attention from `edge_dot`, `scatter_softmax` and `propagate`, with no edges x features tensor.

Each node must report the colour of its one marked neighbour. An average over its neighbours cannot do that.
"""

import torch

import scatterops

NODES, NEIGHBOURS, COLOURS = 1000, 12, 4


class Attention(torch.nn.Module):
    def __init__(self, inputs, outputs, heads=2, width=8):
        super().__init__()
        self.heads, self.width = heads, width
        self.project = torch.nn.Linear(inputs, 3 * heads * width)
        self.combine = torch.nn.Linear(heads * width, outputs)

    def forward(self, x, graph):
        queries, keys, values = self.project(x).view(-1, 3, self.heads, self.width).unbind(1)
        scores = scatterops.edge_dot(keys, queries, graph) / self.width**0.5  # (edges, heads)
        shares = scatterops.scatter_softmax(scores, graph.targets, dim=0)
        return self.combine(scatterops.propagate(values, graph, shares).flatten(1))


def main():
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    marked = NODES // 10  # The first nodes.
    sources = torch.cat([torch.randint(marked, (NODES, 1)), torch.randint(marked, NODES, (NODES, NEIGHBOURS - 1))], 1)
    targets = torch.arange(NODES).repeat_interleave(NEIGHBOURS)
    graph = scatterops.Graph(torch.stack([sources.flatten(), targets]).to(device), NODES)
    colours = torch.randint(COLOURS, (NODES,))
    x = torch.cat([torch.eye(COLOURS)[colours], torch.arange(NODES)[:, None] < marked], 1).to(device)
    labels = colours[sources[:, 0]].to(device)

    model = Attention(COLOURS + 1, COLOURS).to(device)
    train, test = slice(0, None, 2), slice(1, None, 2)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    for _ in range(80):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x, graph)[train], labels[train]).backward()
        optimizer.step()

    accuracy = (model(x, graph).argmax(1) == labels)[test].float().mean().item()
    print(f"test accuracy {accuracy:.1%}; chance is {1 / COLOURS:.0%}")
    assert accuracy > 0.95, "the model did not learn to attend"


if __name__ == "__main__":
    main()
