"""`propagate` on the CPU, with its weights copied into target order."""

import numpy as np
import pytest

import scatterops as so
from scatterops._kernels.cpu import locality, reordering
from scatterops._kernels.cpu.tuning import DEFAULT, ZEN5

from .graphs import GRAPHS, with_sources
from .libraries import BFLOAT16, E4M3
from .paths import bits_of, calls_to, numbers
from .specialisations import stop_replaying

NODES = 500

pytestmark = pytest.mark.usefixtures("without_tables")


@pytest.fixture
def copies(monkeypatch):
    return calls_to(monkeypatch, reordering, "with_weights_in_order")


@pytest.fixture
def assert_same_bits(monkeypatch, tune, copies):
    """Of the arrays that a function gives without a copy, and with one for a graph of any size."""
    stop_replaying(monkeypatch)

    def check(function, copying_calls):
        looked_up = bits_of(function())
        assert not copies
        monkeypatch.setattr(locality, "LARGE", 0)
        for least in ("FEWEST_BYTES", "SAMPLE"):
            monkeypatch.setattr(reordering, least, 0)
        tune(DEFAULT._replace(copies_weights_from=0))
        stop_replaying(monkeypatch)
        assert bits_of(function()) == looked_up
        assert len(copies) == copying_calls

    return check


def ends_of(graph, edges):
    return with_sources(GRAPHS[graph](edges, NODES), NODES)


@pytest.mark.parametrize(("graph", "edges"), [("power_law", 40_003), ("hub", 100), ("mostly_empty", 5)])
@pytest.mark.parametrize(
    ("shape", "dtype", "weight_type"),
    [((), np.float32, np.float32), ((2, 9), BFLOAT16, BFLOAT16), ((64,), E4M3, np.float64)],
)
def test_copied_weights_give_the_same_bits(assert_same_bits, graph, edges, shape, dtype, weight_type):
    """With strided weights, and a sort that is kept or made on the spot."""
    x, weight = numbers(NODES, *shape).astype(dtype), numbers(2 * edges).astype(weight_type)[::-2]
    ends, scale = ends_of(graph, edges), {"scale": abs(numbers(NODES))} if dtype == E4M3 else {}
    kept = so.Graph(ends, NODES)
    assert_same_bits(
        lambda: [so.propagate(x, kept, weight, **scale), so.propagate(x, ends, weight, "max", **scale)], copying_calls=2
    )


@pytest.mark.parametrize(("reduce", "copying_calls"), [("sum", 2), ("mean", 2), ("max", 0)])
def test_copied_weights_give_the_same_gradients(assert_same_bits, reduce, copying_calls):
    torch = pytest.importorskip("torch")
    graph = so.Graph(torch.from_numpy(ends_of("power_law", 9000)), NODES)
    x, weight = (torch.from_numpy(array).requires_grad_() for array in (numbers(NODES, 24), numbers(9000)))

    def step():
        result = so.propagate(x, graph, weight, reduce=reduce)
        return [part.detach().numpy() for part in (result, *torch.autograd.grad(result, (x, weight), x.detach()))]

    assert_same_bits(step, copying_calls)


@pytest.mark.parametrize("weight_shape", [(4,), (4, 8)])
def test_weights_for_each_head_or_feature_are_not_copied(assert_same_bits, weight_shape):
    x, weight, ends = numbers(NODES, 4, 8), numbers(9000, *weight_shape), ends_of("hub", 9000)
    assert_same_bits(lambda: [so.propagate(x, ends, weight)], copying_calls=0)


@pytest.mark.parametrize(("tuning", "are_enough"), [(DEFAULT, True), (ZEN5, False)], ids=["default", "zen5"])
def test_each_large_call_looks_at_its_own_order(tune, copies, tuning, are_enough):
    """Small calls of the same kind have been planned before, and the graphs differ in their entries alone."""
    tune(tuning)
    nodes, edges, rng = 90_000, 600_000, np.random.default_rng(0)
    x, weight, sources = numbers(nodes, 48), numbers(edges), np.sort(rng.integers(0, nodes, edges))
    for _ in range(3):
        so.propagate(x[:9], so.Graph(rng.integers(0, 9, (2, 20)), 9), weight[:20])
    for reach, is_copied in [(nodes, are_enough), (100, False)] * 3:
        targets = (sources + rng.integers(0, reach, edges)) % nodes
        copies.clear()
        found = so.propagate(x, so.Graph(np.stack([sources, targets]), nodes), weight)
        np.testing.assert_allclose(found[:, -1], np.bincount(targets, x[sources, -1] * weight, nodes), atol=1e-4)
        assert bool(copies) == is_copied
