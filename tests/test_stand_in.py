"""compat/torch-scatter, as the wheel that users install. It is never installed in the test environment."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from .torchscript import needs_torchscript

pytest.importorskip("torch")

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder with the built wheel unpacked in it."""
    pytest.importorskip("build")
    folder = tmp_path_factory.mktemp("stand_in")
    source = shutil.copytree(ROOT / "compat" / "torch-scatter", folder / "source")
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True)
    (wheel,) = (source / "dist").glob("*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    return folder / "site"


def run(site, *arguments):
    # Idle OpenMP threads spin, which on a busy machine makes small steps many times slower.
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join([str(site), str(ROOT)])}
    done = subprocess.run(
        [sys.executable, *arguments], env=environment, cwd=site.parent, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_wheel_satisfies_a_requirement_and_asks_for_nothing(site):
    (distribution,) = importlib.metadata.distributions(path=[str(site)])
    requirement = Requirement("torch-scatter>=2.0")
    assert distribution.name.replace("_", "-") == requirement.name
    assert distribution.version == "2.1.2+scatterops"
    assert distribution.version in requirement.specifier
    assert not distribution.requires
    assert not list(site.rglob("*.pth"))


NAMES = """
import torch_scatter.scatter, torch_scatter.segment_coo, torch_scatter.segment_csr
from torch_scatter.scatter import scatter_sum
from torch_scatter.segment_coo import gather_coo
from torch_scatter.segment_csr import segment_max_csr
from torch_scatter.composite import scatter_std
from torch_scatter.composite.logsumexp import scatter_logsumexp
from torch_scatter.composite.softmax import scatter_softmax
from torch_scatter.utils import broadcast
import scatterops, torch

assert torch_scatter.__version__ == "2.1.2+scatterops"
assert len(torch_scatter.__all__) == 25
for name in torch_scatter.__all__:
    assert getattr(torch_scatter, name) is getattr(scatterops, name), name
"""

SCRIPT = """
for name in torch_scatter.__all__:
    torch.jit.script(getattr(torch_scatter, name))
broadcast = torch.jit.script(broadcast)
"""

BROADCAST = """
assert broadcast(torch.tensor([4, 5]), torch.empty(1, 2, 2), -2).tolist() == [[[4, 4], [5, 5]]]
assert broadcast(torch.tensor([[4], [5]]), torch.empty(2, 2, 1), 1).tolist() == [[[4], [4]], [[5], [5]]]
"""


def test_every_name_and_submodule(site):
    run(site, "-c", NAMES + BROADCAST)


@needs_torchscript
def test_every_name_scripts(site):
    run(site, "-c", NAMES + SCRIPT + BROADCAST)


PYG = """
from unittest import mock
import torch, torch_geometric
from torch_geometric.utils import segment
from torch_geometric.utils._scatter import scatter_argmax
from scatterops._calls import Call

assert torch_geometric.typing.WITH_TORCH_SCATTER
x, indptr = torch.tensor([1.0, 3.0, 2.0]), torch.tensor([0, 2, 3])
with mock.patch.object(Call, "reduce", autospec=True, side_effect=Call.reduce) as ours:
    assert segment(x, indptr, "max").tolist() == [3, 2]
    assert scatter_argmax(x, torch.tensor([0, 0, 1]), dim_size=2).tolist() == [1, 2]
assert ours.call_count == 2
assert torch.jit.script(segment)(x, indptr, "max").tolist() == [3, 2]

layer, edges = torch_geometric.nn.SAGEConv(1, 2, aggr="max"), torch.tensor([[0, 1, 2], [1, 1, 0]])
torch.testing.assert_close(torch.jit.script(layer)(x[:, None], edges), layer(x[:, None], edges))
"""


def test_pyg_detects_and_uses_it(site):
    pytest.importorskip("torch_geometric")
    run(site, "-c", PYG)


def test_the_force_field_trains(site):
    assert "after" in run(site, ROOT / "examples" / "force_field.py")
