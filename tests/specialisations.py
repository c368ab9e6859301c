"""A call of every kernel, and the means to see what it would launch on a device that is not here."""

import types

import numpy as np

import scatterops as so
from scatterops._frameworks.numpy import NumPy
from scatterops._kernels import replay
from scatterops._kernels.arguments import pack
from scatterops._kernels.cpu.tuning import DEFAULT, SKYLAKE, ZEN3, ZEN4, ZEN5

from .libraries import BFLOAT16, E4M3

TUNINGS = {"default": DEFAULT, "zen3": ZEN3, "zen4": ZEN4, "zen5": ZEN5, "skylake": SKYLAKE}


def call_every_kernel():
    edges = 10_000
    index, x = np.arange(edges) % 300, np.ones((edges, 64), np.float32)
    graph = so.Graph(np.stack([index, index]), 300)
    so.segment_csr(x.astype(BFLOAT16), np.array([0, edges]))
    so.segment_coo(x.astype(np.float16), np.sort(index), dim_size=300)
    so.scatter_sum(x, index, 0, dim_size=300)
    so.scatter_mean(x[:, :2].astype(np.float64), index, 0, dim_size=300)
    so.scatter_sum(x[:, 0], index, dim_size=40_000)
    so.scatter_max(x[:, 0], index, dim_size=300)
    so.scatter_softmax(x[:, :8], graph.targets, 0)
    so.scatter_log_softmax(x[:, 0], index, dim_size=300)
    so.scatter_softmax(x[:, :3].astype(np.float16), graph.targets, 0)
    so.segment_max_csr(np.tile(x, 4), np.array([0, edges]))
    so.segment_csr(x, np.array([0, edges]))
    so.scatter_median(x[:, 0], graph.targets)
    so.propagate(x[:300].astype(E4M3), graph, x[:, 0])
    so.edge_dot(x[:300], x[:300], graph)
    so.propagate(x[:300].astype(BFLOAT16), graph, x[:, 0].astype(BFLOAT16))
    heads = np.ones((300, 6, 5), BFLOAT16)
    so.propagate(heads, graph, so.edge_dot(heads, heads, graph))


def launches_on_cuda(monkeypatch):
    """The (kernel, signature, words) that `call_every_kernel` would launch. It needs no device, and runs nothing."""
    from scatterops._kernels.cuda import device

    launches = {}

    def record(self, kernel, blocks, threads, arguments):
        words = [0]
        signature = pack(arguments, words)
        launches[kernel, signature] = len(words)

    gpu = types.SimpleNamespace(record=[0], borrowed=(), push=lambda: None, pop=lambda: None)
    monkeypatch.setattr(device, "gpu_at", lambda ordinal: gpu)
    monkeypatch.setattr(device, "driver", types.SimpleNamespace(cuMemsetD8Async=lambda *_: (0,)))
    monkeypatch.setattr(device.CudaDevice, "_launch", record)
    monkeypatch.setattr(NumPy, "open", lambda self, array, ordinal: device.CudaDevice(ordinal, self.allocate, 0))
    monkeypatch.setattr(NumPy, "reads_at_once", lambda self, array: False)
    stop_replaying(monkeypatch)
    call_every_kernel()
    return [(*key, words) for key, words in launches.items()]


def stop_replaying(monkeypatch):
    """Every CPU call then takes the ordinary code."""
    monkeypatch.setattr(replay, "plans_for", lambda *kind: replay.Plans())
