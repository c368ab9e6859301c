"""Two gloo ranks on the loopback interface. One pair of processes serves every test: each is sent a function to run."""

import copy
import datetime
import multiprocessing
import traceback

import numpy as np
import pytest

import scatterops as so

torch = pytest.importorskip("torch")
distributed = pytest.importorskip("scatterops.distributed")
dist = torch.distributed

PATIENCE = 120  # seconds, after which a hang becomes a failure
REDUCTIONS = ["sum", "mean", "min", "max"]
NAN, INF = float("nan"), float("inf")


def serve(rank, store, pipe):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=PATIENCE / 2)
    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2, timeout=timeout)
    for function, arguments in iter(pipe.recv, None):
        try:
            function(rank, *arguments)
            pipe.send("")
        except BaseException:  # pytest's failures are not Exceptions.
            pipe.send(f"rank {rank}: {traceback.format_exc()}")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def on_both_ranks(tmp_path_factory):
    context, store = multiprocessing.get_context("spawn"), str(tmp_path_factory.mktemp("ranks") / "store")
    pipes, their_ends = zip(context.Pipe(), context.Pipe(), strict=True)
    processes = [context.Process(target=serve, args=(rank, store, their_ends[rank]), daemon=True) for rank in (0, 1)]
    for process, end in zip(processes, their_ends, strict=True):
        process.start()
        end.close()

    def run(function, *arguments):
        for pipe in pipes:
            pipe.send((function, arguments))
        failures = "".join(pipe.recv() if pipe.poll(PATIENCE) else "a rank hangs\n" for pipe in pipes)
        assert not failures, failures

    yield run
    for pipe in pipes:
        pipe.send(None)
    for process in processes:
        process.join(PATIENCE)
        process.kill()


def part(rank, cut):
    return slice(cut, None) if rank else slice(cut)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def check_against_one_process(rank, src, index, cut, reduce, size=6, compare=assert_same):
    """Rank 0 has the edges before `cut`. Each rank has an upstream gradient of its own."""
    mine = part(rank, cut)
    is_differentiable = src.is_floating_point() or src.is_complex()
    whole, own = (rows.clone().requires_grad_(is_differentiable) for rows in (src, src[mine]))
    expected = so.scatter(whole, index, 0, dim_size=size, reduce=reduce)
    result = distributed.scatter(own, index[mine], 0, size, reduce)
    compare(result, expected)
    if is_differentiable:
        upstream = torch.randint(1, 9, (2, *result.shape), generator=torch.Generator().manual_seed(0)).to(result)
        result.backward(upstream[rank])
        expected.backward(upstream[0] + upstream[1])
        compare(own.grad, whole.grad[mine])


def small_graph(device="cpu"):
    """Small whole numbers, with many ties. Group 0 is only in the first edges, 4 in the last, and 5 in none."""
    random = np.random.default_rng(0)
    index = np.concatenate([[0, 0], random.integers(1, 4, 36), [4, 4]])
    src = random.integers(-4, 5, (40, 2)).astype(np.float32)
    src[:2], src[-2:] = -3, 3  # A rank without these groups must not contribute a 0.
    return torch.tensor(src, device=device), torch.tensor(index, device=device)


def floats_case(rank, reduce, dtype, device):
    src, index = small_graph(device)
    for cut in (17, 0, 40):
        check_against_one_process(rank, src.to(getattr(torch, dtype)), index, cut, reduce)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_values_and_gradients_are_those_of_one_process(on_both_ranks, torch_device, reduce, dtype):
    on_both_ranks(floats_case, reduce, dtype, torch_device)


def other_types_case(rank):
    src, index = small_graph()
    check_against_one_process(
        rank, torch.complex(src, src.flip(0)), index, 17, "mean", compare=torch.testing.assert_close
    )
    for reduce in ("sum", "min"):
        check_against_one_process(rank, src > 0, index, 17, reduce)
    codes, mine = src.to(torch.float8_e4m3fn), part(rank, 17)
    assert_same(distributed.scatter(codes[mine], index[mine], 0, 6, "sum"), so.scatter_sum(src, index, 0, dim_size=6))


