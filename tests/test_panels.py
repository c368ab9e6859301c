"""`propagate` on the CPU, a few columns at a time."""

import numpy as np
import pytest

import scatterops as so
from scatterops._kernels.cpu import locality, panels, riding
from scatterops._kernels.cpu.tuning import DEFAULT, SKYLAKE

from .graphs import GRAPHS, with_sources
from .libraries import BFLOAT16, E4M3
from .paths import bits_of, calls_to, numbers
from .specialisations import stop_replaying

EDGES, SOURCES, TARGETS = 9000, 500, 300


@pytest.fixture
def panelled(monkeypatch):
    return calls_to(monkeypatch, panels, "in_turn")


@pytest.fixture
def assert_same_bits(monkeypatch, panelled):
    """Of the arrays that a function gives with whole rows, and with panels for a graph of any size."""
    stop_replaying(monkeypatch)

    def check(function, panelled_calls):
        whole = bits_of(function())
        assert not panelled
        monkeypatch.setattr(panels, "BEYOND_CACHE", SOURCES * panels.PANEL_BYTES)
        monkeypatch.setattr(locality, "LARGE", 0)
        monkeypatch.setattr(locality, "CROWDED", 0)
        assert bits_of(function()) == whole
        assert len(panelled) == panelled_calls

    return check


def ends_of(graph, is_sorted=False):
    targets = GRAPHS[graph](EDGES, TARGETS)
    return with_sources(np.sort(targets) if is_sorted else targets, SOURCES)


@pytest.mark.parametrize(("graph", "is_sorted"), [("power_law", False), ("hub", True), ("mostly_empty", False)])
@pytest.mark.parametrize(("width", "dtype"), [(128, np.float32), (77, np.float64), (300, BFLOAT16), (513, E4M3)])
def test_panels_give_the_bits_of_whole_rows(assert_same_bits, graph, is_sorted, width, dtype):
    """With strided rows and weights, and a last panel that overlaps the one before."""
    x, weight = numbers(SOURCES, width + 3).astype(dtype)[::-1, 3:], numbers(2 * EDGES)[::2]
    x[7, ::50] = np.nan
    ends = ends_of(graph, is_sorted)
    kept = so.Graph(ends, (SOURCES, TARGETS))
    scale = {"scale": abs(numbers(SOURCES))} if dtype == E4M3 else {}

    def calls():
        return [
            so.propagate(x, kept, weight, **scale),
            *(so.propagate(x, kept, reduce=name) for name in ("mean", "max")),
        ]

    assert_same_bits(calls, panelled_calls=3)


@pytest.mark.parametrize("shape", [(130,), (2, 70)])
@pytest.mark.parametrize(("reduce", "panelled_calls"), [("sum", 2), ("mean", 2), ("max", 1)])
def test_panels_give_the_gradients_of_whole_rows(assert_same_bits, monkeypatch, reduce, panelled_calls, shape):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(riding, "is_worthwhile", lambda *_: False)  # One pass for both gradients takes no panels.
    graph = so.Graph(torch.from_numpy(np.random.default_rng(0).integers(0, SOURCES, (2, EDGES))), SOURCES)
    arrays = numbers(SOURCES, *shape), numbers(EDGES, *shape[:-1])
    x, weight = (torch.from_numpy(array).requires_grad_() for array in arrays)

    def step():
        result = so.propagate(x, graph, weight, reduce=reduce)
        return [part.detach().numpy() for part in (result, *torch.autograd.grad(result, (x, weight), x.detach()))]

    assert_same_bits(step, panelled_calls)


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize(
    ("shape", "dtype", "panelled_calls"), [((130,), "float32", 2), ((3, 47), "float32", 2), ((70,), "float64", 1)]
)
def test_winners_share_the_panels_of_their_gradient(assert_same_bits, is_sorted, shape, dtype, panelled_calls):
    """The second derivative reads them by target, and float64 is unlike them in size. Those keep whole rows."""
    torch = pytest.importorskip("torch")
    ends = np.random.default_rng(0).integers(0, SOURCES, (2, EDGES))
    if is_sorted:
        ends[0].sort()
    graph, x = so.Graph(torch.from_numpy(ends), SOURCES), torch.from_numpy(numbers(SOURCES, *shape).astype(dtype))
    upstream = x.flip(0).requires_grad_()
    x.requires_grad_()

    def step():
        (first,) = torch.autograd.grad(so.propagate(x, graph, reduce="max"), x, upstream, create_graph=True)
        (second,) = torch.autograd.grad(first, upstream, x.detach())
        return [first.detach().numpy(), second.numpy()]

    assert_same_bits(step, panelled_calls)


