"""Inputs large enough for chunks, threads, warps and trees, on both devices."""

import sys

import numpy as np
import pytest

import scatterops as so
from scatterops._frameworks.numpy import NUMPY
from scatterops._frameworks.registry import framework_of
from scatterops._kernels.cpu import device as host
from scatterops._kernels.cpu import launching
from scatterops._primitives.folding import STABLE
from scatterops._primitives.grouped import REDUCE_GRADIENT
from scatterops._primitives.indices import SORT
from scatterops._primitives.passing import PROPAGATE_GRADIENTS

from . import reference
from .graphs import GRAPHS, offsets_of, with_sources
from .libraries import BFLOAT16, E4M3, E5M2
from .paths import between_guard_pages, calls_to
from .samples import expected_of, features
from .specialisations import stop_replaying

EDGES, NODES = 40_000, 3_000


@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.parametrize(("width", "dtype"), [(1, np.float32), (3, np.float32), (24, BFLOAT16), (64, np.float32)])
def test_families_agree_with_the_loop(device, graph, width, dtype):
    index, src = GRAPHS[graph](EDGES, NODES), features((EDGES, width), dtype)
    size, order = index.max() + 1, np.argsort(index, kind="stable")
    ordered, keys = device.make(src[order]), device.make(index[order])
    indptr, (x, unsorted) = device.make(offsets_of(index, size)), map(device.make, (src, index))
    total, _ = expected_of("sum", src, index, size)
    for result in (
        so.scatter_sum(x, unsorted, 0),
        so.segment_sum_coo(ordered, keys),
        so.segment_sum_csr(ordered, indptr),
    ):
        reference.assert_matches(device.read(result), total, src.dtype, magnitude=1000)
    peak, arg = expected_of("max", src, index, size)
    for groups in (unsorted, so.Groups(unsorted)):
        values, positions = map(device.read, so.scatter_max(x, groups, 0))
        np.testing.assert_array_equal(values.astype(float), peak)
        np.testing.assert_array_equal(positions, arg)
    np.testing.assert_array_equal(device.read(so.gather_csr(device.make(values), indptr)), values[index[order]])


@pytest.mark.parametrize("width", [2, 7, 100, 130, 260])
def test_every_tiling_of_a_row(device, width):
    index, src = GRAPHS["hub"](4000, 300), features((4000, width))
    start = features((300, width), seed=1)
    out = device.make(start)
    so.scatter_sum(device.make(src), so.Groups(device.make(index), 300), 0, out)
    reference.assert_matches(device.read(out), start + expected_of("sum", src, index, 300)[0], src.dtype, magnitude=300)


def test_only_a_multiple_of_half_a_vector_has_a_kernel_of_its_own(monkeypatch):
    stop_replaying(monkeypatch)
    kernels = calls_to(monkeypatch, launching, "compiled")
    for width in (41, 43, 44):
        src = features((50, width), np.float64)
        np.testing.assert_allclose(so.segment_csr(src, np.array([0, 50]))[0], src.sum(0))
    first, second, round_one = kernels
    assert first == second != round_one


@pytest.mark.parametrize("width", [130, 260])
def test_long_scattered_rows_are_taken_in_order(width):
    """Several are read at once, and a tie must still go to the first."""
    index, src = GRAPHS["power_law"](4000, 300), features((4000, width)).round()
    for found, expected in zip(
        so.scatter_max(src, index, 0, dim_size=300), expected_of("max", src, index, 300), strict=True
    ):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("dtype", [np.float32, E4M3])
@pytest.mark.parametrize("width", [17, 100, 260])
def test_long_weighted_rows(width, dtype):
    targets, sources = GRAPHS["power_law"](4000, 300), GRAPHS["hub"](4000, 300)
    x, weight = features((300, width), dtype), features(4000, seed=1)
    messages = x.astype(np.float32)[sources] * weight[:, None]
    for reduce in ("sum", "max"):
        result = so.propagate(x, so.Graph(np.stack([sources, targets]), 300), weight, reduce=reduce)
        reference.assert_matches(result, expected_of(reduce, messages, targets, 300)[0], weight.dtype, magnitude=300)


