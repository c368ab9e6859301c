"""The ATen decomposition, as TorchScript, traces, ONNX and devices without our kernels use it."""

import copy
import inspect
import pickle
import subprocess
import sys

import numpy as np
import pytest

import scatterops as so

from . import reference
from .cases import CASES, check_case
from .libraries import LIBRARIES
from .specialisations import stop_replaying
from .test_table import with_prepared_index
from .torchscript import needs_torchscript

torch = pytest.importorskip("torch")

from torch._subclasses.fake_tensor import FakeTensorMode  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from scatterops._frameworks.torch import TORCH, portable  # noqa: E402
from scatterops._frameworks.torch.tensors import Tensors  # noqa: E402
from scatterops._primitives.backend import PRIMITIVES  # noqa: E402

pytestmark = [
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning"),
    pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning"),
]

OURS = {"Graph", "Groups", "from_sparse", "propagate", "edge_dot", "gather", "quantize", "synchronize"}
TORCH_SCATTER = sorted(set(so.__all__) - OURS - {"scatter_var", "scatter_quantile", "scatter_median"})
INDEX, INDPTR = torch.tensor([3, 0, 0, 1, 3, 0, 3, 4]), torch.tensor([1, 4, 4, 7])
EDGES = torch.stack([INDEX.flip(0), INDEX])
inf, nan = np.inf, np.nan


def pretend_no_kernels(patch):
    """The CPU is then to scatterops what a GPU is under ROCm."""
    stop_replaying(patch)
    patch.setattr(portable, "IS_ROCM", True)
    patch.setattr(portable, "_NATIVE_DEVICES", ("meta",))
    patch.setattr(Tensors, "call", lambda *_: pytest.fail("a kernel was about to run"))


@pytest.fixture
def no_kernels(monkeypatch):
    pretend_no_kernels(monkeypatch)


@pytest.fixture(params=["device", pytest.param("script", marks=needs_torchscript)])
def function_named(request, no_kernels):
    return lambda name: torch.jit.script(getattr(so, name)) if request.param == "script" else getattr(so, name)


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=[case.label for case in cases])


@each(CASES)
def test_the_table_without_kernels(case, no_kernels):
    for function in filter(None, [getattr(so, case.function), with_prepared_index(case)]):
        check_case(case, function, LIBRARIES["torch"])


@needs_torchscript
@each([case for case in CASES if case.function in TORCH_SCATTER])
def test_the_table_scripted(case):
    check_case(case, torch.jit.script(getattr(so, case.function)), LIBRARIES["torch"])


@needs_torchscript
@each([case for case in CASES if "out" not in case.options])
def test_the_table_traced(case):
    def traced(*arguments, **options):
        def call(*tensors):
            given = iter(tensors)
            return getattr(so, case.function)(*(next(given) if torch.is_tensor(a) else a for a in arguments), **options)

        tensors = tuple(filter(torch.is_tensor, arguments))
        trace = torch.jit.trace(call, tensors, check_trace=False)
        assert "scatterops::" not in str(trace.graph)
        return trace(*tensors)

    check_case(case, traced, LIBRARIES["torch"])


@pytest.mark.parametrize("name", TORCH_SCATTER)
def test_a_twin_has_the_signature_of_its_function(name):
    function = getattr(so, name)
    own, twin = (inspect.signature(f).parameters.values() for f in (function, function.__prepare_scriptable__()))
    assert [(p.name, p.default) for p in twin] == [(p.name, p.default) for p in own]


@needs_torchscript
def test_scripting_another_function_points_to_tracing():
    with pytest.raises(TypeError, match=r"for propagate, use torch\.jit\.trace"):
        torch.jit.script(so.propagate)


def joining(function):
    return lambda x: function(x, INDEX, 0, x[:5].abs() * 1)


