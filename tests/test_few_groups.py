"""Wide rows of few groups, which the CPU reduces with no sort."""

import ml_dtypes
import numpy as np
import pytest

import scatterops as so
from scatterops._kernels.cpu import banking, slicing, threads
from scatterops._kernels.cpu.device import HostDevice

from .graphs import hub
from .libraries import BFLOAT16
from .paths import calls_to
from .specialisations import stop_replaying

EDGES, GROUPS = 20_011, 23


@pytest.fixture
def sorts(monkeypatch):
    """The sorts so far. Every input counts as too large for the cache."""
    stop_replaying(monkeypatch)
    monkeypatch.setattr(slicing, "STREAMED", 0)
    return calls_to(monkeypatch, HostDevice, "sort")


def groups_in(sorts):
    return [call[5] for call in sorts]


def inputs(width, dtype=np.float32, edges=EDGES):
    """Small whole numbers, whose sums are exact and whose extremes tie. The first group is empty."""
    return np.random.default_rng(0).integers(-3, 5, (edges, width)).astype(dtype), hub(edges, GROUPS - 1) + 1


def by_group(function, src, index, empty=0):
    groups = [src[index == group].astype(np.float64) for group in range(GROUPS)]
    return np.array([function(rows, axis=0) if len(rows) else np.full(src.shape[1:], empty) for rows in groups])


@pytest.mark.parametrize(
    ("width", "dtype"),
    [(9, np.float32), (16, BFLOAT16), (33, np.float16), (64, np.float32), (100, np.float64), (128, BFLOAT16)],
)
def test_each_reduction_in_two_slices_and_in_more(width, dtype, sorts):
    for edges in (4 * GROUPS * slicing.WIDEST, 3 * EDGES):
        src, index = inputs(width, dtype, edges)
        for reduce, function in (("sum", np.sum), ("min", np.min)):
            expected = by_group(function, src, index).astype(dtype)
            np.testing.assert_array_equal(so.scatter(src, index, 0, reduce=reduce), expected, strict=True)
        means, rounding = so.scatter_mean(src, index, 0).astype(float), float(ml_dtypes.finfo(dtype).eps)
        np.testing.assert_allclose(means, by_group(np.mean, src, index), rtol=rounding)
    assert not sorts


def test_integers_and_products(sorts):
    src, index = inputs(20, np.int32)
    np.testing.assert_array_equal(so.scatter_mean(src, index, 0), np.floor(by_group(np.mean, src, index)))
    signs = np.where(src < 0, -1, 1).astype(np.float32)
    np.testing.assert_array_equal(so.scatter_mul(signs, index, 0), by_group(np.prod, signs, index, empty=1))
    assert not sorts


def test_the_first_of_equals_wins_and_so_does_the_first_nan(sorts):
    src, index = inputs(70)
    src[[9000, -1], 69], index[[9000, -1]] = np.nan, 5
    values, args = so.scatter_max(src, index, 0)
    members = [np.flatnonzero(index == group) for group in range(1, GROUPS)]
    np.testing.assert_array_equal(args, [[EDGES] * 70, *(rows[src[rows].argmax(0)] for rows in members)])
    np.testing.assert_array_equal(values, by_group(np.max, src, index))
    assert not sorts


def test_batches_strides_and_out(sorts):
    src, index = inputs(3 * 2 * 12)
    batches = src.reshape(EDGES, 3, 24)[:, :, ::2].transpose(1, 0, 2)
    start = np.arange(3 * GROUPS * 12, dtype=np.float32).reshape(3, GROUPS, 12)
    expected = start + np.stack([by_group(np.sum, batch, index) for batch in batches])
    np.testing.assert_array_equal(so.scatter_sum(batches, index.astype(np.int32), 1, start.copy()), expected)
    assert not sorts


def test_a_hub_does_not_stall(sorts):
    """Once a float32 total is 2^24, it drops each 1."""
    src = np.ones((EDGES, 16), np.float32)
    src[0] = 2**24
    assert so.scatter_sum(src, np.zeros(EDGES, int), 0).tolist() == [[2**24 + EDGES - 1] * 16]
    assert not sorts


@pytest.mark.parametrize("dtype", [BFLOAT16, np.float32])
def test_a_hub_of_float32_totals_does_not_stall(dtype, monkeypatch):
    """Only the ones before the first deposit are dropped. The rows stay in the cache."""
    sorts, src = calls_to(monkeypatch, HostDevice, "sort"), np.ones((200_000, 25), dtype)
    src[0], src[-1] = 2**24, -(2**24)
    index = np.zeros(len(src), int)
    totals = [so.scatter_sum(src, index, 0).astype(float), so.scatter_mean(src, index, 0).astype(float) * len(src)]
    np.testing.assert_allclose(totals, len(src), atol=2 * banking.FULL, rtol=0)
    assert not sorts


