"""Accelerated models against stock PyG."""

import copy
import gc
import inspect
import io
import pickle
import re
import weakref
from pathlib import Path

import pytest

pytest.importorskip("torch_geometric")

import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_geometric import EdgeIndex, nn
from torch_geometric.explain import Explainer, GNNExplainer
from torch_geometric.utils import to_torch_coo_tensor, to_torch_csr_tensor

from scatterops import _passing
from scatterops._primitives.backend import Backend
from scatterops.pyg import _cache, _direct, _hooks, _worth, accelerate, report

NODES, EDGES, WIDTH = 30, 200, 8
THRESHOLD = _worth.SMALLEST_ON_CPU
LAYERS = {
    "gcn": lambda **options: nn.GCNConv(WIDTH, WIDTH, **options),
    "sage": lambda **options: nn.SAGEConv(WIDTH, WIDTH, **options),
    "gin": lambda **options: nn.GINConv(torch.nn.Linear(WIDTH, WIDTH), **options),
    "graph": lambda **options: nn.GraphConv(WIDTH, WIDTH, **options),
    "gat": lambda **options: nn.GATConv(WIDTH, WIDTH // 2, heads=2, **options),
    "lg": nn.LGConv,
}
every_layer = pytest.mark.parametrize("name", LAYERS)


class Two(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.first, self.second = LAYERS[name](), LAYERS[name]()

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).tanh(), edge_index)


@pytest.fixture(autouse=True)
def _fuse_small_graphs_too(monkeypatch):
    monkeypatch.setattr(_worth, "SMALLEST_ON_CPU", 0)
    monkeypatch.setattr(_worth, "SMALLEST_ON_CUDA", 0)
    torch.manual_seed(0)


def count_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(name) or original(*args, **kwargs))
    return calls


@pytest.fixture
def fused(monkeypatch):
    return count_calls(monkeypatch, _passing, "propagate")


@pytest.fixture
def sorts(monkeypatch):
    return count_calls(monkeypatch, Backend, "sort")


def edges(sources=NODES, targets=NODES, device="cpu"):
    """With self-loops, a repeated edge and nodes that have no edge."""
    edge_index = torch.stack([torch.randint(5, sources - 2, (EDGES,)), torch.randint(targets - 2, (EDGES,))])
    edge_index[:, :3] = torch.tensor([[1, 2, 3], [1, 2, 3]])
    edge_index[:, -1] = edge_index[:, -2] = torch.tensor([6, 7])
    return edge_index.to(device)


def features(rows=NODES, width=WIDTH, device="cpu"):
    return torch.randn(rows, width, device=device, requires_grad=True)


def results(model, *args, **kwargs):
    """The output, and the gradients of the inputs and parameters."""
    torch.manual_seed(1)
    out = model(*args, **kwargs)
    inputs = [*(args[0] if isinstance(args[0], tuple) else args[:1]), *args[1:], *kwargs.values()]
    leaves = [t for t in (*inputs, *model.parameters()) if torch.is_tensor(t) and t.requires_grad]
    slopes = torch.arange(out.numel(), device=out.device).sin().view(out.shape).to(out.dtype)
    return out, torch.autograd.grad(out, leaves, slopes, allow_unused=True)


def assert_alike(ours, stock, *args, **kwargs):
    assert_close(results(ours, *args, **kwargs), results(stock, *args, **kwargs), atol=3e-5, rtol=1e-4)


