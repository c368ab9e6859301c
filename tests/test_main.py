"""`python -m scatterops` and its `warmup`."""

import io
import re
import sys

import numba
import pytest

import scatterops as so
from scatterops.__main__ import main
from scatterops._diagnostics import libraries
from scatterops._diagnostics.progress import show_progress
from scatterops._kernels import cache

from .libraries import has_cuda, is_installed
from .processes import run_python, start_python


def command(arguments="", hidden=()):
    """`python -m scatterops` as a program, for which the `hidden` packages are not installed."""
    return (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({hidden})); sys.argv[1:] = {arguments.split()}\n"
        "runpy.run_module('scatterops', run_name='__main__')"
    )


def has_row(output, label, text):
    return re.search(rf"(?m)^{label} +{text}", output)


def test_the_report_describes_the_machine_and_checks_every_library(capsys):
    assert main([]) == 0
    output = capsys.readouterr().out
    for label, text in [
        ("scatterops", so.__version__),
        ("Packages", f".*numba {numba.__version__}"),
        ("CPU features", r"\w"),
        ("Threads", r"\d"),
        ("Cache", re.escape(str(cache.folder()))),
        ("CUDA", r"driver \d" if has_cuda() else "not used"),
        *((f"{name} cpu", "ok") for name in ("numpy", "torch", "jax") if is_installed(name)),
        *([("cuda:0", "toolkit .* builds"), ("numba cuda:0", "ok")] if has_cuda() else []),
        ("Self-check", "passed"),
    ]:
        assert has_row(output, label, text), output


def test_numba_and_numpy_are_enough():
    output = run_python(command(hidden=("torch", "jax", "cupy", "numba_cuda", "ml_dtypes", "scipy")))
    assert has_row(output, "CUDA", "not used: CUDA arrays need Numba-CUDA")
    assert has_row(output, "numpy cpu", "ok")


def test_a_wrong_kernel_and_a_broken_library_are_both_reported_and_fail(tmp_path):
    (tmp_path / "jax.py").write_text("raise OSError('jaxlib does not load')")
    sabotage = f"""
import sys
sys.path.insert(0, {str(tmp_path)!r})
from scatterops._kernels.reducers import REDUCERS
REDUCERS["argmax"] = REDUCERS["argmin"]
"""
    process = start_python(sabotage + command(hidden=("torch", "cupy", "numba_cuda")), NUMBA_CACHE_DIR=tmp_path)
    output, _ = process.communicate(timeout=300)
    assert process.returncode == 1
    assert has_row(output, "numpy cpu", "FAILED: .*scatter_max gave wrong values")
    assert has_row(output, "jax", "FAILED: OSError: jaxlib does not load")
    assert has_row(output, "Self-check", "FAILED: numpy cpu, jax")


def test_a_toolkit_that_is_too_new_for_the_driver_fails(gpu, monkeypatch, capsys):
    monkeypatch.setattr("scatterops._kernels.cuda.driver.driver_version", lambda: (11, 8))
    monkeypatch.setattr(libraries, "installed", lambda: ["numpy"])
    assert main([]) == 1
    assert has_row(
        capsys.readouterr().out, "cuda:0", r"FAILED: .*toolkit is \d+\.\d+ but the driver supports CUDA 11.8"
    )


TRAINING = """
import torch, scatterops as so
for nodes, edges in [(5, 30), (3000, 70_000), (3000, 500_000), (50_000, 60_000)]:
    x, edge_index = torch.randn(nodes, 8, requires_grad=True), torch.randint(nodes, (2, edges))
    for reduce in ("sum", "mean", "max"):
        so.scatter(so.gather(x, edge_index[0], 0), edge_index[1], 0, reduce=reduce).square().sum().backward()
so.Groups(torch.randint(1000, (5_000_000,)))
"""
ON_THE_GPU = """
import numpy as np, scatterops as so
from numba import cuda
for nodes, edges in [(5, 30), (700, 9000)]:
    x, edge_index = np.ones((nodes, 1), np.float32), np.random.default_rng(0).integers(nodes, size=(2, edges))
    so.propagate(cuda.to_device(x), so.Graph(cuda.to_device(edge_index), nodes), reduce="mean").copy_to_host()
"""
WEIGHTED = """
import torch, scatterops as so
graph = so.Graph(torch.randint(700, (2, 9000)), 700)
for learns_x, learns_weight in (True, False), (False, True), (True, True):
    x, weight = torch.ones(700, 16, requires_grad=learns_x), torch.ones(9000, requires_grad=learns_weight)
    so.propagate(x, graph, weight).square().sum().backward()
"""
LONG_ROWS = """
import numpy as np, scatterops as so
graph = so.Graph(np.random.default_rng(1).integers(0, 40_000, (2, 400_000)), 40_000)
x = np.ones((40_000, 256), np.float32)
so.propagate(x, graph, np.ones(400_000, np.float32)), so.propagate(x, graph, reduce="max")
"""
FEW_GROUPS_AND_MANY = """
import numpy as np, scatterops as so
for nodes, edges in [(5, 30), (5, 9000), (40, 900_000), (9000, 90_000)]:
    src, index = np.ones((edges, {width}), np.float32), np.random.default_rng(0).integers(nodes, size=edges)
    for keys in (index, np.sort(index), so.Groups(index)):
        so.scatter_sum(src, keys, 0), so.scatter_mean(src, keys, 0), so.scatter_max(src, keys, 0)
"""
ONE_HEAD = """
import numpy as np, scatterops as so
for nodes, edges in [(5, 30), (900, 6000), (90_000, 6000), (40_000, 90_000), (9000, 90_000), (90, 90_000)]:
    scores, index = np.ones((edges, 1), np.float32), np.random.default_rng(0).integers(nodes, size=edges)
    so.scatter_softmax(scores, index, 0), so.scatter_logsumexp(scores, so.Groups(index), 0)
    so.scatter_softmax(scores, np.sort(index), 0)
so.scatter_softmax(np.ones(900_000, np.float32), np.arange(900_000) // 3)
so.scatter_std(np.ones(5_000_000, np.float32), np.arange(5_000_000) % 1000)
"""