def test_complex_bool_and_fp8(on_both_ranks):
    on_both_ranks(other_types_case)


def half_precision_case(rank):
    index = torch.zeros(2, dtype=torch.int64)
    for dtype, shards, total in [
        (torch.bfloat16, [[256, 1], [-256, 2]], 3),  # 257 is no bfloat16
        (torch.float16, [[60000, 60000], [-60000, -59008]], 992),  # and 120000 is no float16
    ]:
        src = torch.tensor(shards[rank], dtype=dtype)[:, None].repeat(1, 2)
        assert_same(distributed.scatter(src, index, 0, 1, "sum"), torch.full((1, 2), total, dtype=dtype))


def test_16_bit_partial_results_are_not_rounded(on_both_ranks):
    on_both_ranks(half_precision_case)


def integers_case(rank, dtype):
    limits, index = np.iinfo(dtype), small_graph()[1].numpy()
    src = np.random.default_rng(1).integers(limits.min, limits.max, 40, dtype, endpoint=True)
    src[:2], src[-2:] = limits.min, limits.max
    groups = [src[index == group].tolist() for group in range(5)]
    span = 2**limits.bits
    by_python = {
        "sum": lambda values: (sum(values) - limits.min) % span + limits.min,
        "mean": lambda values: sum(values) // len(values),
        "min": min,
        "max": max,
    }
    for reduce, formula in by_python.items():
        for mine in (part(rank, 17), part(rank, 0)):
            result = distributed.scatter(torch.tensor(src[mine]), index[mine], 0, 6, reduce).numpy()
            assert result.dtype == dtype
            assert result.tolist() == [*map(formula, groups), 0], reduce


@pytest.mark.parametrize("dtype", ["int16", "int64", "uint64"])
def test_integers_are_exact_over_their_whole_range(on_both_ranks, dtype):
    on_both_ranks(integers_case, dtype)


def extremes_case(rank, reduce):
    """Each row is a group, with one value on each rank."""
    pairs = torch.tensor([[NAN, 1], [1, NAN], [NAN, NAN], [INF, NAN], [-INF, NAN], [2, 2], [INF, INF], [-INF, -INF]])
    winners = torch.tensor([0, 1, 0, 1, 1, 0, 0, 0])
    src = pairs[:, rank].clone().requires_grad_()
    result = distributed.scatter(src, torch.arange(8), 0, 9, reduce)
    assert_same(result, torch.tensor([NAN] * 5 + [2, INF, -INF, 0]))
    result.backward(torch.ones(9))
    assert_same(src.grad, 2.0 * (winners == rank))

    lone = torch.tensor([-INF, INF][: 2 * rank], requires_grad=True)  # An infinity beats a rank that has nothing.
    distributed.scatter(lone, torch.arange(2 * rank), 0, 2, reduce).backward(torch.ones(2))
    assert lone.grad.tolist() == [2, 2][: 2 * rank]


@pytest.mark.parametrize("reduce", ["min", "max"])
def test_nan_wins_and_a_tie_goes_to_the_lowest_rank(on_both_ranks, reduce):
    on_both_ranks(extremes_case, reduce)


def indices_case(rank):
    src, index = small_graph()
    mine, own_for_each_column = part(rank, 17), torch.stack([index, index.flip(0)], 1)
    for reduce in ("mean", "max"):
        check_against_one_process(rank, src, own_for_each_column, 17, reduce)
    expected = so.scatter_mean(src, index, 0, dim_size=6)
    assert_same(distributed.scatter(src[mine], so.Groups(index[mine], 6), 0, 6, "mean"), expected)
    assert_same(distributed.scatter(src[mine].T, index[mine], -1, 6, "mean"), expected.T)
    unlike = index[mine, None].repeat(1, 2) if rank else index[mine, None].expand(-1, 2)
    assert_same(distributed.scatter(src[mine], unlike, 0, 6, "mean"), expected)
    with torch.inference_mode():
        assert_same(distributed.scatter(src[mine], index[mine], 0, 6, "mean"), expected)
    assert distributed.scatter(src[:0], index[:0], 0, 0, "max").shape == (0, 2)


