"""Long rows in bands of columns, against the same rows whole."""

import sys

import numpy as np
import pytest

import scatterops as so
from scatterops._kernels.cpu import bands, tiling
from scatterops._kernels.cpu.tuning import ZEN3

from . import reference
from .graphs import GRAPHS, offsets_of, with_sources
from .libraries import BFLOAT16, E4M3
from .paths import between_guard_pages, bits_of
from .samples import expected_of, features

EDGES, GROUPS = 3000, 300


@pytest.fixture
def cuts(monkeypatch, tune):
    """The bands of each reduction so far, on Zen 3's registers."""
    found, cut = [], bands.cut

    def record(*facts):
        tile = cut(*facts)
        found.append(tile.bands)
        return tile

    tune(ZEN3)
    monkeypatch.setattr(tiling, "vector_bytes", lambda: 32)
    monkeypatch.setattr(bands, "cut", record)
    return found


@pytest.fixture
def assert_same_bits(tune, cuts):
    def check(call):
        tune(ZEN3._replace(takes_bands=False))
        whole = bits_of(call())
        cuts.clear()
        tune(ZEN3)
        assert bits_of(call()) == whole
        assert cuts
        assert all(cuts)

    return check


def awkward(width, dtype):
    """Two batches of strided rows with ties, infinities, NaNs and negative zeros."""
    src = features((2, EDGES, width + 1), dtype)[..., 1:]
    src[0, ::300], src[0, 7::300], src[1, :, :9], src[1, :, 9] = np.nan, -np.inf, src[1, :, :9].round(), -0.0
    src[1, :, -1] = -np.inf
    return src


@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.parametrize(("width", "dtype"), [(133, BFLOAT16), (261, BFLOAT16), (165, np.float16)])
def test_sorted_rows_keep_their_bits(assert_same_bits, graph, width, dtype):
    """With rows in no group, and a start that joins."""
    src, start = awkward(width, dtype), features((2, GROUPS, width), dtype, seed=1)
    for edges in (1, 900, EDGES - 100):
        indptr = offsets_of(GRAPHS[graph](edges, GROUPS), GROUPS)[None] + 50
        assert_same_bits(
            lambda indptr=indptr: [
                *(so.segment_csr(src, indptr, reduce=reduce) for reduce in ("sum", "mean", "max")),
                *so.segment_min_csr(src, indptr),
                so.segment_csr(src, indptr, start.copy()),
            ]
        )


@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.parametrize(("width", "dtype"), [(133, BFLOAT16), (277, np.float32), (99, np.float64)])
def test_scattered_rows_keep_their_bits(assert_same_bits, graph, width, dtype):
    src, start = awkward(width, dtype), features((2, GROUPS, width), dtype, seed=1)
    groups = so.Groups(np.random.default_rng(0).permutation(GRAPHS[graph](EDGES, GROUPS)), GROUPS)
    assert_same_bits(
        lambda: [
            *(so.scatter(src, groups, 1, reduce=reduce) for reduce in ("sum", "mean", "min")),
            *so.scatter_max(src, groups, 1, start.copy()),
            so.scatter_sum(src, groups, 1, start.copy()),
        ]
    )


