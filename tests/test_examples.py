"""Runs the examples as a user would. Each one asserts its own result."""

import runpy

import pytest

from .processes import ROOT, run_python

EXAMPLES = ROOT / "examples"


def without_torch(name, threads):
    """The example's output, and how many threads helped the main one."""
    program = f"""
        import runpy, sys, threading
        runpy.run_path({str(EXAMPLES / name)!r}, run_name="__main__")
        assert "torch" not in sys.modules, "the example imported torch"
        print(sum(thread.name == "scatterops" for thread in threading.enumerate()))
    """
    *output, helpers = run_python(program, NUMBA_NUM_THREADS=threads).splitlines()
    return output, int(helpers)


def test_pagerank():
    pytest.importorskip("scipy")
    output, _ = without_torch("pagerank.py", threads=2)
    assert output[0].startswith("page 0:")


def test_the_boosted_tree_is_the_same_on_any_number_of_threads():
    trees, helpers = zip(*(without_torch("boosted_tree.py", threads) for threads in (1, 3)), strict=True)
    assert helpers == (0, 2)
    assert trees[0][-1].startswith("digest:")
    assert trees[0] == trees[1]


@pytest.mark.parametrize("name, headline", [("ragged_cross_entropy.py", "loss"), ("attention.py", "test accuracy")])
def test_torch_examples(name, headline, capsys):
    pytest.importorskip("torch")
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    assert capsys.readouterr().out.startswith(headline)


def test_sharded_graph_under_torchrun(tmp_path):
    """torch's TCP store listens on every interface, so both torchrun and the ranks meet through files."""
    pytest.importorskip("torch")
    arguments = [
        *("--nproc-per-node=2", "--local-addr=127.0.0.1"),
        *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={tmp_path / 'torchrun'}"),
        *(str(EXAMPLES / "sharded_graph.py"), (tmp_path / "ranks").as_uri()),
    ]
    torchrun = f"from torch.distributed.run import main; main({arguments!r})"
    assert "2 ranks and one process differ by" in run_python(torchrun, TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1)


def test_sharded_graph_frees_its_process_group(tmp_path):
    """The threads of a group that is still alive at exit abort the process, though only now and then."""
    pytest.importorskip("torch")
    program = f"""
        import runpy, sys, weakref
        import torch.distributed as dist

        def destroy_and_look(destroy=dist.destroy_process_group):
            group = weakref.ref(dist.group.WORLD)
            destroy()
            print("freed:", group() is None)

        dist.destroy_process_group = destroy_and_look
        sys.argv[1:] = [{(tmp_path / "ranks").as_uri()!r}]
        runpy.run_path({str(EXAMPLES / "sharded_graph.py")!r})
    """
    assert "freed: True" in run_python(program, RANK=0, WORLD_SIZE=1)
