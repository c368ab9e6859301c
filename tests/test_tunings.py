"""Each processor's tuning, on whichever processor runs the tests."""

import sys

import numpy as np
import pytest

import scatterops as so
from scatterops._kernels import selection
from scatterops._kernels.cpu import device as host
from scatterops._kernels.cpu import lookahead, sorting
from scatterops._kernels.cpu.target import HostTarget
from scatterops._kernels.cpu.tuning import BEYOND_CACHE, DEFAULT, SKYLAKE, ZEN5
from scatterops._kernels.values import constant

from . import reference
from .graphs import GRAPHS, offsets_of
from .libraries import BFLOAT16, E5M2
from .paths import between_guard_pages, bits_of
from .samples import expected_of, features
from .specialisations import TUNINGS


@pytest.mark.parametrize("width", [40, 260])
@pytest.mark.parametrize("tuning", TUNINGS.values(), ids=TUNINGS)
def test_a_half_precision_stream_beyond_the_cache(tune, tuning, width):
    tune(tuning)
    edges = BEYOND_CACHE // (2 * width) + 1
    index, src = np.sort(GRAPHS["power_law"](edges, 500)), features((edges, width), BFLOAT16)
    indptr, (peak, arg) = offsets_of(index, 500), expected_of("max", src, index, 500)
    reference.assert_matches(
        so.segment_csr(src, indptr), expected_of("sum", src, index, 500)[0], src.dtype, magnitude=1000
    )
    for found, expected in zip(so.segment_max_csr(src, indptr), (peak, arg), strict=True):
        np.testing.assert_array_equal(found.astype(float), expected)


def assert_every_tuning_gives_the_same_sum(tune, call, src, index, size):
    results = []
    for tuning in TUNINGS.values():
        tune(tuning)
        results.append(call())
    reference.assert_matches(results[0], expected_of("sum", src, index, size)[0], src.dtype, magnitude=1000)
    assert len({result.tobytes() for result in results}) == 1


@pytest.mark.parametrize("width", [1, 3, 24, 100, 300])
def test_scattered_rows_have_the_same_bits_under_every_tuning(tune, width):
    index, src = GRAPHS["power_law"](5000, 300), features((5000, width))
    assert_every_tuning_gives_the_same_sum(tune, lambda: so.scatter_sum(src, index, 0, dim_size=300), src, index, 300)


@pytest.mark.parametrize(
    ("edges", "width", "is_far"), [(2499, 100, True), (2500, 255, True), (9000, 32, True), (700, 256, False)]
)
def test_rows_that_are_read_once_are_fetched_far_unless_long(monkeypatch, tune, edges, width, is_far):
    tune(ZEN5)
    choices, choose = [], lookahead.fetches_far
    monkeypatch.setattr(lookahead, "fetches_far", lambda *facts: choices.append(choose(*facts)) or choices[-1])
    index, src = GRAPHS["power_law"](edges, 600), features((edges, width))
    expected, groups = expected_of("sum", src, index, 600)[0], so.Groups(index, 600)
    for _ in range(3):  # The third is replayed.
        reference.assert_matches(so.scatter_sum(src, groups, 0), expected, src.dtype, magnitude=1000)
    assert set(choices) == {is_far}


