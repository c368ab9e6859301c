"""`propagate` on a plain index, which the CPU does not sort if its rows suit tables or its targets ascend."""

import sys

import numpy as np
import pytest

import scatterops as so
from scatterops._kernels.cpu import ascent, banking
from scatterops._kernels.cpu.device import HostDevice

from . import reference
from .graphs import GRAPHS, with_sources
from .libraries import BFLOAT16, E4M3
from .paths import between_guard_pages, bits_of, calls_to, numbers
from .samples import expected_of
from .specialisations import stop_replaying

EDGES, NODES = 70_003, 600  # Two tables.


@pytest.fixture
def sorts(monkeypatch):
    stop_replaying(monkeypatch)
    return calls_to(monkeypatch, HostDevice, "sort")


def ends_of(graph="power_law", edges=EDGES, targets=NODES):
    return with_sources(GRAPHS[graph](edges, targets), NODES)


def assert_propagates(x, ends, weight, reduce, size=NODES):
    messages = x[ends[0]].astype(float) * weight.astype(float).reshape(weight.shape + (1,) * (x.ndim - weight.ndim))
    found = so.propagate(x, ends, weight, reduce, dim_size=size)
    reference.assert_matches(found, expected_of(reduce, messages, ends[1], size)[0], x.dtype, magnitude=100)
    return found


@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.parametrize(
    ("row", "dtype", "edges", "targets"),
    [
        ((), np.float32, EDGES, NODES),
        ((3,), BFLOAT16, EDGES, NODES),
        ((2, 4), np.float64, EDGES, NODES),
        ((40,), np.float32, 9, 100),
        ((24,), np.float32, EDGES, 100),
        ((72,), BFLOAT16, EDGES, 100),
    ],
    ids=["column", "narrow", "two axes", "small", "few groups", "few groups, banked"],
)
def test_tables_need_no_sort(sorts, graph, row, dtype, edges, targets):
    x, ends = numbers(NODES, *row).astype(dtype), ends_of(graph, edges, targets)
    for reduce in ("sum", "mean", "max"):
        assert_propagates(x, ends, numbers(edges).astype(dtype), reduce, targets)
    assert_propagates(x, ends, numbers(edges, *row).astype(dtype), "min", targets)
    assert not sorts


@pytest.mark.parametrize(("row", "weights"), [((40,), ()), ((2, 3), (2,))], ids=["wide", "heads"])
def test_other_rows_are_sorted_unless_their_targets_ascend(sorts, row, weights):
    x, weight, ends = numbers(NODES, *row), numbers(EDGES, *weights), ends_of()
    order = np.argsort(ends[1], kind="stable")
    found = assert_propagates(x, ends, weight, "sum")
    assert len(sorts) == 1
    assert so.propagate(x, ends[:, order], weight[order]).tobytes() == found.tobytes()
    assert len(sorts) == 1


@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
@pytest.mark.parametrize(
    ("width", "ascending_end", "sorted_ends"), [(1, None, 0), (5, None, 0), (5, 1, 0), (40, 0, 1), (40, 1, 1)]
)
def test_gradients_are_those_of_a_graph(sorts, width, ascending_end, sorted_ends, reduce):
    """Whole numbers make ties, whose first edge takes the gradient."""
    torch = pytest.importorskip("torch")
    ends = ends_of()
    ends = torch.tensor(ends if ascending_end is None else ends[:, np.argsort(ends[ascending_end])])
    x, weight = (
        torch.tensor(part).double().round().requires_grad_() for part in (numbers(NODES, width), numbers(EDGES))
    )

    def step(graph):
        result = so.propagate(x, graph, weight, reduce)
        return result, *torch.autograd.grad(result, (x, weight), x.detach() + 0.5)

    found = step(ends)
    assert len(sorts) == sorted_ends
    torch.testing.assert_close(found, step(so.Graph(ends, NODES)))