def compile_recording(model):
    """The compiled model, and a list that receives the code of its graphs."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    return torch.compile(model, backend=backend, fullgraph=True), graphs


def twins(model):
    return accelerate(copy.deepcopy(model)), model


OPTIONS = [
    *[(name, {}) for name in LAYERS],
    *[(name, {"aggr": aggr}) for name in ("sage", "gcn") for aggr in ("sum", "mean", "min", "max")],
    *[("gcn", {flag: True}) for flag in ("improved", "cached")],
    *[("gcn", {flag: False}) for flag in ("add_self_loops", "normalize", "bias")],
    ("sage", {"normalize": True, "project": True, "root_weight": False}),
    ("gin", {"eps": 0.3, "train_eps": True}),
    ("gin", {"eps": 0.3}),
    ("gin", {"train_eps": True}),
    ("graph", {"aggr": "mean"}),
    ("lg", {"normalize": False}),
    *[("gat", {flag: False}) for flag in ("concat", "add_self_loops")],
    *[("gat", options) for options in ({"dropout": 0.5}, {"residual": True}, {"negative_slope": -0.3})],
]


@pytest.mark.parametrize(("name", "options"), OPTIONS, ids=str)
def test_layer_matches_stock(name, options, torch_device, fused):
    ours, stock = twins(LAYERS[name](**options).to(torch_device))
    x, edge_index = features(device=torch_device), edges(device=torch_device)
    for _ in range(2):
        assert_alike(ours, stock, x, edge_index)
    assert len(fused) == 2
    assert report(ours) == {"": "fused"}


@pytest.mark.parametrize(("name", "options"), [case for case in OPTIONS if case[0] in ("gcn", "graph", "lg")], ids=str)
def test_edge_weights_match_stock(name, options, torch_device, fused):
    ours, stock = twins(LAYERS[name](**options).to(torch_device))
    weight = (torch.rand(EDGES, device=torch_device) + 0.1).requires_grad_()
    assert_alike(ours, stock, features(device=torch_device), edge_index=edges(device=torch_device), edge_weight=weight)
    assert len(fused) == 1


@pytest.mark.parametrize("name", ["gcn", "gat"])
def test_second_derivatives_match_stock(name):
    x, edge_index, found = features(), edges(), []
    for model in twins(Two(name)):
        (slope,) = torch.autograd.grad(model(x, edge_index).square().sum(), x, create_graph=True)
        found.append(torch.autograd.grad(slope.square().sum(), x))
    assert_close(*found, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("options", [{}, {"add_self_loops": False}, {"fill_value": 2.0}], ids=str)
def test_attention_with_edge_features(options, fused):
    assert_alike(*twins(LAYERS["gat"](edge_dim=3, **options)), features(), edges(), features(EDGES, 3))
    assert len(fused) == 1


def test_attention_weights_come_in_pygs_order(fused):
    x, edge_index = features(), edges()
    assert_close(*(layer(x, edge_index, return_attention_weights=True) for layer in twins(LAYERS["gat"]())))
    assert len(fused) == 1


@pytest.mark.parametrize("name", ["sage", "gin", "graph", "gat"])
@pytest.mark.parametrize("targets", [12, 45])
def test_bipartite(name, targets, torch_device, fused):
    ours, stock = twins(LAYERS[name]().to(torch_device))
    x, edge_index = features(device=torch_device), edges(NODES, targets, torch_device)
    assert_alike(ours, stock, (x, features(targets, device=torch_device)), edge_index)
    assert_alike(ours, stock, (x, None), edge_index, size=(NODES, targets))
    assert len(fused) == 2


@every_layer
def test_no_edges_and_other_indices(name):
    ours, stock = twins(LAYERS[name]())
    x, edge_index = features(), edges()
    assert_alike(ours, stock, x, edge_index[:, :0])
    assert_alike(ours, stock, x, edge_index.t().contiguous().t())
    assert_alike(ours, stock, x, edge_index[:, edge_index[1].argsort()])
    assert_close(ours(x, edge_index.int()), stock(x, edge_index))


@every_layer
@pytest.mark.parametrize("mode", ["autocast", "bfloat16"])
def test_low_precision(name, mode, torch_device, fused):
    exact = LAYERS[name]().to(torch_device)
    x, edge_index = features(device=torch_device), edges(device=torch_device)
    expected = results(exact, x, edge_index)
    dtype = torch.bfloat16 if mode == "bfloat16" else torch.float32
    ours, stock = twins(exact.to(dtype))
    with torch.autocast(x.device.type, torch.bfloat16, enabled=mode == "autocast"):
        found = results(ours, x.to(dtype), edge_index)
        assert found[0].dtype == stock(x.to(dtype), edge_index).dtype
    for value, reference in zip((found[0], *found[1]), (expected[0], *expected[1]), strict=True):
        assert (value - reference).norm() < 0.05 * reference.norm()
    assert len(fused) == 1


def test_gin_skips_its_product_only_while_eps_is_zero():
    def multiplies(layer):
        total = layer(x, edge_index)
        return any("Mul" in parent.name() for parent, _ in total.grad_fn.next_functions)

    (ours, stock), x, edge_index = twins(nn.GINConv(torch.nn.Identity())), features(), edges()
    for eps in (0, 0.5, 0):
        ours.eps.numpy()[0] = stock.eps.numpy()[0] = eps
        assert_alike(ours, stock, x, edge_index)
        assert (multiplies(ours), multiplies(stock)) == (eps != 0, True)


def test_gins_eps_still_promotes_and_follows_transforms():
    (ours, stock), x, edge_index = twins(nn.GINConv(torch.nn.Identity())), features(), edges()
    assert ours(x.bfloat16(), edge_index).dtype == stock(x.bfloat16(), edge_index).dtype == torch.float32

    def slope(layer):
        def given(eps):
            return torch.func.functional_call(layer, {"eps": eps}, (x, edge_index))

        return torch.func.jvp(given, (torch.zeros(1),), (torch.ones(1),))[1]

    assert_close(slope(ours), slope(stock))


def test_an_error_in_gins_network_comes_from_its_only_call():
    layer, calls = accelerate(nn.GINConv(torch.nn.Linear(WIDTH + 1, WIDTH))), []
    layer.nn.register_forward_pre_hook(lambda *_: calls.append(1))
    with pytest.raises(RuntimeError, match="shapes"):
        layer(features(), edges())
    assert calls == [1]


def test_a_tie_gives_its_first_edge_the_whole_gradient_and_nan_wins():
    layer = accelerate(nn.LGConv(normalize=False, aggr="max"))
    x = torch.tensor([[1.0, 1.0], [1.0, torch.nan]]).repeat(1, WIDTH // 2).requires_grad_()
    out = layer(x, torch.tensor([[0, 1], [0, 0]]))
    out[0, 0].backward()
    assert x.grad[:, 0].tolist() == [1, 0]
    assert out[0, 1].isnan()


@every_layer
def test_bad_input_is_refused(name):
    layer, edge_index = accelerate(LAYERS[name]()), edges()
    with pytest.raises((ValueError, IndexError, RuntimeError)):
        layer(features(), edge_index.float())
    edge_index[0, 9] = NODES
    with pytest.raises(IndexError, match=str(NODES)):
        layer(features(), edge_index)


def test_a_wrong_size_gets_pygs_error_and_a_wrong_model_ours():
    with pytest.raises(ValueError, match="expected size 7"):
        accelerate(LAYERS["sage"]())(features(), edges(), size=(7, NODES))
    with pytest.raises(TypeError, match=r"torch\.nn\.Module, not type"):
        accelerate(nn.GCNConv)


# Small graphs


@pytest.fixture
def direct(monkeypatch):
    monkeypatch.setattr(_worth, "SMALLEST_ON_CPU", THRESHOLD)
    monkeypatch.setattr(_worth, "SMALLEST_ON_CUDA", THRESHOLD)
    return count_calls(monkeypatch, _direct, "propagate")


@pytest.mark.parametrize(("name", "options"), OPTIONS, ids=str)
def test_small_graphs_get_pygs_bits(name, options, direct, fused):
    ours, stock = twins(LAYERS[name](**options))
    calls = [(features(), edges()), (features(), edges()[:, :0])]
    if name in ("gcn", "graph", "lg") and not options.get("cached"):
        calls.append((features(), edges(), torch.rand(EDGES, requires_grad=True)))
    if name not in ("gcn", "lg"):
        calls.append(((features(), features(12)), edges(NODES, 12)))
    for call in calls:
        found, expected = results(ours, *call), results(stock, *call)
        assert torch.equal(found[0], expected[0])
        assert_close(found[1], expected[1], atol=1e-6, rtol=1e-6)
    assert (len(direct), len(fused)) == (len(calls), 0)


@pytest.mark.parametrize(("name", "options"), OPTIONS, ids=str)
def test_larger_sums_and_means_of_small_graphs_take_one_call(name, options, direct, fused, sorts, monkeypatch):
    monkeypatch.setattr(_worth, "SMALLEST_FOR_ONE_CALL", EDGES * WIDTH // 2)
    ours, stock = twins(LAYERS[name](**options))
    calls = [(features(), edges())] * 3
    if name in ("gcn", "graph", "lg") and not options.get("cached"):
        calls.append((features(), edges(), torch.rand(EDGES, requires_grad=True)))
    if name not in ("gcn", "lg"):
        calls.append(((features(), features(12)), edges(NODES, 12)))
    for call in calls:
        assert_alike(ours, stock, *call)
    assert len(direct) == len(calls) and not sorts
    assert len(fused) == (0 if options.get("aggr") in ("min", "max") else len(calls))


@every_layer
def test_the_size_decides_the_route(name, torch_device, direct, fused):
    ours, stock = twins(LAYERS[name]().to(torch_device))
    x = features(device=torch_device)
    assert_alike(ours, stock, x, edges(device=torch_device))
    ours(x, torch.randint(NODES, (2, THRESHOLD // WIDTH), device=torch_device))
    assert (len(direct), len(fused)) == (1, 1)


@every_layer
@pytest.mark.parametrize("smallest", [0, THRESHOLD], ids=["one call", "torch"])
def test_a_small_graph_is_never_stale_and_gets_pygs_errors(name, smallest, direct, monkeypatch):
    monkeypatch.setattr(_worth, "SMALLEST_FOR_ONE_CALL", smallest)
    ours, stock = twins(Two(name))
    x, edge_index = features(), edges()
    with torch.inference_mode():
        ours(x, edge_index)
    for source in (7, 8):
        assert_alike(ours, stock, x, edge_index)
        edge_index.numpy()[0, 9] = source
    assert len(direct) == 6
    edge_index[0, 9] = NODES
    with pytest.raises((IndexError, RuntimeError)) as expected:
        stock(x, edge_index)
    with pytest.raises(expected.type, match=re.escape(str(expected.value))):
        ours(x, edge_index)


@every_layer
def test_a_small_graph_saves_no_more_for_its_gradient_than_pyg(name, direct):
    def saved_floats(model):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda x: x):
            model(x, edge_index)
        return sum(tensor.numel() for tensor in saved if tensor.is_floating_point())

    ours, stock = twins(Two(name))
    x, edge_index = features(), edges()
    assert saved_floats(ours) <= saved_floats(stock)
    assert len(direct) == 2


@every_layer
def test_a_small_graph_is_not_kept_alive(name, direct):
    model, edge_index = accelerate(Two(name)), edges()
    model(features(), edge_index)
    watched = weakref.ref(edge_index)
    del edge_index
    assert watched() is None


# What is left to PyG


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        *[(name, {"flow": "target_to_source"}, "flow") for name in LAYERS],
        ("sage", {"aggr": ["mean", "max"]}, "MultiAggregation"),
        ("sage", {"aggr": "median"}, "MedianAggregation"),
        ("gcn", {"aggr": type("Twice", (nn.SumAggregation,), {})()}, "Twice"),
        ("gcn", {"decomposed_layers": 2}, "decomposed_layers"),
    ],
    ids=str,
)
def test_options_without_a_fused_form(name, options, reason, fused):
    ours, stock = twins(LAYERS[name](**options))
    assert_alike(ours, stock, features(), edges())
    assert not fused
    assert reason in report(ours)[""]


def test_other_node_axes(fused):
    batched = torch.randn(3, NODES, WIDTH, requires_grad=True)
    assert_alike(*twins(LAYERS["gcn"]()), batched, edges())
    ours, stock = twins(nn.LGConv(normalize=False, node_dim=1))
    assert_alike(ours, stock, features(NODES, NODES), edges())
    assert not fused
    assert report(ours) == {"": "not fused: node_dim is 1"}


@pytest.mark.filterwarnings("ignore:.*[Ss]parse")
@every_layer
@pytest.mark.parametrize("convert", [to_torch_csr_tensor, to_torch_coo_tensor, EdgeIndex])
def test_sparse_adjacency_and_edge_index_objects(name, convert, fused):
    edge_index = edges()
    adjacency = EdgeIndex(edge_index) if convert is EdgeIndex else convert(edge_index, size=NODES)
    options = {"aggr": "sum"} if name == "sage" else {}
    assert_alike(*twins(LAYERS[name](**options)), features(), adjacency)
    assert not fused


@pytest.mark.parametrize("stage", ["propagate", "message", "aggregate", "edge_update", "aggregation"])
@pytest.mark.parametrize("when", ["forward_pre", "forward"])
def test_hooks_run_and_fusion_returns_without_them(stage, when, fused):
    ours, stock = twins(LAYERS["gat"]())
    seen = []
    owner, name = (ours.aggr_module, when) if stage == "aggregation" else (ours, f"{stage}_{when}")
    handle = getattr(owner, f"register_{name}_hook")(lambda *_: seen.append(stage))
    assert_alike(ours, stock, features(), edges())
    assert (len(seen), len(fused)) == (1, 0)
    assert "hooks" in report(ours)[""]
    handle.remove()
    assert_alike(ours, stock, features(), edges())
    assert len(fused) == 1


class OwnMessage(nn.GCNConv):
    def message(self, x_j, edge_weight):
        return x_j.sin()


class OwnAggregate(nn.GCNConv):
    def aggregate(self, inputs, index, dim_size):
        return 2 * super().aggregate(inputs, index, None, dim_size)


class OwnUpdate(nn.GCNConv):
    def update(self, inputs):
        return inputs.sin()


class OwnPropagate(nn.GCNConv):
    def propagate(self, edge_index, x, edge_weight):
        return x.sin()


class OwnForward(nn.GCNConv):
    def forward(self, x, edge_index):
        return super().forward(x.sin(), edge_index)


class OwnNothing(nn.GCNConv):
    pass


@pytest.mark.parametrize(
    ("kind", "verdict"),
    [
        (OwnMessage, "not fused: message is overridden"),
        (OwnAggregate, "not fused: aggregate is overridden"),
        (OwnUpdate, "not fused: update is overridden"),
        (OwnPropagate, "not fused: propagate is overridden"),
        (OwnForward, "fused"),
        (OwnNothing, "fused"),
    ],
)
def test_subclasses(kind, verdict, fused):
    ours, stock = twins(kind(WIDTH, WIDTH))
    assert_alike(ours, stock, features(), edges())
    assert report(ours) == {"": verdict}
    assert len(fused) == (verdict == "fused")


@pytest.mark.parametrize("method", ["message", "propagate"])
def test_methods_replaced_after_accelerate(method, fused):
    ours, stock = twins(LAYERS["gcn"]())
    for layer in (ours, stock):
        setattr(layer, method, lambda *_, x=None, x_j=None, edge_weight: (x if x_j is None else x_j).sin())
    assert_alike(accelerate(ours), stock, features(), edges())
    assert not fused
    assert method in report(ours)[""]


@pytest.mark.parametrize("name", ["gcn", "sage", "gin", "gat"])
def test_explainer_and_afterwards(name, fused):
    ours, stock = twins(Two(name))
    x, edge_index, masks = features().detach(), edges(), []
    for model in (ours, stock):
        torch.manual_seed(0)
        config = {"mode": "regression", "task_level": "node", "return_type": "raw"}
        explainer = Explainer(model, GNNExplainer(epochs=2), "model", config, edge_mask_type="object")
        masks.append(explainer(x, edge_index, index=1).edge_mask)
    assert_close(*masks)
    assert masks[0].any()
    assert report(ours)["first"] == "not fused: propagate was replaced on the layer"
    fused.clear()
    assert_alike(accelerate(ours), stock, x, edge_index)
    assert len(fused) == 2


@pytest.mark.parametrize(("setting", "value"), [("explain", True), ("decomposed_layers", 2)])
def test_accelerate_keeps_the_propagate_of_a_setting(setting, value):
    layer = accelerate(LAYERS["gcn"]())
    setattr(layer, setting, value)
    propagate = layer.propagate
    assert accelerate(layer).propagate == propagate
    assert report(layer) == {"": f"not fused: {setting} is set"}


# Sorts are reused, and never stale


def through_numpy(edge_index):
    edge_index.numpy()[1, 50] += 1


def through_data(edge_index):
    edge_index.data[1, 50] = (edge_index[1, 50] + 1) % NODES  # A test may write several times.


def through_torch(edge_index):
    edge_index[1, 50] += 1


def by_new_data(edge_index):
    edge_index.data = edge_index[:, :70].clone()


@pytest.mark.parametrize("name", ["gcn", "sage", "gat"])
@pytest.mark.parametrize("change", [through_numpy, through_data, through_torch, by_new_data])
def test_changed_edges_are_noticed(name, change, torch_device):
    ours, stock = twins(Two(name).to(torch_device))
    x, edge_index = features(device=torch_device), edges(device=torch_device)
    before = ours(x, edge_index)
    (through_data if change is through_numpy and edge_index.is_cuda else change)(edge_index)
    assert_alike(ours, stock, x, edge_index)
    assert not torch.allclose(before, ours(x, edge_index), atol=1e-4)


@every_layer
def test_a_new_graph_or_node_count_each_step(name):
    ours, stock = twins(Two(name))
    for _ in range(3):
        edge_index = edges()
        for nodes in (NODES, NODES + 3):
            assert_alike(ours, stock, features(nodes), edge_index)


@every_layer
def test_layers_and_steps_share_the_sorts(name, sorts):
    model, x, edge_index = accelerate(Two(name)), features(), edges()
    results(model, x, edge_index)
    assert len(sorts) == (3 if name == "gat" else 2)  # The third finds offsets in edges that ascend.
    sorts.clear()
    results(model, x, edge_index)
    assert not sorts


def test_without_comparing_a_sort_lasts_one_pass(torch_device, monkeypatch, sorts):
    monkeypatch.setattr(_cache, "can_compare", lambda _: False)
    ours, stock = twins(Two("gcn").to(torch_device))
    x, edge_index = features(device=torch_device), edges(device=torch_device)
    for step in (1, 2):
        assert_alike(ours, stock, x, edge_index)
        assert len(sorts) == 2 * step
        through_data(edge_index)

    def flip(*_):
        edge_index.copy_(edge_index.flip(0))

    found = []
    for model in (ours, stock):
        with model.first.register_forward_hook(flip):
            found.append(model(x, edge_index))
        flip()
    assert_close(*found)

    with ours.second.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        ours(x, edge_index)
    through_data(edge_index)
    assert_alike(ours.first, stock.first, x, edge_index)
    with torch.inference_mode():
        assert_close(ours(x, edge_index.clone()), stock(x, edge_index))


@pytest.mark.parametrize("name", ["gcn", "gat"])
def test_training_after_inference_mode(name):
    ours, stock = twins(Two(name))
    x, edge_index = features(), edges()
    with torch.inference_mode():
        assert_close(ours(x, edge_index), stock(x, edge_index))
    assert_alike(ours, stock, x, edge_index)


def test_the_cache_is_bounded_and_dies_with_the_tensor_or_the_model():
    model, kept = accelerate(Two("gcn")), [edges() for _ in range(_cache.MOST_ENTRIES + 5)]
    store = weakref.ref(model.first.propagate.cache.by_contents)
    for number in range(len(kept)):
        model(features(), kept[number])
    assert len(store().entries) == _cache.MOST_ENTRIES
    del kept[-3:]
    assert len(store().entries) == _cache.MOST_ENTRIES - 3
    del model
    gc.collect()
    assert store() is None


# The model stays an ordinary one


def reloaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("name", ["gcn", "gin", "gat"])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), reloaded])
def test_copies_are_fused_and_independent(name, duplicate, fused):
    ours, stock = twins(Two(name))
    x, edge_index = features(), edges()
    ours(x, edge_index)
    twin = duplicate(ours)
    for parameter in ours.parameters():
        parameter.data.zero_()
    assert_alike(twin, stock, x, edge_index)
    assert len(fused) == 4


@every_layer
def test_state_holds_no_graph(name):
    ours, stock = twins(Two(name))
    size, edge_index = len(pickle.dumps(ours)), edges()
    ours(features(), edge_index)
    assert len(pickle.dumps(ours)) < size + EDGES
    assert_close(ours.state_dict(), stock.state_dict(), atol=0, rtol=0)
    assert (repr(ours), inspect.signature(ours.first.forward)) == (repr(stock), inspect.signature(stock.first.forward))


def test_format_1_still_loads(fused):
    """The file holds what `accelerate` adds to a GATConv. PyG's own state is left out, since it has no fixed format."""
    layer = LAYERS["gat"]()
    stock = copy.deepcopy(layer)
    unpickler = pickle.Unpickler(io.BytesIO((Path(__file__).parent / "stored" / "pyg_hooks_1.pickle").read_bytes()))
    unpickler.persistent_load = lambda _: layer
    methods, pass_hooks = unpickler.load()
    vars(layer).update(methods)
    assert len(methods) == 5
    assert pass_hooks == [_hooks.begin_pass, _hooks.end_pass]
    assert_alike(layer, stock, features(), edges())
    assert len(fused) == 1


