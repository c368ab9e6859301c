"""Few edges among many groups, of which the CPU reduces only the occupied ones."""

import itertools
import mmap
import tracemalloc

import numpy as np
import pytest

import scatterops as so
from scatterops._kernels.cpu import repeats

from .graphs import GRAPHS
from .libraries import BFLOAT16
from .paths import bits_of, calls_to, numbers
from .processes import run_python
from .samples import expected_of
from .specialisations import stop_replaying

EDGES, GROUPS = 3000, 100_000


@pytest.fixture
def searched(monkeypatch):
    stop_replaying(monkeypatch)
    return calls_to(monkeypatch, repeats, "find_occupied")


def whole_numbers(*shape):
    """Their sums are exact in any order."""
    return np.round(8 * numbers(*shape)) + 0.0


def assert_joined_maximum(values, positions, src, index, start):
    peak, arg = expected_of("max", src, index, GROUPS)
    wins = (arg < len(src)) & (peak > start)
    np.testing.assert_array_equal(values, np.where(wins, peak, start))
    np.testing.assert_array_equal(positions, np.where(wins, arg, len(src)))


@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.parametrize("row", [(), (3,), (20,), (150,)])
def test_a_batch_joins_a_large_out(searched, graph, row):
    index, src, start = GRAPHS[graph](EDGES, GROUPS), whole_numbers(EDGES, *row), whole_numbers(GROUPS, *row)
    np.add.at(total := start.copy(), index, src)
    order = np.argsort(index)
    np.testing.assert_array_equal(so.scatter_sum(src, index, 0, start.copy()), total)
    np.testing.assert_array_equal(so.scatter_sum(src, so.Groups(index, GROUPS), 0, start.copy()), total)
    np.testing.assert_array_equal(so.segment_coo(src[order], index[order], start.copy()), total)
    assert_joined_maximum(*so.scatter_max(src, index, 0, start.copy()), src, index, start)
    assert len(searched) == 4


@pytest.mark.parametrize("row", [(), (16,)])
def test_an_index_for_each_batch(searched, row):
    index, src = np.arange(2000).reshape(2, 1000) // 2 * 7, whole_numbers(2, 1000, *row)
    start = whole_numbers(2, GROUPS, *row)
    np.add.at(total := start.copy(), (np.arange(2)[:, None], index), src)
    np.testing.assert_array_equal(so.scatter_sum(src, index, 1, start.copy()), total)
    for batch in zip(*so.scatter_max(src, index, 1, start.copy()), src, index, start, strict=True):
        assert_joined_maximum(*batch)
    assert len(searched) == 2


@pytest.mark.parametrize("row", [(), (3,)])
def test_empty_groups_are_filled(searched, row):
    index, src = GRAPHS["power_law"](EDGES, GROUPS), whole_numbers(EDGES, *row)
    peak, arg = expected_of("max", src, index, GROUPS)
    values, positions = so.scatter_max(src, index, 0, dim_size=GROUPS)
    np.testing.assert_array_equal(values, peak)
    np.testing.assert_array_equal(positions, arg)
    mean = so.scatter_mean(src, index, 0, dim_size=GROUPS)
    np.testing.assert_allclose(mean, expected_of("mean", src, index, GROUPS)[0], rtol=1e-6)
    signs = so.scatter_mul(np.sign(src), index, 0, dim_size=GROUPS)
    np.multiply.at(expected := np.ones_like(signs), index, np.sign(src))
    np.testing.assert_array_equal(signs, expected)
    assert len(searched) == 3


@pytest.mark.parametrize("stride", [1, 2**10, 987, 6765])
def test_keys_at_any_stride_stay_apart(searched, stride):
    """The hash spreads Fibonacci numbers worst."""
    index, out = np.tile(np.arange(500) * stride, 3), np.zeros(500 * max(stride, 100), np.int8)
    so.scatter_sum(np.ones(1500, np.int8), index, out=out)
    assert searched and (out[index] == 3).all() and np.count_nonzero(out) == 500


