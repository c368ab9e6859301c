"""Arrays whose features lie apart in memory."""

import itertools
import sys

import numpy as np
import pytest

import scatterops as so
from scatterops._kernels.cpu import transposing
from scatterops._kernels.device import Device

from .graphs import offsets_of, power_law
from .libraries import BFLOAT16, E4M3
from .paths import between_guard_pages, bits_of, calls_to, numbers
from .specialisations import stop_replaying


@pytest.fixture
def turned(monkeypatch):
    stop_replaying(monkeypatch)
    return calls_to(monkeypatch, transposing, "copy")


@pytest.fixture
def copies(monkeypatch):
    stop_replaying(monkeypatch)
    return calls_to(monkeypatch, Device, "contiguous")


def random_bits(shape, dtype):
    return (
        np.random.default_rng(shape).integers(0, 256, (*shape, np.dtype(dtype).itemsize), np.uint8).view(dtype)[..., 0]
    )


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("dtype", [np.uint8, BFLOAT16, np.float32, np.int64])
@pytest.mark.parametrize("shape", [(2, 301), (301, 3), (7, 5), (16, 16), (257, 259), (1031, 600)])
def test_a_matrix_is_turned_both_ways(turned, shape, dtype, at_end):
    """With ragged squares and blocks, and on several threads."""
    src, out = (between_guard_pages(make(shape, dtype), at_end).T for make in (random_bits, np.zeros))
    so.gather(src, np.arange(len(src))[::-1], 0, out)
    assert out.tobytes() == src[::-1].tobytes()
    assert len(turned) == 2


@pytest.mark.parametrize("axes", list(itertools.permutations(range(4))))
def test_any_order_of_axes(turned, axes):
    src = random_bits((3, 9, 70, 5), np.float32)[::-1, 1:].transpose(axes)
    assert so.gather(src, np.arange(len(src)), 0).tobytes() == src.tobytes()
    assert len(turned) == (axes[-1] != 3)


def test_a_replayed_call_follows_its_own_length():
    base = random_bits((6, 200), np.float32)
    for length in (100, 101, 102, 3, 200, 2, 4, 1, 65):
        assert so.gather(base.T[:length], np.arange(length), 0).tobytes() == base.T[:length].tobytes()


@pytest.mark.parametrize("layout", [np.s_[:, :], np.s_[::-1, ::2]])
def test_a_few_rows_of_a_transposed_matrix_need_no_copy_of_it(device, copies, layout):
    base, index = numbers(12, 400), np.array([399, 0, 7, 7, 250])
    held = device.view(base, view := base.T[layout])
    for keys in (device.make(index), so.Groups(device.make(index), 400)):
        np.testing.assert_array_equal(device.read(so.gather(held, keys, 0)), view[index])
    assert not copies


@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16, E4M3])
@pytest.mark.parametrize(("edges", "is_sorted"), [(0, False), (1, False), (50, False), (50, True)])
def test_a_few_edges_need_no_copy_of_transposed_features(device, copies, dtype, edges, is_sorted):
    if not device.holds(dtype):
        pytest.skip("the library has no such type")
    base, ends = numbers(20, 400).astype(dtype), np.random.default_rng(0).integers(0, 400, (2, edges)) // [[1], [40]]
    graph = so.Graph(device.make(ends[:, np.argsort(ends[1])] if is_sorted else ends), 400)
    weights = [None, device.make(numbers(edges)), device.make(numbers(edges, 20))]

    def results(x):
        found = [so.propagate(x, graph, weight, reduce) for weight in weights for reduce in ("sum", "mean", "max")]
        found += [] if dtype == E4M3 else [so.edge_dot(x, x, graph)]
        return bits_of(map(device.read, found))

    assert results(device.view(base, base.T)) == results(device.make(base.T.copy()))
    assert not copies


@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_gradients_over_a_few_edges_of_transposed_features(copies, reduce):
    torch = pytest.importorskip("torch")
    graph = so.Graph(torch.from_numpy(np.random.default_rng(0).integers(0, 20, (2, 50)) * 20), 400)
    weight = torch.from_numpy(numbers(50)).requires_grad_()

    def gradients(x, upstream):
        result = so.propagate(x.requires_grad_(), graph, weight, reduce)
        return bits_of(gradient.numpy() for gradient in torch.autograd.grad(result, (x, weight), upstream))

    x, upstream = torch.from_numpy(numbers(2, 20, 400)).transpose(1, 2)
    assert gradients(x.contiguous(), upstream.contiguous()) == gradients(x, upstream)
    assert not copies


@pytest.mark.parametrize(("edges", "copied"), [(20_000, 7), (2000, 0)])
def test_interleaved_batches_are_separated_once_they_leave_the_cache(turned, edges, copied):
    index = power_law(edges, 300)
    indptr = offsets_of(index, 300)[None]

    def results(src):
        found = [so.scatter(src, index, reduce=reduce) for reduce in ("sum", "max")]
        found += [so.scatter_std(src, index), so.scatter_softmax(src, index), so.scatter_median(src, index)]
        return bits_of([*found, so.segment_csr(src, indptr), so.gather(src, np.arange(edges)[::-1], 1)])

    src = numbers(edges, 32).T
    assert results(src) == results(src.copy())
    assert len(turned) == copied


def test_a_few_columns_of_interleaved_batches_are_read_in_place(copies):
    src, index = numbers(20_000, 32).T, np.array([19_999, 0, 7])
    np.testing.assert_array_equal(so.gather(src, index, 1), src[:, index])
    assert not copies


def test_sliding_windows_are_read_in_place(copies):
    frames = np.lib.stride_tricks.sliding_window_view(np.round(numbers(200_000)), 64)[::8].T
    np.testing.assert_array_equal(so.scatter_sum(frames, np.zeros(frames.shape[1], int))[:, 0], frames.sum(1))
    assert not copies
