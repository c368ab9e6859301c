"""`enable` and `disable`."""

import copy
import importlib.util
import sys

import pytest

pytest.importorskip("torch_geometric")

import torch
from torch.testing import assert_close
from torch_geometric import nn, utils

from scatterops._calls import Call
from scatterops.pyg import _worth, disable, enable

from .specialisations import stop_replaying
from .test_pyg import (
    EDGES,
    NODES,
    THRESHOLD,
    WIDTH,
    _fuse_small_graphs_too,  # noqa: F401
    compile_recording,
    count_calls,
    edges,
    features,
    results,
)


@pytest.fixture
def routed(monkeypatch):
    stop_replaying(monkeypatch)
    yield count_calls(monkeypatch, Call, "grouping")
    disable()


class Function(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def forward(self, *args, **kwargs):
        return getattr(utils, self.name)(*args, **kwargs)


def assert_unchanged_by_enable(model, *args, **kwargs):
    disable()
    expected = results(model, *args, **kwargs)
    enable()
    assert_close(results(model, *args, **kwargs), expected, atol=3e-5, rtol=1e-4)


@pytest.mark.parametrize("reduce", ["sum", "add", "mean", "min", "max", "amax", "mul"])
def test_scatter(reduce, torch_device, routed):
    src, index = features(EDGES, device=torch_device), edges(device=torch_device)[1]
    assert_unchanged_by_enable(Function("scatter"), src, index, reduce=reduce)
    assert_unchanged_by_enable(Function("scatter"), src[None], index, -2, NODES, reduce)
    assert len(routed) == 2


@pytest.mark.parametrize("reduce", ["sum", "mean", "min", "max"])
def test_segment(reduce, torch_device, routed):
    ptr = torch.tensor([0, 4, 4, 19, NODES], device=torch_device)
    assert_unchanged_by_enable(Function("segment"), features(device=torch_device), ptr, reduce)
    assert len(routed) == 1


def test_softmax(torch_device, routed):
    src, index = features(EDGES, device=torch_device), edges(device=torch_device)[1]
    assert_unchanged_by_enable(Function("softmax"), src, index)
    assert_unchanged_by_enable(Function("softmax"), src[None], index, None, NODES, dim=1)
    assert_unchanged_by_enable(Function("softmax"), src, ptr=torch.tensor([0, 4, 4, EDGES], device=torch_device))
    assert len(routed) == 3


def test_other_layers_and_pooling(routed):
    for layer in (nn.TransformerConv(WIDTH, WIDTH), nn.GATv2Conv(WIDTH, WIDTH), nn.TAGConv(WIDTH, WIDTH)):
        routed.clear()
        assert_unchanged_by_enable(layer, features(), edges())
        assert len(routed) >= 2
    routed.clear()
    x, batch = features(), torch.arange(NODES) // 10
    assert_close(nn.global_mean_pool(x, batch), x.view(3, 10, WIDTH).mean(1))
    assert len(routed) == 1


def test_the_rest_is_left_to_pyg(routed, monkeypatch):
    enable()
    index = torch.tensor([1, 0, 1])
    assert utils.scatter(torch.tensor([1, 2, 4]), index, reduce="mean").tolist() == [2, 2.5]
    assert utils.scatter(torch.tensor([1.0, 2.0, 1.0]), index, reduce="any").tolist() == [2, 1]
    with pytest.raises(ValueError, match="one-dimensional"):
        utils.scatter(torch.ones(3), index[None])
    with pytest.raises(ValueError, match="invalid `reduce`"):
        utils.scatter(torch.ones(3), index, reduce="mode")
    monkeypatch.setattr(_worth, "SMALLEST_ON_CPU", THRESHOLD)
    assert utils.scatter(torch.ones(3), index).tolist() == [1, 2]
    assert not routed


def test_switching_twice_and_later_imports(routed, monkeypatch):
    stock, name = utils.scatter, "torch_geometric.nn.pool.glob"
    disable()
    enable()
    enable()
    spec = importlib.util.find_spec(name)
    late = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, f"{name}_again", late)
    spec.loader.exec_module(late)
    x, batch, kept = features(), torch.arange(NODES) // 10, utils.scatter
    late.global_add_pool(x, batch)
    assert len(routed) == 1
    disable()
    assert utils.scatter is late.scatter is nn.aggr.base.scatter is stock
    assert_close(kept(x, batch), late.global_add_pool(x, batch))
    assert len(routed) == 1


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_script_and_compile_while_enabled(routed):
    layer, x, edge_index = nn.AGNNConv(add_self_loops=False), features(), edges()
    expected = layer(x, edge_index)
    enable()
    assert_close(torch.jit.script(copy.deepcopy(layer))(x, edge_index), expected)
    assert not routed
    compiled, graphs = compile_recording(layer)
    assert_close(compiled(x, edge_index), expected)
    assert "ops.scatterops.softmax" in graphs[0] and "ops.scatterops.reduce" in graphs[0]
