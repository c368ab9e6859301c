"""The results as Markdown tables and a plot."""

from __future__ import annotations

import itertools
import json
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from .costs import Cost
from .graphs import NAMES
from .timing import Row

PLOTTED = ("segment_csr", "segment_coo", "scatter", "propagate")


def _table(header: Sequence[str], lines: Iterable[Sequence[object]]) -> str:
    return (
        "\n".join("| " + " | ".join(map(str, cells)) + " |" for cells in (header, ["---"] * len(header), *lines)) + "\n"
    )


def _peer(row: Row, among: tuple[str, ...] = ()) -> str:
    name = row.fastest(among)
    return f"{row.ratio(among):.2f}x {name}{' (wrong)' * (name in row.wrong)}"


def describe(row: Row) -> str:
    return " ".join(
        filter(None, (row.graph, f"width {row.width}", row.dtype, row.reduce, "with backward" * row.backward))
    )


def one_line(result: Row | Cost) -> str:
    if isinstance(result, Cost):
        return f"{result.what}: {result.value:.3g} {result.unit}"
    share = f", {result.of_limit:.0%} of the memory limit" if result.of_limit else ""
    return f"{result.call}, {describe(result)}: {result.ours * 1e3:.2f} ms, {_peer(result, result.rivals)}{share}"


def rows_table(rows: Sequence[Row]) -> str:
    header = (
        "Call",
        "Workload",
        "Ours, ms",
        "Against the target's peer",
        "Target",
        "Against the fastest peer",
        "Of bandwidth",
        "Of the memory limit",
        "",
    )
    lines = (
        (
            row.call,
            describe(row),
            f"{row.ours * 1e3:.2f}",
            _peer(row, row.rivals),
            f"{row.target}x{' MISSED' * row.misses}",
            _peer(row),
            *(f"{share:.0%}" if share else "" for share in (row.of_bandwidth, row.of_limit)),
            row.note,
        )
        for row in rows
    )
    return _table(header, lines)


def summary_table(rows: Sequence[Row]) -> str:
    def key(row: Row) -> tuple[str, bool]:
        return row.call, row.backward

    lines = []
    for (call, backward), grouped in itertools.groupby(sorted(rows, key=key), key):
        cells = list(grouped)
        ratios, worst = [row.ratio(row.rivals) for row in cells], min(cells, key=lambda row: row.ratio(row.rivals))
        lines.append((
            call + " with backward" * backward,
            f"{sum(not row.misses for row in cells)} of {len(cells)}",
            f"{statistics.geometric_mean(ratios):.1f}x",
            f"{statistics.geometric_mean(row.ratio() for row in cells):.1f}x",
            f"{min(ratios):.2f}x: {describe(worst)}",
        ))  # fmt: skip
    return _table(
        ("Call", "Targets met", "Geometric mean, target's peer", "Geometric mean, fastest peer", "Worst"), lines
    )


def costs_table(costs: Sequence[Cost]) -> str:
    lines = (
        (
            cost.what,
            f"{cost.value:.3g} {cost.unit}",
            "" if cost.limit is None else f"{cost.limit:.3g} {cost.unit}{' MISSED' * cost.misses}",
        )
        for cost in costs
    )
    return _table(("Cost", "Measured", "Limit"), lines)


def save(results: Sequence[Row | Cost], machine: str, folder: Path) -> str:
    """Writes results.md and results.json, and gives the summary that the first begins with."""
    rows, costs = [r for r in results if isinstance(r, Row)], [r for r in results if isinstance(r, Cost)]
    summary = "\n".join((machine + "\n", summary_table(rows), costs_table(costs)))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.md").write_text(f"{summary}\n{rows_table(rows)}")
    (folder / "results.json").write_text(json.dumps([vars(row) for row in rows]))
    return summary


def is_plotted(row: Row) -> bool:
    workload = row.graph, row.dtype, row.reduce, row.backward
    return row.call in PLOTTED and workload == (NAMES[0], "float32", "sum", False)


def plot(rows: Sequence[Row], machine: str, path: Path) -> None:
    figure = Figure(figsize=(12, 3.6), layout="constrained")
    figure.suptitle(f"float32 sums over the power-law graph; lower is better. {machine}", fontsize=10)
    colours: dict[str, str] = {}
    for axes, call in zip(figure.subplots(1, len(PLOTTED), sharey=True), PLOTTED, strict=True):
        cells = [row for row in rows if row.call == call and is_plotted(row)]
        for peer in dict.fromkeys(name for row in cells for name in row.peers):
            points = [(row.width, row.peers[peer] * 1e3) for row in cells if peer in row.peers]
            label = None if peer in colours else peer
            colour = colours.setdefault(peer, f"C{len(colours)}")
            axes.plot(*zip(*points, strict=True), ".-", color=colour, linewidth=1, label=label)
        label = "scatterops" if call == PLOTTED[0] else None
        axes.plot([row.width for row in cells], [row.ours * 1e3 for row in cells], "ko-", linewidth=2.5, label=label)
        axes.set(title=call, xlabel="width", xscale="log", yscale="log")
        axes.set_xticks([1, 3, 8, 24, 64, 256], ["1", "3", "8", "24", "64", "256"])
        axes.grid(alpha=0.25)
    figure.axes[0].set_ylabel("milliseconds")
    figure.legend(loc="outside right center", fontsize=8, frameon=False)
    figure.savefig(path, dpi=110)
