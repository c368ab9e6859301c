"""torch.compile and torch.export, against plain eager calls."""

import io
import subprocess
import sys

import numpy as np
import pytest

import scatterops as so

torch = pytest.importorskip("torch")

from torch._inductor import config as inductor_config  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from .traced import (  # noqa: E402
    a_few,
    count_sorts,
    edges_of,
    loss_of,
    messages,
    offsets_of,
    quantized,
    random,
    scatters,
    segments,
    with_gradient,
)

SIZES = [(5, 17), (7, 23)]  # nodes and edges


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    # The vector headers are most of the time of a C++ build, and only torch's own loops use them.
    with inductor_config.patch({"cpp.vec_isa_ok": False}):
        yield


def compiled(function, backend="aot_eager"):
    """`aot_eager` traces forward and backward as the default backend does, and saves its C++ builds."""
    return torch.compile(function, fullgraph=True, dynamic=True, backend=backend)


def check_sizes(function, arguments_for, backend="aot_eager", device="cpu"):
    """One compilation gives the eager values and gradients at every size."""
    fast = compiled(function, backend)
    for number, (nodes, edges) in enumerate([*SIZES, SIZES[0]]):
        src, arguments = random(edges, 2, device=device), arguments_for(edges_of(nodes, edges, device), nodes)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            actual = with_gradient(fast, src, *arguments)
        assert_close(actual, with_gradient(function, src, *arguments))


def plain(edges, nodes):
    return edges, edges[1].clone(), edges[1].sort().values, offsets_of(edges[1], nodes), nodes


def kept(edges, index, ascending, indptr, nodes):
    groups = so.Groups(index, nodes), so.Groups(ascending, nodes), so.Groups.from_indptr(indptr)
    return so.Graph(edges, nodes), *groups, nodes


def from_numpy(*arguments):
    return *(array.numpy() for array in arguments[:-1]), arguments[-1]


def everything(src, graph, index, ascending, indptr, nodes):
    grouped = scatters(src, index, nodes) + segments(src, ascending, indptr, nodes)
    return grouped + messages(src, graph, nodes) + quantized(src.detach(), graph, nodes)


def some(src, graph, index, ascending, indptr, nodes):
    results = [
        *a_few(src, index, graph, nodes),
        so.segment_coo(src, ascending, None, nodes),
        so.segment_csr(src, indptr),
    ]
    if isinstance(graph, so.Graph):
        results += [so.scatter_sum(src, graph.transpose().targets, 0), torch.as_tensor(graph.targets.counts)]
    return results


def test_every_function_with_a_plain_index(torch_device):
    check_sizes(everything, plain, "inductor", torch_device)


def test_every_function_with_groups_and_a_graph(torch_device):
    def function(src, *arguments):
        return everything(src, *arguments) + some(src, *arguments)[-2:]

    check_sizes(function, lambda *edges: kept(*plain(*edges)), "inductor", torch_device)


def test_groups_and_a_graph_made_inside(torch_device):
    check_sizes(lambda src, *arguments: some(src, *kept(*arguments)), plain, "inductor", torch_device)


@pytest.mark.parametrize("made", ["outside", "inside", "never"])
def test_numpy_indices(made):
    def arguments_for(*edges):
        arguments = from_numpy(*plain(*edges))
        return kept(*arguments) if made == "outside" else arguments

    check_sizes(lambda src, *given: some(src, *(kept(*given) if made == "inside" else given)), arguments_for)


@pytest.mark.parametrize("made", ["torch", "numpy", "compiled", "ascending"])
def test_a_graph_used_only_in_compiled_code_sorts_once(monkeypatch, made):
    def function(x, graph):
        return [checkpoint(so.propagate, x, graph, use_reentrant=False), so.gather(x, graph.sources, 0)]

    x, edges = random(5, 2), edges_of(5, 17)
    edges = edges[:, edges[0].argsort()] if made == "ascending" else edges
    expected = with_gradient(function, x, so.Graph(edges, 5))
    sorts, fast = count_sorts(monkeypatch), compiled(function)
    make = compiled(lambda edges: so.Graph(edges, 5)) if made == "compiled" else lambda edges: so.Graph(edges, 5)
    graph = make(edges.numpy() if made == "numpy" else edges)
    for run in (fast, fast, function):
        assert_close(with_gradient(run, x, graph), expected)
        assert len(sorts) == (1 if made == "ascending" else 2)


