"""The options of examples/gcn.py, and that every form that it times computes the same thing."""

import re
import runpy
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / "gcn.py"))


def test_every_product_is_the_normalized_adjacency(example):
    nodes, device = 128, example["DEVICE"]
    edge_index = example["generated_task"](nodes).edge_index.to(device)
    dense = torch.eye(nodes, device=device).index_put(tuple(edge_index), torch.ones((), device=device), accumulate=True)
    dense = dense / torch.outer(dense.sum(1), dense.sum(1)).sqrt()
    edges = example["normalized_edges"](edge_index, nodes)
    products = example["native_products"](*edges)
    products.update(ours=example["scatterops_product"](*edges, False), fp8=example["scatterops_product"](*edges, True))
    x, slopes = torch.randn(nodes, 16, device=device, requires_grad=True), torch.randn(nodes, 16, device=device)
    for name, product in products.items():
        out = product(x)
        error = (out - dense @ x).norm() / out.norm()
        assert 1e-3 < error < 0.05 if name == "fp8" else error < 1e-5
        torch.testing.assert_close(torch.autograd.grad(out, x, slopes)[0], dense.T @ slopes)


@pytest.mark.parametrize("options", [["--seeds", "2"], ["--dtype", "bfloat16"], ["--fp8"]], ids=" ".join)
def test_it_learns_as_native_torch_does(example, options, capsys):
    example["main"](["--nodes", "1024", "--min-accuracy", "60", *options])
    ours, native = map(float, re.findall(r"ms/epoch +test accuracy ([\d.]+)%", capsys.readouterr().out))
    assert abs(ours - native) < 3


def test_it_fails_below_the_least_accuracy(example):
    with pytest.raises(SystemExit, match=r"is below 100%"):
        example["main"](["--nodes", "128", "--min-accuracy", "100"])


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--seeds", "0"], "at least 1"), (["--min-accuracy", "0.805"], "80.5"), (["--planetoid", "absent"], "Cora/raw")],
)
def test_bad_options(example, options, message, capsys):
    with pytest.raises(SystemExit):
        example["main"](options)
    assert message in capsys.readouterr().err
