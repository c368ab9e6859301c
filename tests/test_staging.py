"""A single column that the CPU reads through an index: by source, or in the order of a `Groups`."""

import sys
import tracemalloc

import numpy as np
import pytest

import scatterops as so
from scatterops._kernels.cpu import staging

from . import reference
from .graphs import GRAPHS, with_sources
from .libraries import BFLOAT16, E4M3
from .paths import between_guard_pages, calls_to, numbers
from .processes import run_python
from .samples import expected_of
from .specialisations import stop_replaying

NODES = 700

pytestmark = pytest.mark.usefixtures("without_tables")


def test_only_a_scattered_column_is_staged(monkeypatch):
    stop_replaying(monkeypatch)
    ends = with_sources(GRAPHS["power_law"](9000, NODES), NODES)
    graph, groups = so.Graph(ends, NODES), so.Groups(ends[1], NODES)
    staged = calls_to(monkeypatch, staging, "chunk_length")
    so.propagate(numbers(NODES, 2), graph)
    so.segment_coo(numbers(9000), np.sort(ends[1]))
    assert not staged
    so.propagate(numbers(NODES), graph)
    assert len(staged) == 1
    so.scatter_sum(numbers(9000), groups, 0)
    assert len(staged) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="needs a system that takes so small a stack")
def test_a_column_fits_the_smallest_stack_of_a_thread():
    run_python("""
import concurrent.futures, os, threading
import numpy as np
import scatterops as so
graph = so.Graph(np.stack([np.arange(10_000) % 100] * 2), 100)
for x in (np.ones(100, np.float32), np.ones(100)):
    for _ in range(2):
        so.propagate(x, graph)  # Numba's compiler needs more, and so does Python's, for a plan.
    threading.stack_size(max(52 << 10, os.sysconf("SC_THREAD_STACK_MIN")))  # Python refuses less.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert (pool.submit(so.propagate, x, graph).result() == 100).all()
    threading.stack_size(0)
""")


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("edges", [4, 17, 2000, 3 * staging.CHUNK_BYTES // 4 + 5])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, BFLOAT16])
def test_a_column_is_passed_along_the_edges(dtype, edges, is_sorted):
    """In short groups and long ones, which end inside a chunk or span several."""
    x, weight = numbers(NODES).astype(dtype), numbers(2 * edges).astype(dtype)[::2]
    for graph in GRAPHS.values():
        ends = with_sources(np.sort(graph(edges, NODES)) if is_sorted else graph(edges, NODES), NODES)
        messages = x[ends[0]].astype(float) * weight.astype(float)
        for reduce in ("sum", "mean", "max"):
            found = so.propagate(x, so.Graph(ends, NODES), weight, reduce)
            reference.assert_matches(found, expected_of(reduce, messages, ends[1], NODES)[0], x.dtype, magnitude=100)
            assert so.propagate(x, ends, weight, reduce).tobytes() == found.tobytes()


def test_a_column_of_fp8_is_scaled():
    codes, scale = numbers(NODES, 1).astype(E4M3), abs(numbers(NODES))
    ends = with_sources(GRAPHS["hub"](9000, NODES), NODES)
    expected = np.bincount(ends[1], (codes[:, 0].astype(float) * scale)[ends[0]], NODES)
    found = so.propagate(codes, ends, scale=scale)
    reference.assert_matches(found, expected[:, None], found.dtype, magnitude=100)


@pytest.mark.parametrize("longest", [4, 40])
@pytest.mark.parametrize("name", ["sum", "mul", "min", "var", "logsumexp"])
def test_a_neighbours_nan_stays_out_of_a_group(name, longest):
    """In each of several batches, beside empty groups."""
    rng = np.random.default_rng(0)
    index = rng.permutation(np.repeat(np.arange(NODES), rng.integers(0, longest + 1, NODES)))
    src = rng.choice([-1, 0.5, 1, 2, np.nan], (3, len(index)), p=[0.3, 0.2, 0.3, 0.19, 0.01]).astype(np.float32)
    found = getattr(so, f"scatter_{name}")(src, so.Groups(index, NODES), 1)
    expected = reference.reduce(name, src, index, 1, NODES)[0]
    reference.assert_matches(found[0] if name == "min" else found, expected, src.dtype, magnitude=10)


@pytest.mark.parametrize("is_sorted", [False, True])
def test_the_gradient_of_a_tied_maximum_goes_to_the_first_edge(is_sorted):
    torch = pytest.importorskip("torch")
    targets = GRAPHS["power_law"](10_000, NODES)
    ends = with_sources(np.sort(targets) if is_sorted else targets, NODES)
    x = torch.arange(NODES).remainder(3).float().requires_grad_()
    so.propagate(x, so.Graph(torch.from_numpy(ends), NODES), reduce="max").sum().backward()
    _, winners = expected_of("max", x.detach().numpy()[ends[0]], ends[1], NODES)
    np.testing.assert_array_equal(x.grad, np.bincount(ends[0][winners[winners < 10_000]], minlength=NODES))


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("edges", [5, 21, 5003])
def test_a_column_and_its_weights_at_a_page_boundary(edges, at_end):
    x, weight = (between_guard_pages(np.ones(length, np.float32), at_end) for length in (3, edges))
    for targets in (np.arange(edges) % 3, np.arange(edges) * 3 // edges):
        np.testing.assert_array_equal(so.propagate(x, with_sources(targets, 3), weight), np.bincount(targets))


def test_a_hub_beyond_float32s_count_needs_no_array_of_messages():
    edges = 20_000_000
    graph = so.Graph(np.broadcast_to(np.zeros(1, np.int32), (2, edges)), 1)
    x = np.ones(1, np.float32)
    so.propagate(x, graph)
    tracemalloc.start()
    found = so.propagate(x, graph)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.tolist() == [edges]
    assert peak < edges // 10