@pytest.mark.parametrize(("tuning", "reads", "panelled_calls"), [(DEFAULT, 10, 2), (SKYLAKE, 10, 1), (SKYLAKE, 16, 2)])
def test_skylake_copies_winners_only_for_many_reads(monkeypatch, tune, assert_same_bits, tuning, reads, panelled_calls):
    torch = pytest.importorskip("torch")
    tune(tuning)
    stop_replaying(monkeypatch)
    graph = so.Graph(torch.from_numpy(np.random.default_rng(0).integers(0, SOURCES, (2, reads * SOURCES))), SOURCES)
    x = torch.from_numpy(numbers(SOURCES, 130)).requires_grad_()

    def gradient():
        return [torch.autograd.grad(so.propagate(x, graph, reduce="max"), x, x.detach())[0].numpy()]

    assert_same_bits(gradient, panelled_calls)


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize(("shape", "dtype"), [((2, 64), np.float32), ((3, 141), BFLOAT16), ((2, 300), E4M3)])
def test_each_head_has_panels_of_its_own(assert_same_bits, is_sorted, shape, dtype):
    """With strided weights, and a last panel that must not reach into the next head."""
    x, weight = numbers(SOURCES, *shape).astype(dtype), numbers(EDGES, 5)[::-1, 1 : 1 + shape[0]]
    graph = so.Graph(ends_of("power_law", is_sorted), (SOURCES, TARGETS))
    scale = {"scale": abs(numbers(SOURCES))} if dtype == E4M3 else {}
    assert_same_bits(lambda: [so.propagate(x, graph, weight, name, **scale) for name in ("sum", "max")], 2)


@pytest.mark.parametrize("shape", [(8, 32), (256,)])
def test_weights_for_short_heads_or_each_feature_keep_whole_rows(assert_same_bits, shape):
    x, weight = numbers(SOURCES, *shape), numbers(EDGES, shape[0])
    graph = so.Graph(ends_of("hub"), (SOURCES, TARGETS))
    assert_same_bits(lambda: [so.propagate(x, graph, weight)], panelled_calls=0)


def test_each_large_call_looks_at_its_own_edges(panelled):
    """Small calls of the same kind have been planned before, and the graphs differ in their entries alone."""
    nodes, edges, rng = 33_000, 270_000, np.random.default_rng(0)
    x, targets = numbers(nodes, 256), np.sort(rng.integers(0, nodes, edges))
    for _ in range(3):
        so.propagate(x[:9], so.Graph(np.stack([targets[:20] % 9] * 2), 9))
    for reach, is_panelled in [(nodes, True), (100, False)] * 3:
        sources = (targets + rng.integers(0, reach, edges)) % nodes
        expected = np.zeros((nodes, 2))
        np.add.at(expected, targets, x[:, ::255][sources])
        panelled.clear()
        found = so.propagate(x, so.Graph(np.stack([sources, targets]), nodes))
        np.testing.assert_allclose(found[:, ::255], expected, atol=1e-5)
        assert bool(panelled) == is_panelled


@pytest.mark.parametrize(
    ("width", "reads", "is_panelled"), [(64, 20, True), (80, 20, True), (64, 10, False), (66, 20, False)]
)
def test_rows_that_crowd_the_cache_need_many_reads_and_full_panels(panelled, width, reads, is_panelled):
    nodes = 90_000
    x, ends = numbers(nodes, width), np.random.default_rng(0).integers(0, nodes, (2, reads * nodes))
    found = so.propagate(x, so.Graph(ends, nodes))
    for column in (0, 40, -1):
        np.testing.assert_allclose(found[:, column], np.bincount(ends[1], x[ends[0], column], nodes), atol=1e-4)
    assert bool(panelled) == is_panelled
