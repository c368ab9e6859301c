"""Runs the examples as a user would. Each one asserts its own result."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
RUN_AND_INSPECT = """
import runpy, sys, threading
runpy.run_path(sys.argv[1], run_name="__main__")
assert "torch" not in sys.modules, "the example imported torch"
print(sum(thread.name == "scatterops" for thread in threading.enumerate()))
"""


def python(*arguments, **variables):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


def without_torch(name, threads):
    """The example's output, and how many threads helped the main one."""
    *output, helpers = python("-c", RUN_AND_INSPECT, EXAMPLES / name, NUMBA_NUM_THREADS=str(threads)).splitlines()
    return output, int(helpers)


def test_pagerank():
    pytest.importorskip("scipy")
    output, _ = without_torch("pagerank.py", threads=2)
    assert output[0].startswith("page 0:")


def test_the_boosted_tree_is_the_same_on_any_number_of_threads():
    trees, helpers = zip(*(without_torch("boosted_tree.py", threads) for threads in (1, 2, 5)), strict=True)
    assert helpers == (0, 1, 4)
    assert trees[0][-1].startswith("digest:")
    assert trees[0] == trees[1] == trees[2]


@pytest.mark.parametrize("name", ["ragged_cross_entropy.py", "attention.py"])
def test_torch_examples(name):
    pytest.importorskip("torch")
    assert python(EXAMPLES / name)


def test_sharded_graph_under_torchrun(tmp_path):
    """torch's TCP store listens on every interface, so both torchrun and the ranks meet through files."""
    pytest.importorskip("torch")
    output = python(
        *("-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"),
        *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={tmp_path / 'torchrun'}"),
        *(EXAMPLES / "sharded_graph.py", (tmp_path / "ranks").as_uri()),
        TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1",
    )
    assert "2 ranks and one process differ by" in output
