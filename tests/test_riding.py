"""Both gradients of a weighted `propagate` in one pass on the CPU."""

import numpy as np
import pytest

import scatterops as so
from scatterops._kernels.cpu import panels, reordering, riding, threads
from scatterops._kernels.cpu.device import HostDevice

from .graphs import GRAPHS, with_sources
from .paths import between_guard_pages, calls_to, numbers
from .specialisations import TUNINGS, stop_replaying

torch = pytest.importorskip("torch")

EDGES, SOURCES, TARGETS = 40_003, 3000, 500
F32, F64, F16, BF16 = torch.float32, torch.float64, torch.float16, torch.bfloat16


@pytest.fixture
def rides(monkeypatch):
    return calls_to(monkeypatch, HostDevice, "reduce_with_dots")


def ends_of(graph="power_law", edges=EDGES):
    """The sources have the graph's shape, since the backward pass groups by them."""
    return torch.from_numpy(with_sources(GRAPHS[graph](edges, SOURCES), TARGETS)).flip(0)


def inputs(row, weight_row=(), dtype=F32, weight_type=None, edges=EDGES):
    """`x`, the weights and the gradient of the result."""
    x, weight, upstream = map(
        torch.from_numpy, (numbers(SOURCES, *row), numbers(edges, *weight_row), numbers(TARGETS, *row))
    )
    return x.to(dtype), weight.to(weight_type or dtype), upstream.to(torch.promote_types(dtype, weight_type or dtype))


def gradients(graph, x, weight, upstream, needs=(True, True)):
    leaves = [tensor.detach().requires_grad_(need) for tensor, need in zip((x, weight), needs, strict=True)]
    result = so.propagate(leaves[0], graph, leaves[1], dim_size=len(upstream))
    return torch.autograd.grad(result, [leaf for leaf in leaves if leaf.requires_grad], upstream)


