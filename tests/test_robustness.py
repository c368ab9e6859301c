"""The faults that a training job meets: forks, threads, races, bad caches, signals and sheer size."""

import signal
import sys
import time

import numpy as np
import pytest

import scatterops as so

from .processes import output_of, run_python, start_python

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

PARALLEL_CALL = """
import numpy as np
def check():
    import scatterops
    index = np.arange(100_000) % 10_000  # Enough groups for a sort, which is a second kernel.
    assert (scatterops.scatter_sum(np.ones((100_000, 16), np.float32), index, 0) == 10).all()
    return 1
"""


@pytest.mark.parametrize("method", ["fork", "spawn"] if sys.platform == "linux" else ["spawn"])
def test_dataloader_workers(tmp_path, method):
    """With scatterops first imported in the worker, after torch's team has run; then after a call in the parent."""
    pytest.importorskip("torch")
    (tmp_path / "job.py").write_text(
        PARALLEL_CALL
        + f"""
import torch
def collate(batch):
    torch.set_num_threads(2)
    return check()
def load():
    options = dict(num_workers=1, collate_fn=collate, multiprocessing_context={method!r}, timeout=120)
    loader = torch.utils.data.DataLoader(range(2), **options)
    assert list(loader) == [1, 1]
if __name__ == "__main__":
    torch.set_num_threads(2)
    torch.ones(4_000_000).exp()
    load(), check(), load(), check()
    assert torch.get_num_threads() == 2
"""
    )
    run_python(f"import runpy; runpy.run_path({str(tmp_path / 'job.py')!r}, run_name='__main__')")


@linux_only
def test_a_fork_while_other_threads_compute_and_compile(tmp_path):
    program = """
import os, threading, time, scatterops
worker = threading.Thread(target=lambda: [check() for _ in range(50)])
worker.start()
for _ in range(3):
    time.sleep(0.1)
    if (child := os.fork()) == 0:
        os._exit(check() - 1)
    assert os.waitpid(child, 0)[1] == 0
worker.join()
"""
    run_python(PARALLEL_CALL + program, NUMBA_CACHE_DIR=tmp_path, NUMBA_NUM_THREADS=3)


@pytest.mark.parametrize("imports", ["numpy", "torch"])
def test_eight_threads_cold(tmp_path, imports):
    pytest.importorskip(imports)
    program = f"""
import concurrent.futures, {imports}
with concurrent.futures.ThreadPoolExecutor(8) as pool:
    assert sum(pool.map(lambda _: check(), range(64))) == 64
"""
    run_python(PARALLEL_CALL + program, NUMBA_CACHE_DIR=tmp_path)


def test_a_cache_that_is_raced_and_then_damaged(tmp_path):
    for process in [start_python(PARALLEL_CALL + "check()", NUMBA_CACHE_DIR=tmp_path) for _ in range(4)]:
        output_of(process)
    first, second, _ = entries = sorted((tmp_path / "scatterops").iterdir())
    whole = second.read_bytes()
    first.write_bytes(first.read_bytes()[:100])
    second.write_bytes(whole[:2000] + bytes(500) + whole[2500:])
    run_python(PARALLEL_CALL + "check()", NUMBA_CACHE_DIR=tmp_path)
    mended = [entry.read_bytes() for entry in entries]
    run_python(PARALLEL_CALL + "import numba; numba.cfunc = None; check()", NUMBA_CACHE_DIR=tmp_path)
    assert [entry.read_bytes() for entry in entries] == mended


@posix_only
def test_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()  # Not even root can make a folder inside a file.
    run_python(PARALLEL_CALL + "check()", NUMBA_CACHE_DIR=tmp_path / "file" / "cache")


@posix_only
def test_a_cache_folder_under_a_tilde(tmp_path):
    run_python(PARALLEL_CALL + "check()", HOME=tmp_path, NUMBA_CACHE_DIR="~/kernels")
    assert any((tmp_path / "kernels" / "scatterops").iterdir())


def test_no_home_folder(tmp_path):
    program = f"import os, pwd; os.chdir({str(tmp_path)!r}); pwd.getpwuid = {{}}.__getitem__; check()"
    run_python(PARALLEL_CALL + program, NUMBA_CACHE_DIR=None, XDG_CACHE_HOME=None, HOME=None)
    assert not list(tmp_path.iterdir())


@posix_only
def test_ctrl_c_in_a_long_loop():
    program = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
check()
for _ in range(20):
    try:
        print("looping", flush=True)
        while True:
            check()
    except KeyboardInterrupt:
        check()