@pytest.mark.parametrize("width", [1, 8, 100, 140])
@pytest.mark.parametrize("name", ["mean", "var", "logsumexp", "median"])
def test_statistics_of_hubs(device, name, width):
    index, src = GRAPHS["hub"](20_000, 500), features((20_000, width)) + 3
    options = {"unbiased": False} if name == "var" else {}
    result = getattr(so, f"scatter_{name}")(device.make(src), device.make(index), 0, dim_size=500, **options)
    reference.assert_matches(device.read(result), expected_of(name, src, index, 500)[0], src.dtype, magnitude=10)


@pytest.mark.parametrize("size", [1, 255, 256, 70_000])
def test_the_sort_is_stable(device, size):
    index = np.random.default_rng(0).integers(0, size, 70_000)
    groups, positions = so.Groups(device.make(index), size), device.make(np.arange(70_000))
    np.testing.assert_array_equal(device.read(groups.counts), np.bincount(index, minlength=size))
    np.testing.assert_array_equal(
        device.read(groups._order if groups._order is not None else positions), np.argsort(index, kind="stable")
    )


@pytest.mark.parametrize("format", ["int32", "int64"])
def test_the_sort_of_cuda_at_the_end_of_a_run(gpu, format):
    """Places past the last key count as the highest digit, which is common here too."""
    from scatterops._kernels.cuda.sorting import RUN

    for edges in (1, RUN - 1, RUN, RUN + 1, 2 * RUN + 31):
        index = np.random.default_rng(edges).choice([0, 7, 255, 256, 511], edges)
        keys = gpu.make(index)
        indptr, order = map(gpu.read, framework_of(keys).call(SORT, (keys, None), (512, False, format)))
        np.testing.assert_array_equal(indptr, offsets_of(index, 512))
        np.testing.assert_array_equal(order, np.argsort(index, kind="stable"))


@pytest.mark.parametrize("size", [256, 511, 512, 70_000])
@pytest.mark.parametrize("graph", GRAPHS)
def test_the_two_level_sort_of_the_cpu(graph, size, monkeypatch):
    monkeypatch.setattr(host, "WORTH_PARTITIONING", 0)
    stop_replaying(monkeypatch)
    index = GRAPHS[graph](70_000, size)
    groups = so.Groups(index, size)
    np.testing.assert_array_equal(groups.counts, np.bincount(index, minlength=size))
    np.testing.assert_array_equal(groups._order, np.argsort(index, kind="stable"))
    index[60_000] = size
    with pytest.raises(IndexError, match="position 60000"):
        so.scatter_median(np.ones(70_000), index, dim_size=size)


@pytest.mark.parametrize("longest", [4, 6, 20, 40])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, BFLOAT16])
def test_a_column_of_short_groups(longest, dtype):
    """Blocks of them are finished together, with ties, empty groups, longer ones and a neighbour's NaN in the lanes."""
    rng = np.random.default_rng(0)
    counts = rng.integers(0, longest + 1, 3000)
    index, indptr = np.repeat(np.arange(3000), counts), np.concatenate([[0], counts.cumsum()])
    src = rng.choice([-2, 0, 1, 3, np.inf, np.nan], len(index), p=[0.3, 0.3, 0.2, 0.18, 0.01, 0.01]).astype(dtype)
    for name in ("sum", "mean", "max"):
        expected, arg = expected_of(name, src, index, 3000)
        for values in (src, np.stack([src, src], axis=1)[:, 0]):
            reference.assert_matches(so.segment_csr(values, indptr, reduce=name), expected, src.dtype, magnitude=10)
    np.testing.assert_array_equal(so.segment_max_csr(src, indptr)[1], arg)