@pytest.mark.parametrize("width", range(129, 193, 8))
def test_every_length_of_the_last_band(cuts, width):
    index, src = GRAPHS["power_law"](500, 40), features((500, width))
    total, _ = expected_of("sum", src, index, 40)
    reference.assert_matches(so.scatter_sum(src, so.Groups(index, 40), 0), total, src.dtype, magnitude=100)
    assert cuts == [(8, (width // 8 - 4) % 8 + 5)]


@pytest.mark.parametrize("rows", [0, 1, bands.ROWS - 1, bands.ROWS, bands.ROWS + 1, 2 * bands.ROWS])
def test_groups_that_end_at_and_around_a_block_of_rows(cuts, rows):
    src = features((3 * rows + 1, 100))
    peak, arg = so.segment_max_csr(src, np.arange(4) * rows)
    expected_peak, expected_arg = expected_of("max", src, np.arange(3).repeat(rows), 3)
    np.testing.assert_array_equal(peak, expected_peak)
    np.testing.assert_array_equal(arg, expected_arg)
    assert cuts == [(4, 5)]


@pytest.mark.parametrize(
    ("row", "weight_row", "dtype"),
    [
        ((200,), (), np.float32),
        ((200,), (200,), np.float32),
        ((8, 32), (8,), np.float32),
        ((3, 107), (3,), BFLOAT16),
        ((2, 140), (2,), np.float32),
        ((200,), (), E4M3),
    ],
)
@pytest.mark.parametrize("is_in_order", [False, True])
def test_weighted_source_rows_keep_their_bits(assert_same_bits, row, weight_row, dtype, is_in_order):
    targets = np.random.default_rng(0).permutation(GRAPHS["power_law"](EDGES, GROUPS))
    graph = so.Graph(with_sources(np.sort(targets) if is_in_order else targets, GROUPS), GROUPS)
    x, weight = features((GROUPS, *row), dtype), features((EDGES, *weight_row), np.float32 if dtype == E4M3 else dtype)
    assert_same_bits(lambda: [so.propagate(x, graph, weight)])


@pytest.mark.parametrize(("row", "reduce"), [((200,), "sum"), ((200,), "max"), ((4, 50), "sum"), ((4, 25), "max")])
def test_gradients_keep_their_bits(tune, cuts, row, reduce):
    torch = pytest.importorskip("torch")
    graph = so.Graph(torch.from_numpy(with_sources(GRAPHS["power_law"](EDGES, GROUPS), GROUPS)), GROUPS)
    leaves = [torch.from_numpy(features(shape)).requires_grad_() for shape in ((GROUPS, *row), (EDGES, *row[:-1]))]
    results = []
    for tuning in (ZEN3._replace(takes_bands=False), ZEN3):
        tune(tuning)
        out = so.propagate(leaves[0], graph, leaves[1], reduce)
        results.append(bits_of(array.detach().numpy() for array in (out, *torch.autograd.grad(out, leaves, out))))
    assert results[0] == results[1]
    assert any(cuts)


@pytest.mark.parametrize(("width", "dtype"), [(48, np.float32), (133, BFLOAT16), (37, np.float64)])
def test_a_variance_keeps_its_bits(assert_same_bits, width, dtype):
    src, groups = awkward(width, dtype), so.Groups(GRAPHS["power_law"](EDGES, GROUPS), GROUPS)
    assert_same_bits(lambda: [so.scatter_var(src, groups, 1), so.scatter_std(src, groups, 1)])


@pytest.mark.parametrize("register_bytes", [16, 64])
def test_other_registers_keep_the_bits(monkeypatch, assert_same_bits, register_bytes):
    monkeypatch.setattr(tiling, "vector_bytes", lambda: register_bytes)
    src, groups = awkward(301, BFLOAT16), so.Groups(GRAPHS["power_law"](EDGES, GROUPS), GROUPS)
    assert_same_bits(
        lambda: [so.scatter_sum(src, groups, 1), so.scatter_var(src, groups, 1), *so.scatter_max(src, groups, 1)]
    )


def test_a_few_groups_of_a_large_out(cuts):
    index, src = GRAPHS["power_law"](500, 20_000), features((500, 200))
    out = so.scatter_sum(src, index, 0, np.ones((20_000, 200), np.float32))
    reference.assert_matches(out, expected_of("sum", src, index, 20_000)[0] + 1, src.dtype, magnitude=100)
    assert any(cuts)


@pytest.mark.parametrize("width", [256, 264])
def test_a_stream_that_is_written_around_the_cache(assert_same_bits, width):
    src = features((66_000, width), BFLOAT16)
    indptr = np.arange(0, len(src) + 1, 3)
    assert_same_bits(lambda: [so.segment_csr(src, indptr)])


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("at_end", [False, True])
def test_nothing_is_read_beyond_the_rows_or_their_order(cuts, at_end):
    index, src = GRAPHS["power_law"](333, 40), between_guard_pages(features((333, 197)), at_end)
    order = between_guard_pages(np.argsort(index, kind="stable"), at_end)
    groups = so.Groups._of(index, offsets_of(index, 42), order, 42)
    reference.assert_matches(so.scatter_sum(src, groups, 0), expected_of("sum", src, index, 42)[0], src.dtype, 100)
    np.testing.assert_array_equal(so.scatter_max(src, groups, 0), expected_of("max", src, index, 42))
    assert all(cuts)
