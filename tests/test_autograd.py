"""First and second derivatives, in reverse and forward mode, against finite differences."""

import math
import weakref
from functools import partial

import pytest

import scatterops as so

torch = pytest.importorskip("torch")
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint

INDEX, SORTED, INDPTR = [2, 0, 2, 4, 2, 0], [0, 0, 2, 2, 2, 4], [1, 3, 3, 5]
EDGES = [[0, 1, 2, 3, 3, 1, 0], [2, 0, 2, 1, 2, 2, 0]]


def random(*shape, device, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return (torch.rand(shape, generator=generator, dtype=torch.float64) + 0.5).to(device).requires_grad_()


def check(function, *inputs):
    # CUDA's atomics may add in another order each time.
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, nondet_tol=1e-12)
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, nondet_tol=1e-12, fast_mode=True)


def index_in(form, device):
    index = torch.tensor(INDEX, device=device)
    return {
        "plain": index,
        "groups": so.Groups(index),
        "offsets": so.Groups.from_indptr(torch.tensor(INDPTR, device=device)),
        "expanded": index[:, None].expand(6, 2),
        "elementwise": torch.stack([index, index.flip(0)], 1),
    }[form]


FORMS = ["plain", "groups", "offsets", "expanded", "elementwise"]
REDUCTIONS = ["sum", "mean", "min", "max", "mul"]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", [*REDUCTIONS, "softmax", "log_softmax", "logsumexp", "var", "std", "median"])
def test_scatter(torch_device, name, form):
    index = index_in(form, torch_device)

    def function(src):
        result = getattr(so, f"scatter_{name}")(src, index, 0)
        return result[0] if name in ("min", "max") else result.clamp(min=-100)

    check(function, random(6, 2, device=torch_device))


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_segments(torch_device, reduce):
    index, indptr = (torch.tensor(values, device=torch_device) for values in (SORTED, INDPTR))
    check(lambda src: so.segment_coo(src, index, reduce=reduce), random(6, 2, device=torch_device))
    check(lambda src: so.segment_csr(src, indptr, reduce=reduce), random(6, 2, device=torch_device))
    batched = torch.stack([indptr, indptr + 1])
    check(lambda src: so.segment_csr(src, batched, reduce=reduce), random(2, 6, device=torch_device))


def test_gathers(torch_device):
    for form in FORMS:
        index = index_in(form, torch_device)
        check(
            lambda src, index=index: so.gather(src, index, 0),
            random(3 if form == "offsets" else 5, 2, device=torch_device),
        )
    check(lambda src: so.gather_coo(src, torch.tensor(INDEX, device=torch_device)), random(5, 2, device=torch_device))
    check(lambda src: so.gather_csr(src, torch.tensor(INDPTR, device=torch_device)), random(3, 2, device=torch_device))


@pytest.mark.parametrize("name", [*REDUCTIONS, "logsumexp", "var", "std"])
def test_out_takes_part(torch_device, name):
    index = index_in("plain", torch_device)

    def function(src, start):
        out = start.clone()
        getattr(so, f"scatter_{name}")(src, index, 0, out)
        return out

    check(function, random(6, 2, device=torch_device), random(5, 2, device=torch_device, seed=1))


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_an_out_that_is_a_view_or_is_joined_twice(torch_device, reduce):
    index = index_in("plain", torch_device)

    def function(src, start):
        base, whole = start.clone(), start.clone()
        so.scatter(src[:, 0], index, out=base[:, 1], reduce=reduce)
        for rows in (src, 1.1 * src):
            so.scatter(rows, index, 0, whole, reduce=reduce)
        return base + whole

    check(function, random(6, 2, device=torch_device), random(5, 2, device=torch_device, seed=1))


def test_a_gradient_costs_no_copy_of_out():
    src, out = random(6, 64, device="cpu"), torch.zeros(50_000, 64, dtype=torch.float64)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        so.scatter_sum(src, torch.tensor(INDEX), 0, out)
        so.gather(src, torch.zeros(50_000, dtype=torch.int64), 0, other := torch.empty_like(out))
    assert [event.nbytes() for event in profile.kineto_results.events()].count(out.nbytes) == 1  # `other` itself
    assert torch.autograd.grad(out.sum() + other.sum(), src)[0][:, 0].tolist() == [50_001, 1, 1, 1, 1, 1]


