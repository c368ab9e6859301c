"""Narrow rows of short, uneven groups, which the CPU takes four at a time under a mask."""

import sys

import numpy as np
import pytest

import scatterops as so
from scatterops._kernels.cpu import ragged
from scatterops._kernels.cpu.tuning import DEFAULT

from . import reference
from .libraries import BFLOAT16
from .paths import between_guard_pages, bits_of, numbers

GROUPS = 1500


def uneven_index(groups=GROUPS):
    """Of 0 to 9 edges a group, and under 4 on average."""
    lengths = np.random.default_rng(0).choice([0, 1, 2, 3, 4, 5, 9], groups)
    return np.repeat(np.arange(groups), lengths)


@pytest.mark.parametrize(
    ("lengths", "width", "is_masked"),
    [
        (np.bincount(uneven_index(300)), 3, True),
        ([2, 3, 4] * 9, 8, True),
        ([2, 3, 4] * 9, 9, False),
        ([2, 3, 4] * 5, 3, False),
        ([3] * 40, 3, False),
        ([3] * 5 + [2] + [3] * 30, 3, False),
        ([4, 5, 6] * 9, 3, False),
        ([0, 1] * 20, 3, False),
    ],
)
def test_only_many_short_uneven_groups_are_masked(monkeypatch, tune_apart, lengths, width, is_masked):
    """Here masked rows are left out, to show the way taken."""
    monkeypatch.setattr(ragged, "positions", lambda piece, lanes: ())
    tune_apart(DEFAULT._replace(bytes_ahead=2047))
    found = so.segment_csr(np.ones((sum(lengths), width), np.float32), np.cumsum([0, *lengths]))
    np.testing.assert_array_equal(found[:, 0], 0 if is_masked else lengths)


@pytest.mark.parametrize(("width", "dtype"), [(2, np.float64), (3, np.float32), (7, np.int32), (16, BFLOAT16)])
@pytest.mark.parametrize("name", ["sum", "mul", "max"])
def test_masked_groups_match_the_reference(name, width, dtype):
    """In order and through a `Groups`, with a NaN that must stay in its own group."""
    rng, ascending = np.random.default_rng(1), uneven_index()
    values = [-1, 2, 3] if dtype == np.int32 else [-1, 0.5, 2] * 30 + [np.nan]
    src, shuffled = rng.choice(values, (len(ascending), width)).astype(dtype), rng.permutation(ascending)
    for index in (ascending, shuffled):
        found = getattr(so, f"scatter_{name}")(src, so.Groups(index, GROUPS), 0)
        expected = reference.reduce(name, src, index, 0, GROUPS)
        np.testing.assert_array_equal((found[0] if name == "max" else found).astype(float), expected[0])
        if name == "max":
            np.testing.assert_array_equal(found[1], expected[1])


@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_masked_rows_have_the_bits_of_wider_ones(reduce):
    """The call is one chunk at either width, so each column is summed in the same order."""
    targets = uneven_index(300)
    graph = so.Graph(np.stack([np.arange(len(targets)) % 300, targets]), 300)
    x, weight = numbers(300, 16), numbers(len(targets))
    narrow, wide = (so.propagate(rows, graph, weight, reduce) for rows in (x[:, :5], x))
    assert bits_of([narrow]) == bits_of([wide[:, :5]])


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("last", [0, 1, 5])
def test_a_short_last_group_at_a_page_boundary(last):
    lengths = [2, 3, 1] * 20 + [last]
    offsets, src = np.cumsum([0, *lengths]), np.ones((sum(lengths), 3), np.float32)
    found = so.segment_csr(*(between_guard_pages(array, at_end=True) for array in (src, offsets)))
    assert found.T.tolist() == [lengths] * 3
