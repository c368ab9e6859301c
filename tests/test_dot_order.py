"""`edge_dot` on the CPU, with the edges taken by target, and by blocks of the scattered end."""

import numpy as np
import pytest

import scatterops as so
from scatterops._kernels.cpu import dots, locality, threads

from .graphs import GRAPHS, with_sources
from .libraries import BFLOAT16
from .paths import bits_of, numbers
from .specialisations import stop_replaying

EDGES, SOURCES, TARGETS = 40_003, 500, 300


@pytest.fixture
def choices(monkeypatch):
    """Whether each call that could choose has gone by target."""
    made, choose = [], dots.favours_target_order
    monkeypatch.setattr(dots, "favours_target_order", lambda *call: made.append(choose(*call)) or made[-1])
    return made


@pytest.fixture
def blocked(monkeypatch):
    """The end, 0 or 1, of each call that has gone by blocks."""
    ends, choose = [], dots.end_to_block

    def spy(*call):
        chosen = choose(*call)
        ends.extend(chosen[:1] if chosen else ())
        return chosen

    monkeypatch.setattr(dots, "end_to_block", spy)
    return ends


@pytest.fixture
def assert_same_bits(monkeypatch, choices, blocked):
    """Of the arrays that a function gives in the caller's order, and in the others for a graph of any size."""
    stop_replaying(monkeypatch)
    monkeypatch.setattr(dots, "NEAR_CACHE", 1 << 15)
    monkeypatch.setattr(dots, "BLOCK_SIZES", [(1 << 14, 1)])

    def check(function, by_target=True, end=0):
        in_order = bits_of(function())
        assert not any(choices)
        monkeypatch.setattr(locality, "LARGE", 0)
        with monkeypatch.context() as patch:
            patch.setattr(locality, "are_mostly_new", lambda *_: by_target)
            assert bits_of(function()) == in_order
        assert (sum(choices), blocked) == (by_target, [])
        monkeypatch.setattr(locality, "CROWDED", 0)
        monkeypatch.setattr(dots, "favours_target_order", lambda *_: by_target)
        for count in (1, 2, 3):
            monkeypatch.setattr(threads, "thread_count", lambda count=count: count)
            assert bits_of(function()) == in_order
        assert blocked == [end] * 3

    return check


def ends_of(graph):
    return with_sources(GRAPHS[graph](EDGES, TARGETS), SOURCES)


@pytest.mark.parametrize("graph", ["power_law", "hub", "mostly_empty"])
@pytest.mark.parametrize(("shape", "dtype"), [((64,), np.float32), ((3, 13), np.float64), ((270,), BFLOAT16)])
def test_either_order_gives_the_same_bits(assert_same_bits, graph, shape, dtype):
    x, y = numbers(SOURCES, *shape).astype(dtype)[::-1], numbers(2 * TARGETS, *shape).astype(dtype)[::2]
    kept = so.Graph(ends_of(graph), (SOURCES, TARGETS))
    assert_same_bits(lambda: [so.edge_dot(x, y, kept)])


@pytest.mark.parametrize("ordered_end", [0, 1])
@pytest.mark.parametrize(("shape", "index_type"), [((64,), np.int64), ((4, 16), np.int32)])
def test_edges_in_order_by_one_end_go_by_blocks_of_the_other(assert_same_bits, ordered_end, shape, index_type):
    """They need no `Graph`. The index is strided."""
    pairs = np.random.default_rng(0).integers(0, (SOURCES, TARGETS), (EDGES, 2), index_type)
    pairs[:, ordered_end].sort()
    x, y = numbers(SOURCES, *shape), numbers(TARGETS, *shape)
    assert_same_bits(lambda: [so.edge_dot(x, y, pairs.T)], by_target=False, end=1 - ordered_end)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize(("reduce", "shape"), [("mean", (4, 17)), ("max", (4, 17)), ("sum", (68,)), ("max", (68,))])
def test_either_order_gives_the_same_gradient_of_weights(assert_same_bits, reduce, shape, is_compiled):
    torch = pytest.importorskip("torch")
    graph = so.Graph(torch.from_numpy(ends_of("power_law")), (SOURCES, TARGETS))
    x = torch.from_numpy(numbers(SOURCES, *shape))
    weight = torch.from_numpy(numbers(EDGES, *shape[:-1])).requires_grad_()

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


def test_only_a_scattered_end_goes_by_blocks(blocked):
    """At a size that needs no patching."""
    nodes, edges, rng = 25_000, 320_000, np.random.default_rng(0)
    x, (sources, targets) = numbers(nodes, 256), rng.integers(0, nodes, (2, edges))
    ascending = np.sort(targets)
    near = (ascending + sources % 50) % nodes
    for _ in range(3):
        so.edge_dot(x[:9], x[:9], np.stack([sources[:40], targets[:40]]) % 9)
    for ends, expected_ends in [
        ((sources, ascending), [0]),
        ((ascending, sources), [1]),
        ((near, ascending), []),
        ((sources, targets), []),
    ]:
        blocked.clear()
        found = so.edge_dot(x, x, np.stack(ends))
        expected = np.einsum("ij,ij->i", *(x[end[::37]].astype(np.float64) for end in ends))
        np.testing.assert_allclose(found[::37], expected, atol=1e-4)
        assert blocked == expected_ends
