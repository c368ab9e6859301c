"""Runs each kind of kernel on each library and device, against values that NumPy computes without them."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import scatterops as so

from .._frameworks.base import cuda_module
from .._kernels.cpu import threads
from .._kernels.cpu.launching import ITEMS_FOR_A_THREAD
from . import libraries
from .libraries import Library
from .report import show

NODES, EDGES, WIDTH = 64, 4096, 8


def _comparisons(library: Library) -> Iterator[tuple[str, Any, np.ndarray]]:
    random, make = np.random.default_rng(0), library.make
    sources, targets = edge_index = (NODES * random.random((2, EDGES)) ** 3).astype(np.int32)  # Node 0 is a hub.
    x, src = (random.integers(-8, 9, (rows, WIDTH)).astype(np.float32) for rows in (NODES, EDGES))
    weight, index = src[:, 0].copy(), make(targets)

    def each_group(function: Callable[..., Any], values: np.ndarray) -> np.ndarray:
        return np.stack([function(values[targets == node], axis=0) for node in range(NODES)])

    yield "scatter_sum", so.scatter_sum(make(src), index, 0), each_group(np.sum, src)
    values, arg = so.scatter_max(make(src), index, 0)
    peaks = each_group(np.max, src)
    yield "scatter_max", values, peaks
    places_of_peaks = np.where(src == peaks[targets], np.arange(EDGES)[:, None], EDGES)
    yield "the arg of scatter_max", arg, each_group(np.min, places_of_peaks)
    yield "scatter_median", so.scatter_median(make(weight), index), each_group(np.median, weight)
    shares = np.exp(weight.astype(np.float64))
    yield "scatter_softmax", so.scatter_softmax(make(weight), index), shares / each_group(np.sum, shares)[targets]
    yield "gather", so.gather(make(x), index, 0), x[targets]
    graph, messages = so.Graph(make(edge_index), NODES), x[sources] * weight[:, None]
    yield "propagate", so.propagate(make(x), graph, make(weight)), each_group(np.sum, messages)
    yield "edge_dot", so.edge_dot(make(x), make(x), graph), (x[sources] * x[targets]).sum(1)

    many = random.random(4 * ITEMS_FOR_A_THREAD, np.float32)  # enough for several threads
    indptr = np.arange(0, len(many) + 1, len(many) // 4, dtype=np.int32)
    yield "segment_csr", so.segment_csr(make(many), make(indptr), reduce="min"), many.reshape(4, -1).min(1)

    if library.name == "torch":
        leaf = make(src).requires_grad_()
        so.scatter_mean(leaf, index, 0).backward(make(x))
        yield "the gradient of scatter_mean", leaf.grad, (x / np.bincount(targets)[:, None])[targets]


def _check(library: Library) -> None:
    for name, result, expected in _comparisons(library):
        so.synchronize()
        actual = library.read(result)
        if actual.shape != expected.shape or not np.allclose(actual, expected, rtol=1e-4, atol=0):
            raise AssertionError(f"{name} gave wrong values")


def _describe_gpu(ordinal: int) -> None:
    """Raises if the toolkit cannot build for this GPU and driver."""
    driver, dotted = cuda_module("driver"), cuda_module("toolchain").dotted
    gpu = driver.gpu_at(ordinal)
    show(f"cuda:{ordinal}", f"{gpu.name}, compute capability {dotted(gpu.capability)}")
    plan, toolkit = cuda_module("compiler").plan_for(gpu.capability, driver.driver_version())
    code = "machine code" if plan.machine_code else "PTX"
    show(f"cuda:{ordinal}", f"toolkit {dotted(toolkit)} builds {code} for {dotted(plan.capability)}")


def run() -> bool:
    """Whether everything that is present works. One failure does not hide the next."""
    failures, gpus = [], 0

    @contextlib.contextmanager
    def step(label: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            failures.append(label)
            show(label, f"FAILED: {type(error).__name__}: {error}")
            traceback.print_exc()

    with step("CUDA"):
        gpus = libraries.gpu_count()
        version = cuda_module("driver").driver_version() if gpus else None
        show("CUDA", f"driver {version[0]}.{version[1]}" if version else f"not used: {libraries.why_no_cuda()}")
    for ordinal in range(gpus):
        with step(f"cuda:{ordinal}"):
            _describe_gpu(ordinal)
    for name in libraries.installed():
        with step(name):
            for library in libraries.on_its_devices(name, gpus):
                with step(label := f"{name} {library.device}"):
                    _check(library)
                    show(label, "ok")
    with step("Threads"):  # Only now, because importing torch changes them.
        team = "torch's OpenMP team" if threads.openmp_team() else "our own pool"
        show("Threads", f"{threads.thread_count()}, in {team}")
    show("Self-check", f"FAILED: {', '.join(failures)}" if failures else "passed")
    return not failures