def test_a_graph_first_sorted_by_compiled_inference_serves_training():
    src, edges = random(17, 2), edges_of(5, 17)
    graph = so.Graph(edges, 5)
    with torch.inference_mode():
        inferred = compiled(lambda src: a_few(src, graph.targets, graph, 5))(src)
    expected = with_gradient(a_few, src, edges[1], edges, 5)
    assert_close(inferred, expected[:-1])
    assert_close(with_gradient(a_few, src, graph.targets, graph, 5), expected)


def test_transforms_inside_compiled_code():
    src, graph = random(3, 17, 2), so.Graph(edges_of(5, 17), 5)
    function = torch.vmap(torch.func.grad(lambda src: loss_of(a_few(src, graph.targets, graph, 5))))
    assert_close(torch.compile(function, fullgraph=True, backend="aot_eager")(src), function(src))


def sized_by_the_data(src, index, indptr):
    sums = so.scatter_sum(src, index, 0)
    others = so.scatter_softmax(src, index, 0), so.scatter_max(src, so.Groups(index), 0)[0]
    return [sums, *others, so.gather_csr(so.segment_csr(src, indptr), indptr)]


def index_and_offsets(edges, nodes):
    return edges[1].clone(), offsets_of(edges[1], nodes)


def test_a_size_that_depends_on_the_data():
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        check_sizes(sized_by_the_data, index_and_offsets, "inductor")


def test_a_size_that_cannot_be_traced_is_asked_for():
    src, index = random(17), edges_of(5, 17)[1]
    try:
        result = compiled(so.scatter_sum)(src, index)
    except torch._dynamo.exc.Unsupported as error:  # Older versions of torch capture no scalars by default.
        assert "pass dim_size" in str(error)
    else:
        assert_close(result, so.scatter_sum(src, index))


def test_a_bad_index_raises():
    src, index = random(3), torch.tensor([0, 7, 1])
    with pytest.raises(IndexError, match="index has 7 at position 1"):
        compiled(lambda src, index: so.scatter_sum(src, index, dim_size=3), "inductor")(src, index)
    with pytest.raises(IndexError, match="edge_index has source 7 at position 1"):
        compiled(so.propagate, "inductor")(src, torch.stack([index, index % 3]))


def test_devices_that_disagree():
    with pytest.raises(ValueError, match="index is on meta, but src is on cpu"):
        torch.compile(so.scatter_sum, backend="aot_eager")(random(2), torch.tensor([0, 1], device="meta"), dim_size=2)


@pytest.mark.parametrize("name", ["scatter_sum", "quantize"])
def test_numpy_arrays_and_tensors_in_turn(name):
    """Dynamo would hand the tensors to what it compiled for the arrays."""
    x, index = np.arange(6.0), np.array([0, 0, 1, 1, 3, 3])

    def call(x, index):
        return so.scatter_sum(x, index) if name == "scatter_sum" else so.quantize(x, "float8_e5m2")[1]

    on_arrays = torch.compile(lambda x, index: call(x, index), backend="eager")(x, index)
    on_tensors = torch.compile(lambda x, index: call(x, index), backend="eager")(torch.tensor(x), torch.tensor(index))
    assert type(on_arrays) is np.ndarray and on_arrays.tolist() == on_tensors.tolist() == call(x, index).tolist()


