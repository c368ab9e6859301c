"""A plan made for one length must give, at any other, exactly what the ordinary code gives."""

import types

import numpy as np
import pytest

import scatterops as so
from scatterops._frameworks import Framework
from scatterops._frameworks.numpy import NumPy
from scatterops._kernels import replay
from scatterops._kernels.cpu import tiling
from scatterops._kernels.cpu.locality import LARGE
from scatterops._kernels.unknowns import Script

from .libraries import E4M3
from .paths import calls_to
from .specialisations import stop_replaying

LENGTHS = [(5, 3), (7, 2), (0, 4), (1, 1), (0, 0), (17, 40), (300, 9), (3000, 1), (70_000, 500), (90_000, 30_000)]
LENGTHS = [*LENGTHS, (40_000, 35_000), (50_000, 70_000), (900, 60_000)] * 2


def calls_on(edges, nodes, row):
    rng = np.random.default_rng(edges)
    src, x = (rng.standard_normal((length, *row)).astype(np.float32) for length in (edges, nodes))
    ends = rng.integers(0, max(nodes, 1), (2, edges))
    index, indptr = ends[1], np.searchsorted(np.sort(ends[1]), np.arange(nodes + 1))
    expanded = np.broadcast_to(index.reshape(-1, *[1] * len(row)), src.shape)
    return [
        so.scatter_sum(src, expanded, 0, dim_size=nodes),
        *so.scatter_max(src, index, 0, dim_size=nodes),
        so.segment_mean_coo(src, np.sort(index), dim_size=nodes),
        so.segment_csr(src, indptr),
        so.gather_csr(x, indptr),
        so.scatter_mul(src, index.astype(np.int32), 0),
        so.gather(x, so.Groups.from_indptr(indptr), 0),
        so.scatter_softmax(src, so.Groups(index, nodes), 0),
        so.scatter_median(src, index, 0, nodes),
        so.propagate(x, so.Graph(ends, nodes), src),
        so.edge_dot(x, x, ends),
        so.quantize(src, E4M3)[0].view(np.uint8),
        so.scatter_sum(src, index, 0, out=x.copy()),
        *so.scatter_min(src, index, 0, out=x.copy()[::-1]),
        so.scatter_mean(src, index, 0, out=np.asfortranarray(x.copy())),
        so.gather(x, index, 0, out=np.empty_like(src)),
    ]


@pytest.fixture(params=["whole calls", "primitives"])
def level(request, monkeypatch):
    """Without a sketch, as for arrays of several libraries, only the primitive is replayed. Gives the levels."""
    if request.param == "primitives":
        monkeypatch.setattr(NumPy, "sketch", Framework.sketch)
    return 1 if request.param == "primitives" else 2


@pytest.mark.parametrize("row", [(), (24,)])
def test_plans_hold_at_every_length(level, row, monkeypatch):
    replayed = [calls_on(*lengths, row) for lengths in LENGTHS]
    stop_replaying(monkeypatch)
    for lengths, found in zip(LENGTHS, replayed, strict=True):
        for result, expected in zip(found, calls_on(*lengths, row), strict=True):
            np.testing.assert_array_equal(result, expected, strict=True)


def test_one_plan_serves_batches_of_changing_length(level, monkeypatch):
    planned = calls_to(monkeypatch, replay.Planner, "__init__")
    for edges in range(100, 140):
        assert so.scatter_sum(np.ones((edges, 8)), np.arange(edges) // 4, 0).sum() == 8 * edges
    assert len(planned) == level
    with pytest.raises(IndexError, match="has 24 at position 96"):
        so.scatter_sum(np.ones((100, 8)), np.arange(100) // 4, 0, dim_size=24)


def test_a_replayed_call_checks_before_it_writes_to_out(level):
    x, out = np.ones((4, 3)), np.zeros((100, 3))
    for _ in range(3):
        assert so.gather(x, np.zeros(100, int), 0).all() and so.gather(x, np.zeros(100, int), 0, out.copy()).all()
        with pytest.raises(IndexError, match="has 4 at position 96"):
            so.gather(x, np.arange(100) // 24, 0, out)
        assert not out.any()


def test_a_large_out_does_not_prevent_a_plan(level, monkeypatch):
    planned, out = calls_to(monkeypatch, replay.Planner, "__init__"), np.zeros(LARGE, np.float32)
    for edges in range(100, 110):
        so.scatter_sum(np.ones(edges, np.float32), np.arange(edges), out=out)
    assert len(planned) == level and out[98:111].tolist() == [10, 10, *range(9, 0, -1), 0, 0]


def test_planning_is_rationed(level, monkeypatch):
    monkeypatch.setattr(replay, "SECONDS_FOR_A_PLAN", 1)
    planned = calls_to(monkeypatch, replay.Planner, "__init__")
    for seconds, plans in [(0, replay.PLANS_AT_ONCE + 1), (5, 5)]:
        monkeypatch.setattr(replay, "time", types.SimpleNamespace(monotonic=lambda now=seconds: now))
        planned.clear()
        for length in [*range(1, 300)] * 2:
            assert so.scatter_sum(np.ones((2, length)), np.zeros(length, int)).tolist() == [[length]] * 2
        assert len(planned) == plans


def test_a_plan_may_be_the_first_to_meet_a_width():
    """The empty call launches nothing, so the next one is planned before any tile of its width is known."""
    tiling._tile.cache_clear()
    for rows in (0, 5, 7, 7):
        codes, scale = so.quantize(np.full((rows, 11), 896, np.float32), E4M3, per_row=True)
        assert (codes.astype(float) == 448).all() and scale.tolist() == [2] * rows


def test_every_look_at_an_unknown_leaves_a_guard():
    def replayed(function):
        script = Script()
        script.add(f"return {function(script.unknown('n', 6))!r}")
        return [script.function("n", {})(n) for n in (6, 9, 0)]

    assert replayed(lambda n: -(-n // 4) * 2 + 1) == [5, 7, 1]
    assert replayed(lambda n: max(n, 2)) == [6, 9, None]
    assert replayed(lambda n: 18 // n if n else 0) == [3, 2, None]
    assert replayed(lambda n: len(range(n))) == replayed(lambda n: {6: 6}[n]) == [6, None, None]