@pytest.mark.parametrize("longest", [1, 4, 40, 6000])
@pytest.mark.parametrize("dtype", [np.uint8, BFLOAT16, np.float64])
def test_a_column_is_spread_over_groups_of_any_length(longest, dtype):
    """Groups are empty, or straddle the runs that threads take. Rows before and after them get 0."""
    counts = np.random.default_rng(0).integers(0, longest + 1, 80_000 // longest)
    values, indptr = (np.arange(len(counts)) % 255 + 1).astype(dtype), np.append(0, counts.cumsum()) + 5000
    expected, out = np.pad(np.repeat(values, counts), (5000, 21)), np.full(indptr[-1] + 21, 7, dtype)
    assert so.gather_csr(values, indptr, out).tobytes() == expected.tobytes()


def test_a_hub_of_many_chunks_is_merged_by_every_level_of_the_tree(device):
    lengths = np.array([5, 1_100_003, 0, 70_001, 2])
    src = np.random.default_rng(0).integers(-100, 100, lengths.sum())
    indptr = np.concatenate([[0], lengths.cumsum()])
    result = so.segment_sum_csr(device.make(src), device.make(indptr))
    np.testing.assert_array_equal(device.read(result), np.diff(np.concatenate([[0], src.cumsum()])[indptr]))


@pytest.mark.parametrize("width", [1, 8])
def test_a_long_float32_sum_does_not_stall(width):
    ones = np.broadcast_to(np.ones(width, np.float32), (20_000_000, width))
    index = np.zeros(20_000_000, np.int32)
    for result in (
        so.scatter_sum(ones, index, 0),
        so.scatter_sum(np.broadcast_to(ones[0], (len(ones) + 1, width)), np.append(np.int32(1), index), 0)[:1],
        so.segment_sum_coo(ones, index),
        so.segment_sum_csr(ones, np.array([0, len(ones)])),
    ):
        assert result.tolist() == [[2e7] * width]


@pytest.mark.parametrize("dtype", [BFLOAT16, np.dtype(np.float16)])
def test_half_precision_accumulates_in_float32_and_rounds_once(device, dtype):
    ones, index = device.make(np.ones(5000, dtype)), device.make(np.zeros(5000, np.int64))
    for groups in (index, so.Groups(index)):
        assert device.read(so.scatter_sum(ones, groups)) == np.array(5000, dtype)
        assert device.read(so.scatter_mean(ones, groups)) == 1


@pytest.mark.parametrize("dtype", [BFLOAT16, np.dtype(np.float16)])
def test_every_half_precision_value_is_read_and_rounded_exactly(device, dtype):
    values = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(-1, 8)
    pairs = np.stack([values, np.roll(values, 1234)], axis=1).reshape(-1, 8)
    result = so.segment_sum_csr(device.make(pairs), device.make(np.arange(0, len(pairs) + 1, 2)))
    with np.errstate(all="ignore"):
        expected = (pairs[::2].astype(np.float32) + pairs[1::2].astype(np.float32)).astype(dtype)
    np.testing.assert_array_equal(device.read(result).astype(np.float32), expected.astype(np.float32))


@pytest.mark.parametrize("width", [1, 16])
@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_all_256_codes_of_fp8(device, dtype, width):
    codes = np.arange(256, dtype=np.uint8).view(dtype).reshape(-1, width)
    x, rows = device.make(codes), np.arange(len(codes))
    index, loops = device.make(rows), device.make(np.stack([rows, rows]))
    for result in (so.gather(x, index, 0), so.scatter(x, index, 0, reduce="max"), so.propagate(x, loops)):
        np.testing.assert_array_equal(device.read(result), codes.astype(np.float32), strict=True)


@pytest.mark.parametrize("order", ["sorted", "reversed", "constant", "random"])
def test_quantiles_of_one_huge_group_are_numpys(device, order):
    random = np.random.default_rng(0).standard_normal(30_000)
    values = {"sorted": np.sort(random), "reversed": -np.sort(-random), "constant": np.ones(30_000), "random": random}[
        order
    ]
    src, index = device.make(values), device.make(np.zeros(30_000, np.int32))
    for q in (0.0, 0.3, 1.0):
        assert device.read(so.scatter_quantile(src, index, q))[0] == np.quantile(values, q)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, BFLOAT16])
