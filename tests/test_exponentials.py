"""Softmax and logsumexp of short rows, which the CPU takes in several passes and maps side by side."""

import decimal

import numpy as np
import pytest

import scatterops as so
from scatterops._frameworks.numpy import NUMPY
from scatterops._kernels.buffers import HOST
from scatterops._kernels.cpu.device import SPLIT_TO_FILL_LANES, HostDevice
from scatterops._kernels.cpu.target import host

from . import reference
from .graphs import GRAPHS, offsets_of
from .libraries import BFLOAT16

EDGES = SPLIT_TO_FILL_LANES + 21
SAMPLES = {np.float32: 1 << 20, np.float64: 1 << 14}
GROUPINGS = ["index", "groups", "sorted groups"]


def scores(shape, dtype=np.float32):
    return (4 * np.random.default_rng(0).standard_normal(shape)).astype(dtype)


def grouped(grouping, index, size):
    """The index that the edges have, and what to pass for it."""
    index = np.sort(index) if grouping == "sorted groups" else index
    return index, index if grouping == "index" else so.Groups(index, size)


@np.errstate(invalid="ignore")
def logsumexp(src, index, size):
    """-inf for an empty group."""
    totals = np.full((size, *src.shape[1:]), -np.inf)
    np.logaddexp.at(totals, index, src.astype(float))
    return totals


def check_all_three(src, index, given, size):
    totals = logsumexp(src, index, size)
    logs = src.astype(float) - totals[index]
    totals[np.bincount(index, minlength=size) == 0] = 0
    reference.assert_matches(so.scatter_logsumexp(src, given, 0, dim_size=size), totals, src.dtype, magnitude=10)
    reference.assert_matches(so.scatter_log_softmax(src, given, 0, dim_size=size), logs, src.dtype, magnitude=10)
    reference.assert_matches(so.scatter_softmax(src, given, 0, size), np.exp(logs), src.dtype, magnitude=1)


