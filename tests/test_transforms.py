"""torch.func, autocast, inference mode, checkpointing, meta tensors and opcheck, against plain eager calls."""

import pytest

import scatterops as so

torch = pytest.importorskip("torch")

from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from .torchscript import needs_torchscript  # noqa: E402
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

NODES, EDGES = 4, 9
FORMS = ["plain", "kept", "numpy", "inside"]


def everything(src, edges, index, indptr):
    is_kept = isinstance(edges, so.Graph)
    return [
        *scatters(src, edges.targets if is_kept else edges[1], NODES),
        *segments(src, index, indptr, NODES),
        *messages(src, edges, NODES),
    ]


def indices(device="cpu", seed=0):
    edges = edges_of(NODES, EDGES, device, seed)
    return edges, edges[1].sort().values, offsets_of(edges[1], NODES)


def kept(edges, index, indptr):
    return so.Graph(edges, NODES), so.Groups(index, NODES), so.Groups.from_indptr(indptr)


def function_of(form, device="cpu"):
    arrays = indices(device)
    if form == "inside":
        return lambda src: everything(src, *kept(*arrays))
    if form == "numpy":
        if arrays[0].is_cuda:
            pytest.skip("NumPy has no CUDA arrays")
        arrays = [array.numpy() for array in arrays]
    arguments = arrays if form == "plain" else kept(*arrays)
    return lambda src: everything(src, *arguments)


def stacked(samples):
    return [torch.stack(parts) for parts in zip(*samples, strict=True)]


@pytest.mark.parametrize("form", FORMS)
def test_vmap_over_values(torch_device, form):
    function, src = function_of(form, torch_device), random(2, EDGES, 3, 2, device=torch_device)
    actual = torch.vmap(torch.vmap(function, in_dims=1))(src)
    assert_close(actual, stacked(stacked(map(function, sample.unbind(1))) for sample in src))


@pytest.mark.parametrize("build", [lambda *arrays: arrays, kept], ids=["plain", "kept"])
def test_vmap_over_the_index(torch_device, build):
    samples = [indices(torch_device, seed) for seed in range(3)]
    src = random(2, EDGES, 2, device=torch_device)

    def function(src, *arrays):
        return everything(src + 0 * arrays[1][:, None], *build(*arrays))  # `out` must be batched too.

    def gradient(src, *arrays):
        return [torch.func.grad(lambda src: loss_of(function(src, *arrays)))(src)]

    def both(src, *arrays):
        return function(src, *arrays) + gradient(src, *arrays)

    actual = torch.vmap(lambda src: torch.vmap(lambda *arrays: both(src, *arrays))(*stacked(samples)))(src)
    assert_close(actual, stacked(stacked(with_gradient(function, one, *arrays) for arrays in samples) for one in src))


def test_vmap_over_the_index_alone():
    src, edges = random(EDGES, 2), torch.stack([edges_of(NODES, EDGES, seed=seed) for seed in range(3)])

    def function(edges):
        return [*a_few(src, edges[1], edges, NODES), so.scatter_sum(src, edges.T, 0, None, NODES)]

    assert_close(torch.vmap(function, in_dims=2)(edges.movedim(0, 2)), stacked(map(function, edges)))


def test_vmap_over_nothing():
    src, edges = random(EDGES, 2), edges_of(NODES, EDGES)
    results = torch.vmap(lambda edges: a_few(src, edges[1], edges, NODES))(edges.expand(0, 2, EDGES))
    assert [result.shape for result in results] == [(0, NODES, 2), (0, EDGES), (0, NODES, 2)]


def test_vmap_of_quantize():
    src, edges = random(3, EDGES, 2), edges_of(NODES, EDGES)
    assert_close(
        torch.vmap(quantized, (0, None, None))(src, edges, NODES), stacked(quantized(s, edges, NODES) for s in src)
    )


def test_vmap_finds_the_size_of_a_shared_index_and_asks_for_any_other():
    src, index = random(3, EDGES), edges_of(NODES, EDGES)[1]
    assert_close(torch.vmap(lambda src: so.scatter_sum(src, index))(src), so.scatter_sum(src, index))
    with pytest.raises(ValueError, match="vmap maps over: pass dim_size"):
        torch.vmap(torch.func.grad(lambda *both: so.scatter_sum(*both).sum()))(src, index.expand(3, EDGES))
    with pytest.raises(ValueError, match="dim_size must not be negative"):
        torch.vmap(lambda src: so.scatter_sum(src, index, dim_size=-1))(src)