FIRST_CALL = """
import scatterops as so, numpy as np, torch

def function(src, edges):
    graph = so.Graph(edges, 3)
    sums = so.scatter_sum(src, edges[1])
    torch._dynamo.graph_break()
    on_numpy = so.scatter_sum(np.ones(3), np.array([0, 0, 2]))
    assert type(on_numpy) is np.ndarray
    return so.propagate(sums, graph) + so.scatter_max(src, so.Groups(edges[1]))[0] + torch.from_numpy(on_numpy)

src = torch.tensor([1.0, 2.0, 4.0], dtype=torch.float64, requires_grad=True)
result = torch.compile(function, backend="aot_eager")(src, torch.tensor([[0, 2, 2], [2, 0, 2]]))
result.sum().backward()
print(result.tolist(), src.grad.tolist())
"""


def test_graph_breaks_around_the_first_call_of_a_process():
    done = subprocess.run([sys.executable, "-c", FIRST_CALL], capture_output=True, text=True)
    assert done.stdout.strip() == "[9.0, 0.0, 12.0] [2.0, 2.0, 3.0]", done.stderr
    assert "does not know how to trace" not in done.stderr  # It would say so of the kernels' launchers.


class Model(torch.nn.Module):
    def __init__(self, function, *attributes):
        super().__init__()
        self.function, self.attributes = function, attributes

    def forward(self, inputs):
        return self.function(*inputs, *self.attributes)


def exported(model, inputs, strict, dynamic_shapes=None):
    """The module of the program, after saving and loading it."""
    file = io.BytesIO()
    shapes = dynamic_shapes and (dynamic_shapes,)
    torch.export.save(torch.export.export(model, (inputs,), dynamic_shapes=shapes, strict=strict), file)
    file.seek(0)
    module = torch.export.load(file).module()
    return lambda *inputs: module(inputs)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("is_kept", [False, True])
def test_export_with_indices_as_inputs(strict, is_kept):
    def function(src, *arrays):
        arguments = *arrays, arrays[-1].shape[0] - 1
        return some(src, *kept(*arguments)) if is_kept else everything(src, *arguments)

    first, second = ((random(edges, 2), *plain(edges_of(nodes, edges), nodes)[:-1]) for nodes, edges in SIZES)
    shapes = tuple({axis: torch.export.Dim.AUTO} for axis in (0, 1, 0, 0, 0))
    program = exported(Model(function), first, strict, shapes)
    assert_close(with_gradient(program, *second), with_gradient(function, *second))


# A strict export turns any NumPy attribute into a fake constant, with or without scatterops.
@pytest.mark.parametrize(("strict", "library"), [(False, "torch"), (True, "torch"), (False, "numpy")])
def test_export_with_groups_and_a_graph_as_attributes(strict, library):
    src, arguments = random(17, 2), plain(edges_of(5, 17), 5)
    attributes = kept(*(from_numpy(*arguments) if library == "numpy" else arguments))
    program = exported(Model(some, *attributes), (src,), strict)
    expected = with_gradient(some, src, *kept(*arguments))
    assert_close(with_gradient(program, src), expected)
    assert_close(with_gradient(some, src, *attributes), expected)


@pytest.mark.parametrize("strict", [False, True])
def test_export_of_a_size_that_depends_on_the_data(strict):
    first, second = ((random(17, 2), *index_and_offsets(edges_of(nodes, 17), 7)) for nodes in (5, 7))
    assert_close(exported(Model(sized_by_the_data), first, strict)(*second), sized_by_the_data(*second))


def test_compiled_autograd_over_eager_calls():
    """Graphs of one form, which differ only in their reductions, must not share a backward pass."""
    index = torch.tensor([2, 0, 2, 1, 2, 0])
    for reduce in ("sum", "mean", "mul"):
        src = torch.rand(6, 3, generator=torch.Generator().manual_seed(0)).requires_grad_()
        loss = so.scatter(src, index, 0, 2 * src[:3], reduce=reduce).square().sum()
        (expected,) = torch.autograd.grad(loss, src, retain_graph=True)
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
            loss.backward()
        assert_close(src.grad, expected)