def for_inference(tensor):
    with torch.inference_mode():
        return tensor.clone()


@pytest.mark.parametrize(
    ("make_out", "make_index", "cause"),
    [
        (torch.Tensor.requires_grad_, torch.clone, "leaf"),
        (lambda out: out.requires_grad_()[:], torch.clone, "leaf"),
        (lambda out: torch.stack([out, out]).requires_grad_().clone().unbind()[0], torch.clone, "multiple views"),
        (for_inference, torch.clone, "nference tensor"),
        (torch.clone, for_inference, "nference tensor"),
        (lambda out: torch._efficientzerotensor(5, dtype=out.dtype), torch.clone, "ZeroTensor"),
        (torch.clone, lambda index: index + 1, "index has 5"),
    ],
)
def test_a_refused_call_leaves_out_and_its_history(make_out, make_index, cause):
    out = make_out(torch.zeros(5, dtype=torch.float64))
    is_leaf = out.is_leaf
    with pytest.raises((RuntimeError, IndexError), match=cause):
        so.scatter_sum(random(6, device="cpu"), make_index(torch.tensor(INDEX)), out=out)
    assert out.clone().tolist() == [0] * 5 and out.is_leaf == is_leaf


def test_a_refused_call_leaves_a_saved_out_usable():
    start = random(5, device="cpu")
    out = start.exp()
    with pytest.raises(IndexError):
        so.scatter_sum(random(6, device="cpu"), torch.tensor(INDEX) + 1, out=out)
    assert torch.equal(torch.autograd.grad(out.sum(), start)[0], out)


def test_an_absent_gradient_of_out_stays_absent():
    class Stop(torch.autograd.Function):
        forward, backward = staticmethod(lambda ctx, x: x.clone()), staticmethod(lambda ctx, gradient: None)

    src, start = random(6, device="cpu"), random(5, device="cpu")
    Stop.apply(so.scatter_sum(src, torch.tensor(INDEX), out=start.clone())).sum().backward()
    assert src.grad is None and start.grad is None


def test_out_keeps_the_gradient_that_it_retained():
    out = random(5, device="cpu") + 1
    out.retain_grad()
    out.sum().backward()
    so.scatter_sum(random(6, device="cpu"), torch.tensor(INDEX), out=out).sum().backward()
    assert out.grad.tolist() == [2] * 5


def test_a_failing_hook_leaves_out_as_it_was():
    out = torch.zeros(5, dtype=torch.float64)
    with torch.autograd.graph.saved_tensors_hooks(lambda _: 1 / 0, torch.clone), pytest.raises(ZeroDivisionError):
        so.scatter_sum(random(6, device="cpu"), torch.tensor(INDEX), out=out)
    assert not out.any()


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("order", ["interleaved", "ascending"])
def test_zeros_beat_partial_products_that_overflow_and_underflow(order, create_graph):
    index, src = torch.arange(100_000) % 1000, torch.full((100_000,), 50.0)
    src[50_000:], src[:2000], src[-1] = 0.02, 0, torch.nan
    if order == "ascending":
        index, src = index.sort().values, src[index.argsort(stable=True)]
    (gradient,) = torch.autograd.grad(so.scatter_mul(src.requires_grad_(), index).sum(), src, create_graph=create_graph)
    assert not gradient[index != 999].any()
    assert gradient[index == 999].isnan().all()


def test_a_checkpoint_does_not_add_to_out_again():
    src, out, index = random(6, device="cpu"), torch.zeros(5, dtype=torch.float64), torch.tensor(INDEX)
    checkpoint(lambda src: so.scatter_sum(src, index, out=out), src, use_reentrant=False).sum().backward()
    assert torch.equal(out, so.scatter_sum(src, index)) and src.grad.tolist() == [1] * 6


def test_an_overwritten_out_passes_no_gradient_back():
    src, start = random(6, device="cpu"), random(3, device="cpu")
    so.segment_sum_csr(src, torch.tensor(INDPTR), start.clone()).sum().backward()
    assert src.grad.tolist() == [0, 1, 1, 1, 1, 0]
    assert start.grad.tolist() == [0, 0, 0]