def check_nothing_compiles_after_warmup(folder, options, workload, hidden=()):
    def kernels():
        return {entry.name: entry.stat().st_mtime_ns for entry in (folder / "scatterops").iterdir()}

    output = run_python(command(f"warmup {options}", hidden), NUMBA_CACHE_DIR=folder)
    assert "] 0/1 " in output and "#] 1/1 done" in output
    warm = kernels()
    assert f"({len(warm)} kernels" in output
    run_python(workload, NUMBA_CACHE_DIR=folder)
    assert kernels() == warm


def test_training_compiles_nothing_after_warmup(tmp_path):
    pytest.importorskip("torch")
    check_nothing_compiles_after_warmup(tmp_path, "--widths 8 --functions scatter --devices cpu", TRAINING)


def test_gradients_of_either_factor_or_both_compile_nothing_after_warmup(tmp_path):
    pytest.importorskip("torch")
    check_nothing_compiles_after_warmup(tmp_path, "--widths 16 --functions propagate --devices cpu", WEIGHTED)


def test_a_large_graph_of_long_rows_compiles_nothing_after_warmup(tmp_path):
    options = "--widths 256 --functions propagate --devices cpu"
    check_nothing_compiles_after_warmup(tmp_path, options, LONG_ROWS, hidden=("torch",))


@pytest.mark.parametrize("width", [9, 32])
def test_rows_that_are_sorted_only_into_many_groups_compile_nothing_after_warmup(width, tmp_path):
    options = f"--widths {width} --functions scatter --devices cpu"
    check_nothing_compiles_after_warmup(tmp_path, options, FEW_GROUPS_AND_MANY.format(width=width), hidden=("torch",))


def test_softmax_of_one_head_compiles_nothing_after_warmup(tmp_path):
    options = "--widths 1 --functions statistics --devices cpu"
    check_nothing_compiles_after_warmup(tmp_path, options, ONE_HEAD, hidden=("torch",))


def test_the_gpu_compiles_nothing_after_warmup(gpu, tmp_path):
    options = "--widths 1 --functions propagate --devices cuda:0"
    check_nothing_compiles_after_warmup(tmp_path, options, ON_THE_GPU, hidden=("torch",))


def test_warmup_of_every_family_without_torch(monkeypatch, capsys):
    monkeypatch.setattr(libraries, "installed", lambda: ["numpy"])
    assert main(["warmup", "--widths", "1", "--devices", "cpu"]) == 0
    output, progress = capsys.readouterr()
    assert has_row(output, "cpu", "forward only")
    assert "4/4 done" in progress


@pytest.mark.parametrize("device", ["cuda:99", "gpu"])
def test_warmup_refuses_a_device_that_is_not_there(device, capsys):
    assert main(["warmup", "--devices", device]) == 1
    assert f"there is no device {device}" in capsys.readouterr().err


def test_warmup_refuses_a_cache_that_cannot_be_written(tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "file"))
    assert main(["warmup"]) == 1
    assert "cannot write to" in capsys.readouterr().err


@pytest.mark.parametrize("option", ["--widths 0", "--widths wide", "--types int3", "--functions all"])
def test_warmup_refuses_bad_options(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["warmup", *option.split()])
    assert f"argument {option.split()[0]}" in capsys.readouterr().err


def test_a_terminal_gets_one_line_that_is_redrawn(monkeypatch):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda _: True})()
    monkeypatch.setattr(sys, "stderr", terminal)
    for done in range(3):
        show_progress(done, 2, "label")
    _, *frames = terminal.getvalue().split("\r")
    assert [(frame.count("#"), frame.count("\n")) for frame in frames] == [(0, 0), (15, 0), (30, 1)]