DIFFERENTIABLE = {
    **{
        name: lambda x, name=name: so.scatter(x, INDEX, 0, reduce=name) for name in ("sum", "mean", "mul", "min", "max")
    },
    **{
        f"{name} with out": joining(lambda *arguments, name=name: so.scatter(*arguments, reduce=name))
        for name in ("mean", "mul", "max")
    },
    **{
        name: lambda x, name=name: getattr(so, f"scatter_{name}")(x, so.Groups.from_indptr(INDPTR), 0)
        for name in ("mul", "softmax", "log_softmax", "logsumexp", "std", "var", "median")
    },
    "logsumexp with out": joining(so.scatter_logsumexp),
    "std with out": joining(so.scatter_std),
    "product": lambda x: so.scatter_mul(x, INDEX, 0),
    "quantile": lambda x: so.scatter_quantile(x, INDEX, 0.3, 0),
    "gather_csr": lambda x: so.gather_csr(x[:3], INDPTR),
    "propagate mean": lambda x: so.propagate(x[:5], so.Graph(EDGES, 5), x[:, 0], "mean", scale=x[3:, 1]),
    "propagate max": lambda x: so.propagate(x[:5], EDGES, x, "max"),
    "edge_dot": lambda x: so.edge_dot(x[:5], x[3:], EDGES),
}
NONLINEAR = ("mul", "product", "logsumexp", "std", "var")
# Groups with one, two and three zeros, with ties, and with equal values.
TRICKY = torch.tensor([[2, 0], [0, 1.5], [0, 1.5], [-1, 0], [0, 0], [3, 1.5], [2, 0], [0.5, -2]], dtype=torch.float64)


def derivatives(function, forward=True):
    def loss(x):
        result = function(x)
        result = result.masked_fill(result.isinf(), 0)
        return (result + torch.arange(result.numel()).view_as(result)).sin().sum()

    x = TRICKY.clone().requires_grad_()
    (first,) = torch.autograd.grad(loss(x), x, create_graph=True)
    (second,) = torch.autograd.grad((first * (TRICKY.flip(0) + 1)).sum(), x)
    if not forward:
        return first, second
    with torch.autograd.forward_ad.dual_level():
        dual = function(torch.autograd.forward_ad.make_dual(TRICKY, TRICKY.flip(0) + 1))
        return first, second, *torch.autograd.forward_ad.unpack_dual(dual)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_derivatives_equal_those_of_the_kernels(name, monkeypatch):
    expected = derivatives(DIFFERENTIABLE[name])
    pretend_no_kernels(monkeypatch)
    torch.testing.assert_close(derivatives(DIFFERENTIABLE[name]), expected)


def test_every_call_of_a_primitive_equals_that_of_the_kernels(monkeypatch):
    """With the options that only the kernels' derivatives pass."""
    kernels, calls = Tensors.call, []

    def recording(self, primitive, arrays, options, out=None):
        results = kernels(self, primitive, arrays, options, out)
        calls.append((primitive, arrays, options, [result.clone() for result in results]))
        return results

    stop_replaying(monkeypatch)
    monkeypatch.setattr(Tensors, "call", recording)
    for name in ("mean", "max", "softmax", "log_softmax", "quantile", "propagate mean", "propagate max", *NONLINEAR):
        x = TRICKY.clone().requires_grad_()
        DIFFERENTIABLE[name](x).backward(TRICKY[: len(DIFFERENTIABLE[name](x))] + 1)
    derivatives(DIFFERENTIABLE["max"])
    assert so.Groups(INDEX).counts.sum() == len(INDEX)
    so.quantize(TRICKY, "float8_e5m2", per_row=True)
    assert {call[0].name for call in calls} == {primitive.name for primitive in PRIMITIVES}
    for primitive, arrays, options, expected in calls:
        for result, wanted in zip(portable.PORTABLE.call(primitive, arrays, options), expected, strict=True):
            assert result.dtype == wanted.dtype
            torch.testing.assert_close(result.double(), wanted.double())


@needs_torchscript
@pytest.mark.parametrize("name", ["scatter_sum", "scatter_mul", "scatter_softmax"])
def test_a_scripted_function_differentiates_twice(name):
    scripted, expected = torch.jit.script(getattr(so, name)), derivatives(lambda x: getattr(so, name)(x, INDEX, 0))
    for _ in range(3):  # TorchScript optimises a graph after it has run.
        torch.testing.assert_close(derivatives(lambda x: scripted(x, INDEX, 0), forward=False), expected[:2])


def gradient(function, values, *arguments):
    x = torch.tensor(values, requires_grad=True)
    result = function(x, *arguments)
    result = result[0] if isinstance(result, tuple) else result
    return torch.autograd.grad(result, x, torch.arange(1.0, len(result) + 1))[0].tolist()


