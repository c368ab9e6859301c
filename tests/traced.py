"""Every public function in a few calls, for the tests of torch's transforms and compilers."""

import numpy as np
import torch

import scatterops as so

STATISTICS = ["softmax", "log_softmax", "logsumexp", "var", "std", "median"]


def random(*shape, device="cpu", seed=0):
    generator = torch.Generator().manual_seed(seed)
    return (torch.rand(shape, generator=generator, dtype=torch.float64) + 0.5).to(device)


def edges_of(nodes, edges, device="cpu", seed=0):
    """Neither end ascends, and the last node is a target."""
    ends = np.random.default_rng(seed).integers(0, nodes, (2, edges))
    ends[:, :2] = [nodes - 1, 0]
    return torch.from_numpy(ends).to(device)


def offsets_of(index, size):
    return torch.searchsorted(index.sort().values, torch.arange(size + 1, device=index.device))


def scatters(src, index, size):
    results = [so.scatter(src, index, 0, dim_size=size, reduce="mean")]
    for name in ["sum", "add", "mul", "mean", *STATISTICS]:
        results.append(getattr(so, "scatter_" + name)(src, index, 0, dim_size=size))
    results += [*so.scatter_min(src, index, 0, None, size), *so.scatter_max(src, index, 0, None, size)]
    results.append(so.scatter_quantile(src, index, 0.3, 0, size))
    results.append(so.gather(results[0], index, 0))
    results.append(so.scatter_mean(src, index, 0, out=results[1].clone()))
    results.append(so.gather(results[0], index, 0, out=torch.zeros_like(src)))
    return results


def segments(src, index, indptr, size):
    results = [so.segment_coo(src, index, None, size, "mul"), so.segment_csr(src, indptr, None, "max")]
    for name in ["sum", "add", "mean", "min", "max"]:
        for result in (
            getattr(so, "segment_" + name + "_coo")(src, index, None, size),
            getattr(so, "segment_" + name + "_csr")(src, indptr),
        ):
            results += result if isinstance(result, tuple) else [result]
    results.append(so.gather_coo(results[0], index))
    results.append(so.gather_csr(results[0], indptr, torch.zeros_like(src)))
    results.append(so.segment_sum_csr(src, indptr, results[0].clone()))
    return results


def messages(src, graph, size):
    """`src` has a row for each edge, and more edges than nodes."""
    x = src[:size]
    return [
        so.propagate(x, graph),
        so.propagate(x, graph, src[:, 0], "mean", scale=x[:, 1]),
        so.propagate(x, graph, src, "max", scale=0.5),
        so.edge_dot(x, x * x, graph),
    ]


def quantized(src, graph, size):
    codes, scale = so.quantize(src[:size].float(), torch.float8_e4m3fn, per_row=True)
    return [so.propagate(codes, graph, scale=scale), so.quantize(src.float(), "float8_e5m2")[1]]


def a_few(src, index, graph, size):
    """One call of each differentiable primitive that is not in another's derivative."""
    x = so.scatter_max(so.scatter_softmax(src, index, 0, size), index, 0, None, size)[0]
    return [so.propagate(x, graph, src[:, 0], "mean"), so.edge_dot(x, x, graph), so.scatter_median(src, index, 0, size)]


def loss_of(results):
    return sum((result * result).sum() for result in results if result.is_floating_point())


def with_gradient(function, src, *arguments):
    src = src.detach().requires_grad_()
    results = function(src, *arguments)
    return [*results, *torch.autograd.grad(loss_of(results), src)]


def count_sorts(monkeypatch):
    """A list that gains an entry whenever the CPU sorts an index."""
    from scatterops._kernels.cpu.device import HostDevice

    from .specialisations import stop_replaying

    stop_replaying(monkeypatch)  # Replays are not counted.
    sorts, sort = [], HostDevice.sort
    monkeypatch.setattr(HostDevice, "sort", lambda *args, **named: (sorts.append(1), sort(*args, **named))[1])
    return sorts