@pytest.mark.parametrize("edges", [1, 2, 7, 8, 9, 1001, repeats.CACHED_EDGES + 3])
@pytest.mark.parametrize("together", [1, 2, 3, 10**6])
def test_any_share_of_repeats(searched, edges, together):
    """Pairs make the most shared groups that there can be."""
    groups = 20 * repeats.CACHED_EDGES
    index = np.random.default_rng(edges).permutation(np.arange(edges) // together * 13)
    src, start = whole_numbers(edges, 3), whole_numbers(groups, 3)
    np.add.at(total := start.copy(), index, src)
    np.testing.assert_array_equal(so.scatter_sum(src, index, 0, start.copy()), total)
    np.testing.assert_array_equal(so.scatter_sum(src, index, 0, start.copy("F")), total)
    assert len(searched) == 2


def test_keys_that_all_want_one_slot(searched):
    hashed = np.arange(40 * GROUPS, dtype=np.uint64) * np.uint64(repeats.GOLDEN)
    index, out = np.tile(np.argsort(hashed)[:500], 2), np.zeros(len(hashed), np.int8)
    so.scatter_sum(np.ones(1000, np.int8), index, out=out)
    assert searched and (out[index] == 2).all() and np.count_nonzero(out) == 500


def test_a_hub_does_not_stall(searched):
    """One running float32 total would ignore every term after the first."""
    src = np.ones(1 << 16, np.float32)
    src[0] = 2**24
    out = so.scatter_sum(src, np.zeros(len(src), np.int64), out=np.zeros(1 << 21, np.float32))
    assert searched and out[0] > 2**24 + 0.9 * len(src)


@pytest.mark.parametrize("row", [(), (40,)])
def test_the_bits_do_not_depend_on_threads(monkeypatch, searched, row):
    index, src, results = GRAPHS["power_law"](40_000, 700_000), numbers(40_000, *row), []
    for threads in (1, 3):
        monkeypatch.setattr("scatterops._kernels.cpu.threads.thread_count", lambda count=threads: count)
        results.append(so.scatter_mean(src, index, 0, np.ones((700_000, *row), np.float32)))
    assert len(searched) == 2 and bits_of(results[:1]) == bits_of(results[1:])


@pytest.mark.parametrize(("dtype", "start"), [(np.float32, 2**24), (BFLOAT16, 256)])
@pytest.mark.parametrize("width", [1, 32])
def test_each_output_is_rounded_once(searched, dtype, start, width):
    out = np.full((GROUPS, width), start, dtype)
    so.scatter_sum(np.ones((200, width), dtype), np.arange(200) % 2 * 7, 0, out)
    assert searched and (out[[0, 7]] == start + 100).all() and (out[1:7] == start).all()


@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16, np.int64])
@pytest.mark.parametrize("width", [3, 20])
@pytest.mark.parametrize("layout", ["transposed", "every other column", "reversed columns"])
def test_an_out_whose_features_lie_apart(layout, width, dtype):
    """It gets the bits of a contiguous one, replayed too, and its neighbours in memory stay as they were."""
    start = (4 * numbers(GROUPS, 2 * width)).astype(dtype)
    columns = {"transposed": slice(width), "every other column": slice(0, None, 2)}.get(layout, slice(width, 0, -1))
    for reduce, edges in itertools.product(["sum", "mean", "max"], [EDGES, 0, 257, 1000]):
        index, src = GRAPHS["power_law"](edges, GROUPS), (4 * numbers(edges, width)).astype(dtype)
        memory, expected = start.copy("F" if layout == "transposed" else "C"), start.copy()
        expected[:, columns] = so.scatter(src, index, 0, start[:, columns].copy(), reduce=reduce)
        so.scatter(src, index, 0, memory[:, columns], reduce=reduce)
        assert memory.tobytes() == expected.tobytes()


@pytest.mark.parametrize("width", [8, 20])
def test_either_layout_keeps_the_same_of_two_nans(width):
    src, outs = np.full((1, width), np.nan, np.float32), [np.full((GROUPS, width), -np.nan, "f", o) for o in "CF"]
    assert len(set(bits_of(so.scatter_sum(src, np.array([0]), 0, out) for out in outs))) == 1


