"""`edge_dot` on the CPU, with the edges taken by target."""

import numpy as np
import pytest

import scatterops as so
from scatterops._kernels.cpu import device, locality

from .graphs import GRAPHS
from .libraries import BFLOAT16
from .specialisations import stop_replaying

EDGES, SOURCES, TARGETS = 40_000, 500, 300


@pytest.fixture
def choices(monkeypatch):
    """Whether each call that could choose has gone by target."""
    made, choose = [], locality.favours_target_order
    monkeypatch.setattr(device, "favours_target_order", lambda *call: made.append(choose(*call)) or made[-1])
    return made


@pytest.fixture
def assert_same_bits(monkeypatch, choices):
    """Of the arrays that a function gives in the caller's order, and by target for a graph of any size."""
    stop_replaying(monkeypatch)

    def check(function):
        in_order = function()
        assert not any(choices)
        monkeypatch.setattr(locality, "LARGE", 0)
        monkeypatch.setattr(locality, "are_mostly_new", lambda *_: True)
        for expected, found in zip(in_order, function(), strict=True):
            assert expected.tobytes() == found.tobytes()
        assert sum(choices) == 1

    return check


def ends_of(graph):
    return np.stack([np.random.default_rng(1).integers(0, SOURCES, EDGES), GRAPHS[graph](EDGES, TARGETS)])


def numbers(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


@pytest.mark.parametrize("graph", ["power_law", "hub", "mostly_empty"])
@pytest.mark.parametrize(("shape", "dtype"), [((64,), np.float32), ((3, 13), np.float64), ((270,), BFLOAT16)])
def test_either_order_gives_the_same_bits(assert_same_bits, graph, shape, dtype):
    x, y = numbers(SOURCES, *shape).astype(dtype)[::-1], numbers(2 * TARGETS, *shape).astype(dtype)[::2]
    kept = so.Graph(ends_of(graph), (SOURCES, TARGETS))
    assert_same_bits(lambda: [so.edge_dot(x, y, kept)])


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_either_order_gives_the_same_gradient_of_weights(assert_same_bits, reduce, is_compiled):
    torch = pytest.importorskip("torch")
    graph = so.Graph(torch.from_numpy(ends_of("power_law")), (SOURCES, TARGETS))
    x, weight = torch.from_numpy(numbers(SOURCES, 4, 17)), torch.from_numpy(numbers(EDGES, 4)).requires_grad_()

    def layer(weight):
        return so.propagate(x, graph, weight, reduce=reduce)

    layer = torch.compile(layer, backend="aot_eager", fullgraph=True) if is_compiled else layer
    assert_same_bits(lambda: [torch.autograd.grad(layer(weight).square().sum(), weight)[0].numpy()])


def test_each_large_call_looks_at_its_own_edges(choices):
    """Small calls of the same kind have been planned before, and the graphs differ in their entries alone."""
    nodes, edges, rng = 66_000, 270_000, np.random.default_rng(0)
    x, (sources, targets) = numbers(nodes, 64), rng.integers(0, nodes, (2, edges))
    for _ in range(3):
        so.edge_dot(x[:9], x[:9], so.Graph(np.stack([sources[:40], targets[:40]]) % 9, 9))
    for ends, is_by_target in [((sources, targets), True), ((np.sort(sources), targets), False)] * 3:
        choices.clear()
        found = so.edge_dot(x, x, so.Graph(np.stack(ends), nodes))
        expected = np.einsum("ij,ij->i", *(x[end[::37]].astype(np.float64) for end in ends))
        np.testing.assert_allclose(found[::37], expected, atol=1e-4)
        assert choices == [is_by_target]