@pytest.mark.parametrize("form", FORMS)
def test_first_derivatives(torch_device, form):
    function, src = function_of(form, torch_device), random(EDGES, 2, device=torch_device)

    def losses(src):
        return torch.stack([loss_of([result]) for result in function(src) if result.is_floating_point()])

    by_rows, by_columns = torch.func.jacrev(losses)(src), torch.func.jacfwd(losses)(src)
    expected = torch.autograd.functional.jacobian(losses, src)
    assert_close([by_rows, by_columns], [expected, expected])
    assert_close(torch.func.grad(lambda src: losses(src).sum())(src), expected.sum(0))
    seeds = torch.eye(len(expected), dtype=src.dtype, device=torch_device)
    assert_close(torch.autograd.grad(losses(src.requires_grad_()), src, seeds, is_grads_batched=True)[0], expected)


@pytest.mark.parametrize("form", ["plain", "kept"])
def test_second_derivatives(torch_device, form):
    function, src = function_of(form, torch_device), random(EDGES, 2, device=torch_device)

    def loss(src):
        return loss_of(function(src))

    jacfwd, jacrev = torch.func.jacfwd, torch.func.jacrev
    found = [
        way(src) for way in (torch.func.hessian(loss), jacfwd(jacfwd(loss)), jacrev(jacfwd(loss)), jacrev(jacrev(loss)))
    ]
    assert_close(found, [torch.autograd.functional.hessian(loss, src)] * 4)


@pytest.mark.parametrize("form", ["plain", "kept"])
def test_autocast_casts_nothing(torch_device, form):
    function, src = function_of(form, torch_device), random(EDGES, 2, device=torch_device).float()
    with torch.autocast(src.device.type, torch.bfloat16):
        actual = with_gradient(function, src)
    assert_close(actual, with_gradient(function, src))


@pytest.mark.parametrize("is_made_there", [False, True])
def test_what_inference_mode_made_or_sorted_serves_training(torch_device, is_made_there):
    src, arrays = random(EDGES, 2, device=torch_device), indices(torch_device)
    with torch.inference_mode(is_made_there):
        arguments = kept(*arrays)
    with torch.inference_mode():
        inferred = everything(src, *arguments)
        assert arguments[0].sources.dim_size == NODES
    expected = with_gradient(everything, src, *arrays)
    assert_close(inferred, expected[:-1])
    assert_close(with_gradient(everything, src, *arguments), expected)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing(torch_device, form, is_reentrant):
    function, src = function_of(form, torch_device), random(EDGES, 2, device=torch_device).requires_grad_()
    checkpoint(lambda src: loss_of(function(src)), src, use_reentrant=is_reentrant).backward()
    assert_close(src.grad, with_gradient(function, src)[-1])


def test_a_sort_built_after_a_checkpointed_call_does_not_change_what_it_saves():
    edges = edges_of(NODES, EDGES)
    x, weight, graph = random(NODES, 2), random(EDGES).requires_grad_(), so.Graph(edges, NODES)
    hidden = checkpoint(so.propagate, x, graph, weight, use_reentrant=False)
    expected = so.propagate(so.propagate(x, edges, weight), edges)
    assert_close(*(torch.autograd.grad(y.sum(), weight) for y in (so.propagate(hidden, graph), expected)))


@pytest.mark.parametrize("transform", ["vmap", "grad", pytest.param("trace", marks=needs_torchscript), "fake"])
def test_a_graph_first_used_in_a_transform_keeps_real_sorts(monkeypatch, transform):
    edges, src = edges_of(NODES, EDGES), random(EDGES, 2)
    graph, expected = so.Graph(edges, NODES), with_gradient(messages, src, edges, NODES)
    sorts = count_sorts(monkeypatch)

    def loss(src):
        return loss_of(messages(src, graph, NODES))

    if transform == "vmap":
        torch.vmap(loss)(src[None].requires_grad_()).sum().backward()
    elif transform == "grad":
        torch.func.grad(loss)(src)
    elif transform == "trace":
        torch.jit.trace(lambda src: src + graph.sources.dim_size + graph.targets.dim_size, src, check_trace=False)
    else:
        with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True) as mode:
            loss(mode.from_tensor(src).requires_grad_())
    assert len(sorts) == 2
    assert_close(with_gradient(messages, src, graph, NODES), expected)
    assert len(sorts) == 2