@pytest.mark.parametrize("zeros", [[0], [0, 2], [0, 2, 4], [3]])
def test_product_at_zeros(torch_device, zeros):
    src = random(6, device=torch_device).detach()
    src[zeros] = 0
    check(lambda src: so.scatter_mul(src, index_in("plain", torch_device)), src.requires_grad_())


def test_complex_sums_and_means():
    src = torch.complex(random(6, 2, device="cpu"), random(6, 2, device="cpu", seed=1)).detach().requires_grad_()
    start = torch.ones(5, 2, dtype=src.dtype, requires_grad=True)
    for reduce in ("sum", "mean"):
        check(
            lambda a, b, reduce=reduce: so.scatter(a.conj(), torch.tensor(INDEX), 0, b.clone(), reduce=reduce),
            src,
            start,
        )


@pytest.mark.parametrize("reduce", ["sum", "mean", "min", "max"])
@pytest.mark.parametrize("weight_shape", [None, (7,), (7, 2), (7, 2, 1), (7, 2, 3)])
@pytest.mark.parametrize("is_kept", [False, True])
def test_propagate(torch_device, reduce, weight_shape, is_kept):
    edges = torch.tensor(EDGES, device=torch_device)
    graph = so.Graph(edges, (4, 5)) if is_kept else edges
    weights = [] if weight_shape is None else [random(*weight_shape, device=torch_device, seed=1)]
    check(
        lambda x, *w: so.propagate(x, graph, *w, reduce=reduce, dim_size=5),
        random(4, 2, 3, device=torch_device),
        *weights,
    )


@pytest.mark.parametrize("reduce", ["mean", "max"])
@pytest.mark.parametrize("scale_shape", [(), (4,)])
def test_propagate_with_a_scale(torch_device, reduce, scale_shape):
    edges = torch.tensor(EDGES, device=torch_device)
    inputs = [random(*shape, device=torch_device, seed=len(shape)) for shape in ((4, 2, 3), (7, 2), scale_shape)]
    check(lambda x, weight, scale: so.propagate(x, edges, weight, reduce, scale=scale), *inputs)


@pytest.mark.parametrize("row", [(), (3,), (2, 3), (1, 3), (2, 1)])
def test_edge_dot(torch_device, row):
    graph = so.Graph(torch.tensor(EDGES, device=torch_device), (4, 3))
    check(
        lambda a, b: so.edge_dot(a, b, graph),
        random(4, *row, device=torch_device),
        random(3, *row, device=torch_device, seed=1),
    )


def gradient_of(function, values, device="cpu", dtype=torch.float32):
    src = torch.tensor(values, device=device, dtype=dtype, requires_grad=True)
    result = function(src, torch.zeros(len(values), dtype=torch.int64, device=device))
    result = result[0] if isinstance(result, tuple) else result
    return torch.autograd.grad(result, src, torch.arange(1, 1 + len(result)).to(result))[0].tolist()


@pytest.mark.parametrize(
    ("function", "values", "expected"),
    [
        (so.scatter_max, [0.0, -1.0, 0.0], [1, 0, 0]),
        (so.scatter_min, [-math.inf, -math.inf], [1, 0]),
        (so.scatter_max, [1.0, math.nan, math.nan], [0, 1, 0]),
        (so.scatter_softmax, [-math.inf, -math.inf], [0, 0]),
        (so.scatter_logsumexp, [-math.inf, -math.inf], [0, 0]),
        (so.scatter_std, [0.1, 0.1, 0.1], [0, 0, 0]),
        (so.scatter_std, [5.0], [0]),
        (so.scatter_mul, [0.0, 0.0, 1e30, 1e30], [0, 0, 0, 0]),
        (so.scatter_var, [1e7, 1e7 + 1], [-1, 1]),
        (so.scatter_median, [4.0, 1.0, 9.0, 2.0], [0.5, 0, 0, 0.5]),
    ],
)
def test_gradients_at_the_edges_of_the_domain(torch_device, function, values, expected):
    assert gradient_of(function, values, torch_device) == expected