"""
    process = start_python(PARALLEL_CALL + program, NUMBA_NUM_THREADS=3)
    for turn in range(20):
        assert process.stdout.readline() == "looping\n"
        time.sleep(0.002 * turn + 0.005)
        process.send_signal(signal.SIGINT)
    output_of(process)


@linux_only
def test_an_index_of_2_to_the_50_is_refused_under_a_memory_cap():
    run_python("""
        import resource, numpy as np, pytest, scatterops as so
        src, index = np.ones(2), np.array([0, 2**50])
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**30, used + 2**30))
        groups = lambda _, index: so.Groups(index)
        for function in (so.scatter_sum, so.segment_coo, so.scatter_softmax, so.scatter_median, groups):
            with pytest.raises(MemoryError):
                function(src, index)
        with pytest.raises(MemoryError):
            so.gather_csr(src[:1], index)
    """)


def test_more_than_2_to_the_31_elements():
    """Untouched zero pages cost no memory."""
    src = np.zeros(2**31 + 4096, np.uint8)
    src[[5, 2**31 + 7, -1]] = 1, 9, 3
    values, arg = so.segment_max_csr(src, np.array([2**31 - 9, 2**31 + 100, len(src)]))
    assert (values.tolist(), arg.tolist()) == ([9, 3], [2**31 + 7, len(src) - 1])
    rows = src.reshape(-1, 4096)
    index = (np.arange(len(rows)) % 2).astype(np.int32)
    assert so.scatter(rows, index, 0, reduce="max")[0, [5, 7, -1]].tolist() == [1, 9, 3]
    assert so.gather(rows, np.array([len(rows) - 1], np.int32), 0)[0, 7] == 9


def test_offsets_beyond_2_to_the_31_bytes_on_cuda(gpu):
    from numba import cuda

    memory = cuda.device_array(2**31 + 64, np.uint8)
    memory[:16], memory[2**31 : 2**31 + 16] = np.full(16, 1, np.uint8), np.full(16, 2, np.uint8)
    rows = cuda.devicearray.DeviceNDArray((2, 16), (2**31, 1), np.uint8, gpu_data=memory.gpu_data)
    assert gpu.read(so.segment_csr(rows, gpu.make(np.array([0, 2])))).tolist() == [[3] * 16]


@linux_only
def test_memory_does_not_grow_over_100_000_calls():
    pytest.importorskip("torch")
    run_python("""
        import numpy as np, torch, scatterops as so
        from tests.libraries import Stranger
        src, index = np.ones((64, 8), np.float32), np.arange(64) // 4
        leaf, keys = torch.ones(64, 8, requires_grad=True), torch.tensor(index)
        def resident_after(rounds):
            for turn in range(rounds):
                so.scatter(src, index, 0, dim_size=16 + turn % 1200 // 2), so.scatter(leaf.detach(), keys, 0)
                so.scatter_max(leaf, keys, 0), so.scatter(Stranger(src, 0), index, 0).__dlpack__()
            return int(open("/proc/self/statm").read().split()[1]) * 4096
        before = resident_after(2400)
        assert resident_after(25_000) - before < 2**20
    """)


DIGEST = """
import hashlib, numpy as np, scatterops as so
from tests.graphs import hub
from tests.libraries import BFLOAT16, E4M3
rng, index = np.random.default_rng(0), hub(150_000, 2000)
src, edges = rng.standard_normal((150_000, 24)).astype(np.float32), np.stack([index[::-1], index])
halves = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(-1, 8)[[*range(3969), *range(4096, 8064)]]
results = [
    so.scatter_sum(src, index, 0),
    so.scatter_sum(src[:, 0], index),
    so.scatter_mean(src, index % 50, 0),
    so.scatter_sum(src[:, :8], index, 0, dim_size=100_000),
    so.segment_coo(src[:, 0], np.sort(index)),
    so.scatter_softmax(src[:, :8], index, 0),
    so.scatter_softmax(src[:, 0], index),
    so.scatter_log_softmax(src[:, 0], so.Groups(index)),
    so.scatter_logsumexp(src[:, :3], index, 0),
    so.scatter_std(src[:, :8], index, 0),
    so.propagate(src[:2000, 0], edges, src[:, 1]),
    so.propagate(src[:2000, :5].astype(BFLOAT16), edges, src[:, 1].astype(BFLOAT16), "mean"),
    so.propagate(src[:2000].astype(E4M3), edges, src[:, 0]),
    so.propagate(src.reshape(-1, 100)[:2000], edges, src[:, 0]),
    so.propagate(src.reshape(-1, 100)[:2000].astype(E4M3), edges, src[:, 0]),
    so.propagate(src.reshape(-1, 300)[:2000], edges, src[:, 0]),
    so.edge_dot(src[:2000], src[:2000], edges),
    so.propagate(rounded := src.reshape(-1, 100)[:2000].astype(BFLOAT16), edges, src[:, 0].astype(BFLOAT16)),
    so.edge_dot(rounded, rounded, edges),
    so.scatter_sum(halves, np.arange(len(halves)) // 2, 0),
]
print([hashlib.sha256(np.nan_to_num(result).tobytes()).hexdigest() for result in results])
"""


def test_the_bits_depend_on_neither_the_threads_nor_the_cpu():
    """A generic CPU has no vector or float16 instructions to speak of, and must not be given this CPU's cached code."""
    expected = run_python(DIGEST, NUMBA_NUM_THREADS=1)
    assert run_python(DIGEST, NUMBA_NUM_THREADS=5) == expected
    assert run_python(DIGEST, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="") == expected


def test_without_torch_our_own_pool_follows_numba_num_threads():
    program = "check(); import threading; print(sum(thread.name == 'scatterops' for thread in threading.enumerate()))"
    assert run_python(PARALLEL_CALL + program, NUMBA_NUM_THREADS=4).strip() == "3"


def test_with_torch_its_thread_count_is_followed_and_left_alone(monkeypatch):
    torch = pytest.importorskip("torch")
    from scatterops._kernels.cpu import threads

    used, run, before = [], threads.run, torch.get_num_threads()
    monkeypatch.setattr(
        threads, "run", lambda kernel, job, count, held: (used.append(count), run(kernel, job, count, held))
    )
    torch.set_num_threads(3)
    try:
        so.segment_csr(torch.ones(100_000, 16), torch.tensor([0, 100_000]))
        assert (set(used), torch.get_num_threads()) == ({3}, 3)
    finally:
        torch.set_num_threads(before)