def test_every_form_of_index(on_both_ranks):
    on_both_ranks(indices_case)


def bystander_case(rank, reduce):
    src, index = small_graph()
    own = src.clone().requires_grad_() if rank else torch.empty(0, 2)
    result = distributed.scatter(own, index[: len(own)], 0, 6, reduce)
    result.mul_(3 - rank).sum().backward()
    if rank:
        expected = so.scatter(src.requires_grad_(), index, 0, dim_size=6, reduce=reduce)
        assert_same(own.grad, torch.autograd.grad(5 * expected.sum(), src)[0])


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_a_rank_with_no_edges_and_no_gradient_takes_part_in_backward(on_both_ranks, reduce):
    on_both_ranks(bystander_case, reduce)


class TwoLayers(torch.nn.Module):
    def __init__(self, scatter):
        super().__init__()
        self.scatter, self.layers = scatter, torch.nn.ModuleList(torch.nn.Linear(2, 2) for _ in range(3))

    def forward(self, x, edge_index, reduce):
        for layer in self.layers[:2]:
            x = self.scatter(layer(x)[edge_index[0]], edge_index[1], 0, dim_size=len(x), reduce=reduce).tanh()
        return self.layers[2](x)


def assert_same_gradients(model, reference):
    for own, expected in zip(model.parameters(), reference.parameters(), strict=True):
        assert expected.grad.any()
        torch.testing.assert_close(own.grad, expected.grad)


def two_layers_case(rank, reduce):
    for cut in (17, 0):
        torch.manual_seed(0)
        x, edge_index, reference = torch.randn(12, 2), torch.randint(12, (2, 40)), TwoLayers(so.scatter)
        model = copy.deepcopy(reference)
        model.scatter = distributed.scatter
        model = torch.nn.parallel.DistributedDataParallel(model)
        reference(x, edge_index, reduce).square().mean().backward()
        own_labels = part(rank, 6)  # so that the ranks' upstream gradients differ
        model(x, edge_index[:, part(rank, cut)], reduce)[own_labels].square().mean().backward()
        assert_same_gradients(model, reference)


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_two_layers_under_ddp_get_the_gradients_of_one_process(on_both_ranks, reduce):
    on_both_ranks(two_layers_case, reduce)


def fused_calls_behind(tensor):
    seen, unseen = set(), {tensor.grad_fn}
    while unseen:
        seen |= unseen
        unseen = {earlier for node in unseen for earlier, _ in node.next_functions if earlier} - seen
    return sum("ScatterOps" in node.name() for node in seen)


def accelerated_case(rank):
    """Each rank has a new graph at each step, large enough to be fused. Stock PyG trains on both in one process."""
    from torch_geometric.nn import GCNConv, SAGEConv

    from scatterops.pyg import accelerate

    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = GCNConv(32, 32), SAGEConv(32, 2)

        def forward(self, x, edge_index):
            return self.second(self.first(x, edge_index).tanh(), edge_index)

    torch.manual_seed(0)
    stock = Network()
    model = torch.nn.parallel.DistributedDataParallel(accelerate(copy.deepcopy(stock)))
    optimizer = torch.optim.SGD([*model.parameters(), *stock.parameters()], lr=0.1)
    losses = []
    for _ in range(3):
        graphs = [(torch.randn(2000, 32), torch.randint(2000, (2, 40_000))) for _ in range(2)]
        optimizer.zero_grad()
        loss = (model(*graphs[rank]) - 1).square().mean()
        assert fused_calls_behind(loss) >= 2
        loss.backward()
        torch.stack([stock(*graph) - 1 for graph in graphs]).square().mean().backward()
        assert_same_gradients(model, stock)
        optimizer.step()
        losses.append(loss.item())
    assert losses[0] > losses[1] > losses[2]


def test_an_accelerated_model_trains_under_ddp(on_both_ranks):
    pytest.importorskip("torch_geometric")
    on_both_ranks(accelerated_case)