def test_a_bfloat16_mean_divides_its_gradient_by_the_exact_count(torch_device):
    assert (
        gradient_of(so.scatter_mean, [1.0] * 257, torch_device, torch.bfloat16)[0] == torch.tensor(1 / 257).bfloat16()
    )


@pytest.mark.parametrize("name", ["mul", "std", "logsumexp", "softmax"])
def test_rows_outside_the_offsets_get_no_gradient_whatever_they_hold(name):
    src = torch.tensor([math.nan, 1.0, 2.0, math.inf], requires_grad=True)
    getattr(so, f"scatter_{name}")(src, so.Groups.from_indptr(torch.tensor([1, 3]))).sum().backward()
    assert src.grad[[0, 3]].tolist() == [0, 0]


def test_each_gradient_has_its_inputs_type(torch_device):
    x = torch.ones(4, 8, dtype=torch.bfloat16, device=torch_device, requires_grad=True)
    weight = torch.ones(7, device=torch_device, requires_grad=True)
    result = so.propagate(x, torch.tensor(EDGES, device=torch_device), weight)
    result.sum().backward()
    assert (result.dtype, x.grad.dtype, weight.grad.dtype) == (torch.float32, torch.bfloat16, torch.float32)
    assert (x.grad[:, 0].tolist(), weight.grad.tolist()) == ([2, 2, 1, 2], [8] * 7)


@pytest.mark.parametrize("per_row", [False, True])
def test_the_gradient_reaches_the_weight_of_fp8_features(torch_device, per_row):
    edges = torch.tensor(EDGES, device=torch_device)
    codes, scale = so.quantize(random(4, 8, device=torch_device).float(), torch.float8_e4m3fn, per_row=per_row)
    weight = torch.ones(7, device=torch_device, requires_grad=True)
    so.propagate(codes, edges, weight, scale=scale).sum().backward()
    torch.testing.assert_close(weight.grad, (codes.float() * scale.reshape(-1, 1)).sum(1)[edges[0]])


@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_inputs_and_results_of_linear_reductions_may_change_in_place(reduce):
    leaf = random(6, device="cpu")
    src = leaf * 1
    result = so.scatter(src, torch.tensor(INDEX), reduce=reduce)
    src.zero_()
    result.mul_(2).sum().backward()
    assert leaf.grad[3] == 2