@pytest.mark.parametrize("has_forward_hook", [False, True])
def test_gin_of_format_1_still_loads(has_forward_hook, fused):
    """A stored layer may have either set of hooks."""
    ours, stock = twins(LAYERS["gin"]())
    if not has_forward_hook:
        del ours.forward
    stored = pickle.dumps(ours, protocol=0)
    assert (b"scatterops.pyg._hooks\nGINHook" in stored) == has_forward_hook
    loaded = pickle.loads(stored)
    assert_alike(loaded, stock, features(), edges())
    assert (len(fused), report(loaded)) == (1, {"": "fused"})


def test_a_later_format_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(_hooks, "VERSION", 2)
        data = pickle.dumps(accelerate(Two("gcn")))
    with pytest.raises(ValueError, match=r"format 2.*upgrade"):
        pickle.loads(data)


def test_accelerate_twice(fused):
    model = Two("gat")
    assert report(model)["first"] == "not fused: accelerate has not been called"
    assert accelerate(accelerate(model)) is model
    model(features(), edges())
    assert (len(fused), len(model._forward_pre_hooks), len(model._forward_hooks)) == (2, 1, 1)


@pytest.mark.parametrize("name", ["sage", "gin", "gat"])
@pytest.mark.parametrize("is_accelerated_first", [True, False])
def test_to_hetero(name, is_accelerated_first, fused):
    x = {"a": features(), "b": features(12)}
    edge_index = {("a", "to", "b"): edges(NODES, 12), ("b", "to", "a"): edges(12, NODES), ("a", "to", "a"): edges()}
    model, metadata = Two(name), (list(x), list(edge_index))
    model.first.add_self_loops = model.second.add_self_loops = False
    stock = nn.to_hetero(model, metadata)
    ours = nn.to_hetero(accelerate(model), metadata) if is_accelerated_first else accelerate(copy.deepcopy(stock))
    ours.load_state_dict(stock.state_dict())
    assert_close(ours(x, edge_index), stock(x, edge_index))
    assert list(report(reloaded(ours)).values()) == list(report(copy.deepcopy(ours)).values()) == ["fused"] * 6
    assert len(fused) == 6


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("name", ["gcn", "sage", "gin"])
def test_script_gets_pygs_code_and_leaves_the_model_fused(name):
    ours, stock = twins(Two(name))
    scripted, x, edge_index = torch.jit.script(ours), features(), edges()
    assert_close(scripted(x, edge_index), stock(x, edge_index))
    assert [p.data_ptr() for p in scripted.parameters()] == [p.data_ptr() for p in ours.parameters()]
    assert report(ours) == {"first": "fused", "second": "fused"}


