"""Batches of one column that share an index, as when points are pooled along the last axis."""

import numpy as np
import pytest

import scatterops as so
from scatterops._kernels.cpu import stacking, threads

from .graphs import GRAPHS
from .libraries import BFLOAT16
from .paths import bits_of, calls_to, numbers
from .samples import expected_of
from .specialisations import stop_replaying


@pytest.fixture
def stacks(monkeypatch):
    stop_replaying(monkeypatch)
    monkeypatch.setattr(stacking, "FEWEST_STACKS", 2)
    return calls_to(monkeypatch, stacking, "in_stacks")


def index_of(graph, edges, groups):
    return np.stack([index := GRAPHS[graph](edges, groups), index[::-1]])[:, None]


def every_reduction(src, index, groups):
    start = numbers(*src.shape[:2], groups).astype(src.dtype)
    found = [so.scatter(src, index, dim_size=groups, reduce=reduce) for reduce in ("sum", "mean", "min", "mul")]
    found += [so.scatter_sum(src, index, 2, start.copy()), so.scatter_mean(src, index, 2, start.copy())]
    return bits_of([*found, *so.scatter_max(src, index, dim_size=groups), *so.scatter_min(src, index, 2, start)])


@pytest.mark.parametrize(
    ("graph", "edges", "groups", "dtype"),
    [
        ("power_law", 3003, 50, np.float32),
        ("hub", 9001, 4099, np.float32),  # Its float32 sums are banked.
        ("hub", 9001, 4099, BFLOAT16),
        ("mostly_empty", 1001, 3000, np.float32),
        ("power_law", 3002, 7, np.int16),
    ],
)
def test_a_shared_index_gives_the_bits_of_one_for_each_batch(stacks, graph, edges, groups, dtype):
    index, src = index_of(graph, edges, groups), (4 * numbers(2, 12, edges)).astype(dtype)
    alone = every_reduction(src, np.repeat(index, 12, 1), groups)
    assert not stacks
    assert every_reduction(src, index, groups) == alone
    assert len(stacks) == 8


@pytest.mark.parametrize(("batches", "edges", "is_stacked"), [(4, 300_001, True), (16, 2001, True), (10, 2001, False)])
@pytest.mark.parametrize("layout", [np.s_[:, :], np.s_[::-1, ::-1]])
def test_one_index_for_all_batches(stacks, batches, edges, is_stacked, layout):
    """The first has several slices."""
    index, src = GRAPHS["power_law"](edges, 900), np.round(8 * numbers(batches, edges))[layout]
    src[1, 5] = np.nan
    for keys in (index, index.astype(np.int32)):
        np.testing.assert_array_equal(
            so.scatter_sum(src, keys, dim_size=900).T, expected_of("sum", src.T, index, 900)[0]
        )
    for found, expected in zip(
        so.scatter_max(src, index, dim_size=900), expected_of("max", src.T, index, 900), strict=True
    ):
        np.testing.assert_array_equal(found.T, expected)
    assert len(stacks) == 3 * is_stacked


@pytest.mark.parametrize("repeats", [1, 8])
def test_a_fault_in_the_last_batch_leaves_out_as_it_was(repeats):
    index, src = np.repeat(index_of("power_law", 3000, 50), repeats, 1), numbers(2, 8, 3000)
    index[-1, -1, -1], out = 50, numbers(2, 8, 50)
    for arguments in ({"out": out}, {"dim_size": 50}):
        with pytest.raises(IndexError, match="50"):
            so.scatter_sum(src, index, **arguments)
    np.testing.assert_array_equal(out, numbers(2, 8, 50))


@pytest.mark.parametrize("channels", [4, 16])
def test_threads_leave_even_the_bits_of_a_nan_alone(monkeypatch, channels):
    index, src = index_of("power_law", 3000, 50), numbers(2, channels, 3000)
    src[..., ::700], src[..., 1::900] = np.nan, -np.nan

    def on(count):
        monkeypatch.setattr(threads, "thread_count", lambda: count)
        return every_reduction(src, index, 50)

    assert on(1) == on(2) == on(16)
