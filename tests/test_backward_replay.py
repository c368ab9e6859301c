"""A replayed backward pass skips its rule, yet must give what the rule gives."""

import numpy as np
import pytest

import scatterops as so
from scatterops._kernels.cpu.locality import LARGE
from scatterops._kernels.device import Device
from scatterops._primitives.derivatives import Rule

from .paths import calls_to, numbers
from .specialisations import stop_replaying

torch = pytest.importorskip("torch")

LENGTHS = [(5, 3), (9, 4), (7, 7), (1, 1), (0, 2), (300, 9), (40_000, 500), (900, 60_000), (6, 3)] * 3


@pytest.fixture
def ruled(monkeypatch):
    """The backward passes that are not replayed."""
    return calls_to(monkeypatch, Rule, "__init__")


class Batch:
    def __init__(self, edges, nodes):
        self.leaves, self.nodes = [], nodes
        self.edge_index = torch.from_numpy(np.random.default_rng(edges).integers(0, nodes, (2, edges)))
        self.index, self.graph = self.edge_index[1], so.Graph(self.edge_index, nodes)
        self.indptr = torch.searchsorted(self.index.sort().values, torch.arange(nodes + 1))

    def leaf(self, *shape, dtype=torch.float32):
        self.leaves.append(torch.from_numpy(numbers(*shape)).to(dtype).requires_grad_())
        return self.leaves[-1]

    def by_edge(self, *row, **options):
        return self.leaf(len(self.index), *row, **options)

    def by_node(self, *row):
        return self.leaf(self.nodes, *row)


REPLAYED = {
    "sum": lambda b: so.scatter_sum(b.by_edge(8), b.index, 0, dim_size=b.nodes),
    "mean of bfloat16": lambda b: so.scatter_mean(b.by_edge(24, dtype=torch.bfloat16), b.index, 0, dim_size=b.nodes),
    "max": lambda b: so.scatter_max(b.by_edge(3), b.graph.targets, 0)[0],
    "product": lambda b: so.scatter_mul(b.by_edge(), b.index, dim_size=b.nodes),
    "std": lambda b: so.scatter_std(b.by_edge(2), b.index, 0, dim_size=b.nodes),
    "sum into an out": lambda b: so.scatter_sum(b.by_edge(8), b.index, 0, b.by_node(8).clone()),
    "offsets": lambda b: so.segment_csr(b.by_edge(8), b.indptr, reduce="mean"),
    "gather": lambda b: so.gather(b.by_node(8), b.index, 0),
    "softmax": lambda b: so.scatter_softmax(b.by_edge(4), b.index, 0, b.nodes),
    "propagate": lambda b: so.propagate(b.by_node(24), b.graph, b.by_edge(1)),
    "propagate max": lambda b: so.propagate(b.by_node(2, 4), b.edge_index, b.by_edge(2), "max"),
    "edge_dot": lambda b: so.edge_dot(b.by_node(8), b.by_node(8), b.graph),
}
OTHERS = {
    "last axis": lambda b: so.scatter_sum(b.leaf(3, len(b.index)), b.index, 1, dim_size=b.nodes),
    "mean into an out": lambda b: so.scatter_mean(b.by_edge(8), b.index, 0, b.by_node(8).clone()),
    "max into an out": lambda b: so.scatter_max(b.by_edge(8), b.index, 0, b.by_node(8).clone())[0],
    "product into an out": lambda b: so.scatter_mul(b.by_edge(), b.index, 0, b.by_node().clone()),
    "median": lambda b: so.scatter_median(b.by_edge(), b.index, 0, b.nodes),
    "propagate mean": lambda b: so.propagate(b.by_node(8), b.graph, reduce="mean"),
    "propagate with a scale": lambda b: so.propagate(b.by_node(8), b.graph, scale=b.by_node()),
}
UPSTREAMS = {
    "dense": lambda result: torch.from_numpy(numbers(*result.shape)).to(result.dtype),
    "expanded": lambda result: result.new_full((), 2).expand_as(result),
}


def gradients(call, lengths, upstream=UPSTREAMS["dense"]):
    result = call(batch := Batch(*lengths))
    found = torch.autograd.grad(result, batch.leaves, upstream(result))
    return [(part.shape, part.dtype, part.double().numpy().tobytes()) for part in found]


@pytest.mark.parametrize("upstream", UPSTREAMS)
@pytest.mark.parametrize("name", REPLAYED | OTHERS)
def test_gradients_are_the_same_at_every_length(ruled, monkeypatch, name, upstream):
    call = (REPLAYED | OTHERS)[name], UPSTREAMS[upstream]
    replayed = [gradients(call[0], lengths, call[1]) for lengths in LENGTHS]
    if name in REPLAYED:
        ruled.clear()
        gradients(call[0], (8, 3), call[1])
        assert not ruled
    stop_replaying(monkeypatch)
    assert replayed == [gradients(call[0], lengths, call[1]) for lengths in LENGTHS]


def test_a_plan_does_not_serve_a_second_derivative():
    x, index = torch.ones(4, 2, requires_grad=True), torch.tensor([0, 1, 1, 1])
    for create_graph in (False, False, False, True):
        (slope,) = torch.autograd.grad(so.scatter_sum(x, index, 0).square().sum(), x, create_graph=create_graph)
    assert torch.autograd.grad(slope.sum(), x)[0].tolist() == [[2, 2], [6, 6], [6, 6], [6, 6]]


def test_an_index_that_was_changed_unseen_is_still_checked(ruled):
    x, entries = torch.ones(4, 2, requires_grad=True), np.array([0, 1, 1, 1])
    for _ in range(3):
        so.scatter_sum(x, torch.from_numpy(entries), 0).backward(torch.ones(2, 2))
    result = so.scatter_sum(x, torch.from_numpy(entries), 0)
    entries[2] = 7
    ruled.clear()
    with pytest.raises(IndexError, match="has 7 at position 2"):
        result.backward(torch.ones(2, 2))
    assert not ruled


def test_a_large_gradient_is_replayed_unless_a_graph_is_sampled(ruled, monkeypatch):
    nodes = LARGE // 64
    upstream, graph = torch.ones(nodes, 64), so.Graph(torch.arange(nodes).expand(2, -1), nodes)
    dense = so.Graph(torch.arange(10 * nodes).remainder(nodes).expand(2, -1), nodes)
    x, weight = upstream.clone().requires_grad_(), torch.ones(10 * nodes, requires_grad=True)
    unplanned = calls_to(monkeypatch, Device, "perform")
    for call, leaf, expected, is_sampled in [
        (lambda: so.scatter_sum(x, graph.targets, 0), x, 1, False),
        (lambda: so.propagate(x, graph), x, 1, False),
        (lambda: so.propagate(upstream, dense, weight), weight, 64, True),
    ]:
        for _ in range(4):
            result = call()
            ruled.clear(), unplanned.clear()
            assert torch.equal(torch.autograd.grad(result, leaf, upstream)[0], torch.full_like(leaf, expected))
        assert bool(ruled) == bool(unplanned) == is_sampled
