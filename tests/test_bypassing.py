"""Outputs that are written around the cache, on whichever x86 runs the tests."""

import mmap
import sys

import numpy as np
import pytest

import scatterops as so
from scatterops._frameworks.numpy import aligned_bytes
from scatterops._kernels.cpu import compiler, launching, pages
from scatterops._kernels.cpu.target import HostTarget
from scatterops._kernels.cpu.tuning import ZEN3
from scatterops._kernels.values import constant

from .graphs import GRAPHS, offsets_of
from .libraries import BFLOAT16
from .paths import bits_of
from .samples import features

pytestmark = pytest.mark.skipif(not compiler.processor().register_bits, reason="needs AVX2")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
NEVER, ALWAYS = ZEN3._replace(bypasses_from=None), ZEN3._replace(bypasses_from=0)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((12,), np.float32),
        ((20,), np.float32),
        ((27,), np.float32),
        ((148,), np.float32),
        ((3, 12), np.float32),
        ((3, 60), np.float32),
        ((10,), np.float64),
        ((24,), BFLOAT16),
        ((88,), BFLOAT16),
        ((48,), np.int8),
    ],
)
def test_the_bits_are_the_same(tune, shape, dtype):
    """With batches, split and empty groups, an arg, a vector that is moved back, and edges in no group."""
    index = GRAPHS["power_law"](9000, 400)
    src, indptr = (10 * features((2, 9000, *shape))).astype(dtype), offsets_of(index, 400)[None]
    results = []
    for tuning in (NEVER, ALWAYS):
        tune(tuning)
        found = [so.segment_csr(src, indptr), *so.scatter_max(src, index, 1, dim_size=400)]
        found += [so.gather_csr(found[0], np.minimum(indptr, 8990), np.ones_like(src)), so.gather(found[0], index, 1)]
        if dtype != np.int8:
            found.append(so.propagate(src[0, :400], np.stack([index[::-1], index]), features((9000, *shape[:-1]))))
        results.append(bits_of(found))
    np.testing.assert_array_equal(found[4], found[0][:, index])
    assert results[0] == results[1]


@pytest.fixture
def writes_zeros(monkeypatch, tune_apart):
    """From 100,000 bytes. That shows which way a call took."""
    monkeypatch.setattr(
        HostTarget, "store_uncached", lambda self, at, value: self.store(at, constant(0, value.kind, value.lanes))
    )
    tune_apart(ZEN3._replace(bypasses_from=100_000))


def rows_at(offset, rows, stride, width, batches=1, gap=0):
    memory = aligned_bytes(offset + batches * (rows * stride + gap))
    memory[:] = 0xFF
    return np.ndarray((batches, rows, width), np.float32, memory, offset, (rows * stride + gap, stride, 4))


@linux_only
@pytest.mark.parametrize(
    ("layout", "bypasses"),
    [
        ((0, 2000, 64, 16), True),
        ((16, 2000, 80, 20), True),
        ((64, 2000, 128, 16), True),
        ((0, 1000, 64, 16, 2), True),
        ((0, 1000, 64, 16), False),  # small
        ((4, 2000, 64, 16), False),  # Each of these three would fault.
        ((0, 2000, 72, 18), False),
        ((0, 1000, 64, 16, 2, 8), False),
        ((16, 2000, 128, 16), False),  # Each of these two would write parts of lines.
        ((0, 2000, 128, 20), False),
    ],
)
def test_which_outputs_go_around_the_cache(writes_zeros, layout, bypasses):
    out = rows_at(*layout)
    so.gather(np.ones((len(out), 1, out.shape[2]), np.float32), np.zeros(out.shape[1], int), 1, out=out)
    assert (out == (0 if bypasses else 1)).all()


def test_a_reduction_counts_what_it_reads(writes_zeros):
    for edges, bypasses in ((300, False), (3000, True)):
        out = so.segment_csr(np.ones((edges, 64), np.float32), np.arange(0, edges + 1, 10))
        assert (np.median(out) == 0) == bypasses


@pytest.mark.parametrize(("width", "bypasses"), [(8, False), (12, False), (16, True), (20, True)])
def test_a_reduction_needs_rows_of_a_whole_line(writes_zeros, width, bypasses):
    out = so.segment_csr(np.ones((9000, width), np.float32), np.arange(0, 9001, 10))
    assert np.median(out) == (0 if bypasses else 10)


@linux_only
def test_fresh_pages_go_through_the_cache(writes_zeros):
    out = np.frombuffer(mmap.mmap(-1, 256_000), np.float32).reshape(-1, 16)
    for expected in (1, 0):
        so.gather(np.ones((1, 16), np.float32), np.zeros(len(out), int), 0, out=out)
        assert (out == expected).all()


def test_a_replayed_call_asks_about_its_own_pages(monkeypatch, writes_zeros):
    for is_present in (False, True) * 3:
        monkeypatch.setattr(pages, "is_present", lambda address, answer=is_present: answer)
        assert (so.gather(np.ones((1, 16), np.float32), np.zeros(4000, int), 0) == (not is_present)).all()


def test_the_stores_survive_optimisation(monkeypatch, tune):
    """A row of one 16-byte vector has the same store in both branches."""
    kernels, compiled = [], launching.compiled
    monkeypatch.setattr(launching, "compiled", lambda *key: kernels.append(key) or compiled(*key))
    tune(ALWAYS)
    for width in (4, 64):
        src = np.ones((20, width), np.float32)
        so.segment_csr(src, np.array([0, 20])), so.gather(src, np.zeros(3, int), 0)
    built, cfunc = [], compiler.numba.cfunc
    monkeypatch.setattr(
        compiler.numba, "cfunc", lambda *a, **k: lambda entry: built.append(cfunc(*a, **k)(entry)) or built[-1]
    )
    for key in kernels:
        compiler._build(*key)
    assert ["movnt" in function._library.get_asm_str() for function in built] == [True] * 4
