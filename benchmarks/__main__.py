"""Races scatterops against its peers, and writes results.md, results.json and speed.png."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from llvmlite.binding import get_host_cpu_name
from tqdm import tqdm

from . import costs, families, fused, graphs, layouts, pooling, report, streaming, timing, training
from .timing import Row, bandwidth


def plan(edges: int, device: str, quick: bool) -> Iterator[tuple[Any, ...]]:
    """Each job is a function and its arguments. The headline graph comes first, and the slowest jobs last."""
    names, widths = (graphs.NAMES[:1], (1, 24, 64)) if quick else (graphs.NAMES, (1, 3, 8, 24, 48, 64, 100, 256))
    dtypes, passes = (torch.float32, torch.bfloat16), (False,) if quick else (False, True)
    for width, dtype in itertools.product((256,) if quick else (64, 256), (torch.float8_e4m3fn, torch.float8_e5m2)):
        yield fused.fp8, edges, width, dtype, device
    for layer in training.LAYERS:
        yield training.full_batch, layer, edges, device
        for molecules in (32,) if quick else (4, 32, 128):
            yield training.mini_batches, layer, molecules, device
    yield from ((costs.small_calls, device), (costs.start_up, device), (costs.memory, edges, device))
    if not quick:
        yield costs.growth, edges, device
        for width, dtype in itertools.product(streaming.WIDTHS if device == "cpu" else (), dtypes):
            yield streaming.run, edges, width, dtype
        for reduce, backward in itertools.product(("var", "mul"), passes):
            yield fused.nonlinear, reduce, edges, 64, backward, device
        for sizes, width, backward in itertools.product([(edges, edges // 10), (edges // 100, edges)], (1, 64), passes):
            yield fused.into_out, *sizes, width, backward, device
        clouds = (32, edges // 250, edges // 250), (8, edges // 50, edges // 250), (1, edges // 2, edges // 20)
        for sizes, reduce, backward in itertools.product(clouds, ("sum", "mean", "max"), passes):
            yield layouts.last_axis, *sizes, reduce, backward, device
        for width, dim in itertools.product((8, 64), (0, 1)):
            yield layouts.transposed, edges, width, dim, device
        for job in (fused.unordered, fused.learnt_weights, fused.dots):
            for width, dtype in itertools.product((64, 256), dtypes):
                yield job, names[0], edges, width, dtype, device
            for width, dtype in zip((128, 256), dtypes, strict=True):
                yield job, graphs.DENSE, 2 * edges, width, dtype, device
        for width, backward in itertools.product((1, 8, 64), passes):
            yield fused.plain_edges, names[0], edges, width, backward, device
        for (heads, width), dtype in itertools.product(((16, 4), (8, 8), (4, 64)), dtypes):
            yield fused.several_heads, edges, heads, width, dtype, device
        for width, dtype, reduce in itertools.product((16, 64, 128), dtypes, ("sum", "mean", "max")):
            yield families.run, graphs.FEW_GROUPS, edges, width, dtype, reduce, False, device
        for name, width, reduce in itertools.product((names[0], graphs.FEW_GROUPS), (1, 8, 64), ("sum", "mean", "max")):
            yield pooling.run, name, edges, width, reduce, device
        yield fused.attention, names[0], edges, 8, torch.float64, False, device
    for name in names:
        for heads, dtype, backward in itertools.product((8,) if quick else (1, 3, 8), dtypes, passes):
            yield fused.attention, name, edges, heads, dtype, backward, device
        for width in (1, 8) if name == names[0] and not quick else (1,):
            if name != "mostly-empty":  # PyG fails there.
                yield fused.median, name, edges, width, device
    cells = itertools.product(names, widths, dtypes, passes)
    for name, width, dtype, backward in sorted(
        cells, key=lambda cell: (cell[0] != names[0], cell[1] * (1 + 2 * cell[3]))
    ):
        for reduce in ("sum", "mean", "max"):
            yield families.run, name, edges, width, dtype, reduce, backward, device
        yield fused.propagate, name, edges, width, dtype, backward, device
        if (name, width, backward) == (names[0], 24, False) and not quick:  # The aim for bandwidth starts at 32.
            yield families.run, name, edges, 32, dtype, "sum", backward, device


def label(job: tuple[Any, ...]) -> str:
    return " ".join(map(str, (f"{job[0].__module__.rpartition('.')[2]}.{job[0].__name__}", *job[1:])))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--quick", action="store_true", help="the power-law graph and three widths: about two minutes")
    parser.add_argument("--edges", type=int, help="default: 1,000,000 on the CPU and 10,000,000 on CUDA")
    parser.add_argument(
        "--only", default="", metavar="REGEX", help="run the jobs whose label in the progress bar matches"
    )
    parser.add_argument(
        "--seconds", type=float, default=timing.SECONDS_FOR_ROUNDS, help="for each race. More gives steadier figures."
    )
    parser.add_argument("--output", type=Path, default=Path("build/benchmark"), metavar="FOLDER")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", message="Sparse")

    device, timing.SECONDS_FOR_ROUNDS = options.device, options.seconds
    edges = options.edges or (10**7 if device == "cuda" else 10**6)
    jobs = [job for job in plan(edges, device, options.quick) if re.search(options.only, label(job))]
    if not jobs:
        parser.error(f"no job matches {options.only!r}")
    processor = (
        torch.cuda.get_device_name()
        if device == "cuda"
        else f"{get_host_cpu_name()}, {torch.get_num_threads()} threads"
    )
    machine = f"{processor}, torch {torch.__version__}, {edges:,} edges, {bandwidth(device) / 1e9:.0f} GB/s measured"
    results, failures = [], []
    with contextlib.suppress(KeyboardInterrupt), tqdm(jobs, mininterval=1) as progress:  # Ctrl-C reports what is done.
        for job in progress:
            progress.set_postfix_str(label(job), refresh=False)
            try:
                for result in job[0](*job[1:]):
                    results.append(result)
                    if result.misses:
                        progress.write(f"MISSED {report.one_line(result)}", file=sys.stderr)
            except Exception as error:  # One peer that fails must not cost the whole run.
                failures.append(f"{label(job)}: {error!r}")
                progress.write(f"FAILED {failures[-1]}", file=sys.stderr)
            report.save(results, machine, options.output)  # A run that is killed keeps what is done.

    summary, rows = report.save(results, machine, options.output), [r for r in results if isinstance(r, Row)]
    if any(map(report.is_plotted, rows)):
        report.plot(rows, machine, options.output / "speed.png")
    print(summary, f"Every row is in {options.output / 'results.md'}", sep="\n")
    if failures:
        sys.exit("\n".join(["These jobs failed:", *failures]))


if __name__ == "__main__":
    main()
