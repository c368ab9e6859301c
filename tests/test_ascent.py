"""A plain index that happens to ascend, which the CPU notices and does not sort."""

import sys

import numpy as np
import pytest

import scatterops as so
from scatterops._kernels.cpu import ascent
from scatterops._kernels.cpu.device import HostDevice

from . import reference
from .graphs import GRAPHS
from .libraries import BFLOAT16
from .paths import between_guard_pages, bits_of, calls_to
from .samples import expected_of, features
from .specialisations import stop_replaying

EDGES, GROUPS = 3 * ascent.BLOCK + 11, 600


def ascending(graph="power_law", edges=EDGES, groups=GROUPS):
    return np.sort(GRAPHS[graph](edges, groups))


@pytest.fixture
def noticed(monkeypatch):
    stop_replaying(monkeypatch)
    return calls_to(monkeypatch, HostDevice, "find_offsets")


@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.parametrize(("width", "dtype"), [(1, np.float32), (3, BFLOAT16), (8, np.float64), (40, np.float32)])
def test_every_reduction(graph, width, dtype, noticed):
    index, src, names = ascending(graph), features((EDGES, width), dtype), ["sum", "mean", "var", "logsumexp", "median"]
    for name in names:
        options = {"unbiased": False} if name == "var" else {}
        found = getattr(so, f"scatter_{name}")(src, index, 0, dim_size=GROUPS, **options)
        reference.assert_matches(found, expected_of(name, src, index, GROUPS)[0], src.dtype, magnitude=100)
    np.testing.assert_array_equal(
        np.array(so.scatter_max(src, index, 0, dim_size=GROUPS), float), expected_of("max", src, index, GROUPS)
    )
    assert len(noticed) == len(names) + 1


@pytest.mark.parametrize("width", [1, 8])
def test_a_narrow_float32_sum_is_as_exact_as_in_any_other_order(width, noticed):
    src = np.ones((EDGES, width), np.float32)
    src[0] = 2**24
    assert so.scatter_sum(src, np.zeros(EDGES, int), 0).tolist() == [[2**24 + EDGES - 1] * width]
    assert noticed


def test_a_leading_zero_keeps_a_product_from_overflowing():
    index, src = np.arange(EDGES) // 1000, np.full(EDGES, 50, np.float32)
    src[::1000] = 0
    assert not so.scatter_mul(src, index).any()


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("dtype", [f"{sign}{size}" for sign in "iu" for size in (1, 2, 4, 8)])
def test_one_descent_is_found_wherever_it_lies(dtype, noticed):
    size, src = min(np.iinfo(dtype).max, 200), np.arange(EDGES)
    index = between_guard_pages((1 + src * (size - 1) // EDGES).astype(dtype), at_end=True)
    borders = [block * ascent.BLOCK + step for block in (1, 2, 3) for step in (-1, 0, 1)]
    for position in [*range(1, 32), *borders, *range(EDGES - 16, EDGES)]:
        kept, index[position] = index[position], 0
        np.testing.assert_array_equal(so.scatter_sum(src, index), np.bincount(index.astype(int), src))
        index[position] = kept
    assert not noticed
    np.testing.assert_array_equal(so.scatter_sum(src, index), np.bincount(index.astype(int), src))
    assert noticed


def test_an_index_as_users_hold_it_gives_the_same_bits(noticed):
    index, src = ascending(), features((EDGES, 5))
    held = [
        index.astype(np.int16),
        index.astype(">i8"),
        index[::-1].copy()[::-1],
        np.stack([index, index[::-1]], axis=1)[:, 0],
        np.broadcast_to(index[:, None], src.shape),
    ]
    assert len(set(bits_of(so.scatter_std(src, keys, 0) for keys in (index, *held)))) == 1
    assert len(noticed) == 1 + len(held)


@pytest.mark.parametrize("library", ["numpy", "torch"], indirect=True)
@pytest.mark.parametrize("size", [None, GROUPS + 5])
def test_a_replayed_call_looks_again_at_the_same_array(library, size):
    src, host_index = features((EDGES, 2)), ascending()
    index, first_bits = library.make(host_index), {}
    for last in [GROUPS - 1] * 3 + [0] * 3 + [GROUPS - 1, 0]:
        index[-2] = host_index[-2] = last
        index[-1] = host_index[-1] = GROUPS - 1
        found = library.read(so.scatter_var(library.make(src), index, 0, None, size, unbiased=False))
        reference.assert_matches(found, expected_of("var", src, host_index, size or GROUPS)[0], src.dtype)
        assert first_bits.setdefault(last, found.tobytes()) == found.tobytes()


@pytest.mark.parametrize(("position", "entry"), [(0, -1), (EDGES - 1, GROUPS), (EDGES - 1, 2**50)])
def test_a_bad_entry_in_order_is_refused_and_leaves_out_alone(position, entry):
    index, out = ascending(), np.ones((GROUPS, 3), np.float32)
    for _ in range(3):
        so.scatter_sum(np.zeros((EDGES, 3), np.float32), index, 0, out)
    index[position] = entry
    with pytest.raises(IndexError, match=f"has {entry} at position {position}, outside"):
        so.scatter_sum(features((EDGES, 3)), index, 0, out)
    assert (out == 1).all()


def test_batches_along_the_last_axis_join_an_out(noticed):
    index, src, start = ascending(), features((2, 16, EDGES)), features((2, 16, GROUPS), seed=1)
    expected = start + expected_of("sum", src.T, index, GROUPS)[0].T
    reference.assert_matches(so.scatter_sum(src, index, -1, start.copy()), expected, src.dtype, magnitude=100)
    assert noticed


@pytest.mark.parametrize("width", [1, 20])
@pytest.mark.parametrize("name", ["sum", "mean", "mul", "std", "softmax", "logsumexp", "median"])
def test_gradients_are_those_of_the_shuffled_edges(name, width):
    torch = pytest.importorskip("torch")
    index, order = torch.tensor(ascending()), torch.tensor(np.random.default_rng(0).permutation(EDGES))
    src = (1 + torch.tensor(features((EDGES, width), float)) / 100).requires_grad_()
    function = getattr(so, f"scatter_{name}")
    expected = function(src[order], index[order], 0)
    expected = expected[order.argsort()] if name == "softmax" else expected
    upstream = torch.tensor(features(expected.shape, float, seed=1))
    (wanted,) = torch.autograd.grad(expected, src, upstream)
    for _ in range(3):  # The third is replayed.
        torch.testing.assert_close(torch.autograd.grad(function(src, index, 0), src, upstream)[0], wanted)