@pytest.mark.parametrize("targets", [3, banking.WORTH_ALWAYS], ids=["float64", "banked"])
def test_a_long_float32_sum_does_not_stall(sorts, targets):
    ends = np.zeros((2, 20_000_001), np.int8)
    ends[1, 0] = 1  # So they do not ascend.
    assert so.propagate(np.ones(1, np.float32), ends, dim_size=targets)[:3].tolist() == [20_000_000, 1, 0]
    assert not sorts


def test_a_column_of_fp8_is_scaled(sorts):
    codes, scale, ends = numbers(NODES).astype(E4M3), abs(numbers(NODES)), ends_of()
    expected = np.bincount(ends[1], (codes.astype(float) * scale)[ends[0]], NODES)
    found = so.propagate(codes, ends, scale=scale)
    reference.assert_matches(found, expected, found.dtype, magnitude=100)
    assert not sorts


@pytest.mark.parametrize("ascends", [False, True])
@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize(("nodes", "edges"), [(NODES, EDGES), (1_000_000, 9000)], ids=["copied", "gathered"])
def test_arrays_as_users_hold_them_give_the_same_bits(nodes, edges, width, ascends):
    x, weight, ends = numbers(nodes, width), numbers(edges), with_sources(GRAPHS["hub"](edges, NODES), nodes)
    ends = np.sort(ends) if ascends else ends
    held = [
        (x, ends, weight),
        (np.asfortranarray(x), ends, weight),
        (x, np.asfortranarray(ends, np.int32), weight),
        (np.repeat(x, 2, axis=0)[::2], ends.astype(">i8"), weight[::-1].copy()[::-1]),
    ]
    assert len(set(bits_of(so.propagate(*call, dim_size=NODES) for call in held for _ in range(3)))) == 1


@pytest.mark.parametrize("library", ["numpy", "torch"], indirect=True)
@pytest.mark.parametrize("width", [2, 40])
def test_a_replayed_call_looks_again_at_the_same_array(library, width):
    edges = 3 * ascent.BLOCK + 11
    x, host_ends = numbers(NODES, width), with_sources(np.sort(GRAPHS["hub"](edges, NODES)), NODES)
    ends, first_bits = library.make(host_ends), {}
    for last in [NODES - 1] * 3 + [0] * 3 + [NODES - 1, 0]:
        ends[1, -2] = host_ends[1, -2] = last
        ends[1, -1] = host_ends[1, -1] = NODES - 1
        found = library.read(so.propagate(library.make(x), ends))
        reference.assert_matches(found, expected_of("sum", x[host_ends[0]], host_ends[1], NODES)[0], x.dtype, 100)
        assert first_bits.setdefault(last, found.tobytes()) == found.tobytes()


@pytest.mark.parametrize("ascends", [False, True])
@pytest.mark.parametrize("end", [0, 1])
@pytest.mark.parametrize(("position", "entry"), [(0, -1), (EDGES - 1, NODES), (EDGES - 1, 2**50)])
def test_a_bad_end_is_refused(ascends, end, position, entry):
    x, ends = numbers(NODES), np.sort(ends_of()) if ascends else ends_of()
    for _ in range(3):  # The next is replayed.
        so.propagate(x, ends)
    ends[end, position] = entry
    with pytest.raises(IndexError, match=f"has {('source', 'target')[end]} {entry} at position {position}, outside"):
        so.propagate(x, ends)


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("edges", [1, 5, 5003])
def test_rows_and_weights_at_a_page_boundary(edges, width, at_end):
    """The rows are enough to be prefetched."""
    nodes = 1 << 19
    x, weight = (between_guard_pages(np.ones(shape, np.float32), at_end) for shape in ((nodes, width), edges))
    ends = between_guard_pages(np.stack([np.arange(edges) % 2 * (nodes - 1), np.arange(edges) % 3]), at_end)
    np.testing.assert_array_equal(so.propagate(x, ends, weight, dim_size=3)[:, -1], np.bincount(ends[1], minlength=3))