def test_gradients_at_special_values(function_named):
    pairs = torch.tensor([0, 0, 1, 1])
    assert gradient(function_named("scatter_max"), [0.0, 0.0, 1.0, nan], pairs) == [1, 0, 0, 2]
    assert gradient(function_named("scatter_mul"), [0.0, 3.0, 0.0, 0.0], pairs) == [3, 0, 0, 0]
    assert gradient(function_named("scatter_softmax"), [-inf, -inf, -inf, 1.0], pairs) == [0, 0, 0, 0]
    assert gradient(function_named("scatter_logsumexp"), [-inf, -inf, -inf, 1.0], pairs) == [0, 0, 0, 2]
    assert gradient(function_named("scatter_std"), [0.1, 0.1, 7.0, 7.0], pairs) == [0, 0, 0, 0]
    offsets = torch.tensor([1, 3])
    assert gradient(function_named("segment_csr"), [nan, 2.0, 4.0, inf], offsets, None, "mul") == [0, 4, 2, 0]


def test_a_losing_edge_gives_its_weight_no_gradient(no_kernels):
    x, edges = torch.tensor([-inf, 3.0]), torch.tensor([[0, 1], [0, 0]])
    assert gradient(lambda weight: so.propagate(x, edges, weight, "max"), [1.0, 2.0]) == [0, 3]


def test_sums_do_not_stall(function_named):
    ones = torch.ones(1).expand(2**24 + 2**10)
    assert function_named("scatter_sum")(ones, torch.tensor([0])).item() == len(ones)
    x = torch.ones(1, dtype=torch.bfloat16, requires_grad=True)
    function_named("gather_coo")(x, torch.zeros(512, dtype=torch.long)).sum().backward()
    assert x.grad.item() == 512


def test_a_zero_before_an_overflow_gives_zero(function_named):
    assert function_named("scatter_mul")(torch.tensor([0, 1e30, 1e30]), torch.tensor([0])).item() == 0


@pytest.mark.parametrize("dtype", ["uint64", "int64", "uint16", "float32"])
@pytest.mark.parametrize("name", ["sum", "mean", "mul", "min", "max"])
def test_random_values_with_out(name, dtype, function_named):
    random, library = np.random.default_rng(0), LIBRARIES["torch"]
    bits = random.integers(0, 2**64, (2, 14, 3), np.uint64)
    values = (bits / 2**63 - 1 if dtype == "float32" else bits).astype(dtype)
    src, out, index = values[:, :9], values[:, 9:], random.integers(0, 4, (2, 9))
    result = function_named("scatter")(library.make(src), library.make(index), 1, library.make(out), None, name)
    reference.assert_matches(library.read(result), reference.reduce(name, src, index, 1, 5, out)[0], src.dtype)


@pytest.mark.parametrize("q", [0.0, 0.1, 1 / 3, 0.7, 1.0])
def test_float32_quantiles(q, no_kernels):
    values = torch.randn(3001, generator=torch.Generator().manual_seed(0))
    result = so.scatter_quantile(values, torch.tensor([0]), q).item()
    assert result == pytest.approx(np.quantile(values.double().numpy(), q), abs=1e-12)


BAD = [
    ("scatter_sum", [0, -1, 0], {}, IndexError, "index has -1 at position 1"),
    ("scatter_max", [0, 1, 2], {"dim_size": 2}, IndexError, r"index has 2 at position 2, outside \[0, 2\)"),
    ("gather_coo", [3], {}, IndexError, "index has 3 at position 0"),
    ("segment_coo", [1, 0, 1], {}, ValueError, "has 0 at position 1; scatter takes any order"),
    ("segment_csr", [0, 4], {}, IndexError, "indptr has 4 at position 1"),
    ("segment_csr", [0, 2, 1], {}, ValueError, "indptr must ascend, but has 1 at position 2"),
    ("gather_csr", [0, 2], {}, ValueError, "the length of src is 3, but indptr has 1"),
    ("scatter", [0.0, 1.0, 0.0], {}, TypeError, "must hold integers"),
    ("scatter", [0, 1], {}, ValueError, "does not broadcast"),
    ("scatter", [0, 1, 0], {"reduce": "any"}, ValueError, "reduce must be one of"),
    ("scatter", [0, 1, 0], {"dim": 1}, IndexError, "dim 1 is out of range"),
    ("scatter", [0, 1, 0], {"dim_size": -1}, ValueError, "dim_size must not be negative"),
    ("scatter", [0, 1, 0], {"out": torch.zeros(2, 1)}, ValueError, "out .*shape"),
    ("scatter", [0, 1, 0], {"out": torch.zeros(2).double()}, TypeError, "out .*type"),
]