@pytest.mark.parametrize("width", [1, 3, 8, 16, 130])
@pytest.mark.parametrize("other", [SKYLAKE, ZEN5], ids=["skylake", "zen5"])
def test_prefetching_for_the_edges_keeps_the_bits(tune, other, width):
    """In each traversal: by group with and without an order, across a column, edge by edge, and side by side."""
    source, target = np.random.default_rng(0).integers(0, 90, (2, 700))
    x, src, weight, ascending = features((90, width)), features((2, 700, width)), features((700,)), np.sort(target)
    graphs = [so.Graph(np.stack([source, ends]), 90) for ends in (target, ascending)]
    results = []
    for tuning in (DEFAULT, other):
        tune(tuning)
        found = [so.propagate(x, graph, weight) for graph in graphs]
        found += [so.segment_csr(src, offsets_of(ascending, 90)[None]), so.scatter_softmax(src, target, 1)]
        found += [so.gather(x, target, 0), so.edge_dot(x, x, graphs[0])]
        results.append(bits_of(found))
    np.testing.assert_array_equal(found[-2], x[target])
    assert results[0] == results[1]


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("width", [3, 24, 100])
@pytest.mark.parametrize("edges", [9, 5000])
@pytest.mark.parametrize("tuning", [DEFAULT, ZEN5], ids=["default", "zen5"])
def test_looking_ahead_stops_at_the_end_of_the_order(tune, tuning, edges, width):
    tune(tuning)
    index, src, size = GRAPHS["power_law"](edges, edges // 3), features((edges, width)), edges // 3
    order = between_guard_pages(np.argsort(index, kind="stable"), at_end=True)
    found = so.scatter_sum(src, so.Groups._of(index, offsets_of(index, size), order, size), 0)
    reference.assert_matches(found, expected_of("sum", src, index, size)[0], src.dtype, magnitude=1000)


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
def test_a_quantile_looks_ahead_only_to_the_end_of_the_order():
    edges, size = selection.CACHED_NUMBERS // 64, 900
    index, src = GRAPHS["power_law"](edges, size), features((edges, 64))
    order = between_guard_pages(np.argsort(index, kind="stable"), at_end=True)
    found = so.scatter_median(src, so.Groups._of(index, offsets_of(index, size), order, size), 0)
    reference.assert_matches(found, expected_of("median", src, index, size)[0], src.dtype)


@pytest.mark.parametrize(
    ("rows", "width", "step", "is_prefetched"),
    [(9000, 4, 1, False), (9000, 4, 3, True), (9000, 4, -1, True), (900, 4, -1, False), (900, 16, 1, True)],
)
def test_which_gathered_rows_are_prefetched(monkeypatch, tune_apart, rows, width, step, is_prefetched):
    """Here a prefetch marks its row."""
    monkeypatch.setattr(HostTarget, "prefetch", lambda self, row, *_: self.store(row, constant(1, "float32")))
    monkeypatch.setattr(HostTarget, "follow", lambda *_: None)  # That asks for the index.
    tune_apart(DEFAULT._replace(cached_table_bytes=10_000))
    x = np.zeros((rows, width), np.float32)
    so.gather(x, np.arange(rows)[::step], 0)
    assert x.any() == is_prefetched


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("cached_table_bytes", [0, 1 << 20])
@pytest.mark.parametrize("edges", [5, 35, 36, 37, 40_001])
def test_narrow_rows_are_gathered_with_prefetching_and_without(tune, edges, cached_table_bytes):
    """Neither a sample of the index nor a later edge may lie beyond it."""
    tune(DEFAULT._replace(cached_table_bytes=cached_table_bytes))
    x, shuffled = features((900, 3)), GRAPHS["power_law"](edges, 900)
    for index in (shuffled, np.sort(shuffled)):
        for at_end in (False, True):
            np.testing.assert_array_equal(so.gather(x, between_guard_pages(index, at_end), 0), x[index])


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((56,), np.float32),
        ((289,), np.float32),
        ((135,), np.float64),
        ((100,), BFLOAT16),
        ((330,), BFLOAT16),
        ((421,), E5M2),
        ((4, 16), np.float32),
        ((9, 70), np.float32),
        ((2, 277), BFLOAT16),
    ],
)
def test_rows_have_the_same_bits_from_both_ends(tune, shape, dtype):
    """Unrolled and in a loop, with heads, a middle that no pair of lines covers, and a vector that is moved back."""
    source, target = np.random.default_rng(0).integers(0, 90, (2, 700))
    x, weight, edge_index = features((90, *shape), dtype), features((700, *shape[:-1])), np.stack([source, target])
    results = []
    for overruns_rows in (False, True):
        tune(DEFAULT._replace(overruns_rows=overruns_rows))
        results.append([so.propagate(x, edge_index, weight, reduce) for reduce in ("sum", "max")])
        if dtype != E5M2:
            results[-1] += [*so.scatter_max(x[source], target, 0), so.edge_dot(x, x, edge_index)]
    expected, _ = expected_of("sum", x[source].astype(float) * weight[..., None], target, 90)
    reference.assert_matches(results[1][0], expected, results[1][0].dtype, magnitude=10)
    for in_order, from_both_ends in zip(*results, strict=True):
        assert in_order.tobytes() == from_both_ends.tobytes()


@pytest.mark.parametrize("width", [32, 100, 260])
def test_a_stream_beyond_the_cache_has_the_same_bits_under_every_tuning(tune, width):
    edges = BEYOND_CACHE // (4 * width) + 1
    index, src = np.sort(GRAPHS["power_law"](edges, 500)), features((edges, width))
    assert_every_tuning_gives_the_same_sum(tune, lambda: so.segment_csr(src, offsets_of(index, 500)), src, index, 500)


@pytest.mark.parametrize(("width", "dtype"), [(16, np.float32), (128, np.float32), (40, BFLOAT16), (260, BFLOAT16)])
def test_a_stream_of_short_groups_has_the_same_bits_under_every_tuning(tune, width, dtype):
    edges = BEYOND_CACHE // (np.dtype(dtype).itemsize * width) + 1
    size = edges // 3
    index, src = np.sort(GRAPHS["hub"](edges, size)), features((edges, width), dtype)
    assert_every_tuning_gives_the_same_sum(tune, lambda: so.segment_csr(src, offsets_of(index, size)), src, index, size)


@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.parametrize("tuning", [DEFAULT, SKYLAKE], ids=["default", "skylake"])
def test_a_sort_that_is_partitioned_for_its_many_groups(monkeypatch, tune, tuning, graph):
    """On both sides of each threshold, and again when the calls are replayed."""
    tune(tuning)
    partitions, partition = [], sorting.Partition
    monkeypatch.setattr(host.sorting, "Partition", lambda *fields: partitions.append(fields) or partition(*fields))
    many, enough = tuning.partitions_from, host.WORTH_THREADS
    for edges, size in [(enough, many - 1), (enough - 1, many), (enough, many), (70_000, 9 * many)] * 3:
        index = GRAPHS[graph](edges, size)
        groups = so.Groups(index, size)
        np.testing.assert_array_equal(groups.counts, np.bincount(index, minlength=size))
        np.testing.assert_array_equal(groups._order, np.argsort(index, kind="stable"))
    assert partitions


@pytest.mark.parametrize("edges", [sorting.CACHED_ORDER + 5, host.WORTH_PARTITIONING + 5])
@pytest.mark.parametrize("tuning", TUNINGS.values(), ids=TUNINGS)
def test_a_sort_beyond_the_cache(tune, tuning, edges):
    tune(tuning)
    index = GRAPHS["power_law"](edges, 300_000)
    for _ in range(3):  # The third is replayed.
        np.testing.assert_array_equal(so.Groups(index)._order, np.argsort(index, kind="stable"))
