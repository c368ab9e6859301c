"""What only the emulated device can show: counts of accesses, other schedules and other compute capabilities."""

import re

import pytest

from .libraries import IS_EMULATED
from .processes import run_python

pytestmark = pytest.mark.skipif(not IS_EMULATED, reason="needs the emulated device")

EDGES = 60_000
COUNTED = f"""
import sys, numpy as np, scatterops as so
from tests import graphs, libraries
gpu = libraries.Numba()
for graph in ("power_law", "hub"):
    index = graphs.GRAPHS[graph]({EDGES}, 6000)
    sources = np.random.default_rng(0).integers(0, 6000, {EDGES})
    keys, indptr = gpu.make(np.sort(index)), gpu.make(graphs.offsets_of(index, 6000))
    groups = so.Groups(gpu.make(index), 6000)
    shuffled, csr = (so.Graph(gpu.make(np.stack([sources, targets])), 6000) for targets in (index, np.sort(index)))
    shuffled.targets, csr.targets
    for dtype in (np.dtype(np.float32), libraries.BFLOAT16):
        src, x, weight = (gpu.make(np.ones(shape, dtype)) for shape in (({EDGES}, 64), (6000, 64), {EDGES}))
        calls = dict(
            segment_csr=lambda: so.segment_csr(src, indptr),
            segment_coo=lambda: so.segment_coo(src, keys, dim_size=6000, reduce="mean"),
            scatter=lambda: so.scatter_max(src, groups, 0),
            softmax=lambda: so.scatter_softmax(src, groups, 0),
            propagate=lambda: so.propagate(x, shuffled),
            weighted=lambda: so.propagate(x, csr, weight),
            permuted=lambda: so.propagate(x, shuffled, weight),
            edge_dot=lambda: so.edge_dot(x, x, shuffled),
            gather=lambda: so.gather(x, groups, 0),
        )
        for name, call in calls.items():
            so.synchronize()
            print("CALL", name, graph, dtype.itemsize, file=sys.stderr, flush=True)
            call()
    so.synchronize()
    print("CALL setup", file=sys.stderr, flush=True)
"""


def number(pattern, text):
    return float(re.search(pattern, text)[1])


def test_counts_at_width_64():
    calls = [call for call in run_python(COUNTED, EMUGPU_STATS=1).split("CALL ")[1:] if not call.startswith("setup")]
    assert len(calls) == 36
    for call in calls:
        name, _, item = call.split()[:3]
        launches = call.split("counts (not timing) for ")[1:]
        main = max(
            launches,
            key=lambda launch: ("reduce_segments" in launch, number(r"global loads: \d+, (\d+) bytes", launch)),
        )
        loads = re.search("global loads: .*", main)[0]
        rows = 2 if name == "edge_dot" else 1  # It has a row at each end.
        assert number(r"128-bit x(\d+)", loads) * 16 == rows * EDGES * 64 * int(item), call
        # A 2-byte weight in the caller's order has a sector to itself: 138 of an edge's 168 bytes is the most, 82%.
        assert number(r"(\d+)% of sector bytes", loads) >= (81 if (name, item) == ("permuted", "2") else 90), call
        assert number(r"\(([\d.]+)x the mean\)", main) <= 4, call
        assert "global atomics" not in call
        assert all("spills of 0 bytes stored" in launch for launch in launches), call


@pytest.mark.parametrize(("capability", "seed"), [("7.5", 1), ("8.0", 2), ("9.0", 3)])
def test_other_capabilities_and_schedules(capability, seed):
    """They share one disk cache, and memory is freed at once, so that a pointer that outlives its array shows."""
    program = """
        import numpy as np
        from tests import libraries, test_kernels
        gpu = libraries.Numba()
        test_kernels.test_families_agree_with_the_loop(gpu, "hub", 24, libraries.BFLOAT16)
        test_kernels.test_families_agree_with_the_loop(gpu, "power_law", 1, np.float32)
        test_kernels.test_all_256_codes_of_fp8(gpu, libraries.E4M3, 16)
    """
    run_python(program, EMUGPU_CC=capability, EMUGPU_SEED=seed, NUMBA_CUDA_MAX_PENDING_DEALLOCS_COUNT=0)