def second_derivative_case(rank, reduce):
    def curvature(src, result, share):
        (slope,) = torch.autograd.grad(share * result.pow(3).sum(), src, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), src)[0]

    (src, index), mine = small_graph(), part(rank, 17)
    own = src[mine].clone().requires_grad_()
    expected = curvature(src, so.scatter(src.requires_grad_(), index, 0, dim_size=6, reduce=reduce), 1)
    torch.testing.assert_close(curvature(own, distributed.scatter(own, index[mine], 0, 6, reduce), 0.5), expected[mine])


@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_second_derivatives(on_both_ranks, reduce):
    on_both_ranks(second_derivative_case, reduce)


BAD_INPUT = {
    "index": ({"index": [0, 7, 1]}, IndexError, "index has 7 at position 1"),
    "float index": ({"index": [0.0, 1.0, 1.0]}, TypeError, "index must hold integers"),
    "length": ({"index": [0, 1]}, ValueError, "does not broadcast"),
    "no tensor": ({"src": None}, TypeError, "src must be a torch tensor, not NoneType"),
    "product": ({"reduce": "mul"}, ValueError, "reduce must be one of"),
    "no dim_size": ({"dim_size": None}, TypeError, "dim_size must be an integer"),
    "dim": ({"dim": 2}, IndexError, "dim 2 is out of range"),
    "other reduce": ({"reduce": "max"}, ValueError, "reduce is (max|sum) on rank 1, but (sum|max) on rank 0"),
    "other dim_size": ({"dim_size": 5}, ValueError, "dim_size is [25] on rank 1"),
    "other dim": ({"dim": 1, "index": [0, 1]}, ValueError, "dim is [01] on rank 1"),
    "other shape": ({"src": [[1.0]] * 3}, ValueError, r"the shape of the result is \(2, [12]\) on rank 1"),
    "other type": ({"src": [[1, 1]] * 3}, ValueError, "the type of src is (int64|float32) on rank 1"),
}


def bad_input_case(rank, name, device):
    def call(**changes):
        arguments = {"src": [[1.0, 1.0]] * 3, "index": [0, 1, 1], "dim": 0, "dim_size": 2, "reduce": "sum"} | changes
        return distributed.scatter(
            **{
                key: torch.tensor(value, device=device) if type(value) is list else value
                for key, value in arguments.items()
            }
        )

    changes, error, message = BAD_INPUT[name]
    for culprit in (0, 1):
        with pytest.raises(error, match=message) as raised:
            call(**(changes if rank == culprit else {}))
        assert rank == culprit or f"on rank {culprit}" in str(raised.value)
        assert call().tolist() == [[2, 2], [4, 4]]


@pytest.mark.parametrize("name", BAD_INPUT)
def test_bad_input_on_one_rank_raises_on_both_and_leaves_them_in_step(on_both_ranks, torch_device, name):
    on_both_ranks(bad_input_case, name, torch_device)


def compiled_case(rank):
    (src, index), mine = small_graph(), part(rank, 17)
    doubled = torch.compile(lambda rows: 2 * distributed.scatter(rows, index[mine], 0, 6, "max"), backend="eager")
    assert_same(doubled(src[mine]), 2 * so.scatter(src, index, 0, dim_size=6, reduce="max"))


def test_compile_steps_around_it(on_both_ranks):
    on_both_ranks(compiled_case)


def grad_mode_case(rank):
    with torch.set_grad_enabled(rank == 0), pytest.raises(ValueError, match="gradients are disabled on rank 1"):
        distributed.scatter(torch.ones(1, requires_grad=True), torch.tensor([0]), 0, 1, "sum")


def test_a_rank_that_could_never_join_backward_is_refused(on_both_ranks):
    on_both_ranks(grad_mode_case)


def subgroup_case(rank):
    group, src, index = dist.new_group([1]), torch.tensor([1.0, 3.0], requires_grad=True), torch.tensor([0, 0])
    if rank:
        for reduce in REDUCTIONS:
            distributed.scatter(src, index, 0, 1, reduce, group).backward()
        assert src.grad.tolist() == [2.5, 2.5]
    else:
        with pytest.raises(ValueError, match="group does not include this process"):
            distributed.scatter(src, index, 0, 1, "sum", group)


def test_only_the_ranks_of_the_group_take_part(on_both_ranks):
    on_both_ranks(subgroup_case)