def test_quantiles_have_the_same_bits_on_both_devices(gpu, dtype):
    index, src = GRAPHS["power_law"](3000, 100), features((3000, 4), dtype)
    on_gpu = gpu.read(so.scatter_quantile(gpu.make(src), gpu.make(index), 0.37, 0))
    assert on_gpu.tobytes() == so.scatter_quantile(src, index, 0.37, 0).tobytes()


def test_a_dot_product_of_very_long_rows_keeps_its_digits(device):
    x, ones = (device.make(np.full((1, 1_000_000), value, np.float32)) for value in (0.1, 1))
    assert device.read(so.edge_dot(x, ones, device.make(np.zeros((2, 1), int)))).tolist() == [100_000]


@pytest.mark.parametrize("name", ["mul", "logsumexp", "var", "biased_std"])
@pytest.mark.parametrize(("width", "dtype"), [(1, np.float32), (24, BFLOAT16), (70, np.float32)])
def test_the_gradient_of_a_reduction_that_is_not_linear(device, name, width, dtype):
    """Only torch calls it, and torch has no emulated device. The mean is large beside the deviations."""
    index, upstream = GRAPHS["hub"](6000, 300), features((300, width), dtype, seed=1)
    src = (1 + features((6000, width)) / (500 if dtype == np.float32 else 50)).astype(dtype)
    src[:40:3, ::2] *= name != "mul"
    expected = np.zeros(src.shape)
    for group in np.unique(index):
        x = src[index == group].astype(float)
        deviations, ones = x - x.mean(0), np.ones((1, width))
        before, after = (np.cumprod([*ones, *rows[:-1]], axis=0) for rows in (x, x[::-1]))
        slopes = {
            "mul": before * after[::-1],
            "logsumexp": np.exp(x) / np.exp(x).sum(0),
            "var": 2 * deviations / max(len(x) - 1, 1),
            "biased_std": deviations / len(x) / np.where(x.std(0) > 0, x.std(0), np.inf),
        }
        expected[index == group] = slopes[name] * upstream[group].astype(float)
    arrays = [device.make(array) for array in (src, upstream, index)]
    backend = framework_of(arrays[0]).backend(*arrays)
    (found,) = backend.call(REDUCE_GRADIENT, (*arrays, None, None), (STABLE, 0, 300, name))
    rounding = 1e-4 if dtype == np.float32 else 2**-8
    np.testing.assert_allclose(device.read(found).astype(float), expected, rounding, 1e-6 * abs(expected).max())


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("row", [(1,), (3, 12)])
def test_both_gradients_of_a_weighted_sum(device, row, is_sorted):
    """Only torch calls this too. The third call is replayed."""
    ends = with_sources(GRAPHS["hub"](3000, 200), 300)
    upstream, weight, x = features((200, *row), seed=1), features((3000, *row[:-1], 1), seed=2), features((300, *row))
    to_x = np.zeros(x.shape)
    np.add.at(to_x, ends[0], upstream[ends[1]].astype(float) * weight)
    to_weight = (x[ends[0]].astype(float) * upstream[ends[1]]).sum(-1, keepdims=True)
    arrays = [device.make(array) for array in (upstream, weight, x)]
    arrays += so.Graph(device.make(ends), (300, 200))._edges(is_sorted, is_sorted).arrays()
    for _ in range(3):
        found = framework_of(arrays[0]).backend(*arrays).call(PROPAGATE_GRADIENTS, arrays, ("float32", "float32"))
        for gradient, expected in zip(found, (to_x, to_weight), strict=True):
            np.testing.assert_allclose(device.read(gradient), expected, 1e-5, 1e-4)