@pytest.mark.parametrize(("name", "index", "options", "error", "message"), BAD)
def test_bad_input(name, index, options, error, message, function_named):
    function = function_named(name)
    if isinstance(function, torch.jit.ScriptFunction):
        error, message = torch.jit.Error, f"{error.__name__}: .*{message}"
    with pytest.raises(error, match=message):
        function(torch.ones(3), torch.tensor(index), **options)


def test_groups_and_graphs_without_kernels(no_kernels):
    edges = EDGES.clone()
    graph = so.Graph(edges, 5)
    edges.zero_()
    assert graph.targets.counts.tolist() == [3, 1, 0, 3, 1]
    assert graph.targets._indptr is graph.targets._indptr
    with pytest.raises(IndexError, match="edge_index has source 4 at position 0"):
        so.Graph(EDGES, (4, 5))
    with pytest.raises(ValueError, match="index is on meta, but src is on cpu"):
        so.scatter_sum(torch.ones(8), INDEX.to("meta"), dim_size=5)


def test_a_graph_moves_to_where_there_are_no_kernels(monkeypatch):
    graph = so.Graph(EDGES, 5)
    pretend_no_kernels(monkeypatch)
    monkeypatch.setattr(type(TORCH), "move", lambda self, array, device: array.clone())
    assert graph.to("elsewhere").targets.counts.tolist() == [3, 1, 0, 3, 1]


def test_a_pickle_loads_where_there_are_no_kernels(monkeypatch):
    saved = pickle.dumps(so.Groups(INDEX))
    pretend_no_kernels(monkeypatch)
    assert pickle.loads(saved).counts.tolist() == [3, 1, 0, 3, 1]


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.namespaces, self.dtypes = set(), set()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **(options or {}))
        self.namespaces.add(operator.namespace)
        self.dtypes.add(getattr(result, "dtype", None))
        return result


def test_float32_needs_no_float64(no_kernels):
    x = TRICKY.float().requires_grad_()
    with Recorder() as recorder:
        sum(function(x).sum() for function in DIFFERENTIABLE.values()).backward()
        so.quantize(x, "float8_e4m3fn")
    assert torch.float32 in recorder.dtypes
    assert torch.float64 not in recorder.dtypes


@pytest.mark.parametrize(("device", "is_portable"), [("mps", True), ("xpu", True), ("cpu", False), ("meta", False)])
def test_which_devices_get_the_decomposition(device, is_portable):
    with FakeTensorMode():
        tensor = torch.empty(3, device=device)
    assert (TORCH.backend(tensor) is portable.PORTABLE) == is_portable


def test_compile_and_vmap_without_kernels(no_kernels):
    def function(x, index):
        return so.scatter_max(so.scatter_softmax(x, index, 0, 5), so.Groups(index, 5), 0)[0]

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="eager")
    torch.testing.assert_close(compiled(TRICKY, INDEX), function(TRICKY, INDEX))
    both = torch.stack([INDEX, INDEX.flip(0)])
    expected = torch.stack([function(TRICKY, index) for index in both])
    torch.testing.assert_close(torch.vmap(function, (None, 0))(TRICKY, both), expected)