def assert_as_if_alone(*call):
    alone = *gradients(*call, needs=(True, False)), *gradients(*call, needs=(False, True))
    torch.testing.assert_close(gradients(*call), alone, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.parametrize(("row", "weight_row"), [((9,), ()), ((3, 50), (3, 1))])
def test_both_gradients_match_float64(rides, graph, row, weight_row):
    ends, (x, weight, upstream) = ends_of(graph), inputs(row, weight_row)
    to_x, to_weight = gradients(so.Graph(ends, (SOURCES, TARGETS)), x, weight, upstream)
    arriving, factors = upstream.double()[ends[1]], weight.double().view(EDGES, *row[:-1], 1)
    expected = torch.zeros_like(x, dtype=F64).index_add(0, ends[0], arriving * factors)
    torch.testing.assert_close(to_x.double(), expected, rtol=1e-5, atol=1e-3)
    expected = (x.double()[ends[0]] * arriving).sum(-1).view_as(weight)
    torch.testing.assert_close(to_weight.double(), expected, rtol=1e-5, atol=1e-5)
    assert len(rides) == 1


@pytest.mark.parametrize(
    ("row", "weight_row", "dtype", "weight_type"),
    [
        ((9,), (), F32, None),
        ((5,), (1,), F64, None),
        ((17,), (), BF16, None),
        ((64,), (), BF16, F32),
        ((24,), (), F32, F16),
        ((300,), (), BF16, None),
        ((2, 20), (), F16, None),
        ((8, 8), (8,), F32, None),
        ((11, 3), (11, 1), BF16, None),
        ((2, 3, 100), (2, 3), F32, F64),
    ],
)
def test_each_gradient_has_the_bits_that_it_gets_alone(rides, row, weight_row, dtype, weight_type):
    assert_as_if_alone(so.Graph(ends_of(), (SOURCES, TARGETS)), *inputs(row, weight_row, dtype, weight_type))
    assert len(rides) == 1


@pytest.mark.parametrize("ascending_end", [None, 0, 1])
@pytest.mark.parametrize("is_kept", [False, True])
def test_edges_in_any_order_and_strided_arrays(rides, is_kept, ascending_end):
    ends = ends_of("hub").int()
    ends = ends if ascending_end is None else ends[:, ends[ascending_end].argsort()]
    x, weight, upstream = inputs((48,), (2,))
    x[7], upstream[3, 1] = torch.inf, torch.nan
    for gradient in (upstream[:, :24], upstream[:, ::2], upstream[:1, :1].expand(TARGETS, 24)):
        assert_as_if_alone(so.Graph(ends, (SOURCES, TARGETS)) if is_kept else ends, x[:, 24:], weight[:, 1], gradient)
    assert len(rides) == 3


@pytest.mark.parametrize("tuning", TUNINGS)
@pytest.mark.parametrize(("row", "copies"), [((32,), 3), ((2, 16), 0)])
def test_many_edges_under_every_tuning_and_team(monkeypatch, tune, rides, tuning, row, copies):
    """One result for each edge is scattered in a pass of its own."""
    tune(TUNINGS[tuning])
    stop_replaying(monkeypatch)
    monkeypatch.setattr(riding, "MANY_EDGES", EDGES)
    copied, graph = calls_to(monkeypatch, reordering, "with_weights_in_order"), so.Graph(ends_of(), (SOURCES, TARGETS))
    for count in (1, 2, 3):
        monkeypatch.setattr(threads, "thread_count", lambda count=count: count)
        assert_as_if_alone(graph, *inputs(row, row[:-1]))
    assert (len(rides), len(copied)) == (3, copies)


@pytest.mark.parametrize("many_edges", [0, riding.MANY_EDGES])
def test_a_plan_serves_other_lengths(monkeypatch, rides, many_edges):
    monkeypatch.setattr(riding, "MANY_EDGES", many_edges)
    for edges in range(EDGES, EDGES + 8):
        assert_as_if_alone(so.Graph(ends_of(edges=edges), (SOURCES, TARGETS)), *inputs((32,), edges=edges))
    assert 0 < len(rides) <= 4


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("edges", [1, 300])
def test_nothing_is_read_beyond_the_arrays(rides, edges, at_end):
    ends = ends_of(edges=edges)
    ends[:, 0], ends[:, -1] = 0, torch.tensor([SOURCES - 1, TARGETS - 1])
    arrays = [torch.from_numpy(between_guard_pages(part.numpy(), at_end)) for part in inputs((19,), edges=edges)]
    assert_as_if_alone(so.Graph(ends, (SOURCES, TARGETS)), *arrays)
    assert len(rides) == 1


@pytest.mark.parametrize(
    ("row", "weight_row", "dtype"),
    [((), (), F32), ((8,), (), F32), ((16,), (), BF16), ((12,), (12,), F32), ((0,), (), F32), ((0, 9), (0,), F32)],
)
def test_narrow_rows_and_whole_rows_of_weights_take_two_passes(rides, row, weight_row, dtype):
    for graph in (ends_of(), so.Graph(ends_of(), (SOURCES, TARGETS))):
        assert_as_if_alone(graph, *inputs(row, weight_row, dtype))
    assert not rides


@pytest.mark.parametrize(("reads", "is_fused"), [(panels.MANY_READS - 1, True), (panels.MANY_READS, False)])
def test_a_dense_graph_keeps_its_panels(monkeypatch, rides, reads, is_fused):
    monkeypatch.setattr(panels, "are_worthwhile", lambda *_: True)
    edges = reads * TARGETS
    assert_as_if_alone(so.Graph(ends_of(edges=edges), (SOURCES, TARGETS)), *inputs((64,), edges=edges))
    assert bool(rides) == is_fused


@pytest.mark.parametrize("transposed", [0, 2])
def test_a_few_rows_of_a_transposed_array_take_two_passes(rides, transposed):
    arrays = list(inputs((16,), edges=3))
    arrays[transposed] = arrays[transposed].T.contiguous().T
    assert_as_if_alone(so.Graph(ends_of(edges=3), (SOURCES, TARGETS)), *arrays)
    assert not rides


@pytest.mark.parametrize("sizes", [(0, 0), (0, 4), (4, 0), (4, 4)])
def test_a_graph_without_edges(sizes):
    graph = so.Graph(torch.from_numpy(np.zeros((2, 0), np.int64)), sizes)
    to_x, to_weight = gradients(graph, torch.ones(sizes[0], 16), torch.ones(0), torch.ones(sizes[1], 16))
    assert (to_x.shape, to_weight.shape, to_x.any()) == ((sizes[0], 16), (0,), False)


def test_a_gradient_that_is_differentiated_again_takes_two_passes(rides):
    leaves = [part.requires_grad_() for part in inputs((5,), dtype=F64, edges=20)[:2]]
    graph = so.Graph(ends_of(edges=20), (SOURCES, TARGETS))
    to_x, _ = torch.autograd.grad(so.propagate(leaves[0], graph, leaves[1]).sum(), leaves, create_graph=True)
    assert not rides
    assert torch.autograd.grad(to_x.sum(), leaves[1])[0].tolist() == [5] * 20