@pytest.mark.parametrize("each", [banking.FULL - 1, banking.FULL, banking.FULL + 1, 3 * banking.FULL])
@pytest.mark.parametrize("width", [8, 13, 64, 100])
def test_every_group_may_open_an_account_in_each_slice(each, width, monkeypatch, sorts):
    monkeypatch.setattr(slicing, "for_few_groups", lambda _: 2)
    index = np.tile(np.random.default_rng(0).permutation(np.arange(GROUPS).repeat(each)), 2)
    src = np.stack([inputs(width, np.float16, len(index))[0] - batch for batch in range(2)])
    for reduce, function in (("sum", np.sum), ("mean", np.mean)):
        expected = np.stack([by_group(function, batch, index) for batch in src]).astype(np.float32).astype(np.float16)
        np.testing.assert_array_equal(so.scatter(src, index, 1, reduce=reduce), expected, strict=True)
    assert not sorts


def test_a_means_count_is_not_banked_with_its_sums(as_if_unsorted):
    """It lies beside them. Taken for a float32, it would be rounded from 2^23 on."""
    edges = 2**29
    ones, index = np.broadcast_to(np.ones(8, np.float16), (edges, 8)), np.broadcast_to(np.int32(0), edges)
    assert so.scatter_mean(ones, index, 0, dim_size=1).tolist() == [[1] * 8]


@pytest.mark.parametrize("dtype", [np.float64, BFLOAT16])
def test_the_bits_do_not_follow_the_threads(dtype, monkeypatch, sorts):
    src = np.random.default_rng(0).standard_normal((EDGES, 48)).astype(dtype)
    index, results = hub(EDGES, GROUPS), set()
    for count in (1, 2, 5):
        monkeypatch.setattr(threads, "thread_count", lambda count=count: count)
        results.add(so.scatter_sum(src, index, 0).tobytes())
    assert len(results) == 1
    assert not sorts


def test_more_groups_and_wider_rows_are_sorted(sorts):
    for width, size in ((16, EDGES // 64), (16, EDGES // 64 + 1), (slicing.WIDEST + 1, GROUPS)):
        src, index = inputs(width)
        found = so.scatter_sum(src, index, 0, dim_size=size)
        np.testing.assert_array_equal(found[:GROUPS], by_group(np.sum, src, index))
    assert groups_in(sorts) == [EDGES // 64 + 1, GROUPS]


@pytest.mark.parametrize("dtype", [np.dtype(np.float32), np.dtype(BFLOAT16)], ids=str)
def test_rows_within_the_cache_and_beyond_it(dtype):
    """With nothing patched, so that one plan is replayed on both sides of each threshold."""
    for edges in (100, 3000, EDGES, slicing.STREAMED // (64 * dtype.itemsize) + 1) * 2:
        src, index = inputs(64, dtype, edges)
        sums = by_group(np.sum, src, index).astype(dtype)
        for keys in (index, so.Groups(index, GROUPS)):
            np.testing.assert_array_equal(so.scatter_sum(src, keys, 0, None, GROUPS), sums)
            np.testing.assert_array_equal(so.scatter(src, keys, 0, None, GROUPS, "max"), by_group(np.max, src, index))


@pytest.mark.parametrize("width", [8, 40])
def test_a_groups_is_read_in_the_callers_order_unless_that_ascends(width, monkeypatch, sorts, as_if_unsorted):
    (src, index), by_segments = inputs(width), calls_to(monkeypatch, HostDevice, "reduce")
    for keys in (index, np.sort(index)):
        groups = so.Groups(keys)
        np.testing.assert_array_equal(so.scatter_sum(src, groups, 0), by_group(np.sum, src, keys))
        np.testing.assert_array_equal(so.segment_max_csr(src, groups), so.scatter_max(src, keys, 0))
    assert [segments.order for _, _, segments, *_ in by_segments] == [None, None]


def test_softmax_and_its_gradient_share_a_groups(sorts):
    """The forward pass reads the rows in group order, and the backward one in the caller's."""
    torch = pytest.importorskip("torch")
    (src, index), upstream = inputs(12, np.float64), torch.linspace(-1, 1, EDGES * 12).double().view(EDGES, 12)
    ours, stock = (torch.tensor(src, requires_grad=True) for _ in range(2))
    so.scatter_softmax(ours, so.Groups(torch.tensor(index)), 0).backward(upstream)
    for group in range(1, GROUPS):
        stock[index == group].softmax(0).backward(upstream[index == group])
    torch.testing.assert_close(ours.grad, stock.grad, rtol=1e-9, atol=1e-13)
    assert groups_in(sorts) == [GROUPS]


def test_gradients_of_a_lookup_and_of_a_maximum(sorts):
    torch = pytest.importorskip("torch")
    src, index = inputs(32)
    table, rows = torch.zeros(GROUPS, 32, requires_grad=True), torch.tensor(src, requires_grad=True)
    so.gather(table, torch.tensor(index), 0).backward(rows.detach())
    np.testing.assert_array_equal(table.grad, by_group(np.sum, src, index))
    values, args = so.scatter_max(rows, torch.tensor(index), 0)
    values.sum().backward()
    np.testing.assert_array_equal(rows.grad, torch.arange(EDGES)[:, None] == args[index])
    assert not sorts