@pytest.mark.parametrize("learnt", [0, 1])
@pytest.mark.parametrize(
    "call",
    [
        lambda x, weight, edges: so.propagate(x, edges, weight[:, :1]),
        lambda x, weight, edges: so.propagate(x, edges, weight, "mean", scale=2.0),
        lambda x, y, edges: so.edge_dot(x, y, edges),
    ],
)
def test_a_factor_is_not_kept_for_its_own_gradient(call, learnt):
    edges, factors = torch.tensor([[0, 1, 2], [1, 1, 0]]), [random(3, 2, device="cpu") for _ in range(2)]
    expected = torch.autograd.grad(call(*factors, edges).sum(), factors)[learnt]
    for _ in range(4):
        given = [factor * 1 if number == learnt else factor.detach() for number, factor in enumerate(factors)]
        result, watched = call(*given, edges), weakref.ref(given[learnt].zero_())
        del given
        assert watched() is None and torch.equal(torch.autograd.grad(result.sum(), factors[learnt])[0], expected)


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize(("width", "dtype"), [(1, torch.float32), (3, torch.bfloat16), (19, torch.float64)])
def test_only_the_first_maximum_of_each_group_gets_a_gradient(torch_device, is_sorted, width, dtype):
    """With ties, empty groups, an upstream gradient that is strided, and work for several threads."""
    edges, nodes, generator = 40_001, 4000, torch.Generator().manual_seed(0)
    index = torch.randint(nodes // 2, (edges,), generator=generator) * 2
    index = index.sort().values if is_sorted else index
    src, upstream = (torch.randint(1, 9, (rows, width), generator=generator).to(dtype) for rows in (edges, 2 * nodes))
    keys, numbers = index[:, None].expand(-1, width), torch.arange(edges)[:, None].expand(-1, width)
    peaks = torch.zeros(nodes, width, dtype=dtype).scatter_reduce_(0, keys, src, "amax")
    first = torch.full((nodes, width), edges).scatter_reduce_(
        0, keys, numbers.where(src == peaks[index], edges), "amin"
    )
    leaf, function = src.to(torch_device).requires_grad_(), so.segment_coo if is_sorted else partial(so.scatter, dim=0)
    result = function(leaf, index.to(torch_device), dim_size=nodes, reduce="max")
    for _ in range(3):  # Later ones are replayed, and reuse memory that is not zero.
        (found,) = torch.autograd.grad(result, leaf, upstream.to(torch_device)[::2], retain_graph=True)
        assert torch.equal(found.cpu(), upstream[::2][index] * (numbers == first[index]))
        found.fill_(1)


@pytest.mark.parametrize("shape", [(3, 50), (3, 50, 2), (3, 400, 9)])
def test_the_gradient_of_batched_minima(torch_device, shape):
    src, index = random(*shape, device=torch_device), torch.arange(shape[1], device=torch_device) % 7
    upstream = random(3, 7, *shape[2:], device=torch_device, seed=1)
    native = torch.stack([src[:, group::7].amin(1) for group in range(7)], 1)
    ours = so.scatter(src, index, 1, reduce="min")
    assert torch.equal(*(torch.autograd.grad(result, src, upstream)[0] for result in (ours, native)))


@pytest.mark.parametrize("own", [(2, 1, 1, 6), (1, 3, 1, 6), (2, 1, 2, 6), (2, 3, 2, 6)])
@pytest.mark.parametrize("row", [(), (3,)])
def test_the_gradient_of_a_mean_with_an_index_for_some_batches(torch_device, own, row):
    index = torch.randint(4, own, generator=torch.Generator().manual_seed(0)).to(torch_device)
    src, upstream = (random(2, 3, 2, length, *row, device=torch_device) for length in (6, 4))
    whole = index.view(*own, *[1] * len(row)).expand_as(src)
    native = torch.zeros_like(upstream).scatter_reduce(3, whole, src, "mean", include_self=False)
    for _ in range(3):
        ours = so.scatter_mean(src, index, 3, dim_size=4)
        found = [torch.autograd.grad(result, src, upstream, retain_graph=True) for result in (ours, native)]
        torch.testing.assert_close(*found)


def test_autograd_notices_that_out_was_written():
    x, saved = random(5, device="cpu"), torch.ones(5, dtype=torch.float64)
    loss = (x * saved).sum()
    so.scatter_sum(torch.ones(6, dtype=torch.float64), torch.tensor(INDEX), out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_index_of_another_library_serves_autograd():
    index = torch.tensor(INDEX).numpy()
    for groups in (index, index[::-1].copy()[::-1], index.astype(">u2"), so.Groups(index)):
        check(lambda src, groups=groups: so.scatter_mean(src, groups), random(6, device="cpu"))


def test_a_gradient_is_never_dropped_silently():
    with pytest.raises(TypeError, match="weight requires a gradient"):
        so.propagate(torch.ones(4).numpy(), torch.tensor(EDGES), torch.ones(7, requires_grad=True))


def test_a_value_that_reaches_no_output_does_not_spoil_the_gradient_of_the_scale():
    scale, edges = torch.ones((), requires_grad=True), torch.tensor([[0, 1, 2], [1, 1, 0]])
    so.propagate(torch.tensor([-math.inf, 2, 4, math.nan]), edges, reduce="max", scale=scale).sum().backward()
    assert scale.grad == 6


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["mul", "logsumexp", "var", "std"])
def test_a_fused_gradient_equals_the_differentiable_one_on_special_values(torch_device, name, form):
    special = torch.tensor([0, 0, 1.5, 1.5, -2, 1e30, math.inf, -math.inf, math.nan], device=torch_device)
    picks = torch.randint(len(special), (300, 6, 2), generator=torch.Generator().manual_seed(0))
    for src in special[picks]:
        result = getattr(so, f"scatter_{name}")(src.requires_grad_(), index_in(form, torch_device), 0)
        fused, composed = (
            torch.autograd.grad(result, src, torch.full_like(result, 3), retain_graph=True, create_graph=again)[0]
            for again in (False, True)
        )
        torch.testing.assert_close(fused, composed, equal_nan=True)