class Attention(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.score = torch.nn.Linear(2, 2)

    def forward(self, x, edges, indptr):
        messages, targets = so.gather_coo(x, edges[0]), edges[1]
        weights = so.scatter_softmax(self.score(messages), targets, 0, dim_size=x.size(0))
        best, arg = so.scatter_max(messages, targets, dim=0)
        nodes = so.scatter(weights * messages, targets, dim=0, dim_size=x.size(0), reduce="mean")
        return best, arg, so.segment_csr(nodes, indptr)


class Everything(Attention):
    def forward(self, x, edges, indptr):
        messages, targets, size = x[edges[0]], edges[1], x.size(0)
        statistics = so.scatter_std, so.scatter_logsumexp, so.scatter_log_softmax, so.scatter_mul, so.scatter_median
        return (
            *super().forward(x, edges, indptr),
            *(function(messages, targets, 0, dim_size=size) for function in statistics),
            so.scatter_mean((messages.nan_to_num(0, 0, 0) * 9).long(), targets, 0, dim_size=size),
            so.scatter_sum(messages, targets, 0, out=x.clone()),
            so.gather_csr(so.segment_min_csr(x, indptr)[0], indptr),
            so.propagate(x, so.Graph(edges, size), so.edge_dot(x, x, edges), "max"),
        )


def model_inputs(nodes, edges, graphs):
    random = torch.Generator().manual_seed(nodes)
    x = torch.randn(nodes, 2, generator=random)
    x[1, 0], x[2, 1] = nan, -inf
    indptr = torch.randint(nodes + 1, (graphs + 1,), generator=random).sort().values
    return x, torch.randint(nodes, (2, edges), generator=random), indptr


def expected_from(model, inputs):
    """In float64, whose kernels the other tests have compiled."""
    with torch.no_grad():
        results = copy.deepcopy(model).double()(inputs[0].double(), *inputs[1:])
    return [result.float() if result.is_floating_point() else result for result in results]


def spoiled(inputs):
    x, edges, indptr = inputs
    return [(x, torch.stack([edges[0], edges[1] - 1]), indptr), (x, edges, indptr.flip(0))]


LOAD_AND_RUN = """
import sys, torch
sys.modules["scatterops"] = None
inputs = torch.load("inputs.pt")
torch.save([torch.jit.load(name)(*inputs) for name in ("scripted.pt", "traced.pt")], "results.pt")
"""


@needs_torchscript
def test_saved_models_run_without_scatterops(tmp_path):
    scripted, traced, inputs = Attention(), Everything(), model_inputs(20, 50, 4)
    torch.jit.script(scripted).save(tmp_path / "scripted.pt")
    torch.jit.trace(traced, model_inputs(6, 9, 2), check_trace=False).save(tmp_path / "traced.pt")
    torch.save(inputs, tmp_path / "inputs.pt")
    subprocess.run([sys.executable, "-c", LOAD_AND_RUN], cwd=tmp_path, check=True)
    expected = [expected_from(model, inputs) for model in (scripted, traced)]
    torch.testing.assert_close(torch.load(tmp_path / "results.pt"), expected, equal_nan=True)
    for bad in spoiled(inputs):
        with pytest.raises(RuntimeError, match="out of bounds"):
            torch.jit.load(tmp_path / "traced.pt")(*bad)


@pytest.fixture(params=[True, False])
def dynamo(request):
    """Which ONNX exporter."""
    pytest.importorskip("onnxscript")
    if request.param:
        pytest.importorskip("torch.onnx._internal.exporter._flags", reason="this exporter does not say when it runs")
    return request.param


class WithFixedGraph(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.graph, self.groups = so.Graph(EDGES, 5), so.Groups(INDEX)

    def forward(self, x):
        nodes = so.scatter_mean(so.scatter_softmax(x, self.groups, 0), self.graph.sources, 0)
        return so.propagate(nodes, self.graph) * self.graph.targets.counts[:, None]


@needs_torchscript
def test_a_trace_holds_the_sorts_of_a_graph_from_outside():
    trace = torch.jit.trace(WithFixedGraph(), TRICKY, check_trace=False)
    assert "aten::empty" not in str(trace.graph)
    torch.testing.assert_close(trace(-TRICKY), WithFixedGraph()(-TRICKY))


@pytest.mark.filterwarnings("ignore")
def test_onnx_with_fixed_sizes(dynamo, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    path, x = str(tmp_path / "model.onnx"), TRICKY.float()
    torch.onnx.export(WithFixedGraph().eval(), (x,), path, input_names=["x"], opset_version=18, dynamo=dynamo)
    (result,) = onnxruntime.InferenceSession(path).run(None, {"x": -x.numpy()})
    torch.testing.assert_close(torch.from_numpy(result), WithFixedGraph()(-TRICKY).float())


@pytest.mark.filterwarnings("ignore")
def test_onnx(dynamo, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, path, names = Everything().eval(), str(tmp_path / "model.onnx"), ["x", "edges", "indptr"]
    axes = {"x": {0: "nodes"}, "edges": {1: "edges"}, "indptr": {0: "offsets"}}
    sizes = {"dynamic_shapes" if dynamo else "dynamic_axes": axes}
    torch.onnx.export(model, model_inputs(6, 9, 3), path, input_names=names, opset_version=18, dynamo=dynamo, **sizes)
    session = onnxruntime.InferenceSession(path)

    def run(inputs):
        results = session.run(None, {name: tensor.numpy() for name, tensor in zip(names, inputs, strict=True)})
        return [torch.from_numpy(result) for result in results]

    for inputs in model_inputs(6, 9, 3), model_inputs(20, 50, 5):
        torch.testing.assert_close(run(inputs), expected_from(model, inputs), equal_nan=True)
    for bad in spoiled(inputs):
        with pytest.raises(Exception, match="out of data bounds"):
            run(bad)