def test_a_data_parallel_replica_of_gin_uses_its_own_network():
    layer, x, edge_index = accelerate(nn.GINConv(torch.nn.Identity())), features(), edges()
    replica = layer._replicate_for_data_parallel()
    replica.nn = torch.nn.Tanh()
    assert_close(replica(x, edge_index), layer(x, edge_index).tanh())


def test_a_data_parallel_replica_uses_its_own_parameters(fused):
    layer, x, edge_index = accelerate(LAYERS["gcn"]()), features(), edges()
    replica = layer._replicate_for_data_parallel()
    replica.bias = layer.bias + 1
    assert_close(replica(x, edge_index), layer(x, edge_index) + 1)
    assert len(fused) == 2


@pytest.mark.parametrize("name", ["gcn", "sage", "gin", "gat"])
def test_compile(name):
    ours, stock = twins(Two(name))
    (compiled, graphs), x, edge_index = compile_recording(ours), features(), edges()
    for _ in range(2):
        assert_alike(compiled, stock, x, edge_index)
        through_numpy(edge_index)
    assert "".join(graphs).count("ops.scatterops.propagate") == 2


@pytest.mark.parametrize("name", ["gcn", "gin", "gat"])
def test_vmap_and_checkpoint(name):
    ours, stock = twins(Two(name))
    batch, edge_index = torch.randn(3, NODES, WIDTH), edges()
    expected = torch.stack([stock(x, edge_index) for x in batch])
    assert_close(torch.vmap(lambda x: ours(x, edge_index))(batch), expected)
    x = features()
    outputs = checkpoint(ours, x, edge_index, use_reentrant=False), stock(x, edge_index)
    assert_close(*(torch.autograd.grad(out.sum(), x) for out in outputs))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit")
@pytest.mark.parametrize("name", ["gcn", "sage", "gin"])
def test_trace_and_export_hold_pygs_code_and_no_graph(name, fused):
    ours, stock = twins(Two(name))
    x, edge_index, other = features(), edges(), edges()
    assert_close(torch.jit.trace(ours, (x, edge_index), check_trace=False)(x, other), stock(x, other))
    for strict in (False, True):
        program = torch.export.export(ours, (x, edge_index), strict=strict)
        assert_close(program.module()(x, other), stock(x, other))
        assert "ops.scatterops" not in program.graph_module.code
    assert not fused