@pytest.mark.parametrize("shape", [(3, 1500, 7), (700, 5, 3), (9000, 2, 1)])
def test_an_index_of_several_dimensions_that_spans_many_runs(device, shape):
    """Runs start in the middle of a row. A batch may start lower than the one before it ends."""
    src, index = features(shape), np.sort(np.random.default_rng(0).integers(0, 9, shape), axis=1)
    expected, (outer, _, inner) = np.zeros((shape[0], 9, shape[2])), np.indices(shape)
    np.add.at(expected, (outer, index, inner), src)
    result = so.scatter_sum(device.make(src), device.make(index), 1, dim_size=9)
    reference.assert_matches(device.read(result), expected, src.dtype, magnitude=1000)
    result = so.segment_coo(device.make(src), device.make(index[..., 0]), dim_size=9)
    reference.assert_matches(device.read(result)[..., 0], expected[..., 0], src.dtype, magnitude=1000)


@pytest.mark.parametrize("varying", [(2, 3, 4), (2, 1, 1), (1, 3, 1), (1, 1, 4), (2, 1, 4)])
@pytest.mark.parametrize("width", [1, 3])
def test_an_index_with_a_row_for_some_batches(device, varying, width):
    src, index = features((2, 3, 4, 2001, width)), np.random.default_rng(0).integers(0, 50, (*varying, 2001, 1))
    rows = np.broadcast_to(index, (2, 3, 4, 2001, 1)).reshape(24, -1)
    found = [so.scatter_mean(device.make(src), device.make(index), 3, dim_size=51)]
    found += so.scatter_max(device.make(src), device.make(index), 3, dim_size=51)
    found += [so.gather(found[1], device.make(index), 3)]
    batches = (device.read(array).reshape(24, -1, width) for array in found)
    for x, keys, mean, peak, arg, gathered in zip(src.reshape(24, -1, width), rows, *batches, strict=True):
        reference.assert_matches(mean, expected_of("mean", x, keys, 51)[0], src.dtype, magnitude=10)
        np.testing.assert_array_equal([peak, arg], expected_of("max", x, keys, 51))
        np.testing.assert_array_equal(gathered, peak[keys])


@pytest.mark.parametrize("position", [0, 7, 8, 13, 39, 42])
def test_a_graphs_first_bad_end_is_named_wherever_it_lies_in_a_vector(position):
    for end, name in enumerate(("source", "target")):
        ends = np.zeros((2, 43), np.int32)
        ends[:, position + 1 :], ends[end, position] = -1, 5
        with pytest.raises(IndexError, match=f"has {name} 5 at position {position},"):
            so.Graph(ends, 5)
        with pytest.raises(IndexError, match=f"index has 5 at position {position},"):
            so.Groups(ends[end], 5)


@pytest.mark.parametrize("groups", [1, 3, 70])
def test_many_slices_of_narrow_rows_into_few_groups(groups, as_if_unsorted):
    index, src = np.random.default_rng(0).integers(0, groups, 600_000), features((600_000, 2))
    reference.assert_matches(so.scatter_mean(src, index, 0), expected_of("mean", src, index, groups)[0], src.dtype)
    for found, expected in zip(so.scatter_max(src, index, 0), expected_of("max", src, index, groups), strict=True):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("dtype", [f"{sign}{size}" for sign in "iu" for size in (1, 2, 4, 8)])
def test_the_largest_entry_is_found_wherever_it_lies(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    for length in (1, 31, 32, 70, 200_003):
        index = between_guard_pages(np.full(length, low, dtype), at_end=True)
        assert NUMPY.end_of(index) == low
        for position in {*range(min(length, 70)), length // 2, length - 1}:
            index[position] = high
            assert NUMPY.end_of(index) == NUMPY.end_of(index[::-1]) == high
            index[position] = low
