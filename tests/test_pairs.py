"""bfloat16 that is decoded in pairs, and 16-bit products that are fused, against float32 on the same numbers."""

import numpy as np
import pytest

import scatterops as so
from scatterops._kernels.cpu import tiling

from .graphs import GRAPHS, offsets_of
from .libraries import BFLOAT16
from .specialisations import stop_replaying

EDGES, NODES = 6000, 200
WIDTHS = [16, 27, 64, 67, 131, 270]  # unrolled and in a loop, with a last vector moved back by odd and even numbers


@pytest.fixture(autouse=True)
def tiles(monkeypatch, request):
    """Every processor pairs as AVX2 does, unless a test names the bytes in a register."""
    chosen, choose = [], tiling._tile
    monkeypatch.setattr(tiling, "vector_bytes", lambda: getattr(request, "param", 32))
    monkeypatch.setattr(tiling, "_tile", lambda *key: chosen.append(choose(*key)) or chosen[-1])
    stop_replaying(monkeypatch)
    yield
    assert any(tile.is_paired for tile in chosen)


def halves(*shape, dtype=BFLOAT16):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def assert_rounds(found, single):
    assert found.dtype.itemsize == 2
    np.testing.assert_array_equal(found.astype(np.float32), single.astype(found.dtype).astype(np.float32))


@pytest.mark.parametrize(
    ("tiles", "width"), [*((32, width) for width in WIDTHS), (64, 131), (64, 256), (64, 270)], indirect=["tiles"]
)
def test_segments_and_a_start_that_joins(width):
    src, start, indptr = halves(EDGES, width), halves(NODES, width), offsets_of(GRAPHS["hub"](EDGES, NODES), NODES)
    src[5, 3], src[90, -1], src[90, -2] = np.nan, np.inf, -np.inf
    single = src.astype(np.float32)
    for reduce in ("sum", "max"):
        assert_rounds(so.segment_csr(src, indptr, reduce=reduce), so.segment_csr(single, indptr, reduce=reduce))
    assert_rounds(so.segment_csr(src, indptr, start.copy()), so.segment_csr(single, indptr, start.astype(np.float32)))


@pytest.mark.parametrize(("tiles", "width"), [(32, 27), (64, 131)], indirect=["tiles"])
@pytest.mark.parametrize("name", ["mean", "mul", "logsumexp", "std"])
def test_other_reducers(name, width):
    src, index, scatter = halves(EDGES, width), GRAPHS["power_law"](EDGES, NODES), getattr(so, f"scatter_{name}")
    assert_rounds(scatter(src, index, 0), scatter(src.astype(np.float32), index, 0))


@pytest.mark.parametrize(
    ("tiles", "shape"),
    [(32, (27,)), (32, (100,)), (32, (270,)), (32, (3, 29)), (64, (200,)), (64, (270,)), (64, (2, 131))],
    indirect=["tiles"],
)
def test_weighted_sums(shape):
    edge_index = np.stack([GRAPHS["power_law"](EDGES, NODES), GRAPHS["hub"](EDGES, NODES)])
    for dtype in (BFLOAT16, np.float16):
        x, weight = halves(NODES, *shape, dtype=dtype), halves(EDGES, *shape[:-1], dtype=dtype)
        expected = so.propagate(x.astype(np.float32), edge_index, weight.astype(np.float32))
        assert_rounds(so.propagate(x, edge_index, weight), expected)
        np.testing.assert_array_equal(so.propagate(x, edge_index, weight.astype(np.float32)), expected, strict=True)


@pytest.mark.parametrize("width", WIDTHS)
def test_a_dot_product_counts_each_column_once(width):
    """Each row of the identity picks one column."""
    x, columns = halves(1, width), np.arange(width)
    found = so.edge_dot(np.eye(width).astype(BFLOAT16), x, np.stack([columns, 0 * columns]))
    assert found.tobytes() == x.tobytes()


def test_every_value_is_read_and_rounded_in_either_half_of_a_pair():
    values = np.arange(2**16, dtype=np.uint16).view(BFLOAT16)
    for shift in (0, 1):
        first, second = (np.roll(values, shift + step).reshape(-1, 16) for step in (0, 301))
        with np.errstate(all="ignore"):
            expected = first.astype(np.float32) + second.astype(np.float32)
            assert_rounds(so.segment_csr(np.hstack([first, second]).reshape(-1, 16), np.arange(0, 8193, 2)), expected)
