"""Unsorted sums into many groups, whose tables are float32 on the CPU and may be the output itself."""

import numpy as np
import pytest

import scatterops as so
from scatterops._kernels.cpu import banking, threads

from .graphs import GRAPHS
from .libraries import BFLOAT16

GROUPS = banking.WORTH_WHEN_SHORT + 77  # The last block is cut short, and so is its last vector.


def small_integers(shape, dtype=np.float32):
    """Their sums are exact in any order."""
    return np.random.default_rng(0).integers(-3, 5, shape).astype(dtype)


def sums_of(src, index, groups):
    totals = np.zeros((groups, *src.shape[1:]))
    np.add.at(totals, index, src.astype(np.float64))
    return totals


@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.parametrize(
    ("row", "dtype"), [((), np.float32), ((3,), np.float32), ((8,), np.float32), ((), BFLOAT16), ((2,), np.int64)]
)
def test_sums_in_one_slice_and_in_two(graph, row, dtype):
    for edges in (0, 3, GROUPS + 2, 3 * GROUPS):
        src, index = small_integers((edges, *row), dtype), GROUPS - 1 - GRAPHS[graph](edges, GROUPS)
        expected = sums_of(src, index, GROUPS).astype(dtype)
        np.testing.assert_array_equal(so.scatter_sum(src, index, 0, dim_size=GROUPS), expected, strict=True)


@pytest.mark.parametrize("edges", [99_999, 100_000])
def test_a_column_with_an_edge_a_group_in_one_slice_and_in_two(edges):
    src, index = small_integers(edges), GRAPHS["hub"](edges, 100_000)
    sums, counts = sums_of(src, index, 100_000), np.bincount(index, minlength=100_000)
    np.testing.assert_array_equal(so.scatter_sum(src, index, dim_size=100_000), sums)
    np.testing.assert_allclose(so.scatter_mean(src, index, dim_size=100_000), sums / counts.clip(1), rtol=1e-6)


@pytest.mark.parametrize("each", [banking.FULL - 1, banking.FULL, banking.FULL + 1, 2 * banking.FULL])
def test_every_edge_may_help_to_open_an_account(each):
    """The first and the last block among them, in batches that follow each other in scratch."""
    blocks = np.linspace(0, GROUPS - 1, 20).astype(int)
    index = np.random.default_rng(0).permutation(blocks.repeat(each))
    src = small_integers((3, len(index)))
    np.testing.assert_array_equal(so.scatter_sum(src, index, dim_size=GROUPS), sums_of(src.T, index, GROUPS).T)


def test_each_batch_may_have_its_own_index():
    index = np.stack([graph(GROUPS, GROUPS) for graph in GRAPHS.values()])
    src = small_integers(index.shape)
    expected = [sums_of(row, keys, GROUPS) for row, keys in zip(src, index, strict=True)]
    np.testing.assert_array_equal(so.scatter_sum(src, index, dim_size=GROUPS), expected)


@pytest.mark.parametrize("edges", [17, banking.FULL, banking.FULL + 1])
@pytest.mark.parametrize(("row", "dtype"), [((), np.float32), ((), BFLOAT16), ((3,), np.float32), ((12,), np.float32)])
def test_many_short_batches(edges, row, dtype):
    src = small_integers((600, edges, *row), dtype)
    for groups, index in ((13, GRAPHS["hub"](edges, 13)), (300, np.arange(edges) % 7 + 293)):
        expected = np.moveaxis(sums_of(np.moveaxis(src, 1, 0), index, groups), 0, 1).astype(dtype)
        np.testing.assert_array_equal(so.scatter_sum(src, index, 1, dim_size=groups), expected, strict=True)


@pytest.mark.parametrize("groups", [banking.WORTH_ALWAYS, 3 * banking.WORTH_ALWAYS, 12_000_000])
def test_a_hub_among_many_groups_does_not_stall(groups, as_if_unsorted):
    edges = 20_000_000
    ones, index = np.broadcast_to(np.float32(1), edges), np.full(edges, groups - 1, np.int32)
    totals = so.scatter_sum(ones, index)
    assert totals[-1] == edges
    assert not totals[:-1].any()


def test_slices_are_merged_with_one_rounding():
    """Each quarter of the edges is a slice, and float32 would drop the three later ones' small sums."""
    groups = banking.WORTH_ALWAYS // 8
    src = np.zeros((16 * groups, 8), np.float32)
    src[:: 4 * groups] = np.array([2**24, 1, 1, 1])[:, None]
    assert so.scatter_sum(src, np.arange(len(src)) % groups, 0)[0].tolist() == [2**24 + 4] * 8


def test_a_hub_keeps_its_digits():
    """Added one by one in float32, these are out by 6 parts in 10,000."""
    tenths = np.full(60_000, 0.1, np.float32)
    total = so.scatter_sum(tenths, np.zeros(len(tenths), int), dim_size=GROUPS)[0]
    assert total == pytest.approx(6000, rel=2e-5)


def test_what_is_not_finite_stays_in_its_own_group():
    index = np.arange(GROUPS) % 4
    src = np.ones(GROUPS, np.float32)
    src[[0, 1, 2, 20_002]] = np.nan, np.inf, np.inf, -np.inf
    totals = so.scatter_sum(src, index, dim_size=GROUPS)
    np.testing.assert_array_equal(totals[:5], [np.nan, np.inf, np.nan, (index == 3).sum(), 0])


def test_out_joins_the_sums_and_survives_a_bad_index():
    index, src, start = GRAPHS["hub"](GROUPS, GROUPS), small_integers(GROUPS), small_integers(GROUPS)
    out = so.scatter_sum(src, index, out=start.copy())
    np.testing.assert_array_equal(out, start + sums_of(src, index, GROUPS))
    index[-2] = GROUPS
    for given in (None, out := start.copy()):
        with pytest.raises(IndexError, match=f"has {GROUPS} at position {GROUPS - 2}"):
            so.scatter_sum(src, index, out=given, dim_size=GROUPS)
    np.testing.assert_array_equal(out, start)


def test_the_bits_do_not_follow_the_threads(monkeypatch):
    index = GRAPHS["power_law"](3 * GROUPS, GROUPS)
    src, results = np.random.default_rng(0).standard_normal(len(index), np.float32), set()
    for count in (1, 2, 5):
        monkeypatch.setattr(threads, "thread_count", lambda count=count: count)
        results.add(so.scatter_sum(src, index, dim_size=GROUPS).tobytes())
    assert len(results) == 1
