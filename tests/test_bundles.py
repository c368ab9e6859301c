"""Chunks that one task takes together, as a braid or in slabs, against the same chunks alone."""

import functools

import numpy as np
import pytest

import scatterops as so
from scatterops._kernels.cpu import braid, bundles, slabs, threads, tiling
from scatterops._kernels.cpu.tuning import ZEN3

from . import reference
from .graphs import GRAPHS, offsets_of
from .libraries import BFLOAT16
from .paths import between_guard_pages, bits_of, calls_to
from .samples import expected_of, features
from .specialisations import stop_replaying


@pytest.fixture(autouse=True)
def _as_on_zen3(monkeypatch, tune):
    """Wider vectors would hold some of these rows in registers, and such rows take no slabs."""
    tune(ZEN3)
    monkeypatch.setattr(tiling, "vector_bytes", lambda: 32)


@pytest.fixture
def bundle(monkeypatch):
    """Sets whether inputs of any size are bundled."""
    stop_replaying(monkeypatch)
    return lambda is_on: monkeypatch.setattr(bundles, "are_worthwhile", lambda *_: is_on)


@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.parametrize(("width", "dtype"), [(24, np.float32), (27, np.float64), (130, np.float32), (133, np.float64)])
def test_a_braid_gives_the_bits_of_its_chunks_alone(bundle, graph, width, dtype):
    """With batches, strided rows, rows in no group, a start that joins, and chunks that do not fill the last braid."""
    src, start = features((2, 9000, width + 1), dtype)[..., 1:], features((2, 700, width), dtype, seed=1)
    src[0, ::1000] = np.nan
    for edges in (0, 1, 5000, 8900):
        indptr = offsets_of(GRAPHS[graph](edges, 700), 700)[None] + 50
        results = []
        for is_on in (False, True):
            bundle(is_on)
            results.append([so.segment_csr(src, indptr, reduce=reduce) for reduce in ("sum", "mean", "max")])
            results[-1].append(so.segment_csr(src, indptr, start.copy()))
        for alone, braided in zip(*results, strict=True):
            assert alone.tobytes() == braided.tobytes()


@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.parametrize(("width", "dtype"), [(192, np.float32), (277, np.float32), (99, np.float64)])
def test_slabs_give_the_bits_of_rows_one_by_one(monkeypatch, bundle, graph, width, dtype):
    """With batches, strided rows, ties, infinities and NaNs that must stay in their groups, and a start that joins."""
    src, start = features((2, 3000, width + 1), dtype)[..., 1:], features((2, 300, width), dtype, seed=1)
    src[0, ::300], src[0, 7::300], src[1, :, :9], src[1, :, 9] = np.nan, -np.inf, src[1, :, :9].round(), -0.0
    made = calls_to(monkeypatch, bundles, "Bundles")
    for edges in (70, 1001, 3000):
        rows, index = src[:, :edges], GRAPHS[graph](edges, 300)
        results = []
        for is_on in (False, True):
            bundle(is_on)
            found = [so.scatter(rows, index, 1, None, 300, reduce) for reduce in ("sum", "mean", "min", "mul")]
            found += [*so.scatter_max(rows, index, 1, dim_size=300), so.scatter_sum(rows, index, 1, start.copy())]
            results.append(bits_of(found))
        assert results[0] == results[1]
    assert [size for size, _ in made] == [slabs.ROWS] * 15  # An arg takes bands.


def test_slabs_over_a_few_groups_of_a_large_out(monkeypatch, bundle):
    bundle(True)
    made = calls_to(monkeypatch, bundles, "Bundles")
    index, src = GRAPHS["power_law"](500, 20_000), features((500, 200))
    total, _ = expected_of("sum", src, index, 20_000)
    out = so.scatter_sum(src, index, 0, np.ones((20_000, 200), np.float32))
    reference.assert_matches(out, total + 1, src.dtype, magnitude=100)
    assert made


@pytest.mark.parametrize("at_end", [False, True])
def test_slabs_read_nothing_beyond_the_rows(monkeypatch, bundle, at_end):
    bundle(True)
    made = calls_to(monkeypatch, bundles, "Bundles")
    index, src = GRAPHS["power_law"](333, 40), between_guard_pages(features((333, 197)), at_end)
    total, _ = expected_of("sum", src, index, 40)
    reference.assert_matches(so.scatter_sum(src, index, 0, dim_size=40), total, src.dtype, magnitude=100)
    assert made


@pytest.mark.parametrize(("edges", "width", "size"), [(140_000, 64, braid.STRANDS), (90_000, 192, slabs.ROWS)])
def test_an_input_that_is_large_enough_to_bundle(monkeypatch, edges, width, size, as_if_unsorted):
    made = calls_to(monkeypatch, bundles, "Bundles")
    monkeypatch.setattr(threads, "thread_count", lambda: 2)
    index, src = np.sort(GRAPHS["power_law"](edges, 3000)), features((edges, width))
    total, _ = expected_of("sum", src, index, 3000)
    reduce = so.segment_coo if size == braid.STRANDS else functools.partial(so.scatter, dim=0)
    for _ in range(3):  # A repeated call is bundled too.
        reference.assert_matches(reduce(src, index, dim_size=3000), total, src.dtype, magnitude=1000)
    assert [call[0] for call in made] == [size] * 4  # two calls, and a plan each for the primitive and the whole call


@pytest.mark.parametrize(
    ("width", "dtype", "is_braided"), [(128, np.float32, True), (127, np.float32, False), (256, BFLOAT16, False)]
)
def test_short_groups_are_braided_only_with_long_plain_rows(monkeypatch, width, dtype, is_braided):
    made = calls_to(monkeypatch, bundles, "Bundles")
    monkeypatch.setattr(threads, "thread_count", lambda: 2)
    src = features((69_000, width), dtype)
    found = so.segment_csr(src, np.arange(0, len(src) + 1, 3))
    reference.assert_matches(found, src.astype(float).reshape(-1, 3, width).sum(1), src.dtype)
    assert bool(made) == is_braided