def test_a_small_batch_does_not_copy_a_transposed_out():
    index, src, out = np.arange(400) % 200 * 7, np.ones((400, 16), np.float32), np.zeros((16, GROUPS), np.float32).T
    for _ in range(3):  # It is compiled and planned first.
        so.scatter_sum(src, index, 0, out)
    tracemalloc.start()
    so.scatter_sum(src, index, 0, out)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < out.nbytes // 20 and (out[index] == 8).all() and out.sum() == 4 * src.size


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_refused_batch_leaves_out_as_it_was(order):
    out = np.zeros((GROUPS, 16), np.float32, order)
    for _ in range(3):
        with pytest.raises(IndexError, match=f"has {GROUPS} at position 2"):
            so.scatter_sum(np.ones((3, 16), np.float32), np.array([5, 1, GROUPS]), 0, out)
        with pytest.raises(ValueError, match="must ascend"):
            so.segment_coo(np.ones((3, 16), np.float32), np.array([5, 6, 1]), out)
    assert not out.any()


@pytest.mark.skipif(not hasattr(mmap, "PROT_READ"), reason="needs mprotect")
@pytest.mark.parametrize(("groups", "edges"), [(1 << 15, 0), (1 << 15, 50), (1 << 10, 5000)])
def test_the_rows_of_empty_groups_are_not_touched(groups, edges):
    """Where the occupied ones are searched for, and where they are not."""
    run_python(f"""
        import ctypes, mmap, numpy as np, scatterops as so
        out = np.frombuffer(mmap.mmap(-1, {groups} * 256), np.float32).reshape(-1, 64)
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(out[256:].ctypes.data), out[256:].nbytes, 0)
        so.scatter_sum(np.ones(({edges}, 64), np.float32), np.arange({edges}) % 256, 0, out)
        assert out[:256].sum() == 64 * {edges}
    """)


@pytest.mark.parametrize("reduce", ["sum", "max"])
def test_gradients_reach_the_batch_and_out(searched, reduce):
    torch = pytest.importorskip("torch")
    index = torch.from_numpy(GRAPHS["power_law"](EDGES, GROUPS))
    src, start = (torch.from_numpy(numbers(rows, 3)).requires_grad_() for rows in (EDGES, GROUPS))
    ours = so.scatter(src, index, 0, start.clone(), reduce=reduce)
    theirs = start.scatter_reduce(0, index[:, None].expand_as(src), src, reduce.replace("max", "amax"))
    assert searched
    torch.testing.assert_close(*(torch.autograd.grad(result, (src, start), start) for result in (ours, theirs)))


@pytest.mark.parametrize("reduce", ["sum", "max"])
def test_a_lone_table_that_all_threads_clear(monkeypatch, searched, reduce):
    groups = 400_003
    index, src, results = GRAPHS["hub"](50_000, groups), whole_numbers(50_000), []
    for threads in (1, 3):
        monkeypatch.setattr("scatterops._kernels.cpu.threads.thread_count", lambda count=threads: count)
        np.full(2 * groups, np.nan, np.float32)  # The table may get this memory.
        results.append(so.scatter(src, index, dim_size=groups, reduce=reduce))
    assert not searched and bits_of(results[:1]) == bits_of(results[1:])
    np.testing.assert_array_equal(results[0], expected_of(reduce, src, index, groups)[0])


def test_a_helper_that_comes_after_the_call_touches_none_of_its_scratch():
    program = """
        import ctypes, mmap, numpy as np, scatterops as so
        from scatterops._kernels.cpu import launching, threads
        blocks, jobs, run = [], [], threads.run

        def scratch(self, size):
            blocks.append(np.frombuffer(mmap.mmap(-1, size), np.uint8))
            return blocks[-1].ctypes.data

        launching.Launcher.scratch = scratch
        threads.run = lambda kernel, job, *rest: jobs.append((kernel, job)) or run(kernel, job, *rest)
        index = np.random.default_rng(0).integers(1_000_000, size=40_000)
        so.scatter_sum(np.ones((40_000, 4), np.float32), index, 0, np.zeros((1_000_000, 4), np.float32))
        for block in blocks:
            assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(block.ctypes.data), ctypes.c_size_t(block.size), 0)
        for kernel, job in jobs:
            kernel.call(job)
        print(len(jobs))
    """
    assert run_python(program, NUMBA_NUM_THREADS=2).strip() == "2"  # the lone edges, and the shared groups