def test_a_trace_of_real_tensors_does_not_freeze_the_sort_of_its_input():
    src = random(EDGES, 2)
    traced = make_fx(lambda src, *arrays: everything(src, *kept(*arrays)))(src, *indices())
    assert_close(traced(src, *indices(seed=1)), everything(src, *indices(seed=1)))


@pytest.mark.parametrize("form", ["plain", "made", "moved"])
def test_meta_tensors(form):
    src, arrays = random(EDGES, 2), indices()
    arguments = [array.to("meta") for array in (kept(*arrays) if form == "moved" else arrays)]
    arguments = kept(*arguments) if form == "made" else arguments
    actual = with_gradient(everything, src.to("meta"), *arguments) + quantized(src.to("meta"), arguments[0], NODES)
    expected = with_gradient(everything, src, *arrays) + quantized(src, arrays[0], NODES)
    assert [(a.shape, a.dtype, a.is_meta) for a in actual] == [(e.shape, e.dtype, True) for e in expected]


def test_an_index_without_data_asks_for_the_size():
    src, index = random(EDGES), edges_of(NODES, EDGES)[1]
    with pytest.raises(ValueError, match="pass dim_size"):
        so.scatter_sum(src.to("meta"), index.to("meta"))
    with pytest.raises(ValueError, match="pass out"):
        so.gather_csr(src[:-1].to("meta"), index.to("meta"))
    with torch._subclasses.FakeTensorMode() as mode, pytest.raises(ValueError, match="pass dim_size"):
        so.Groups(mode.from_tensor(index))


def test_devices_that_disagree():
    src, edges = random(EDGES), edges_of(NODES, EDGES)
    with pytest.raises(ValueError, match="index is on cpu, but src is on meta"):
        so.scatter_sum(src.to("meta"), edges[1], dim_size=NODES)
    with pytest.raises(ValueError, match="index is on meta, but src is on cpu"):
        so.scatter_sum(src, edges[1].to("meta"), dim_size=NODES)
    with pytest.raises(ValueError, match="out is on meta, but src is on cpu"):
        so.gather(src, edges[1], out=src.to("meta"))
    with pytest.raises(ValueError, match="weight is on meta, but x is on cpu"):
        so.propagate(src, edges, src.to("meta"))
    with pytest.raises(ValueError, match="graph is on cpu, but x is on meta"):
        so.propagate(src.to("meta"), so.Graph(edges, EDGES))


class FirstCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, arguments=(), named=None):
        if operator.namespace == "scatterops":
            self.calls.setdefault(operator, arguments)
        return operator(*arguments, **(named or {}))


def test_every_operator_passes_opcheck(torch_device):
    from scatterops._frameworks.torch.operators import OPERATORS

    src = random(EDGES, 2, device=torch_device)
    with FirstCalls() as seen:
        graph, groups, offsets = kept(*indices(torch_device))
        everything(src, graph, groups, offsets)
        quantized(src, graph, NODES)
        assert groups.counts.sum() == EDGES
    softmax, gradient = OPERATORS["softmax"], OPERATORS["softmax_gradient"]
    seen.calls[gradient] = (src, *seen.calls[softmax])
    of_reduce, (_, *grouping, size, _) = OPERATORS["reduce_gradient"], seen.calls[softmax]
    seen.calls[of_reduce] = (src, random(size, 2, device=torch_device), *grouping, size, "std")
    assert set(seen.calls) == set(OPERATORS.values())
    for operator, arguments in seen.calls.items():
        is_differentiable = operator not in (gradient, of_reduce, OPERATORS["quantize"])
        fresh = [
            a.clone().requires_grad_(is_differentiable and a.is_floating_point()) if torch.is_tensor(a) else a
            for a in arguments
        ]
        assert set(torch.library.opcheck(operator, tuple(fresh)).values()) == {"SUCCESS"}
