"""Results and scratch below the size that is recycled."""

import platform
import re
import tracemalloc

import numpy as np
import pytest

import scatterops as so

from .processes import run_python

CALLS = {
    "gather": "so.gather(values, index, 0)",
    "softmax": "so.scatter_softmax(values, index, 0, 100_000)",
    "Groups": "so.Groups(index, 100_000)",
    "Graph": "so.Graph(edges, 100_000)",
}


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="counts on glibc's malloc")
@pytest.mark.parametrize("call", CALLS)
def test_a_loop_of_calls_keeps_its_pages(call):
    """The process has freed nothing larger, from which malloc would have learnt to keep them."""
    program = f"""
        import resource, numpy as np, scatterops as so
        edges, values = np.random.randint(100_000, size=(2, 300_000)), np.ones(300_000, np.float32)
        index, faults = edges[1], []
        for _ in range(21):
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            {CALLS[call]}
            faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
        print(sorted(faults)[10])
    """
    run_python(program)  # Compiling frees large blocks too.
    assert int(run_python(program)) < 20


def test_a_numpy_result_is_allocated_once():
    src, index = np.ones((10, 64), np.float32), np.zeros(10_000, np.int64)
    for _ in range(3):  # It is compiled and planned first.
        so.gather(src, index, 0)
    tracemalloc.start()
    result = so.gather(src, index, 0)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert result.nbytes <= peak < 1.1 * result.nbytes


@pytest.mark.parametrize("shape", [(2**45, 3), (2**55, 4096)])
def test_a_numpy_result_that_is_too_large_is_named(shape):
    with pytest.raises(MemoryError, match=re.escape(f"float32 array of shape {shape}")):
        so.scatter_sum(np.ones((2, shape[1]), np.float32), np.array([0, 1]), 0, dim_size=shape[0])
