"""Calls on a `Graph` are replayed whole too, whichever of its sorts it has, and so are those on a plain index."""

import itertools

import numpy as np
import pytest

import scatterops as so
from scatterops import _passing
from scatterops._kernels import replay
from scatterops._kernels.cpu.locality import LARGE
from scatterops._kernels.device import Device

from .paths import calls_to, numbers
from .specialisations import stop_replaying
from .test_whole_replay import outcome, plan

EDGES = np.array([[0, 1, 2, 2, 3, 0], [2, 0, 1, 0, 2, 2]])


@pytest.fixture
def checked(monkeypatch):
    return calls_to(monkeypatch, _passing, "_accept_real")


def sorted_graph(edges=EDGES, nodes=(4, 3)):
    graph = so.Graph(edges, nodes)
    assert len(graph.targets.counts) == nodes[1]
    return graph


CHANGES = {
    "a shorter x": lambda: {"x": numbers(3, 2)},
    "a longer x": lambda: {"x": numbers(5, 2)},
    "a strided x": lambda: {"x": numbers(4, 4)[:, ::2]},
    "a complex x": lambda: {"x": numbers(4, 2).astype(complex)},
    "no x": lambda: {"x": None},
    "a shorter weight": lambda: {"weight": numbers(5)},
    "a weight of one entry": lambda: {"weight": numbers(1)},
    "a list of weights": lambda: {"weight": [1.0] * 6},
    "another size": lambda: {"dim_size": 4},
    "a float size": lambda: {"dim_size": 3.0},
    "a scale": lambda: {"scale": 2.0},
    "more targets": lambda: {"graph": sorted_graph(nodes=(4, 9))},
    "more sources": lambda: {"graph": sorted_graph(nodes=(9, 3))},
    "fewer edges": lambda: {"graph": sorted_graph(EDGES[:, :5])},
    "no edges": lambda: {"graph": sorted_graph(EDGES[:, :0]), "weight": numbers(0)},
    "ascending targets": lambda: {"graph": sorted_graph(np.sort(EDGES))},
    "an unsorted graph": lambda: {"graph": so.Graph(EDGES, (4, 3))},
    "a transposed graph": lambda: {"graph": sorted_graph(EDGES[::-1], (3, 4)).transpose()},
    "a plain index": lambda: {"graph": EDGES},
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_plan_gives_way_to_other_arguments(checked, monkeypatch, change):
    def call(usual, changes):
        return so.propagate(**{"x": numbers(4, 2), "graph": graph} | usual | changes)

    graph, usuals = sorted_graph(), [{}, {"weight": numbers(6)}, {"dim_size": 3, "reduce": "max"}]
    for usual in usuals:
        plan(checked, lambda usual=usual: call(usual, {}))
    calls = [lambda usual=usual: call(usual, CHANGES[change]()) for usual in usuals] * 3
    found = list(map(outcome, calls))
    stop_replaying(monkeypatch)
    assert found == list(map(outcome, calls))


EDGE_CHANGES = {
    "fewer edges": EDGES[:, :5].copy(),
    "no edges": np.zeros((2, 0), int),
    "three rows": np.vstack([EDGES, EDGES[:1]]),
    "one row": EDGES[:1],
    "one axis": EDGES[0],
    "three axes": EDGES[..., None],
    "floats": EDGES.astype(float),
    "int32": EDGES.astype(np.int32),
    "pairs": np.asfortranarray(EDGES),
    "reversed rows": EDGES[::-1],
    "a negative node": EDGES - 1,
    "a node too many": EDGES + 1,
    "None": None,
    "a list": EDGES.tolist(),
    "a Groups": so.Groups(EDGES[0]),
}


@pytest.mark.parametrize("change", EDGE_CHANGES)
def test_a_plan_for_a_plain_index_gives_way_to_another(checked, monkeypatch, change):
    x = numbers(4, 2)
    usuals = [
        lambda edges: so.propagate(x, edges),
        lambda edges: so.propagate(x, edges, numbers(6), "max", dim_size=3),
        lambda edges: so.edge_dot(x, x[:3], edges),
    ]
    for usual in usuals:
        plan(checked, lambda usual=usual: usual(EDGES))
    calls = [lambda usual=usual: usual(EDGE_CHANGES[change]) for usual in usuals] * 3
    found = list(map(outcome, calls))
    stop_replaying(monkeypatch)
    assert found == list(map(outcome, calls))


def test_both_lengths_of_a_dot_are_checked(checked):
    graph, sources, targets = sorted_graph(), numbers(4, 2), numbers(3, 2)
    dots = plan(checked, lambda: so.edge_dot(sources, targets, graph))
    np.testing.assert_allclose(dots, (sources[EDGES[0]] * targets[EDGES[1]]).sum(1), rtol=1e-6)
    for rows, name in [(targets, "x_source"), (sources, "x_target")]:
        with pytest.raises(ValueError, match=f"the length of {name}"):
            so.edge_dot(rows, rows, graph)


def test_a_new_graph_still_keeps_its_sort():
    for _ in range(4):
        so.propagate(numbers(4, 2), graph := so.Graph(EDGES, (4, 3)))
        assert graph._target.sort.indptr is not None and graph._source.sort.indptr is None


def test_a_sort_that_another_thread_makes_during_the_call(monkeypatch):
    unsorted, plans_for = [], replay.plans_for

    def interrupted(*kind):
        if unsorted:
            assert len(unsorted.pop().targets.counts) == 3
        return plans_for(*kind)

    monkeypatch.setattr(replay, "plans_for", interrupted)
    for _ in range(4):
        unsorted.append(graph := so.Graph(EDGES, (4, 3)))
        assert so.propagate(np.arange(4.0), graph).tolist() == [3, 2, 3]


def test_gradients_that_are_enabled_in_inference_mode():
    torch = pytest.importorskip("torch")
    x, edges = torch.arange(4.0, requires_grad=True), torch.from_numpy(EDGES)
    for _ in range(4):
        with torch.inference_mode(), torch.enable_grad():
            assert so.propagate(x, edges).tolist() == [3, 2, 3, 0]


@pytest.mark.parametrize("needs", list(itertools.product([False, True], repeat=2))[1:])
def test_gradients_hold_at_every_length(checked, monkeypatch, needs):
    torch = pytest.importorskip("torch")

    def results_at(graph):
        (sources, targets), found = graph.num_nodes, []
        x, weight, y = map(torch.from_numpy, (numbers(sources, 24), numbers(graph.num_edges), numbers(targets, 24)))
        x.requires_grad_(needs[0]), weight.requires_grad_(needs[1]), y.requires_grad_(needs[1])
        for result, other in [
            (so.propagate(x, graph, weight), weight),
            (so.propagate(x, graph, weight, "max"), weight),
            (so.edge_dot(x, y, graph), y),
        ]:
            leaves = list(itertools.compress((x, other), needs))
            found += result, *torch.autograd.grad(result, leaves, result.detach())
        return [tensor.detach().numpy().tobytes() for tensor in found]

    rng = np.random.default_rng(0)
    graphs = [
        so.Graph(torch.from_numpy(rng.integers(0, nodes, (2, edges))), (nodes, nodes + 1))
        for edges, nodes in [(5, 3), (9, 4), (300, 9), (40_000, 500), (45_000, 600)]
    ] * 3
    replayed = list(map(results_at, graphs))
    checked.clear()
    results_at(graphs[0]), results_at(graphs[-1])
    assert not checked and (graphs[0]._source.sort.indptr is not None) == needs[0]
    stop_replaying(monkeypatch)
    assert replayed == list(map(results_at, graphs))


def test_a_graph_that_is_sampled_is_not_planned(checked, monkeypatch):
    nodes = LARGE // 64
    graph = so.Graph(np.random.default_rng(0).integers(0, nodes, (2, 10 * nodes)), nodes)
    x = np.ones((nodes, 64), np.float32)
    for _ in range(4):
        checked.clear()
        assert (so.edge_dot(x, x, graph) == 64).all() and checked
    attempts = calls_to(monkeypatch, replay.Planner, "__init__")
    assert (so.edge_dot(x, x, graph) == 64).all() and not attempts

    small = so.Graph(EDGES, 4)
    for _ in range(3):
        checked.clear()
        assert (so.edge_dot(x[:4], x[:4], small) == 64).all()
    assert not checked


@pytest.mark.parametrize("is_kept", [True, False])
@pytest.mark.parametrize("sizes", [(LARGE // 64, LARGE // 32), (LARGE // 32, LARGE // 64)])
def test_large_graphs_give_the_same_bits_whether_planned_or_sampled(monkeypatch, is_kept, sizes):
    x, calls = numbers(LARGE // 32, 64), []
    for nodes, degree in itertools.product(sizes, (3, 8)):
        edge_index = np.random.default_rng(0).integers(0, nodes, (2, degree * nodes))
        calls += [(x[:nodes], so.Graph(edge_index, nodes) if is_kept else edge_index)] * 3

    def results():
        return [
            hash((so.propagate(rows, graph).tobytes(), so.edge_dot(rows, rows, graph).tobytes()))
            for rows, graph in calls
        ]

    replayed = results()
    stop_replaying(monkeypatch)
    assert replayed == results()


def test_a_large_graph_that_is_not_sampled_is_planned(checked):
    nodes = LARGE // 64
    edge_index, x = np.random.default_rng(0).integers(0, nodes, (2, 10 * nodes)), np.ones((nodes, 64), np.float32)
    graph = so.Graph(edge_index, nodes)
    for _ in range(3):
        checked.clear()
        assert (so.propagate(x, graph) == np.bincount(edge_index[1], minlength=nodes)[:, None]).all()
    assert not checked


@pytest.mark.parametrize("layout", [np.ascontiguousarray, np.asfortranarray])
def test_batches_with_ever_new_edge_counts_share_their_plans(checked, monkeypatch, layout):
    def check(edges):
        edge_index, x = layout(np.random.default_rng(edges).integers(0, 50, (2, edges))), np.arange(50.0)
        expected = np.bincount(edge_index[1], x[edge_index[0]], 50).tolist()
        checked.clear()
        assert so.propagate(x, edge_index).tolist() == expected
        assert so.propagate(x, so.Graph(edge_index, 50)).tolist() == expected

    for edges in range(300, 303):
        check(edges)
    unplanned = calls_to(monkeypatch, Device, "perform")
    for edges in range(303, 320):
        check(edges)
        assert not unplanned and not checked
    with pytest.raises(IndexError, match="has target 50 at position 330"):
        so.Graph(layout(np.pad([[0], [50]], [(0, 0), (330, 5)])), 50)
