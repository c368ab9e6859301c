"""Integers in the kernels that floats have too, and their mean, which is exact."""

import numpy as np
import pytest

import scatterops as so
from scatterops._kernels.reducers import EXACT_TOTALS


def floors(groups):
    return [sum(group) // max(len(group), 1) for group in groups]


def packed(groups, dtype):
    return np.array([value for group in groups for value in group], dtype), np.cumsum([0, *map(len, groups)])


@pytest.mark.parametrize("longest", [4, 40])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.int64, np.uint64])
def test_a_column_over_the_whole_range(longest, dtype):
    rng, limits = np.random.default_rng(0), np.iinfo(dtype)
    values = [limits.min, limits.max, limits.max - 1, 0, 1, 3, -3 * (limits.min < 0)]
    groups = [[values[at] for at in rng.integers(0, 7, count)] for count in rng.integers(0, longest + 1, 3000)]
    src, indptr = packed(groups, dtype)
    order = rng.permutation(len(src))
    shuffled = so.Groups(np.repeat(np.arange(3000), np.diff(indptr))[order], 3000)
    for reduce, expected in {
        "sum": [np.sum(np.array(group, dtype), dtype=dtype) for group in groups],
        "mean": floors(groups),
        "min": [min(group, default=0) for group in groups],
    }.items():
        assert so.segment_csr(src, indptr, reduce=reduce).tolist() == expected
        assert so.scatter(src[order], shuffled, reduce=reduce).tolist() == expected
    firsts = [indptr[at] + group.index(max(group)) if group else len(src) for at, group in enumerate(groups)]
    assert so.segment_max_csr(src, indptr)[1].tolist() == firsts


@pytest.mark.parametrize("width", [1, 5])
def test_means_on_both_sides_of_what_float64_divides_exactly(device, width):
    totals = [scale * EXACT_TOTALS + step for scale in (0, 1, 2, 4, 2047) for step in range(-8, 9)]
    groups = [[sign * total] + [0] * zeros for total in totals for sign in (1, -1) for zeros in (0, 2, 6)]
    src, indptr = packed(groups, np.int64)
    rows = np.stack([src, *[src % 7] * (width - 1)], axis=1)  # Small totals share a vector with the large ones.
    found = device.read(so.segment_mean_csr(device.make(rows), device.make(indptr)))
    assert found[:, 0].tolist() == floors(groups)
    assert found[:, 1:].tolist() == [[mean] * (width - 1) for mean in floors([[v % 7 for v in g] for g in groups])]
