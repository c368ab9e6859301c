"""Quantiles of groups of every length that the CPU sorts, and of the first that it does not."""

import sys

import numpy as np
import pytest

import scatterops as so
from scatterops._kernels.selection import LONG_GROUP

from .libraries import BFLOAT16
from .paths import between_guard_pages
from .samples import features

INDEX = np.repeat(np.arange(LONG_GROUP + 3), np.arange(LONG_GROUP + 3))  # Group g has g edges.


def numpy_quantiles(src, index, q):
    groups = (src[index == group].astype(float) for group in range(1, index.max() + 1))
    return np.array([np.zeros(src.shape[1:]), *(np.quantile(rows, q, axis=0) for rows in groups)])


@pytest.mark.parametrize("is_shuffled", [False, True])
@pytest.mark.parametrize(
    ("width", "dtype"), [(1, np.float32), (1, np.float64), (3, np.float16), (9, np.float64), (35, np.float32)]
)
def test_every_length_at_several_ranks(width, dtype, is_shuffled):
    index = np.random.default_rng(0).permutation(INDEX) if is_shuffled else INDEX
    src = features((len(index), width), dtype)
    for q in (0, 0.125, 0.5, 0.875, 1):
        expected = numpy_quantiles(src, index, q).astype(np.float64 if dtype == np.float64 else np.float32)
        np.testing.assert_array_equal(so.scatter_quantile(src, index, q, 0), expected.astype(dtype))


@pytest.mark.parametrize(("width", "dtype"), [(1, np.float32), (16, BFLOAT16)])
@pytest.mark.parametrize("nan", [np.nan, -np.nan])
def test_a_nan_of_either_sign_spreads_to_its_own_column_alone(width, dtype, nan):
    src = features((len(INDEX), width)).round().astype(dtype)  # with many ties, and zeros of both signs
    src[np.cumsum(np.arange(LONG_GROUP + 3))[1::2] - 1, 0] = nan
    found = so.scatter_median(src, INDEX, 0).astype(float)
    np.testing.assert_array_equal(found, numpy_quantiles(src, INDEX, 0.5))
    assert np.isnan(found[1::2, 0]).all() and np.isnan(found).sum() == len(found) // 2


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("edges", [1, 3, 5, 9, 17, LONG_GROUP - 1, LONG_GROUP + 1])
def test_filling_in_reads_nothing_outside_the_group(edges, at_end):
    src = between_guard_pages(features((edges, 16), np.float32), at_end)
    found = so.scatter_median(src, np.ones(edges, int), 0, dim_size=3)
    np.testing.assert_array_equal(found[1], np.median(src.astype(float), axis=0).astype(np.float32))
    assert not found[::2].any()