@pytest.mark.parametrize("grouping", GROUPINGS)
@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.parametrize("size", [300, EDGES // 10, EDGES // 4, EDGES, 2 * EDGES])
def test_groups_of_every_length(size, graph, grouping):
    check_all_three(scores(EDGES), *grouped(grouping, GRAPHS[graph](EDGES, size), size), size)


@pytest.mark.parametrize("grouping", GROUPINGS)
@pytest.mark.parametrize(
    ("width", "dtype"),
    [
        *((width, np.float32) for width in range(2, 9)),
        *((width, BFLOAT16) for width in (1, 3, 8)),
        *((width, np.float64) for width in (1, 2, 3, 6, 8)),
    ],
)
def test_short_rows_within_longer_ones(width, dtype, grouping):
    src = scores((EDGES, 9), dtype)[:, 1 : 1 + width]
    check_all_three(src, *grouped(grouping, GRAPHS["hub"](EDGES, 5000), 5000), 5000)


@pytest.mark.parametrize("grouping", GROUPINGS)
def test_what_is_not_finite_stays_in_its_own_group(grouping):
    index, given = grouped(grouping, np.arange(EDGES) % (EDGES // 8), EDGES // 8)
    src = np.zeros(EDGES, np.float32)
    masked, half_masked, with_nan, with_inf, huge = (np.flatnonzero(index == group) for group in range(100, 105))
    src[masked], src[half_masked[4:]], src[with_nan[3]], src[with_inf[2:4]] = -np.inf, -np.inf, np.nan, np.inf
    src[huge] = [3e38, -3e38] * 4
    np.testing.assert_allclose(
        so.scatter_logsumexp(src, given)[99:106],
        [np.log(8), -np.inf, np.log(4), np.nan, np.inf, 3e38, np.log(8)],
        rtol=2e-7,
    )
    expected = np.where(np.bincount(index)[index] == 8, 1 / 8, 1 / 9).astype(np.float32)
    expected[masked], expected[with_nan], expected[with_inf] = 0, np.nan, np.nan
    expected[half_masked], expected[huge] = [0.25] * 4 + [0] * 4, [0.25, 0] * 4
    np.testing.assert_array_equal(so.scatter_softmax(src, given), expected)
    np.testing.assert_allclose(np.exp(so.scatter_log_softmax(src, given)), expected, rtol=1e-6)


@pytest.mark.parametrize("grouping", GROUPINGS)
def test_out_counts_as_one_more_element(grouping):
    index, given = grouped(grouping, GRAPHS["power_law"](EDGES, 9000), 9000)
    src, start = scores(EDGES), scores(9000)[::-1]
    out = so.scatter_logsumexp(src, given, out=start.copy())
    reference.assert_matches(out, np.logaddexp(start, logsumexp(src, index, 9000)), src.dtype, magnitude=10)


def test_a_bad_index_leaves_out_alone():
    index, out = np.arange(EDGES) % 50, np.ones(50, np.float32)
    index[-30] = 50
    with pytest.raises(IndexError, match=f"has 50 at position {EDGES - 30}"):
        so.scatter_logsumexp(scores(EDGES), index, out=out)
    assert (out == 1).all()


@pytest.mark.parametrize("grouping", [*GROUPINGS, "an index for each"])
def test_batches(grouping):
    src, index = scores((5, EDGES // 4)), GRAPHS["hub"](EDGES // 4, 2000)
    index, given = grouped(grouping, index, 2000)
    rows = [np.roll(index, batch * (grouping not in GROUPINGS)) for batch in range(5)]
    expected = [np.exp(x - logsumexp(x, row, 2000)[row]) for x, row in zip(src, rows, strict=True)]
    result = so.scatter_softmax(src, given if grouping in GROUPINGS else np.stack(rows), 1)
    reference.assert_matches(result, np.stack(expected), src.dtype)


@pytest.mark.parametrize(("before", "after"), [(0, 5), (0, 40), (3, 0), (40, 40)])
def test_rows_in_no_group(before, after):
    index, src = np.sort(GRAPHS["hub"](EDGES, 9000)), scores(before + EDGES + after)
    inside = src[before:][:EDGES]
    expected = np.pad(np.exp(inside - logsumexp(inside, index, 9000)[index]), (before, after))
    result = so.scatter_softmax(src, so.Groups.from_indptr(before + offsets_of(index, 9000)))
    reference.assert_matches(result, expected, src.dtype)


@pytest.mark.parametrize("first", [0, 1], ids=["ascending", "unsorted"])
def test_a_hub_does_not_stall(first):
    index = np.zeros(20_000_000, np.int8)
    index[0] = first
    total = so.scatter_logsumexp(np.broadcast_to(np.float32(0), len(index)), index)[0]
    assert total == pytest.approx(np.log(len(index) - first), rel=1e-7)


def errors_in_last_places(name, arguments):
    """Of the kernels' `exp` or `log`. No call shows one alone, since a total has the rounding of its exponentials."""

    def apply(name, kind, source, out, vectors):
        for vector in host().each(vectors):
            offset = 8 * np.dtype(kind).itemsize * vector
            host().store(out + offset, getattr(host(), name)(host().load(source + offset, kind, 8)))

    results, digits = np.empty_like(arguments), decimal.Context(prec=40)
    launch = HostDevice(HOST, NUMPY.allocate).launch
    launch(apply, 0, name, arguments.dtype.name, arguments.ctypes.data, results.ctypes.data, len(results) // 8)
    if arguments.dtype == np.float32:  # float64 is exact enough, and affords far more samples.
        expected = getattr(np, name)(arguments.astype(float))
        return abs(results - expected) / np.spacing(expected.astype(np.float32))
    exact = map(digits.exp if name == "exp" else digits.ln, map(decimal.Decimal, arguments.tolist()))
    errors = (abs(decimal.Decimal(found) - wanted) for found, wanted in zip(results.tolist(), exact, strict=True))
    places = map(decimal.Decimal, np.spacing(results).tolist())
    return np.array([float(error / place) for error, place in zip(errors, places, strict=True)])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("largest", [3, 2.0**64])
def test_the_logarithm_is_within_a_unit_in_the_last_place(largest, dtype):
    assert errors_in_last_places("log", np.geomspace(1, largest, SAMPLES[dtype]).astype(dtype)).max() < 1


@pytest.mark.parametrize(
    ("least", "dtype"), [(-1, np.float32), (-87, np.float32), (-1, np.float64), (-760, np.float64)]
)
def test_the_exponential_is_within_a_unit_in_the_last_place_on_a_coarse_grid(least, dtype):
    assert errors_in_last_places("exp", np.linspace(least, 0, 1 << 14, dtype=dtype)).max() < 1


def test_the_float32_exponential_passes_that_by_under_a_twentieth():
    """Over every argument from -87 to -2^-26, the worst is 1.047."""
    assert errors_in_last_places("exp", np.linspace(-87, 0, SAMPLES[np.float32], dtype=np.float32)).max() < 1.05


def test_a_float64_softmax_reaches_the_smallest_numbers():
    src = np.array([0, -700, -740, -745, -746, -1e5, -1e300, -np.inf])
    np.testing.assert_allclose(so.scatter_softmax(src, np.zeros(8, int)), np.exp(src), rtol=1e-15)


@pytest.mark.parametrize("position", [0, 1, 3, 4, 9998, 10_001])
def test_a_gather_finds_a_bad_key_anywhere_among_those_side_by_side(position):
    index = np.zeros(10_002, int)
    index[position] = -1
    with pytest.raises(IndexError, match=f"has -1 at position {position},"):
        so.gather(np.ones(3, np.float32), index)


@pytest.mark.parametrize("width", [1, 2, 3, 6])
@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
def test_gradients(name, width):
    torch = pytest.importorskip("torch")
    src = torch.tensor(scores((EDGES, width)), requires_grad=True)
    index = torch.arange(EDGES)[: EDGES // 8 * 8] % (EDGES // 8)
    result = getattr(so, f"scatter_{name}")(src[: len(index)], index, 0)
    expected = getattr(torch, name)(src[: len(index)].double().view(8, -1, width), 0).view(result.shape)
    upstream = torch.cos(torch.arange(result.numel())).view(result.shape)
    found, wanted = (torch.autograd.grad(value, src, upstream.to(value))[0] for value in (result, expected))
    torch.testing.assert_close(found, wanted)
