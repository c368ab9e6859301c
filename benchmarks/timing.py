"""Races between contestants, and the memory bandwidth that they are held against."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

Contestants = dict[str, Callable[[], Any]]
FEWEST_CALLS, MOST_ROUNDS, SECONDS_FOR_ROUNDS = 3, 25, 0.15
CLOSE_RACE = 150, 8  # rounds and seconds. It counts medians, since a best time is not good to a few percent.
HOPELESS = 2  # a peer this many times slower than one of its kind is timed once
FRESH_FROM_SYSTEM = 32 << 20  # bytes. malloc recycles smaller blocks.


@dataclass
class Row:
    """One line of the results."""

    call: str
    graph: str
    width: int
    dtype: str
    reduce: str
    backward: bool
    ours: float  # seconds
    peers: dict[str, float]
    wrong: list[str] = field(default_factory=list)
    rivals: tuple[str, ...] = ()  # the peers that the target names; all, if empty
    target: float | None = None
    of_bandwidth: float | None = None
    of_limit: float | None = None  # our speed over that of only moving the call's bytes
    note: str = ""

    def fastest(self, among: tuple[str, ...] = ()) -> str:
        return min((name for name in self.peers if not among or name in among), key=self.peers.__getitem__)

    def ratio(self, among: tuple[str, ...] = ()) -> float:
        return self.peers[self.fastest(among)] / self.ours

    @property
    def misses(self) -> bool:
        return self.target is not None and self.ratio(self.rivals) < self.target


def timed(function: Callable[[], Any], device: str) -> tuple[float, Any]:
    if device == "cuda":
        torch.cuda.synchronize()
    start = time.perf_counter()
    result = function()
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start, result


def best_in_turn(contestants: Contestants, device: str, rounds: int = 5) -> dict[str, float]:
    """Each also follows itself, as in a race with large results."""
    turns = [
        {name: min(timed(function, device)[0] for _ in range(2)) for name, function in contestants.items()}
        for _ in range(rounds)
    ]
    return {name: min(turn[name] for turn in turns) for name in contestants}


def race(
    ours: Contestants,
    peers: Contestants,
    device: str,
    is_right: Callable[[Any], bool],
    rivals: tuple[str, ...] = (),
    pacers: Contestants | None = None,
    is_close: bool = False,
) -> tuple[dict[str, float], list[str]]:
    """The best time of each, interleaved, and the peers whose result is wrong. A wrong result of ours is an error."""
    for name, function in ours.items():
        if not is_right(result := function()):
            raise AssertionError(f"{name} disagrees with float64")
    # Fresh pages cost several times more unless they were just freed, so then everybody also follows itself.
    # Elsewhere nobody does: warm threads and caches would flatter a short parallel call.
    largest = max(part.nbytes for part in (result if isinstance(result, list) else [result]))
    in_a_row = 2 if largest >= FRESH_FROM_SYSTEM else 1
    del result
    first, wrong = {}, []
    for name, function in peers.items():
        first[name], result = timed(function, device)
        wrong += [] if is_right(result) else [name]
        del result

    def best_of_kind(name: str) -> float:
        return min(taken for other, taken in first.items() if name not in rivals or other in rivals)

    # A first call may compile or load, which a short time cannot absorb.
    running = (
        ours
        | (pacers or {})
        | {name: peers[name] for name in peers if first[name] < HOPELESS * best_of_kind(name) + 0.02}
    )
    samples: dict[str, list[float]] = {name: [first[name]] if name in first else [] for name in running}
    most_rounds, seconds = CLOSE_RACE if is_close else (MOST_ROUNDS, SECONDS_FOR_ROUNDS)
    deadline = time.perf_counter() + seconds
    for turn in range(most_rounds):
        if turn * in_a_row >= FEWEST_CALLS and time.perf_counter() > deadline:
            break
        names = list(running)
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            samples[name] += [timed(running[name], device)[0] for _ in range(in_a_row)]
    return first | {name: (statistics.median if is_close else min)(times) for name, times in samples.items()}, wrong


def agrees(actual: Any, expected: torch.Tensor, drift: float = 0) -> bool:
    """Within a few roundings of the actual type, on the columns that `sample` takes."""
    actual = sample(torch.as_tensor(actual).detach())
    rounding = 2.0**-6 if actual.dtype == torch.bfloat16 else 1e-4
    slack = rounding * (expected.abs() + 1) + 1e-4 * expected.abs().max() + drift
    return bool(((actual.double() - expected).abs() <= slack).all())


def all_agree(expected: list[torch.Tensor], drift: float = 0) -> Callable[[Any], bool]:
    """For a result and, if they were computed, its gradients."""
    return lambda results: all(agrees(a, b, drift) for a, b in zip(results, expected, strict=False))


def sample(rows: torch.Tensor) -> torch.Tensor:
    """The first and the last column."""
    rows = rows.reshape(len(rows), -1)
    return rows[:, :: max(rows.shape[1] - 1, 1)]


@functools.cache
def bandwidth(device: str) -> float:
    """Bytes a second: the best of torch's reads of 1 GiB on the CPU, and a device copy on CUDA."""
    data = torch.ones(2**28, device=device)
    if device == "cuda":
        copy = torch.empty_like(data)
        return 2 * data.nbytes / min(timed(lambda: copy.copy_(data), device)[0] for _ in range(10))
    reads = (data.sum, data.max, lambda: data[: 2**27].dot(data[2**27 :]))
    return data.nbytes / min(timed(read, device)[0] for read in reads for _ in range(5))
