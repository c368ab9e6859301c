"""Trains a two-layer GCN on `scatterops.propagate`, and the same model on the fastest form that native torch has."""

import argparse
import shutil
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import torch
from torch.nn import functional

import scatterops

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Task(NamedTuple):
    name: str
    features: torch.Tensor
    edge_index: torch.Tensor  # Every edge is there in both directions.
    labels: torch.Tensor
    train: torch.Tensor
    test: torch.Tensor
    hidden: int
    dropout: float
    epochs: int


def generated_task(nodes, classes=16):
    """Communities with hubs. A node's own features say little of its class, and its neighbours' say much."""
    torch.manual_seed(0)
    labels, pairs = torch.arange(nodes) % classes, nodes * 20
    sources = torch.randint(nodes, (pairs,))
    targets = (torch.rand(pairs) ** 2 * (nodes // classes)).long() * classes
    targets += torch.where(torch.rand(pairs) < 0.3, labels[sources], torch.randint(classes, (pairs,)))
    edges = torch.stack([sources, targets])[:, sources != targets]
    features = torch.randn(classes, 32)[labels] + 3 * torch.randn(nodes, 32)
    is_train = torch.rand(nodes) < 0.2
    edge_index = torch.cat([edges, edges.flip(0)], dim=1)
    return Task("Generated graph", features, edge_index, labels, is_train, ~is_train, hidden=64, dropout=0, epochs=60)


def cora_task(folder):
    """With the hyper-parameters of Kipf and Welling (2017)."""
    from torch_geometric.datasets import Planetoid

    with tempfile.TemporaryDirectory() as copy:  # Planetoid writes beside the files that it reads.
        raw = Path(copy, "Cora", "raw")
        raw.mkdir(parents=True)
        for part in ("x", "tx", "allx", "y", "ty", "ally", "graph", "test.index"):
            shutil.copyfile(folder / "Cora" / "raw" / f"ind.cora.{part}", raw / f"ind.cora.{part}")
        data = Planetoid(copy, "Cora")[0]
    features = functional.normalize(data.x, p=1)
    return Task("Cora", features, data.edge_index, data.y, data.train_mask, data.test_mask, 16, dropout=0.5, epochs=200)


def normalized_edges(edge_index, nodes):
    """The edges of A + I, sorted by target, and the diagonal of D^-1/2. A layer multiplies by D^-1/2 (A + I) D^-1/2."""
    edge_index = torch.cat([edge_index, torch.arange(nodes, device=DEVICE).expand(2, -1)], dim=1)
    edge_index = edge_index[:, (edge_index[1] * nodes + edge_index[0]).argsort()]
    return edge_index, edge_index[1].bincount().pow(-0.5)[:, None]


class SymmetricProduct(torch.autograd.Function):
    """The matrix is its own transpose, so a product without a good gradient can borrow another product as one."""

    @staticmethod
    def forward(ctx, x, product, gradient_product):
        ctx.product = gradient_product
        return product(x)

    @staticmethod
    def backward(ctx, gradient):
        return ctx.product(gradient), None, None


def scatterops_product(edge_index, factors, fp8):
    graph = scatterops.Graph(edge_index, len(factors))

    def product(x):
        return factors * scatterops.propagate(factors * x, graph)

    def fp8_product(x):
        codes, scale = scatterops.quantize(factors * x, torch.float8_e4m3fn, per_row=True)
        return factors * scatterops.propagate(codes, graph, scale=scale).to(x.dtype)

    # Rounding has no gradient, so it is passed straight through.
    return (lambda x: SymmetricProduct.apply(x, fp8_product, product)) if fp8 else product


def native_products(edge_index, factors):
    """The first is how a GCN is usually written. The others need a sorted graph and a gradient written by hand."""
    sources, targets = edge_index
    nodes, weight = len(factors), (factors[sources] * factors[targets]).view(-1)
    offsets = functional.pad(targets.bincount().cumsum(0), (1, 0))

    def index_add(x):
        return torch.zeros_like(x).index_add_(0, targets, x.index_select(0, sources) * weight[:, None])

    def bags(x):
        return functional.embedding_bag(sources, x.detach(), offsets[:-1], mode="sum", per_sample_weights=weight)

    products = {"index_add_": index_add, "embedding_bag": lambda x: SymmetricProduct.apply(x, bags, bags)}
    if weight.dtype == torch.float32:  # Not every device has a bfloat16 sparse product.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch calls its CSR tensors a beta.
            matrix = torch.sparse_csr_tensor(offsets.int(), sources.int(), weight, (nodes, nodes))
        products["sparse.mm"] = lambda x: SymmetricProduct.apply(x, matrix.mm, matrix.mm)
    return products


class GCN(torch.nn.Module):
    def __init__(self, task, product, dtype):
        super().__init__()
        self.product, self.dtype, self.dropout = product, dtype, task.dropout
        self.features = task.features.to(dtype)
        rows, self.columns = self.features.nonzero().t().contiguous()
        self.values, self.is_sparse = self.features[rows, self.columns], len(rows) < self.features.numel() / 10
        self.offsets = torch.searchsorted(rows, torch.arange(len(self.features), device=DEVICE))
        shapes = (task.features.shape[1], task.hidden), (task.hidden, int(task.labels.max()) + 1)
        self.first, self.second = (torch.nn.Parameter(torch.nn.init.xavier_uniform_(torch.empty(s))) for s in shapes)

    def project_features(self, weight):
        if not self.is_sparse:
            return functional.dropout(self.features, self.dropout, self.training) @ weight
        # Cora's features are 99% zeros, and a dense product of them would take most of an epoch.
        values = functional.dropout(self.values, self.dropout, self.training)
        return functional.embedding_bag(self.columns, weight, self.offsets, mode="sum", per_sample_weights=values)

    def forward(self):
        x = self.product(self.project_features(self.first.to(self.dtype))).relu()
        x = functional.dropout(x, self.dropout, self.training)
        return self.product(x @ self.second.to(self.dtype)).float()


def train(task, product, dtype, seed, epochs):
    """The test accuracy after the last epoch, in percent, and the median time of an epoch but the first."""
    torch.manual_seed(seed)
    model = GCN(task, product, dtype).to(DEVICE)
    optimizer = torch.optim.Adam([{"params": model.first, "weight_decay": 5e-4}, {"params": model.second}], lr=0.01)
    train_nodes, seconds = task.train.nonzero().view(-1), []
    for _ in range(epochs):
        start = time.perf_counter()
        optimizer.zero_grad()
        functional.cross_entropy(model()[train_nodes], task.labels[train_nodes]).backward()
        optimizer.step()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    with torch.no_grad():
        is_right = model.eval()().argmax(1) == task.labels
    return 100 * is_right[task.test].float().mean().item(), statistics.median(seconds[1:])


def train_and_print(name, task, product, dtype, seeds):
    accuracies, seconds = zip(*(train(task, product, dtype, seed, task.epochs) for seed in range(seeds)), strict=True)
    accuracy = statistics.mean(accuracies)
    print(f"{name:<28}{1000 * statistics.median(seconds):9.1f} ms/epoch   test accuracy {accuracy:.2f}%", flush=True)
    return accuracy


def parse_arguments(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32", help="of the features")
    parser.add_argument("--fp8", action="store_true", help="scatterops propagates FP8 features, in training and test")
    parser.add_argument("--planetoid", type=Path, metavar="DIR", help="train on Cora, read from DIR/Cora/raw")
    parser.add_argument("--nodes", type=int, default=20_000, metavar="N", help="of the generated graph")
    parser.add_argument("--seeds", type=int, default=1, metavar="N", help="average over N runs")
    parser.add_argument("--min-accuracy", type=float, default=0, metavar="PERCENT", help="fail below this mean")
    options = parser.parse_args(arguments)
    if options.seeds < 1 or options.nodes < 100:
        parser.error("--seeds must be at least 1, and --nodes at least 100")
    if 0 < options.min_accuracy < 1:
        parser.error(f"--min-accuracy is in percent: did you mean {100 * options.min_accuracy:g}?")
    if options.planetoid and not (options.planetoid / "Cora" / "raw").is_dir():
        parser.error(f"{options.planetoid} has no folder Cora/raw")
    return options


def main(arguments=None):
    options = parse_arguments(arguments)
    task = cora_task(options.planetoid) if options.planetoid else generated_task(options.nodes)
    task = Task(*(field.to(DEVICE) if torch.is_tensor(field) else field for field in task))
    nodes, dtype = len(task.labels), getattr(torch, options.dtype)
    edge_index, factors = normalized_edges(task.edge_index, nodes)
    factors = factors.to(dtype)
    print(f"{task.name}: {nodes:,} nodes, {task.edge_index.shape[1]:,} edges; {options.dtype} on {DEVICE}", flush=True)

    ours = scatterops_product(edge_index, factors, options.fp8)
    accuracy = train_and_print("scatterops" + ", FP8" * options.fp8, task, ours, dtype, options.seeds)

    products = native_products(edge_index, factors)
    seconds = {name: train(task, product, dtype, seed=0, epochs=6)[1] for name, product in products.items()}
    fastest, *others = sorted(seconds, key=seconds.get)
    train_and_print(f"native torch, {fastest}", task, products[fastest], dtype, options.seeds)
    for name in others:
        print(f"{f'native torch, {name}':<28}{1000 * seconds[name]:9.1f} ms/epoch")

    if accuracy < options.min_accuracy:
        sys.exit(f"the accuracy, {accuracy:.2f}%, is below {options.min_accuracy:g}%")


if __name__ == "__main__":
    main()
